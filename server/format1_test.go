package server_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// testdata/format1 holds a store as the first release wrote it: its keys, a
// backup of it, and what that release answered. Every later release must give
// those answers from both, so once released the files never change.
var rewriteFormat1 = flag.Bool("rewrite-format1", false, "write testdata/format1 afresh; only before format 1 is released")

const format1 = "testdata/format1/"

func readZstdJSON(path string, into any) {
	must(0, json.NewDecoder(must(zstd.NewReader(bytes.NewReader(must(os.ReadFile(path))), zstd.WithDecoderConcurrency(1)))).Decode(into))
}

func writeZstdJSON(path string, v any) {
	must(0, os.WriteFile(path, must(zstd.NewWriter(nil)).EncodeAll(must(json.Marshal(v)), nil), 0o644))
}

// answers reads all that there is to read, by a name for each question.
func answers(t *testing.T, c *client.Client) map[string]proto.Message {
	ctx, api := t.Context(), c.Service()
	all := map[string]proto.Message{}
	for _, h := range must(api.ListPrograms(ctx, &pb.ListProgramsRequest{})).Programs {
		h.Revision = 0
		history := must(api.ListVersions(ctx, &pb.ListVersionsRequest{Name: h.Name}))
		all[h.Name+" head"], all[h.Name+" history"] = h, history
		for _, v := range history.Versions {
			key := fmt.Sprint(h.Name, " ", v.Version)
			// The first release stored each version's commit, but did not give it in its answers.
			if v.Commit == "" {
				t.Errorf("%s has no commit", key)
			}
			v.Commit = ""
			all[key+" program"] = must(api.GetProgram(ctx, &pb.GetProgramRequest{Name: h.Name, Version: v.Version}))
			all[key+" submitted"] = must(api.GetProgram(ctx, &pb.GetProgramRequest{Name: h.Name, Version: v.Version, Submitted: true}))
			all[key+" plan"] = must(api.GetPlan(ctx, &pb.GetPlanRequest{Name: h.Name, Version: v.Version, Tensors: true, Collectives: true}))
			for rank := range v.Summary.Ranks {
				all[fmt.Sprint(key, " rank ", rank)] = must(api.GetRank(ctx, &pb.GetRankRequest{Name: h.Name, Version: v.Version, Rank: rank}))
			}
		}
	}
	return all
}

func writeFormat1(t *testing.T) {
	root, ctx := newRoot(), t.Context()
	c := dial(t, start(t, server.Config{Root: root}).URL())
	must(c.Service().PutProgram(ctx, mulRequest()))
	must(c.Update(ctx, "mul", 1, []*plan.Edit{client.Shard("Y", "[_, y]")}, &client.WriteOptions{Author: "planner", Message: "an edit", Inactive: true}))
	p, spec := tinyLlama()
	must(c.Push(ctx, "llama", 0, p, spec, nil))
	spec.Mesh, spec.Pipeline, spec.Optimizer = "pp=2,dp=2,tp=2", &plan.Pipeline{Axis: "pp"}, &plan.Optimizer{Kind: "adam", Shard: []string{"dp"}}
	must(c.Push(ctx, "llama", 1, nil, spec, nil))
	must(c.Put(ctx, "gone", 0, nil, oneTensor("w"), nil))
	must(0, c.Delete(ctx, "gone", false))

	must(0, os.MkdirAll(format1, 0o755))
	keys, texts := map[string][]byte{}, map[string]json.RawMessage{}
	for _, kv := range must(etcd.Client.Get(ctx, root, clientv3.WithPrefix())).Kvs {
		keys[strings.TrimPrefix(string(kv.Key), root)] = kv.Value
	}
	for question, answer := range answers(t, c) {
		texts[question] = must(protojson.Marshal(answer))
	}
	writeZstdJSON(format1+"keys.json.zst", keys)
	writeZstdJSON(format1+"answers.json.zst", texts)
	var backup []byte
	for stream := must(c.Service().Backup(ctx, &pb.BackupRequest{})); ; {
		msg, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			break
		}
		backup = append(backup, must(msg, err).Data...)
	}
	must(0, os.WriteFile(format1+"backup.tar.zst", backup, 0o644))
}

func TestFormat1OpensWhole(t *testing.T) {
	t.Parallel()
	if *rewriteFormat1 {
		writeFormat1(t)
	}
	var keys map[string][]byte
	var texts map[string]json.RawMessage
	readZstdJSON(format1+"keys.json.zst", &keys)
	readZstdJSON(format1+"answers.json.zst", &texts)

	root, ctx := newRoot(), t.Context()
	for key, value := range keys {
		must(etcd.Client.Put(ctx, root+key, string(value)))
	}
	inPlace, restored := dial(t, start(t, server.Config{Root: root}).URL()), dial(t, start(t, server.Config{}).URL())
	stream := must(restored.Service().Restore(ctx))
	must(0, stream.Send(&pb.RestoreRequest{Data: must(os.ReadFile(format1 + "backup.tar.zst"))}))
	must(stream.CloseAndReceive())

	for _, c := range []*client.Client{inPlace, restored} {
		got := answers(t, c)
		wantEqual(t, len(texts), len(got))
		for question, answer := range got {
			want := answer.ProtoReflect().New().Interface()
			if err := protojson.Unmarshal(texts[question], want); err != nil || !proto.Equal(want, answer) {
				t.Errorf("%s has changed (%v)", question, err)
				wantEqual(t, want, answer)
			}
		}
		wantEqual(t, int64(2), must(c.Put(ctx, "gone", 0, nil, oneTensor("w"), nil)).Version)
		wantEqual(t, int64(3), must(c.Update(ctx, "llama", 2, []*plan.Edit{client.Shard("lm_head.weight", "[_, _]")}, nil)).Version)
	}
}
