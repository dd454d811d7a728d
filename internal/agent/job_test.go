package agent_test

import (
	"context"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/agent"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// member returns the settings of one of several agents.
func (n *node) member(ranks ...int) agent.Config {
	c := n.Config
	c.Ranks, c.Devices, c.TTL, c.Events = ranks, ranks, 2*time.Second, func(client.Report) {}
	return c
}

// lending adds a listener for other agents.
func (n *node) lending(c agent.Config) agent.Config {
	c.Peers = must(net.Listen("tcp", "127.0.0.1:0"))
	c.PeerAddress = c.Peers.Addr().String()
	return c
}

// command returns distattrd, to be run against the node's server.
func (n *node) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(n.ctx, must(os.Executable()), args...)
	cmd.Env = append(os.Environ(), "DISTATTR_TEST_COMMAND=1", "DISTATTR_SERVER="+n.url, "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	return cmd
}

func (n *node) run(args ...string) string {
	n.Helper()
	out, err := n.command(args...).CombinedOutput()
	if err != nil {
		n.Fatalf("%v: %v\n%s", args, err, out)
	}
	return string(out)
}

func (n *node) status() *pb.GetStatusResponse {
	return must(n.Client.Service().GetStatus(n.ctx, &pb.GetStatusRequest{Name: "m"}))
}

// job returns the job's record, and the agents with their votes.
func (n *node) job() *pb.WaitJobResponse {
	return must(n.Client.WeightsService().WaitJob(n.ctx, &pb.WaitJobRequest{Name: "m", Agents: true}))
}

// eventually polls the status until done accepts it.
func (n *node) eventually(what string, done func(*pb.GetStatusResponse) bool) *pb.GetStatusResponse {
	n.Helper()
	for deadline := time.Now().Add(40 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		s := n.status()
		if done(s) {
			return s
		}
		if time.Now().After(deadline) {
			n.Fatalf("never %s: %v", what, s)
		}
	}
}

func allReady(s *pb.GetStatusResponse) bool { return s.Ready == s.Ranks }

// failure returns why some live agent has failed at the active version, or nothing.
func failure(s *pb.GetStatusResponse) string {
	for _, a := range s.Agents {
		if a.Live && a.Report.GetState() == "failed" && a.Report.Version == s.Version {
			return a.Report.Detail
		}
	}
	return ""
}

func (n *node) ready() { n.Helper(); n.eventually("ready", allReady) }

// refused waits for the active version to fail, for a reason that holds some text.
func (n *node) refused(reason string) {
	n.Helper()
	s := n.eventually("refused", func(s *pb.GetStatusResponse) bool { return failure(s) != "" })
	if !strings.Contains(failure(s), reason) {
		n.Fatalf("it was refused with %q, want %q", failure(s), reason)
	}
}

// offersNothing fails if a worker gets a rank within a moment.
func (n *node) offersNothing(rank int, opts client.AttachOptions) {
	n.Helper()
	brief, cancel := context.WithTimeout(n.ctx, 200*time.Millisecond)
	defer cancel()
	opts.SocketDir = n.SocketDir
	if a, err := client.Attach(brief, "m", rank, &opts); err == nil {
		n.Errorf("rank %d is on offer at version %d", rank, a.Version)
		must(0, a.Close())
	}
}

// anyAttached reports whether some agent has told the server of a worker.
func (n *node) anyAttached() bool {
	return slices.ContainsFunc(n.job().Agents, func(a *pb.Agent) bool { return a.Report.GetMember().GetAttached() })
}

// heardOfWorkers waits until the server knows of one. A save that comes sooner, while they update, is told to try again.
func (n *node) heardOfWorkers() {
	n.Helper()
	n.eventually("attached", func(*pb.GetStatusResponse) bool { return n.anyAttached() })
}
