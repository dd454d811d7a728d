package server_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/grpcreflect/v2"
	oldconnect "github.com/bufbuild/connect-go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
	"github.com/distattr/distattrd/server"
)

func TestCurlFrontend(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("curl is not installed")
	}
	t.Parallel()
	s := start(t, server.Config{})
	for range 2 {
		cmd := exec.Command("../examples/curl/frontend.sh")
		cmd.Env = append(os.Environ(), "DISTATTR_SERVER="+s.URL(), "no_proxy=*")
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		put, got, edit, wait := &pb.PutProgramResponse{}, &pb.GetProgramResponse{}, &pb.UpdateAttrsResponse{}, &pb.WaitVersionResponse{}
		attrs, rank := &pb.GetAttrsResponse{}, &pb.GetRankResponse{}
		lines := strings.Split(string(out), "\n")
		for i, msg := range []proto.Message{put, got, edit, wait, attrs, rank} {
			must(0, protojson.Unmarshal([]byte(lines[i]), msg))
		}
		wantEqual(t, mul().Proto(), got.Program)
		wantEqual(t, mul().Proto(), must(program.FromProto(got.Program)).Proto())
		wantEqual(t, []int64{1, 2, 2}, []int64{put.Version, edit.Version, wait.Version})
		wantEqual(t, []string{"[_, y]", "dist_mul"}, []string{attrs.Tensors[0].Sharding, attrs.Ops[0].Attr.GetImplType()})
		wantEqual(t, []*pb.Range{{Start: 25, Stop: 50}}, rank.View.Tensors[0].Dims[1].Ranges)
		if !strings.Contains(lines[3], `"timedOut"`) {
			t.Errorf("zero values are left out of %s", lines[3])
		}
	}
	status, body := fetch(s.URL()+route+"GetHead?encoding=json&message="+url.QueryEscape(`{"name":"mul"}`), "")
	if status != http.StatusOK {
		t.Errorf("GET: %d %s", status, body)
	}
}

func TestEveryProtocol(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{})
	for name, opts := range map[string][]connecthttp.Option{
		"binary":   nil,
		"json":     {connecthttp.WithProtoJSON(), connecthttp.WithSendGzip()},
		"grpc":     {connecthttp.WithGRPC()},
		"grpc-web": {connecthttp.WithGRPCWeb()},
	} {
		c := rpc.NewProgramServiceClient(connect.NewClient(connecthttp.NewTransport(h2c(), s.URL(), opts...)))
		req := mulRequest()
		req.Name, req.RequestId = name, ""
		must(c.PutProgram(t.Context(), req))
		wantEqual(t, mul().Proto(), must(c.GetProgram(t.Context(), &pb.GetProgramRequest{Name: name})).Program)
		wantCode(t, errOf(c.PutProgram(t.Context(), req)), connect.CodeAborted, "exists already")
		watch := must(c.Watch(t.Context(), &pb.WatchRequest{Name: name, AfterVersion: new(int64(0))}))
		wantEqual(t, int64(1), must(watch.Receive()).Version)
		watch.Close()
	}
}

// Connect's Go library used to be github.com/bufbuild/connect-go.
func TestClientOnTheFormerModulePath(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{})
	put := oldconnect.NewClient[pb.PutProgramRequest, pb.PutProgramResponse](h2c(), s.URL()+route+"PutProgram")
	get := oldconnect.NewClient[pb.GetProgramRequest, pb.GetProgramResponse](h2c(), s.URL()+route+"GetProgram", oldconnect.WithGRPC())
	req := mulRequest()
	must(put.CallUnary(t.Context(), oldconnect.NewRequest(req)))
	wantEqual(t, mul().Proto(), must(get.CallUnary(t.Context(), oldconnect.NewRequest(&pb.GetProgramRequest{Name: "mul"}))).Msg.Program)

	req.RequestId = ""
	e, ok := errors.AsType[*oldconnect.Error](errOf(put.CallUnary(t.Context(), oldconnect.NewRequest(req))))
	if !ok || e.Code() != oldconnect.CodeAborted {
		t.Fatalf("a stale write gave %v", e)
	}
	wantEqual(t, &pb.VersionConflict{Latest: 1}, must(e.Details()[0].Value()))
}

func TestGRPCGoHealthAndReflection(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{})
	conn := must(grpc.NewClient(strings.TrimPrefix(s.URL(), "http://"), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	var put pb.PutProgramResponse
	must(0, conn.Invoke(t.Context(), route+"PutProgram", mulRequest(), &put))
	wantEqual(t, int64(1), put.Version)
	names := []string{rpc.ProgramServiceName, rpc.WeightsServiceName, rpc.StoreServiceName, rpc.RankServiceName, rpc.SearchServiceName}
	for _, name := range names {
		health := must(grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: name}))
		wantEqual(t, grpc_health_v1.HealthCheckResponse_SERVING, health.Status)
	}
	for _, path := range []string{"/healthz", "/readyz"} {
		if status, _ := fetch(s.URL()+path, ""); status != http.StatusOK {
			t.Errorf("%s: %d", path, status)
		}
	}

	transport := connecthttp.NewTransport(h2c(), s.URL(), connecthttp.WithGRPC())
	stream := grpcreflect.NewClient(connect.NewClient(transport)).NewStream(t.Context())
	defer stream.Close()
	services := must(stream.ListServices())
	for _, name := range names {
		if !slices.Contains(services, protoreflect.FullName(name)) {
			t.Errorf("reflection lists %v, without %s", services, name)
		}
		if files := must(stream.FileContainingSymbol(protoreflect.FullName(name))); len(files) == 0 {
			t.Errorf("reflection has no file for %s", name)
		}
	}
}

func TestViewerIsMountedAtTheRoot(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{Viewer: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "page ", r.URL.Path)
	})})
	_, page := fetch(s.URL()+"/", "")
	_, health := fetch(s.URL()+"/healthz", "")
	wantEqual(t, []string{"page /", "ok\n"}, []string{page, health})
}
