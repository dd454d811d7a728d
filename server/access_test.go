package server_test

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/server"
)

var principals = []server.Principal{
	{Name: "viewer", Role: server.Read, Token: "read-0123456789abcdef"},
	{Name: "node", Role: server.Agent, Token: "agent-0123456789abcdef"},
	{Name: "ci", Role: server.Write, Token: "write-0123456789abcdef"},
}

// allowed says who may call each method: nobody in particular (-), or the
// holders of the read, agent and write roles.
var allowed = map[string]string{
	"Check": "-raw", "ServerReflectionInfo": "raw",

	"GetHead": "raw", "ListPrograms": "raw", "ListVersions": "raw", "GetProgram": "raw", "DownloadProgram": "raw",
	"GetPlan": "raw", "DownloadPlan": "raw", "GetAttrs": "raw", "GetRank": "raw",
	"GetRankProgram": "raw", "Evaluate": "raw", "Search": "raw", "Explain": "raw",
	"Diff": "raw", "GetTransfers": "raw", "PlanReshard": "raw", "Watch": "raw", "WaitVersion": "raw", "GetStatus": "raw",
	"Backup": "raw", "Verify": "raw", "ConvertPaddle": "raw",

	"ClaimRanks": "aw", "Report": "aw", "ReleaseRanks": "aw", "WaitJob": "aw",

	"PutProgram": "w", "UploadProgram": "w", "UpdateAttrs": "w", "Activate": "w", "DeleteProgram": "w", "Prune": "w",
	"Repair": "w", "Restore": "w", "Reload": "w", "Save": "w",
}

// tryCall sends an empty message, and returns the first thing to come back.
func tryCall(ctx context.Context, c *connect.Client, spec connect.Spec, token string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ctx, info := connect.NewClientContext(ctx)
	if token != "" {
		info.RequestHeader().Set("Authorization", "Bearer "+token)
	}
	stream := must(c.CallClientStream(ctx, spec))
	defer stream.Close()
	_, _ = stream.Send(&emptypb.Empty{}), stream.CloseSend() // Receive reports why either failed.
	return stream.Receive(&emptypb.Empty{})
}

func TestEachRoleAgainstEachMethod(t *testing.T) {
	t.Parallel()
	logFile := must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer logFile.Close()
	s := start(t, server.Config{
		Principals: principals, Log: slog.New(slog.NewTextHandler(logFile, &slog.HandlerOptions{Level: slog.LevelDebug})),
	})
	// A watch of every program has something to say only if there is one.
	writer := dial(t, s.URL(), client.Options{Token: principals[2].Token})
	must(writer.Put(t.Context(), "m", 0, mul(), nil, &client.WriteOptions{Author: "someone else"}))
	wantEqual(t, "ci", must(writer.History(t.Context(), "m"))[0].Author)

	c := connect.NewClient(connecthttp.NewTransport(h2c(), s.URL()))
	for _, spec := range s.Procedures() {
		who, listed := allowed[path.Base(spec.Procedure)]
		if !listed {
			t.Errorf("%s has no entry in the table of roles", spec.Procedure)
			continue
		}
		for _, token := range []string{"", "wrong-0123456789abcdef", principals[0].Token, principals[1].Token, principals[2].Token} {
			mark, refusal := "-", connect.CodeUnauthenticated
			if token != "" && !strings.HasPrefix(token, "wrong") {
				mark, refusal = token[:1], connect.CodePermissionDenied
			}
			err := tryCall(t.Context(), c, spec, token)
			code := connect.CodeOf(err)
			admitted := err == nil || errors.Is(err, io.EOF) || code == connect.CodeInvalidArgument
			if want := strings.Contains(who, mark); admitted != want || !want && code != refusal {
				t.Errorf("%s with token %q: %v", spec.Procedure, token, err)
			}
		}
	}
	for path, want := range map[string]int{"/metrics": 401, "/healthz": 200, "/readyz": 200} {
		if status, _ := fetch(s.URL()+path, ""); status != want {
			t.Errorf("%s without a token: %d", path, status)
		}
	}
	if status, _ := fetch(s.URL()+"/metrics", "", "Authorization", "Bearer "+principals[0].Token); status != 200 {
		t.Errorf("/metrics with a token: %d", status)
	}
	stop(s)
	log := must(os.ReadFile(logFile.Name()))
	if !bytes.Contains(log, []byte("unauthenticated")) || bytes.Contains(log, []byte("0123456789abcdef")) {
		t.Errorf("the log should have the refusals and no token:\n%.2000s", log)
	}
}

func TestUnsafeConfigurationsAreRefused(t *testing.T) {
	t.Parallel()
	secure := &tls.Config{}
	for want, c := range map[string]server.Config{
		"needs TLS":                {Listen: ":0"},
		"(--tls-cert":              {Listen: "0.0.0.0:0", Principals: principals},
		"(--access-file)":          {Listen: "0.0.0.0:0", TLS: secure},
		"go round access control":  {Principals: principals, EtcdListen: "127.0.0.1:0", Insecure: true},
		"etcd has no access":       {EtcdListen: "0.0.0.0:0"},
		"at least 16 characters":   {Principals: []server.Principal{{Name: "a", Role: server.Read, Token: "short"}}},
		"no certificate can stand": {Principals: []server.Principal{{Name: "a", Role: server.Read}}, TLS: secure},
		"1 and 2 have the same name": {
			Principals: append(principals[:1:1], server.Principal{
				Name: principals[0].Name, Role: server.Write, Token: principals[2].Token,
			}),
		},
		"token of an earlier one": {Principals: append(principals[:1:1], principals[0])},
	} {
		c.DataDir = t.TempDir()
		if s, err := server.Start(t.Context(), c); err == nil {
			stop(s)
			t.Errorf("started in spite of %q", want)
		} else if !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestEmbeddedEtcdIsNoWayRound(t *testing.T) {
	t.Parallel()
	dir := must(os.MkdirTemp("", "d"))
	t.Cleanup(func() { os.RemoveAll(dir) })
	endpoint := strings.Fields(start(t, server.Config{DataDir: dir, Principals: principals}).Etcdctl())[2]
	socket, ok := strings.CutPrefix(endpoint, "unix://")
	if !ok || must(os.Stat(filepath.Dir(socket))).Mode().Perm() != 0o700 {
		t.Fatalf("etcd listens on %s", endpoint)
	}
	owner := must(store.Dial(t.Context(), store.Cluster{Endpoints: []string{endpoint}}))
	defer owner.Close()
	wantEqual(t, "1", string(must(owner.Get(t.Context(), "/distattr/v1/format")).Kvs[0].Value))

	if status, body := fetch("http://"+etcd.Endpoint+"/v3/kv/range", `{"key":"AA=="}`); status != http.StatusNotFound {
		t.Errorf("etcd's JSON gateway answers a browser: %d %s", status, body)
	}
}

func TestWebPagesCannotCall(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{AllowHosts: []string{"proxy.example"}})
	for _, c := range []struct {
		status  int
		headers []string
	}{
		{200, nil},
		{200, []string{"Origin", s.URL(), "Sec-Fetch-Site", "same-origin"}},
		{200, []string{"Host", "localhost:9000", "Origin", "http://localhost:9000"}},
		{200, []string{"Host", "proxy.example"}},
		{403, []string{"Origin", "https://other.example"}},
		{403, []string{"Origin", "http://127.0.0.1:1"}},
		{403, []string{"Origin", "null"}},
		{403, []string{"Host", "other.example", "Origin", "http://other.example"}},
		{403, []string{"Sec-Fetch-Site", "cross-site"}},
	} {
		if status, body := fetch(s.URL()+route+"ListPrograms", "{}", c.headers...); status != c.status {
			t.Errorf("%q: %d %s", c.headers, status, body)
		}
	}
}

// issue makes a certificate for loopback, signed by ca or else by itself.
func issue(name string, ca *tls.Certificate) tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: ca == nil, BasicConstraintsValid: true,
	}
	if ca == nil {
		ca = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, ca.Leaf, &key.PublicKey, ca.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

func authority() (*tls.Certificate, *x509.CertPool) {
	ca, pool := issue("ca", nil), x509.NewCertPool()
	pool.AddCert(ca.Leaf)
	return &ca, pool
}

func TestClientCertificates(t *testing.T) {
	t.Parallel()
	ca, pool := authority()
	s := start(t, server.Config{
		TLS: &tls.Config{Certificates: []tls.Certificate{issue("server", ca)}, ClientCAs: pool},
		Principals: append(principals[:1:1], server.Principal{Name: "planner", Role: server.Write},
			server.Principal{Name: "*", Role: server.Agent}),
	})
	put := func(token string, certs ...tls.Certificate) error {
		c := dial(t, s.URL(), client.Options{Token: token, TLS: &tls.Config{RootCAs: pool, Certificates: certs}, Patience: 1})
		return errOf(c.Put(t.Context(), "m", client.Any, mul(), nil, nil))
	}
	must(0, put("", issue("planner", ca)))
	wantCode(t, put("", issue("node7", ca)), connect.CodePermissionDenied, `"node7" has agent`)
	wantCode(t, put(principals[0].Token), connect.CodePermissionDenied, `"viewer" has read`)
	wantCode(t, put(""), connect.CodeUnauthenticated, "bearer token")
	if put("", issue("planner", nil)) == nil {
		t.Error("a certificate from another authority was accepted")
	}
	if _, err := dial(t, s.URL()).List(t.Context()); err == nil || !strings.Contains(err.Error(), "unknown authority") {
		t.Errorf("without the authority: %v", err)
	}
}

func TestClusterWithTLSAndAuthentication(t *testing.T) {
	t.Parallel()
	ca, pool := authority()
	dir, cert, ctx := t.TempDir(), issue("etcd", ca), t.Context()
	save := func(kind string, der []byte) string {
		path := filepath.Join(dir, kind)
		must(0, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	cfg := embed.NewConfig()
	cfg.Dir, cfg.ListenPeerUrls, cfg.ListenClientUrls = filepath.Join(dir, "data"), nil, []url.URL{{Scheme: "https", Host: "127.0.0.1:0"}}
	cfg.ClientTLSInfo = transport.TLSInfo{
		CertFile: save("CERTIFICATE", cert.Certificate[0]),
		KeyFile:  save("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(cert.PrivateKey))),
	}
	cfg.ZapLoggerBuilder, cfg.BcryptCost, cfg.EnableGRPCGateway = embed.NewZapLoggerBuilder(zap.NewNop()), 4, false
	e := must(embed.StartEtcd(cfg))
	t.Cleanup(e.Close)
	<-e.Server.ReadyNotify()

	config := server.Config{
		Listen: "127.0.0.1:0", Etcd: []string{"https://" + e.Clients[0].Addr().String()}, EtcdTLS: &tls.Config{RootCAs: pool},
	}
	admin := must(store.Dial(ctx, store.Cluster{Endpoints: config.Etcd, TLS: config.EtcdTLS}))
	defer admin.Close()
	for _, user := range []string{"root", "distattrd"} {
		must(admin.UserAdd(ctx, user, user+"-password"))
		must(admin.RoleAdd(ctx, user))
		must(admin.UserGrantRole(ctx, user, user))
	}
	must(admin.RoleGrantPermission(ctx, "distattrd", "/distattr/",
		clientv3.GetPrefixRangeEnd("/distattr/"), clientv3.PermissionType(clientv3.PermReadWrite)))
	must(admin.AuthEnable(ctx))

	for password, want := range map[string]string{"": "user name is empty", "wrong": "authentication failed"} {
		bad := config
		if password != "" {
			bad.EtcdUser, bad.EtcdPassword = "distattrd", password
		}
		if _, err := server.Start(ctx, bad); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	config.EtcdUser, config.EtcdPassword = "distattrd", "distattrd-password"
	writer, watcher := dial(t, start(t, config).URL()), dial(t, start(t, config).URL())
	must(writer.Put(ctx, "held", 0, mul(), nil, nil))
	must(0, must(writer.Claim(ctx, "held", []int{0}, 0)).Report(ctx, client.Report{State: "waiting"}))
	for e, err := range watcher.Watch(ctx, "m", 0) {
		if must(e, err).Kind == "committed" {
			break
		}
		must(writer.Put(ctx, "m", 0, mul(), nil, nil))
	}
	wantEqual(t, "[_, x]", must(watcher.Tensor(ctx, "m", client.Active, "Y")).Sharding)
}
