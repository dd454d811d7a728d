package server

import (
	"connectrpc.com/connect/v2"
	"connectrpc.com/grpcreflect/v2"
	"google.golang.org/grpc/health/grpc_health_v1"

	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
)

// A policy is what a method needs of its caller and of the server.
type policy struct {
	role Role
	// plans says that it counts against MaxPlanning, and large that one request
	// can carry a whole program.
	plans, large bool
	// small says that its request is a few names, and is kept short because it
	// is held for long, by many callers or by anyone.
	small bool
	// streamsIn says that the request is a stream of messages, and lasts that
	// messages pass through the call for as long as need be, and do not pile up.
	streamsIn, lasts bool
	// searches says that it makes many plans of one input, and so gets searchSteps times the steps.
	searches bool
}

// maxBytes returns the most that one message of a request may have.
func (p policy) maxBytes() int {
	switch {
	case p.large:
		return maxProgramBytes
	case p.small:
		return maxSmallBytes
	}
	return maxMessageBytes
}

// A method that is missing here cannot be called.
var policies = map[string]policy{
	rpc.ProgramServicePutProgramProcedure:    {role: Write, plans: true, large: true},
	rpc.ProgramServiceUploadProgramProcedure: {role: Write, plans: true, large: true, streamsIn: true},
	rpc.ProgramServiceUpdateAttrsProcedure:   {role: Write, plans: true},
	rpc.ProgramServiceActivateProcedure:      {role: Write},
	rpc.ProgramServiceDeleteProgramProcedure: {role: Write},
	rpc.ProgramServicePruneProcedure:         {role: Write},
	rpc.ProgramServiceRepairProcedure:        {role: Write},
	rpc.ProgramServiceRestoreProcedure:       {role: Write, streamsIn: true, lasts: true},

	rpc.WeightsServiceReloadProcedure: {role: Write},
	rpc.WeightsServiceSaveProcedure:   {role: Write},

	rpc.WeightsServiceWaitJobProcedure:      {role: Agent, small: true},
	rpc.ProgramServiceClaimRanksProcedure:   {role: Agent},
	rpc.ProgramServiceReportProcedure:       {role: Agent},
	rpc.ProgramServiceReleaseRanksProcedure: {role: Agent},

	rpc.ProgramServiceGetHeadProcedure:         {role: Read},
	rpc.ProgramServiceListProgramsProcedure:    {role: Read},
	rpc.ProgramServiceListVersionsProcedure:    {role: Read},
	rpc.ProgramServiceGetPlanProcedure:         {role: Read},
	rpc.ProgramServiceGetProgramProcedure:      {role: Read, plans: true},
	rpc.ProgramServiceDownloadProgramProcedure: {role: Read, plans: true},
	rpc.ProgramServiceDownloadPlanProcedure:    {role: Read, small: true, lasts: true},
	rpc.ProgramServiceGetAttrsProcedure:        {role: Read},
	rpc.ProgramServiceGetRankProcedure:         {role: Read},
	rpc.ProgramServiceExplainProcedure:         {role: Read},
	rpc.ProgramServiceGetTransfersProcedure:    {role: Read},
	rpc.ProgramServiceDiffProcedure:            {role: Read, plans: true},
	rpc.ProgramServiceEvaluateProcedure:        {role: Read, plans: true, large: true},
	rpc.ProgramServicePlanReshardProcedure:     {role: Read},
	rpc.ProgramServiceConvertPaddleProcedure:   {role: Read},
	rpc.ProgramServiceWatchProcedure:           {role: Read, small: true, lasts: true},
	rpc.ProgramServiceWaitVersionProcedure:     {role: Read, small: true},
	rpc.ProgramServiceGetStatusProcedure:       {role: Read},
	rpc.ProgramServiceBackupProcedure:          {role: Read, small: true, lasts: true},

	rpc.StoreServiceVerifyProcedure: {role: Read, plans: true},

	rpc.RankServiceGetRankProgramProcedure: {role: Read, plans: true},

	rpc.SearchServiceSearchProcedure: {role: Read, plans: true, large: true, searches: true},

	"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo":      reflectionPolicy,
	"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": reflectionPolicy,

	grpc_health_v1.Health_Check_FullMethodName: {role: anyone, small: true},
}

var reflectionPolicy = policy{role: Read, small: true, streamsIn: true, lasts: true}

func (s *service) methods() *connect.Server {
	methods := connect.NewServer(s.intercept)
	rpc.RegisterProgramServiceHandler(methods, s)
	rpc.RegisterWeightsServiceHandler(methods, s)
	rpc.RegisterStoreServiceHandler(methods, s)
	rpc.RegisterRankServiceHandler(methods, s)
	rpc.RegisterSearchServiceHandler(methods, s)
	methods.Register(connect.Method{
		Spec: connect.Spec{
			Procedure:  grpc_health_v1.Health_Check_FullMethodName,
			StreamType: connect.StreamTypeUnary,
			Schema:     grpc_health_v1.File_grpc_health_v1_health_proto.Services().Get(0).Methods().ByName("Check"),
		},
		Handler: s.checkHealth,
	})
	grpcreflect.Register(methods)
	return methods
}
