package server_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

const route = "/distattr.v1.ProgramService/"

// methodRoutes has the route of every method of every service in the schema.
var methodRoutes = func() map[string]string {
	routes := map[string]string{}
	protoregistry.GlobalFiles.RangeFilesByPackage("distattr.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for k := range service.Methods().Len() {
				name := service.Methods().Get(k).Name()
				routes[string(name)] = fmt.Sprintf("/%s/%s", service.FullName(), name)
			}
		}
		return true
	})
	return routes
}()

func routeOf(method string) string { return methodRoutes[method] }

// etcd is shared by the tests, over TCP, each under a root of its own.
var etcd *store.Embedded

// instead is set in a process that a test started, and never returns.
var instead func()

func TestMain(m *testing.M) {
	if instead != nil {
		instead()
	}
	dir := must(os.MkdirTemp("", "server"))
	etcd = must(store.Embed(context.Background(), store.EmbedOptions{Dir: dir, Listen: "127.0.0.1:0"}))
	code := m.Run()
	etcd.Close()
	os.RemoveAll(dir)
	os.Exit(code)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errOf[T any](_ T, err error) error { return err }

// start starts a server on the shared etcd, unless c says otherwise.
func start(t testing.TB, c server.Config) *server.Server {
	t.Helper()
	if c.Listen == "" {
		c.Listen = "127.0.0.1:0"
	}
	if c.DataDir == "" && c.Etcd == nil {
		c.Etcd = []string{etcd.Endpoint}
		if c.Root == "" {
			c.Root = newRoot()
		}
	}
	s, err := server.Start(t.Context(), c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { stop(s) })
	return s
}

func newRoot() string { return "/" + store.NewID() + "/" }

func stop(s *server.Server) {
	ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
	defer cancel()
	_ = s.Shutdown(ctx)
}

func dial(t testing.TB, urls string, opts ...client.Options) *client.Client {
	c := must(client.New(urls, append(opts, client.Options{})[0]))
	t.Cleanup(c.Close)
	return c
}

func keysUnder(t testing.TB, prefix string) int64 {
	return must(etcd.Client.Get(t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())).Count
}

func mulRequest() *pb.PutProgramRequest {
	req := &pb.PutProgramRequest{}
	must(0, protojson.Unmarshal(must(os.ReadFile("../examples/curl/mul.json")), req))
	return req
}

func mul() *program.Program { return must(program.FromProto(mulRequest().Program)) }

// oneTensor is a plan file that needs no model.
func oneTensor(name string) *plan.Spec {
	return &plan.Spec{Mesh: "tp=4", Tensors: []*plan.DeclaredTensor{{Name: name, Type: "float32[8,8]"}}}
}

func tinyLlama() (*program.Program, *plan.Spec) {
	return must(format.ReadFile("../testdata/tiny-llama.onnx.gz")), must(plan.ReadSpec("../testdata/tiny-llama.yaml"))
}

func llama405(t testing.TB) (*program.Program, *plan.Spec) {
	model := must(format.ReadFile(corpus.Path(t, "models", "llama-3.1-405b.onnx.gz")))
	return model, must(plan.ReadSpec(corpus.Path(t, "specs", "llama-tp16.yaml")))
}

func wantCode(t testing.TB, err error, code connect.Code, text string) {
	t.Helper()
	if e, ok := errors.AsType[*connect.Error](err); !ok || e.Code() != code || !strings.Contains(e.Message(), text) {
		t.Errorf("got %v (%v), want %v with %q", err, connect.CodeOf(err), code, text)
	}
}

func wantEqual(t testing.TB, want, got any) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Errorf("-want +got:\n%.3000s", diff)
	}
}

// fetch makes a plain HTTP request: a POST of JSON if there is a body. headers
// alternates names and values.
func fetch(url, body string, headers ...string) (int, string) {
	req := must(http.NewRequest(http.MethodGet, url, strings.NewReader(body)))
	if body != "" {
		req.Method = http.MethodPost
		req.Header.Set("Content-Type", "application/json")
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host, req.Close = req.Header.Get("Host"), true
	res := must(new(http.Transport).RoundTrip(req))
	defer res.Body.Close()
	return res.StatusCode, string(must(io.ReadAll(res.Body)))
}

func metric(url, name string) float64 {
	_, text := fetch(url+"/metrics", "")
	for line := range strings.Lines(text) {
		if value, ok := strings.CutPrefix(line, name+" "); ok {
			return must(strconv.ParseFloat(strings.TrimSpace(value), 64))
		}
	}
	return 0
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !ok(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("never happened: " + what)
		}
	}
}

func h2c() *http.Client {
	t := &http.Transport{Protocols: new(http.Protocols)}
	t.Protocols.SetUnencryptedHTTP2(true)
	return &http.Client{Transport: t}
}

// freeAddr returns a loopback address that nothing listens on. Its port lies
// below those that the kernel hands out, so it stays free until it is used.
func freeAddr() string {
	for {
		if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", 10000+nextPort.Add(1)%20000)); err == nil {
			l.Close()
			return l.Addr().String()
		}
	}
}

var nextPort = func() *atomic.Int64 {
	var n atomic.Int64
	n.Store(rand.Int64N(20000))
	return &n
}()
