package store

import (
	"bytes"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// dump returns all that a backup must keep, by key, as digests.
func dump(t *testing.T, s *Store) map[string]string {
	must(0, s.Collect(t.Context()))
	all := map[string]string{}
	must(s.scan(t.Context(), s.opts.Root, 0, func(kv *mvccpb.KeyValue) error {
		if key := string(kv.Key); !strings.HasPrefix(key, s.keys.requests()) {
			all[strings.TrimPrefix(key, s.opts.Root)] = refOf(kv.Value).Digest
		}
		return nil
	}))
	return all
}

func backedUp(t *testing.T) (*Store, []byte) {
	s, graph := newStore(t), noise(1, pieceBytes+200<<10)
	commit(t, s, "a", graph, []byte("1"))
	commit(t, s, "a", graph, []byte("2"), nil)
	must(s.Activate(t.Context(), Write{Name: "a"}, 1))
	long := content(graph)
	long.Table = bytes.Repeat([]byte(`{"name":"w"}`+"\n"), 50000)
	must(s.Commit(t.Context(), Write{Name: "a.b"}, long))
	orphan(t, s, []byte("gone"))
	var file bytes.Buffer
	if got := must(s.Backup(t.Context(), &file)); got != (Totals{2, 3}) {
		t.Fatalf("backed up %+v", got)
	}
	return s, file.Bytes()
}

func TestRestoreGivesTheSameKeys(t *testing.T) {
	t.Parallel()
	s, file := backedUp(t)
	target := newStore(t)

	// The first restore is cut short, and the second finishes it.
	var manifests atomic.Int64
	failing := peer(t, target, func(op clientv3.Op, send func() error) error {
		if touches(op, "/versions/") && manifests.Add(1) == 2 {
			return rpctypes.ErrPermissionDenied
		}
		return send()
	})
	wantErr(t, errOf(failing.Restore(t.Context(), bytes.NewReader(file))), ErrUnavailable, "permission denied")
	wantErr(t, errOf(target.Head(t.Context(), "a")), ErrNotFound, "no program")
	for range 2 {
		must(target.Restore(t.Context(), bytes.NewReader(file)))
		if diff := cmp.Diff(dump(t, s), dump(t, target)); diff != "" {
			t.Fatal(diff)
		}
	}

	commit(t, target, "a")
	wantErr(t, errOf(target.Restore(t.Context(), bytes.NewReader(file))), ErrExists, `program "a" exists and differs`)
	must(target.Delete(t.Context(), Write{Name: "a"}, false))
	must(target.Restore(t.Context(), bytes.NewReader(file)))
	if v := commit(t, target, "a"); v != 4 {
		t.Errorf("version %d was reused after restoring over a tombstone", v)
	}
}

func TestDamagedBackupIsRefused(t *testing.T) {
	t.Parallel()
	_, file := backedUp(t)
	if _, _, err := CheckBackup(bytes.NewReader(file)); err != nil {
		t.Fatal(err)
	}
	flipped := bytes.Clone(file)
	flipped[len(file)/2] ^= 1
	for i, bad := range [][]byte{nil, []byte("mesh: tp=2"), file[:100], file[:len(file)/2], file[:len(file)-1], flipped} {
		if _, _, err := CheckBackup(bytes.NewReader(bad)); !errors.Is(err, ErrInvalid) {
			t.Errorf("case %d: %v", i, err)
		}
	}
}
