package server_test

import (
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// readEveryWay returns the latest version of a program as each method gives it, by the method's name.
func readEveryWay(t *testing.T, c *client.Client, url, name string) map[string]*pb.Program {
	version := must(c.Head(t.Context(), name)).Latest
	p, _, err := c.Plan(t.Context(), name, version)
	must(0, err)
	read := map[string]*pb.Program{"Plan.Program": p.Program().Proto(), "Graph.Program": p.Graph().Program().Proto()}
	for suffix, submitted := range map[string]bool{"": false, " as submitted": true} {
		get := &pb.GetProgramRequest{Name: name, Version: version, Submitted: submitted}
		read["GetProgram"+suffix] = must(c.Service().GetProgram(t.Context(), get)).Program

		_, body := fetch(url+route+"GetProgram", protojson.Format(get))
		answer := &pb.GetProgramResponse{}
		must(0, protojson.Unmarshal([]byte(body), answer))
		read["GetProgram in JSON"+suffix] = answer.Program

		download := &pb.DownloadProgramRequest{Name: name, Version: version, Submitted: submitted}
		stream := must(c.Service().DownloadProgram(t.Context(), download))
		merged := &pb.Program{}
		for {
			msg, err := stream.Receive()
			if errors.Is(err, io.EOF) {
				break
			}
			proto.Merge(merged, must(msg, err).Part)
		}
		stream.Close()
		read["DownloadProgram"+suffix] = merged
	}
	return read
}

func TestTheOpsetSurvivesEveryRoundTrip(t *testing.T) {
	t.Parallel()
	ctx, url := t.Context(), start(t, server.Config{}).URL()
	c := dial(t, url)
	file := must(os.ReadFile("../testdata/tiny-llama.onnx.gz"))
	model, spec := tinyLlama()
	if model.ONNXOpset == 0 {
		t.Fatal("the model has no opset")
	}
	msg := model.Proto()
	upload := func(name string, first *pb.Program, parts ...*pb.Program) {
		stream := must(c.Service().UploadProgram(ctx))
		must(0, stream.Send(&pb.UploadProgramRequest{Request: &pb.PutProgramRequest{Name: name, Program: first, Spec: spec}}))
		for _, part := range parts {
			must(0, stream.Send(&pb.UploadProgramRequest{Part: part}))
		}
		must(stream.CloseAndReceive())
	}
	header := &pb.Program{OnnxOpset: msg.OnnxOpset, Inputs: msg.Inputs, Outputs: msg.Outputs}
	vars, ops := &pb.Program{Vars: msg.Vars}, &pb.Program{Ops: msg.Ops}

	must(c.Put(ctx, "put", 0, model, spec, nil))
	must(c.Push(ctx, "push", 0, model, spec, nil))
	must(c.Service().PutProgram(ctx, &pb.PutProgramRequest{Name: "message", Program: msg, Spec: spec}))
	must(c.Service().PutProgram(ctx, &pb.PutProgramRequest{Name: "file", ModelFile: file, Spec: spec, Complete: true}))
	fetch(url+route+"PutProgram", protojson.Format(&pb.PutProgramRequest{Name: "json", Program: msg, Spec: spec}))
	upload("in-the-request", header, vars, ops)
	upload("in-a-middle-part", nil, vars, header, ops)
	must(c.Push(ctx, "planned-again", 0, model, spec, nil))
	must(c.Push(ctx, "planned-again", 1, nil, spec, nil))
	must(c.Push(ctx, "edited", 0, model, spec, nil))
	must(c.Update(ctx, "edited", 1, []*plan.Edit{client.Shard("lm_head.weight", "[_, _]")}, nil))

	// The second server has only what was stored.
	restoredURL := start(t, server.Config{}).URL()
	must(0, restore(t, dial(t, restoredURL), must(backUp(t, c))))
	names := strings.Fields("put push message file json in-the-request in-a-middle-part planned-again edited")
	for which, url := range map[string]string{"first": url, "restored": restoredURL} {
		reader := dial(t, url)
		for _, name := range names {
			for method, got := range readEveryWay(t, reader, url, name) {
				if got.GetOnnxOpset() != msg.OnnxOpset {
					t.Errorf("%q from the %s server by %s: opset %d", name, which, method, got.GetOnnxOpset())
				}
			}
		}
	}
}
