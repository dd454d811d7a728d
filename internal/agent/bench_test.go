package agent_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/host"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// The weights are square matrices of 8-byte elements, 2 GiB in all.
const (
	relayTensors, relaySide = 16, 4096
	relayBytes              = relayTensors * relaySide * relaySide * 8
	byRows, byColumns       = "[x, _]", "[_, x]"
)

// BenchmarkRelayout changes the layout of two agents, each a process with one
// rank in host memory. Half of the bytes cross the network, a quarter each way.
// An iteration starts new agents, has workers write every element, and times:
//
//   - stream: one TCP connection that carries as many bytes, between two buffers whose pages exist.
//   - first: from the push of a cut by columns until both ranks are ready. No worker is attached.
//   - live: from the push of a cut by rows, with workers attached, until both have the new version.
//   - fresh: the stream again, into memory that has no pages yet, as a new version's has none.
//
// It reports medians. A ratio is a rate of all bytes re-laid, over that of the same iteration's stream.
func BenchmarkRelayout(b *testing.B) {
	if runtime.GOOS != "linux" {
		b.Skip("agents need Linux")
	}
	s := must(server.Start(b.Context(), server.Config{Listen: "127.0.0.1:0", DataDir: b.TempDir()}))
	defer func() { must(0, s.Shutdown(context.Background())) }()
	c := must(client.New(s.URL(), client.Options{}))
	defer c.Close()
	sent, received := slices.Repeat([]byte{1}, relayBytes), slices.Repeat([]byte{2}, relayBytes)

	figures := map[string][]float64{}
	for i := 0; b.Loop(); i++ {
		j := &relayJob{B: b, client: c, url: s.URL(), name: fmt.Sprint("m", i), sockets: b.TempDir()}
		times := j.measure(received, sent)
		b.Log(times)
		for name, took := range times {
			figures[name+"-GB/s"] = append(figures[name+"-GB/s"], relayBytes/took.Seconds()/1e9)
			if name != "stream" {
				figures[name+"/stream"] = append(figures[name+"/stream"], times["stream"].Seconds()/took.Seconds())
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}

func timeStream(received, sent []byte) time.Duration {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	sender := must(net.Dial("tcp", listener.Addr().String()))
	defer sender.Close()
	receiver := must(listener.Accept())
	defer receiver.Close()
	start := time.Now()
	go func() { must(sender.Write(sent)) }()
	must(io.ReadFull(receiver, received))
	return time.Since(start)
}

// A relayJob is one program, with an agent for each of its two ranks.
type relayJob struct {
	*testing.B
	client             *client.Client
	url, name, sockets string
	// metrics has each agent's address.
	metrics []string
}

func (j *relayJob) measure(received, sent []byte) map[string]time.Duration {
	j.push(byRows)
	for rank := range 2 {
		defer j.startAgent(rank)()
	}
	j.awaitReady()
	workers := j.attach(1)
	j.visit(workers, func(row, want []byte) { copy(row, want) })
	j.detach(workers)
	times := map[string]time.Duration{"stream": timeStream(received, sent)}

	start := time.Now()
	j.push(byColumns)
	j.awaitReady()
	times["first"] = time.Since(start)
	// The counters show that the copy was over by then, and not left to the first attach.
	j.checkCounters(1)
	workers = j.attach(2)
	defer j.detach(workers)
	j.checkContents(workers)

	start = time.Now()
	j.push(byRows)
	workers = j.attach(3)
	times["live"] = time.Since(start)
	defer j.detach(workers)
	j.checkCounters(2)
	j.checkContents(workers)

	fresh := must(syscall.Mmap(-1, 0, relayBytes, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	times["fresh"] = timeStream(fresh, sent)
	must(0, syscall.Munmap(fresh))
	return times
}

func (j *relayJob) push(sharding string) {
	var tensors []string
	for i := range relayTensors {
		tensors = append(tensors, fmt.Sprintf(`w%d: "parameter int64[%d,%[2]d]"`, i, relaySide))
	}
	text := fmt.Sprintf(`{mesh: x=2, shard: {"*": %s}, tensors: {%s}}`, sharding, strings.Join(tensors, ", "))
	must(j.client.Push(j.Context(), j.name, client.Any, nil, must(plan.ParseSpec([]byte(text))), nil))
}

func (j *relayJob) startAgent(rank int) (stop func()) {
	free := must(net.Listen("tcp", "127.0.0.1:0"))
	must(0, free.Close())
	j.metrics = append(j.metrics, free.Addr().String())
	cmd := exec.CommandContext(j.Context(), must(os.Executable()), "agent", j.name, "--server", j.url,
		"--ranks", strconv.Itoa(rank), "--device", "host", "--socket-dir", j.sockets,
		"--peer-listen", "127.0.0.1:0", "--metrics-listen", free.Addr().String())
	cmd.Env = append(os.Environ(), "DISTATTR_TEST_COMMAND=1")
	must(0, cmd.Start())
	return func() {
		must(0, cmd.Process.Signal(syscall.SIGTERM))
		must(0, cmd.Wait())
	}
}

func (j *relayJob) awaitReady() {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		status := must(j.client.Service().GetStatus(j.Context(), &pb.GetStatusRequest{Name: j.name}))
		if status.Ready == status.Ranks {
			return
		}
		if time.Now().After(deadline) {
			j.Fatalf("never ready: %v", status)
		}
	}
}

func (j *relayJob) attach(version int64) []*client.Attachment {
	ctx, cancel := context.WithTimeout(j.Context(), time.Minute)
	defer cancel()
	workers := make([]*client.Attachment, 2)
	var group errgroup.Group
	for rank := range workers {
		group.Go(func() (err error) {
			workers[rank], err = client.Attach(ctx, j.name, rank, &client.AttachOptions{Version: version, SocketDir: j.sockets})
			return err
		})
	}
	must(0, group.Wait())
	return workers
}

func (j *relayJob) detach(workers []*client.Attachment) {
	for _, w := range workers {
		must(0, w.Close())
	}
}

// visit calls each for every row that the workers hold. In want, no two elements of the model are equal.
func (j *relayJob) visit(workers []*client.Attachment, each func(row, want []byte)) {
	dev := must(host.Open(0, 1))
	defer dev.Close()
	manager := must(gpu.NewManager(dev, nil))
	defer manager.Close()
	for _, w := range workers {
		region := must(manager.Import(w.Variables))
		memory := must(host.Bytes(dev, region.Addr(), region.Size()))
		for _, t := range w.View.Tensors {
			number := int64(must(strconv.Atoi(t.Name[1:])))
			rows, columns, rest := t.Dims[0].Ranges[0], t.Dims[1].Ranges[0], memory[t.Offset:]
			want := make([]byte, 8*(columns.Stop-columns.Start))
			for row := rows.Start; row < rows.Stop; row++ {
				first := 1 + (number*relaySide+row)*relaySide + columns.Start
				for i := range len(want) / 8 {
					binary.LittleEndian.PutUint64(want[8*i:], uint64(first)+uint64(i))
				}
				each(rest[:len(want)], want)
				rest = rest[len(want):]
			}
		}
	}
}

func (j *relayJob) checkContents(workers []*client.Attachment) {
	right := 0
	j.visit(workers, func(row, want []byte) {
		if bytes.Equal(row, want) {
			right += len(row)
		}
	})
	if right != relayBytes {
		j.Fatalf("only %d of %d bytes are right", right, relayBytes)
	}
}

// checkCounters holds each agent to the lower bound: it receives its half of the
// weights, and sends the quarter that the other lacks. Every element is right,
// so with no byte to spare none has come twice.
func (j *relayJob) checkCounters(changes float64) {
	for rank, address := range j.metrics {
		answer := must(http.Get("http://" + address + "/metrics"))
		text := must(io.ReadAll(answer.Body))
		must(0, answer.Body.Close())
		for name, bound := range map[string]float64{"copied": relayBytes / 2, "sent": relayBytes / 4} {
			line := regexp.MustCompile(`\ndistattr_agent_` + name + `_bytes_total (\S+)`).FindSubmatch(text)
			got := must(strconv.ParseFloat(string(line[1]), 64))
			if got != changes*bound {
				j.Fatalf("rank %d has %s %.0f bytes, want %.0f", rank, name, got, changes*bound)
			}
		}
	}
}
