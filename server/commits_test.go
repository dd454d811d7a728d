package server_test

import (
	"encoding/json"
	"errors"
	"io"
	"testing"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// backUp returns a backup of all that a server has.
func backUp(t testing.TB, c *client.Client) (file []byte, err error) {
	stream := must(c.Service().Backup(t.Context(), &pb.BackupRequest{}))
	defer stream.Close()
	for {
		msg, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			return file, nil
		} else if err != nil {
			return nil, err
		}
		file = append(file, msg.Data...)
	}
}

func restore(t testing.TB, c *client.Client, file []byte) error {
	stream, err := c.Service().Restore(t.Context())
	if err != nil {
		return err
	}
	_ = stream.Send(&pb.RestoreRequest{Data: file}) // The answer says why it failed.
	return errOf(stream.CloseAndReceive())
}

// replacement returns a backup in which "m" has two versions, and the op type
// "replacement". The second edits the tensor Y.
func replacement(t *testing.T) []byte {
	c, p := dial(t, start(t, server.Config{}).URL()), mul()
	p.Ops[1].Type = "replacement"
	must(c.Put(t.Context(), "m", 0, p, nil, nil))
	must(c.Update(t.Context(), "m", 1, []*plan.Edit{client.Shard("Y", "[_, y]")}, nil))
	return must(backUp(t, c))
}

// Each case has server B cache both versions of "m", before server A gives their
// numbers to another program.
func TestNumbersThatPassToAnotherProgram(t *testing.T) {
	t.Parallel()
	ctx, file := t.Context(), replacement(t)
	editZ := []*plan.Edit{client.Shard("Z", "[_, _]")}
	wantReplacement := func(t *testing.T, c *client.Client, version int64) {
		t.Helper()
		p, _, err := c.Plan(ctx, "m", version)
		must(0, err)
		wantEqual(t, "replacement", p.Program().Ops[1].Type)
	}
	for name, test := range map[string]func(t *testing.T, b *client.Client, replace func()){
		"an edit": func(t *testing.T, b *client.Client, replace func()) {
			replace()
			wantReplacement(t, b, must(b.Update(ctx, "m", client.Any, editZ, nil)).Version)
		},
		"a put without a program": func(t *testing.T, b *client.Client, replace func()) {
			replace()
			wantReplacement(t, b, must(b.Put(ctx, "m", 2, nil, &plan.Spec{}, &client.WriteOptions{Replace: true})).Version)
		},
		"a put that drops edits": func(t *testing.T, b *client.Client, replace func()) {
			replace()
			_, err := b.Put(ctx, "m", 2, mul(), &plan.Spec{Overrides: editZ}, nil)
			wantCode(t, err, connect.CodeFailedPrecondition, `the first to "Y"`)
		},
		"the active and the latest version": func(t *testing.T, b *client.Client, replace func()) {
			replace()
			wantReplacement(t, b, client.Active)
			wantReplacement(t, b, client.Latest)
		},
		"a number, once the head was read": func(t *testing.T, b *client.Client, replace func()) {
			replace()
			must(b.Head(ctx, "m"))
			wantReplacement(t, b, 1)
		},
		"a repeated write": func(t *testing.T, b *client.Client, replace func()) {
			replace()
			wantEqual(t, client.Result{Version: 1}, must(b.Put(ctx, "m", 0, mul(), nil, &client.WriteOptions{RequestID: "first"})))
		},
		"writes on a commit": func(t *testing.T, b *client.Client, replace func()) {
			old := must(b.History(ctx, "m"))[0].ID
			replace()
			for _, err := range []error{
				errOf(b.Update(ctx, "m", 2, editZ, &client.WriteOptions{IfCommit: old})),
				errOf(b.Put(ctx, "m", 2, mul(), nil, &client.WriteOptions{IfCommit: old, Replace: true})),
				errOf(b.Service().Activate(ctx, &pb.ActivateRequest{Name: "m", Version: 1, IfCommit: old})),
				errOf(b.Service().DeleteProgram(ctx, &pb.DeleteProgramRequest{Name: "m", IfCommit: old})),
			} {
				wantCode(t, err, connect.CodeAborted, "is not the latest")
			}
			must(b.Update(ctx, "m", 2, editZ, &client.WriteOptions{IfCommit: must(b.History(ctx, "m"))[0].ID}))
		},
		"Modify": func(t *testing.T, b *client.Client, replace func()) {
			asked := 0
			must(b.Modify(ctx, "m", nil, func(int64) ([]*plan.Edit, error) {
				asked++
				if asked == 1 {
					replace()
				}
				return editZ, nil
			}))
			wantEqual(t, 2, asked)
		},
	} {
		t.Run(name, func(t *testing.T) {
			clients := twoServers(t)
			a, b := clients[0], clients[1]
			must(b.Put(ctx, "m", 0, mul(), nil, &client.WriteOptions{RequestID: "first"}))
			must(b.Update(ctx, "m", 1, editZ, nil))
			test(t, b, func() {
				must(0, a.Delete(ctx, "m", false))
				must(0, restore(t, a, file))
			})
		})
	}
}

func TestWatchersHearOfADeleteThatWasOvertaken(t *testing.T) {
	t.Parallel()
	ctx, root, file := t.Context(), newRoot(), replacement(t)
	s := start(t, server.Config{Root: root})
	c, key := dial(t, s.URL()), root+"v1/heads/m"
	must(0, restore(t, c, file))
	must(0, c.Delete(ctx, "m", false))
	must(0, restore(t, c, file))
	restored := must(etcd.Client.Get(ctx, key)).Kvs[0]

	expect := watcher(t, c, "m", client.Latest)
	expect("m current 0")
	answer := make(chan *pb.WaitVersionResponse, 1)
	go func() {
		answer <- must(c.Service().WaitVersion(ctx, &pb.WaitVersionRequest{Name: "m", AfterVersion: 2}))
	}()

	// This is all that a server sees of a delete and a restore while its own watch is broken.
	var head map[string]any
	must(0, json.Unmarshal(restored.Value, &head))
	wantEqual(t, true, head["deleted_at"] != nil)
	// A poll hears only of what follows its first look, and nothing shows when that is.
	eventually(t, "the poll is answered", func() bool {
		head["deleted_at"] = must(etcd.Client.Put(ctx, root+"unrelated", "")).Header.Revision
		must(etcd.Client.Put(ctx, key, string(must(json.Marshal(head)))))
		expect("m deleted 0", "m activated 2")
		return len(answer) > 0
	})
	wantEqual(t, false, (<-answer).TimedOut)
}

func TestARepairReachesAnotherServersCache(t *testing.T) {
	t.Parallel()
	ctx, root := t.Context(), newRoot()
	a, b := dial(t, start(t, server.Config{Root: root}).URL()), dial(t, start(t, server.Config{Root: root}).URL())
	var manifests [2]store.Manifest
	keys := [2]string{root + "v1/versions/m/0000000001", root + "v1/versions/m/0000000002"}
	for i, tensor := range []string{"old", "new"} {
		must(a.Put(ctx, "m", client.Any, nil, oneTensor(tensor), nil))
		must(0, json.Unmarshal(must(etcd.Client.Get(ctx, keys[i])).Kvs[0].Value, &manifests[i]))
	}
	manifests[1].Blobs = manifests[0].Blobs
	must(etcd.Client.Put(ctx, keys[1], string(must(json.Marshal(manifests[1])))))
	tensorAtB := func() string {
		p, _, err := b.Plan(ctx, "m", client.Active)
		must(0, err)
		return p.Tensors()[0].Name
	}
	wantEqual(t, "old", tensorAtB())
	must(a.Service().Repair(ctx, &pb.RepairRequest{Name: "m"}))
	wantEqual(t, "new", tensorAtB())
}

// An agent that stays on a version tells from the history that it is still there.
func TestHistoryGivesNoVersionWithoutItsCommit(t *testing.T) {
	t.Parallel()
	ctx, root := t.Context(), newRoot()
	c := dial(t, start(t, server.Config{Root: root}).URL())
	must(c.Put(ctx, "m", 0, nil, oneTensor("old"), nil))
	must(c.Put(ctx, "m", 1, nil, oneTensor("new"), nil))
	before := must(c.History(ctx, "m"))

	must(etcd.Client.Put(ctx, root+"v1/versions/m/0000000001", "{"))
	wantEqual(t, before, must(c.History(ctx, "m")))

	must(etcd.Client.Delete(ctx, root+"v1/tables/m/"+before[1].ID+"/manifest"))
	wantCode(t, errOf(c.History(ctx, "m")), connect.CodeDataLoss, "version 1")
	listed := must(c.Service().ListVersions(ctx, &pb.ListVersionsRequest{Name: "m"})).Versions
	if len(listed) != 2 || listed[1].Damage == "" {
		t.Errorf("listed %v", listed)
	}
}
