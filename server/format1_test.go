package server_test

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/klauspost/compress/zstd"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// A fixture is a store's keys, a backup of it, and what its server answered.
// Every later release must give those answers from both.
const (
	// earlyFixture was written before the first release, and cannot be made again.
	earlyFixture   = "testdata/format1/"
	releaseFixture = "testdata/release-32def69/"
)

var releaseBinary = flag.String("release-binary", "", "write "+releaseFixture+" afresh with this distattrd; make release-fixture does")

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
			v.Commit = ""
			all[key+" program"] = must(api.GetProgram(ctx, &pb.GetProgramRequest{Name: h.Name, Version: v.Version}))
			all[key+" submitted"] = must(api.GetProgram(ctx, &pb.GetProgramRequest{Name: h.Name, Version: v.Version, Submitted: true}))
			all[key+" plan"] = must(api.GetPlan(ctx, &pb.GetPlanRequest{
				Name: h.Name, Version: v.Version, Tensors: true, Collectives: true,
			}))
			for rank := range v.Summary.Ranks {
				all[fmt.Sprint(key, " rank ", rank)] = must(api.GetRank(ctx, &pb.GetRankRequest{
					Name: h.Name, Version: v.Version, Rank: rank,
				}))
			}
		}
	}
	return all
}

func writeFixture(t *testing.T, dir, binary string) {
	ctx, address, etcdAddress := t.Context(), freeAddr(), freeAddr()
	serve := exec.CommandContext(ctx, binary, "serve", "--listen", address, "--etcd-listen", etcdAddress, "--data-dir", t.TempDir())
	must(0, serve.Start())
	t.Cleanup(func() { _ = serve.Wait() }) // The end of ctx has killed it.
	c := dial(t, address)

	// mul has an edit, which is not active.
	must(c.Service().PutProgram(ctx, mulRequest()))
	must(c.Update(ctx, "mul", 1, []*plan.Edit{client.Shard("Y", "[_, y]")}, &client.WriteOptions{
		Author: "planner", Message: "an edit", Inactive: true,
	}))
	p, spec := tinyLlama()
	must(c.Push(ctx, "llama", 0, p, spec, nil))
	must(c.Update(ctx, "llama", 1, []*plan.Edit{client.Shard("lm_head.weight", "[_, tp]")}, nil))
	// gaps keeps version 2, which is active, 4, which an agent held, and 6.
	for i := range int64(6) {
		must(c.Put(ctx, "gaps", i, nil, oneTensor(fmt.Sprint("w", i+1)), nil))
	}
	must(0, c.Activate(ctx, "gaps", 2))
	for _, name := range []string{"gaps", "never-pushed"} {
		claim := must(c.Claim(ctx, name, []int{0, 1}, time.Minute))
		must(0, claim.Report(ctx, client.Report{Version: 4, State: "ready"}))
		must(c.Service().Prune(ctx, &pb.PruneRequest{Name: "gaps", Keep: 1}))
		defer func() { must(0, claim.Release(context.WithoutCancel(ctx))) }()
	}
	must(c.Put(ctx, "gone", 0, nil, oneTensor("w"), nil))
	must(0, c.Delete(ctx, "gone", false))

	must(0, os.MkdirAll(dir, 0o755))
	keys, texts := map[string][]byte{}, map[string]json.RawMessage{}
	direct := must(store.Dial(ctx, store.Cluster{Endpoints: []string{etcdAddress}}))
	defer direct.Close()
	for _, kv := range must(direct.Get(ctx, store.DefaultRoot, clientv3.WithPrefix())).Kvs {
		// Claims would have expired by the time of an upgrade.
		if kv.Lease == 0 {
			keys[strings.TrimPrefix(string(kv.Key), store.DefaultRoot)] = kv.Value
		}
	}
	for question, answer := range answers(t, c) {
		texts[question] = must(protojson.Marshal(answer))
	}
	writeZstdJSON(dir+"keys.json.zst", keys)
	writeZstdJSON(dir+"answers.json.zst", texts)
	must(exec.Command(binary, "backup", dir+"backup.tar.zst", "--server", address).Output())
}

// loadFixture copies a fixture's keys into etcd, and returns their root.
func loadFixture(t *testing.T, dir string) string {
	var keys map[string][]byte
	readZstdJSON(dir+"keys.json.zst", &keys)
	root := newRoot()
	for key, value := range keys {
		must(etcd.Client.Put(t.Context(), root+key, string(value)))
	}
	return root
}

func TestFormat1OpensWhole(t *testing.T) {
	if *releaseBinary != "" {
		writeFixture(t, releaseFixture, *releaseBinary)
	}
	for _, dir := range []string{earlyFixture, releaseFixture} {
		t.Run(path.Base(dir), func(t *testing.T) {
			t.Parallel()
			var texts map[string]json.RawMessage
			readZstdJSON(dir+"answers.json.zst", &texts)
			ctx := t.Context()
			inPlace := dial(t, start(t, server.Config{Root: loadFixture(t, dir)}).URL())
			restored := dial(t, start(t, server.Config{}).URL())
			must(0, restore(t, restored, must(os.ReadFile(dir+"backup.tar.zst"))))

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
				verified := must(c.StoreService().Verify(ctx, &pb.VerifyRequest{}))
				wantEqual(t, []*pb.Damage(nil), verified.Damaged)
				wantEqual(t, len(must(c.List(ctx))), int(verified.Programs))
				must(backUp(t, c))
				wantEqual(t, int64(2), must(c.Put(ctx, "gone", 0, nil, oneTensor("w"), nil)).Version)
				onCommit := &client.WriteOptions{IfCommit: must(c.History(ctx, "llama"))[0].ID}
				wantEqual(t, int64(3),
					must(c.Update(ctx, "llama", 2, []*plan.Edit{client.Shard("lm_head.weight", "[_, _]")}, onCommit)).Version)
			}
		})
	}
}

func TestReportsOfTheRelease(t *testing.T) {
	t.Parallel()
	root, ctx := loadFixture(t, releaseFixture), t.Context()
	c := dial(t, start(t, server.Config{Root: root}).URL())
	orphaned := root + "v1/agents/reports/never-pushed/"
	wantEqual(t, int64(1), keysUnder(t, orphaned))
	must(c.Service().Prune(ctx, &pb.PruneRequest{Name: "mul", Keep: 1}))
	wantEqual(t, int64(0), keysUnder(t, orphaned))
	agents := must(c.Service().GetStatus(ctx, &pb.GetStatusRequest{Name: "gaps"})).Agents
	if len(agents) != 1 || agents[0].Live || agents[0].Report.Version != 4 {
		t.Errorf("the program's own report became %v", agents)
	}
}

// The release kept no digests of tables, and no copies of manifests.
func TestDamageToAStoreOfTheRelease(t *testing.T) {
	t.Parallel()
	root, ctx := loadFixture(t, releaseFixture), t.Context()
	c := dial(t, start(t, server.Config{Root: root}).URL())
	must(etcd.Client.Delete(ctx, root+"v1/tables/mul/"+must(c.History(ctx, "mul"))[0].ID+"/tensors/0000"))
	must(etcd.Client.Delete(ctx, root+"v1/versions/gaps/0000000002"))
	must(etcd.Client.Put(ctx, root+"v1/versions/llama/0000000001", "{"))
	wantEqual(t, true, must(c.Service().ListVersions(ctx, &pb.ListVersionsRequest{Name: "llama"})).Versions[1].Damage != "")
	wantCode(t, errOf(c.History(ctx, "gaps")), connect.CodeDataLoss, "version 2: its manifest is missing")

	damaged := must(c.StoreService().Verify(ctx, &pb.VerifyRequest{})).Damaged
	wantEqual(t, 3, len(damaged))
	for _, d := range damaged {
		lossy := d.Name != "mul"
		wantEqual(t, lossy, strings.Contains(d.Remedy, "--drop-damaged"))
		must(c.Service().Repair(ctx, &pb.RepairRequest{Name: d.Name, DropDamaged: lossy}))
	}
	wantEqual(t, &pb.VerifyResponse{Programs: 3, Versions: 5}, must(c.StoreService().Verify(ctx, &pb.VerifyRequest{})))
}
