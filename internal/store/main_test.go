package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// The tests talk to a real etcd over TCP: the embedded one, or with
// DISTATTR_TEST_ETCD set, a process of that binary.
var etcdBinary = os.Getenv("DISTATTR_TEST_ETCD")

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// freeAddrs returns two loopback addresses that nothing listens on, for now.
func freeAddrs() (string, string) {
	a, b := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	defer a.Close()
	defer b.Close()
	return a.Addr().String(), b.Addr().String()
}

// startEtcd returns the endpoint of a new, empty etcd.
func startEtcd(dir string, quota int64) (endpoint string, stop func()) {
	if etcdBinary == "" {
		e := must(Embed(context.Background(), EmbedOptions{Dir: dir, Listen: "127.0.0.1:0", Quota: quota}))
		return e.Endpoint, e.Close
	}
	// A port can be taken between choosing it and etcd's start.
	for attempt := 1; ; attempt++ {
		endpoint, stop, err := launchEtcd(dir, quota)
		if err == nil {
			return endpoint, stop
		}
		fmt.Fprintln(os.Stderr, err)
		if attempt == 3 {
			panic("etcd does not start")
		}
	}
}

// launchEtcd runs etcdBinary until it answers, or returns its log.
func launchEtcd(dir string, quota int64) (endpoint string, stop func(), err error) {
	endpoint, peer := freeAddrs()
	peer = "http://" + peer
	cmd := exec.Command(etcdBinary, "--data-dir", dir,
		"--listen-client-urls", "http://"+endpoint, "--advertise-client-urls", "http://"+endpoint,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer,
		"--heartbeat-interval", "10", "--election-timeout", "100", "--quota-backend-bytes", fmt.Sprint(quota))
	var log strings.Builder
	cmd.Stderr = &log
	must(0, cmd.Start())
	running, exited := context.WithCancelCause(context.Background())
	go func() { exited(cmd.Wait()) }()
	stop = func() {
		_ = cmd.Process.Kill()
		<-running.Done()
	}
	patience, cancel := context.WithTimeout(running, 30*time.Second)
	defer cancel()
	for ; patience.Err() == nil; time.Sleep(20 * time.Millisecond) {
		req := must(http.NewRequestWithContext(patience, "GET", "http://"+endpoint+"/version", nil))
		if answer, err := http.DefaultClient.Do(req); err == nil {
			return endpoint, stop, answer.Body.Close()
		}
	}
	stop()
	return "", nil, fmt.Errorf("etcd did not answer: %w\n%s", context.Cause(patience), log.String())
}

var sharedEndpoint string

func TestMain(m *testing.M) {
	dir := must(os.MkdirTemp("", "store"))
	var stop func()
	sharedEndpoint, stop = startEtcd(dir, 0)
	code := m.Run()
	stop()
	os.RemoveAll(dir)
	os.Exit(code)
}

func dial(t testing.TB, endpoint string) *clientv3.Client {
	c := must(Dial(t.Context(), Cluster{Endpoints: []string{endpoint}}))
	t.Cleanup(func() { c.Close() })
	return c
}

func open(t testing.TB, c *clientv3.Client, opts Options) *Store {
	t.Helper()
	s, err := Open(t.Context(), c, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// newStore returns a Store with a root of its own on the shared etcd.
func newStore(t testing.TB) *Store {
	return open(t, dial(t, sharedEndpoint), Options{Root: "/" + NewID()})
}

// peer returns another Store on the same keys. Each of its requests goes
// through around, if that is not nil, which can fail it or act before it.
func peer(t testing.TB, s *Store, around func(op clientv3.Op, send func() error) error) *Store {
	c := dial(t, s.etcd.Endpoints()[0])
	if around != nil {
		c.KV = hookedKV{c.KV, around}
	}
	return open(t, c, Options{Root: s.opts.Root})
}

type hookedKV struct {
	clientv3.KV
	around func(op clientv3.Op, send func() error) error
}

func (h hookedKV) Do(ctx context.Context, op clientv3.Op) (res clientv3.OpResponse, err error) {
	err = h.around(op, func() (err error) {
		res, err = h.KV.Do(ctx, op)
		return err
	})
	return res, err
}

// touches reports whether op is a transaction that writes a key holding part.
func touches(op clientv3.Op, part string) bool {
	if !op.IsTxn() {
		return false
	}
	_, ops, _ := op.Txn()
	for _, op := range ops {
		if bytes.Contains(op.KeyBytes(), []byte(part)) {
			return true
		}
	}
	return false
}

// noise returns n bytes that do not compress.
func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

func content(blobs ...[]byte) Content {
	return Content{
		Blobs: blobs, PlanFile: []byte(`{"mesh":"tp=2"}`), Table: []byte(`{"name":"w"}` + "\n"), Mesh: "tp=2", Summary: []byte(`{"ops":1}`),
	}
}

func commit(t testing.TB, s *Store, name string, blobs ...[]byte) int64 {
	t.Helper()
	out, err := s.Commit(t.Context(), Write{Name: name}, content(blobs...))
	if err != nil {
		t.Fatal(err)
	}
	return out.Version
}

func load(ctx context.Context, s *Store, name string, version int64) ([][]byte, error) {
	m, err := s.Manifest(ctx, name, version)
	if err != nil {
		return nil, err
	}
	return s.Load(ctx, m)
}

func wantBlobs(t testing.TB, s *Store, name string, version int64, want ...[]byte) {
	t.Helper()
	got, err := load(t.Context(), s, name, version)
	if err != nil || len(got) != len(want) {
		t.Fatalf("%s version %d: %d blobs, want %d; error %v", name, version, len(got), len(want), err)
	}
	for i := range want {
		if !bytes.Equal(got[i], want[i]) {
			t.Fatalf("%s version %d: blob %d differs", name, version, i)
		}
	}
}

func wantErr(t testing.TB, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want %v with %q", err, kind, text)
	}
}

func errOf[T any](_ T, err error) error { return err }

func count(t testing.TB, s *Store, prefix string) int64 {
	return must(s.get(t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())).Count
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !ok(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("never happened: " + what)
		}
	}
}
