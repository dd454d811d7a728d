package server_test

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"net/url"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/server/v3/embed"

	"github.com/distattr/distattrd/server"
)

// A child is what this test binary runs when it is started as a process of a
// test: a server, or if Member is set an etcd member.
type child struct {
	Listen, Dir string
	Etcd        []string

	Member, PeerListen, PeerURL, Cluster string
}

const childVariable = "DISTATTR_TEST_CHILD"

func init() {
	if text := os.Getenv(childVariable); text != "" {
		instead = func() { runChild(text) }
	}
}

func runChild(text string) {
	var c child
	must(0, json.Unmarshal([]byte(text), &c))
	if c.Member == "" {
		s := must(server.Start(context.Background(), server.Config{
			Listen: c.Listen, DataDir: c.Dir, Etcd: c.Etcd, Log: slog.New(slog.NewTextHandler(os.Stderr, nil)),
		}))
		panic(<-s.Failed())
	}
	at := func(host string) []url.URL { return []url.URL{{Scheme: "http", Host: host}} }
	cfg := embed.NewConfig()
	cfg.Name, cfg.Dir, cfg.InitialCluster, cfg.LogLevel = c.Member, c.Dir, c.Cluster, "error"
	cfg.ListenClientUrls, cfg.AdvertiseClientUrls = at(c.Listen), at(c.Listen)
	cfg.ListenPeerUrls, cfg.AdvertisePeerUrls = at(c.PeerListen), at(c.PeerURL)
	cfg.AutoCompactionMode, cfg.AutoCompactionRetention = "periodic", "10s"
	cfg.SnapshotCount, cfg.SnapshotCatchUpEntries = 1000, 1000
	panic(<-must(embed.StartEtcd(cfg)).Err())
}

type process struct {
	child
	log *os.File
	cmd *exec.Cmd
	// cut stalls the traffic on every link of the process.
	cut atomic.Bool
}

// launch starts the process, and kills it when the test ends.
func (p *process) launch(t testing.TB) *process {
	p.log = must(os.CreateTemp(t.TempDir(), "log"))
	p.start()
	t.Cleanup(func() {
		p.kill()
		log := must(os.ReadFile(p.log.Name()))
		for _, bad := range []string{"panic: ", "DATA RACE"} {
			if i := bytes.Index(log, []byte(bad)); i >= 0 {
				t.Errorf("process at %s: %.3000s", p.Listen, log[i:])
			}
		}
		p.log.Close()
	})
	return p
}

func (p *process) start() {
	p.cmd = exec.Command(must(os.Executable()))
	p.cmd.Env = append(os.Environ(), childVariable+"="+string(must(json.Marshal(p.child))))
	p.cmd.Stderr = p.log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(0, p.cmd.Start())
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // It may be dead already.
	_ = p.cmd.Wait()
}

func (p *process) url() string { return "http://" + p.Listen }

func (p *process) awaitListening(t testing.TB) {
	eventually(t, p.Listen+" listens", func() bool {
		conn, err := net.Dial("tcp", p.Listen)
		if err == nil {
			conn.Close()
		}
		return err == nil
	})
	eventually(t, p.Listen+" is ready", func() bool {
		status, _ := fetch(p.url()+"/readyz", "")
		return status == 200
	})
}

// link forwards connections to target, and returns its own address. While to,
// or the process that from finds in the first bytes, is cut off, bytes are held
// back, to arrive late as they do after a real partition.
func link(t testing.TB, target string, to *process, from func(first []byte) *process) string {
	listener := must(net.Listen("tcp", freeAddr()))
	t.Cleanup(func() { listener.Close() })
	serve := func(in net.Conn) {
		defer in.Close()
		first := make([]byte, 4096)
		n, err := in.Read(first)
		if err != nil {
			return
		}
		out, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer out.Close()
		source := from(first[:n])
		pump := func(dst net.Conn, src io.Reader) {
			defer dst.Close()
			for buf := make([]byte, 64<<10); ; {
				n, err := src.Read(buf)
				for (to.cut.Load() || source != nil && source.cut.Load()) && t.Context().Err() == nil {
					time.Sleep(10 * time.Millisecond)
				}
				if _, lost := dst.Write(buf[:n]); err != nil || lost != nil {
					return
				}
			}
		}
		var wg sync.WaitGroup
		wg.Go(func() { pump(out, io.MultiReader(bytes.NewReader(first[:n]), in)) })
		pump(in, out)
		wg.Wait()
	}
	go func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			go serve(in)
		}
	}()
	return listener.Addr().String()
}
