package client

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/server"
)

func TestAddresses(t *testing.T) {
	for text, want := range map[string]string{
		"localhost:7420":                  "http://localhost:7420",
		" http://a:1/ , https://b/prefix": "http://a:1 https://b/prefix",
		"[::1]:7420":                      "http://[::1]:7420",
		"":                                "want http://HOST:PORT",
		"a:1,":                            "want http://HOST:PORT",
		"ftp://a":                         "want http://HOST:PORT",
		"http://me:secret@a":              `"http://me:xxxxx@a"`,
	} {
		c, err := New(text, Options{})
		if err == nil && strings.Join(c.failover.addresses, " ") != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, %v; want %q", text, c, err, want)
		}
	}
	if _, err := New("a:1", Options{Token: "secret\r\nX: y"}); err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("a token with a line break: %v", err)
	}
}

// Every other answer is lost after the server has done the work.
func TestLostAnswersApplyOnce(t *testing.T) {
	s, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", DataDir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Shutdown(t.Context()) //nolint:errcheck // Nothing is in flight.
	target, _ := url.Parse(s.URL())
	proxy := httputil.NewSingleHostReverseProxy(target)
	var calls atomic.Int64
	lossy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if calls.Add(1)%2 == 0 {
			proxy.ServeHTTP(w, r)
			return
		}
		answer := httptest.NewRecorder()
		proxy.ServeHTTP(answer, r)
		w.Header().Set("Content-Type", answer.Header().Get("Content-Type"))
		_, _ = io.CopyN(w, answer.Body, 3)
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	}))
	lossy.Config.Protocols = new(http.Protocols)
	lossy.Config.Protocols.SetUnencryptedHTTP2(true)
	lossy.Start()
	defer lossy.Close()

	c, _ := New(lossy.URL, Options{})
	defer c.Close()
	spec := &plan.Spec{Mesh: "tp=2", Tensors: []*plan.DeclaredTensor{{Name: "w", Type: "float32[4]"}}}
	if res, err := c.Put(t.Context(), "m", Any, nil, spec, nil); err != nil || res.Version != 1 {
		t.Fatal(res, err)
	}
	if res, err := c.Update(t.Context(), "m", 1, []*plan.Edit{Shard("w", "[tp]")}, nil); err != nil || res.Version != 2 {
		t.Fatal(res, err)
	}
	if _, version, err := c.Plan(t.Context(), "m", Latest); err != nil || version != 2 {
		t.Fatal(version, err)
	}
	if err := c.Delete(t.Context(), "m", false); err != nil || calls.Load() != 8 {
		t.Fatal(calls.Load(), err)
	}
}

func TestNoServer(t *testing.T) {
	gone := httptest.NewServer(nil)
	gone.Close()
	c, _ := New(gone.URL, Options{Patience: 1})
	if _, err := c.Head(t.Context(), "m"); !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), gone.URL) {
		t.Error(err)
	}
	for _, err := range c.Watch(t.Context(), "m", Latest) {
		if !errors.Is(err, ErrUnavailable) {
			t.Error(err)
		}
	}
}

func TestLinksNoEtcdAndNoC(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps",
		"-f", "{{if not .Standard}}{{.ImportPath}} {{len .CgoFiles}}{{end}}", ".", "../plan").Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(out)) {
		if strings.Contains(line, "etcd") || strings.Contains(line, "grpc") || !strings.HasSuffix(line, " 0\n") {
			t.Errorf("a planner would link %s", line)
		}
	}
}
