package cli

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// A served is a `distattrd serve` that runs until its test ends.
type served struct {
	t            *testing.T
	URL, Etcdctl string
}

func startServe(t *testing.T, flags ...string) served {
	ctx, cancel := context.WithCancel(t.Context())
	out, w := io.Pipe()
	status := make(chan int, 1)
	go func() {
		defer w.Close()
		args := []string{"serve", "--json", "--log-level=error", "--listen=127.0.0.1:0", "--data-dir", t.TempDir()}
		status <- Run(ctx, append(args, flags...), w, t.Output())
	}()
	s := served{t: t}
	if line, err := bufio.NewReader(out).ReadBytes('\n'); err != nil || json.Unmarshal(line, &s) != nil {
		t.Fatalf("serve printed %q: %v", line, err)
	}
	t.Cleanup(func() {
		cancel()
		if <-status != 0 {
			t.Error("serve did not exit 0")
		}
	})
	return s
}

// expect runs a command line, and checks its status and that its output has
// each of the texts, taking any run of spaces as one.
func (s served) expect(line string, status int, texts ...string) string {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), 2*time.Minute)
	defer cancel()
	var out strings.Builder
	got := Run(ctx, append(strings.Fields(line), "--server", s.URL), &out, &out)
	for _, text := range append(texts, "") {
		if got != status || !strings.Contains(strings.Join(strings.Fields(out.String()), " "), text) {
			s.t.Fatalf("distattrd %s: status %d, want %d and %q in:\n%s", line, got, status, text, out.String())
		}
	}
	return out.String()
}

func saveServeFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

const pushTiny = "push tiny ../../testdata/tiny-llama.onnx.gz --spec ../../testdata/tiny-llama.yaml"

func TestServerCommands(t *testing.T) {
	s := startServe(t, "--etcd-listen=127.0.0.1:0")
	s.expect("ls", 0, "no programs")
	s.expect(pushTiny+" -m first\x1b[31m", 0, "tiny version 1", "mesh dp=2,tp=2")
	s.expect(pushTiny+" --if-version 0", 1, "exists already, at version 1")
	s.expect("push tiny --spec ../../testdata/tiny-llama.yaml --mesh dp=1,tp=2 --inactive --json", 0, `"version":"2"`)
	s.expect("push big --spec "+saveServeFile(t, "mesh: tp=2\nmemory: 1KiB\ntensors: {w: 'float32[1024]'}"),
		3, "fits: no", "nothing was stored")
	s.expect("push tiny", 2, "give a MODEL")
	s.expect("get big", 1, `no program "big"`)
	s.expect("ls", 0, "tiny 1 2 dp=2,tp=2")
	s.expect("history tiny", 0, "1 active", `first\x1b[31m`)
	s.expect("get tiny --rank 1 --json", 0, `"version":"1"`, `"name":"lm_head.weight","sharding":"[tp, _]","localShape":["128","64"]`)
	s.expect("get tiny --version latest --rank 3", 1, "rank 3 not found")
	s.expect("get tiny --version 0", 2, "active or latest")
	s.expect("activate tiny latest", 0, "version 2 is active")
	s.expect("watch tiny --after 0 --count 2", 0, "version 1 committed", "version 2 committed")

	c, _ := client.New(s.URL, client.Options{})
	defer c.Close()
	report := func(rank int) {
		claim, err := c.Claim(t.Context(), "tiny", []int{rank}, time.Hour)
		ready := client.Report{Version: 2, State: "ready", Ranks: []client.RankReport{{Rank: rank, Device: "host", Bytes: 2048}}}
		if err != nil || claim.Report(t.Context(), ready) != nil {
			t.Fatal(err)
		}
	}
	report(0)
	s.expect("status tiny --wait --timeout 1ms", 1, "1 of 2 ranks ready; missing 1")
	report(1)
	s.expect("status tiny --wait", 0, "2 of 2 ranks ready", "ready 2 host 2 KiB")

	s.expect("push tiny --spec "+saveServeFile(t, s.expect("get tiny --version 1 --plan-file", 0)), 0, "tiny version 3", "mesh dp=2,tp=2")
	backup := filepath.Join(t.TempDir(), "backup")
	s.expect("backup "+backup, 0, "3 version(s) of 1 program(s)")
	s.expect("prune tiny --keep 1", 0, "dropped 1 version")
	s.expect("rm tiny", 1, "held by 2 agent(s)")
	s.expect("rm tiny --force", 0, "deleted tiny")
	whole, _ := os.ReadFile(backup)
	s.expect("restore "+saveServeFile(t, string(whole[:len(whole)-9])), 1, "not a whole distattrd backup")
	s.expect("ls", 0, "no programs")
	s.expect("restore "+backup, 0, "3 version(s)")
	s.expect("get tiny --version 1", 0, "tiny version 1")
}

func TestServeWithAnAccessFile(t *testing.T) {
	const token = "0123456789abcdef"
	s := startServe(t, "--access-file", saveServeFile(t, "\ufeff# who may call\r\n\r\nread viewer "+token+" # the viewer\r\n"))
	s.expect("ls", 1, "needs a bearer token")
	s.expect("ls --token-file "+saveServeFile(t, token+"\r\n"), 0, "no programs")
	t.Setenv("DISTATTR_TOKEN", token)
	s.expect(pushTiny, 1, `needs the write role, and "viewer" has read`)

	var out strings.Builder
	t.Setenv("DISTATTR_ACCESS_FILE", saveServeFile(t, token+" read viewer\n"))
	if Run(t.Context(), []string{"serve"}, &out, &out) != 1 ||
		!strings.Contains(out.String(), "line 1") || strings.Contains(out.String(), token) {
		t.Errorf("a line in the wrong order: %s", out.String())
	}
}

func TestOneNameTwiceInTheAccessFile(t *testing.T) {
	const before, after = "0123456789abcdef", "fedcba9876543210"
	s := startServe(t, "--access-file", saveServeFile(t, "read ci "+before+"\nread ci "+after+"\n"))
	s.expect("ls --token-file "+saveServeFile(t, before), 0)
	s.expect("ls --token-file "+saveServeFile(t, after), 0)

	for _, second := range []string{"write ci " + after, "write ci"} {
		var out strings.Builder
		file := saveServeFile(t, "# callers\nread ci "+before+"\n\n"+second)
		status := Run(t.Context(), []string{"serve", "--listen=127.0.0.1:0", "--data-dir", t.TempDir(), "--access-file", file}, &out, &out)
		if status != 1 ||
			!strings.Contains(out.String(), "line 2 gives a name the role read, and line 4 gives the same name the role write") {
			t.Errorf("status %d: %s", status, out.String())
		}
	}
}

// The runbook's etcdctl lines are taken from the page itself.
func TestRunbook(t *testing.T) {
	if _, err := exec.LookPath("etcdctl"); err != nil {
		t.Skip("etcdctl is not on PATH; make test builds it")
	}
	s := startServe(t, "--etcd-listen=127.0.0.1:0", "--etcd-quota=4MiB")
	shell := func(script string) string {
		t.Helper()
		cmd := exec.Command("sh", "-ec", script)
		cmd.Env = append(os.Environ(), "ETCDCTL_ENDPOINTS="+strings.Fields(s.Etcdctl)[2])
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v\n%s", script, err, out)
		}
		return string(out)
	}
	page, err := os.ReadFile("../../docs/operations.md")
	if err != nil {
		t.Fatal(err)
	}
	block := func(heading string) string {
		_, rest, _ := strings.Cut(string(page), "### "+heading+"\n")
		_, rest, _ = strings.Cut(rest, "```sh\n")
		script, _, found := strings.Cut(rest, "```")
		if !found {
			t.Fatalf("the page has no commands under %q", heading)
		}
		return script
	}
	s.expect(strings.Replace(pushTiny, "tiny", "llama", 1), 0)
	s.expect(pushTiny, 0)
	if out := shell(block("Look inside etcd")); !strings.Contains(out, `"latest":1`) ||
		!strings.Contains(out, `q_proj.weight","dtype":"float32","shape":[64,64],"sharding":"[tp, _]"`) {
		t.Errorf("the recipes print:\n%s", out)
	}

	for _, damage := range []string{"put /distattr/v1/heads/llama '{}'", "del /distattr/v1/heads/llama"} {
		shell("etcdctl " + damage)
		s.expect("get llama", 1, "distattrd repair llama")
		s.expect("get tiny", 0)
		s.expect("repair llama --active 1", 0, "version 1 is active")
		s.expect("get llama", 0, "llama version 1")
	}

	c, _ := client.New(s.URL, client.Options{})
	defer c.Close()
	noise := rand.NewChaCha8([32]byte{})
	for i := 0; err == nil && i < 100; i++ {
		p, data := &program.Program{}, make([]byte, 300<<10)
		_, _ = noise.Read(data)
		p.AddOp("table").Set("data", data)
		_, err = c.Put(t.Context(), "filler", client.Any, p, &plan.Spec{Mesh: "tp=2"}, nil)
	}
	if !strings.Contains(fmt.Sprint(err), "etcd is full") {
		t.Fatalf("filling the store ended with %v", err)
	}
	s.expect("get llama", 0)
	s.expect("prune filler --keep 1", 0)
	s.expect(pushTiny, 0, "tiny version 2")
	shell(block("A full store"))
	s.expect(pushTiny, 0, "tiny version 3")
}
