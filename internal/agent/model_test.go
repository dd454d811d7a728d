package agent_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

var (
	modelSeeds = flag.Int("seeds", 4, "how many seeds TestModel runs")
	modelSteps = flag.Int("steps", 40, "how many steps each has")
)

// TestModel drives three agent processes at random, beside a model that is only
// a map of whole tensors. On odd seeds they cannot read each other, so they must
// often refuse.
func TestModel(t *testing.T) {
	for seed := range *modelSeeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			m := &model{node: newNode(t, "host"), r: rand.New(rand.NewPCG(uint64(seed), 11)), peers: seed%2 == 0}
			defer func() {
				if t.Failed() {
					t.Logf("the steps were:\n%s", strings.Join(m.steps, "\n"))
				}
			}()
			m.begin()
			actions := []func(){
				m.push, m.push, m.pushAgain, m.rollBack, m.write, m.write, m.write,
				m.detach, m.replaceCheckpoint, m.reload, m.restore, m.kill, m.saveAndMerge,
			}
			for range *modelSteps {
				actions[m.r.IntN(len(actions))]()
				m.check()
			}
		})
	}
}

// A state has each of the checkpoint's tensors, whole.
type state map[string][]int64

var shapes = map[string][]int64{"a": {4, 6}, "b": {6, 4}, "c": {5}, "gate": {3, 2}, "up": {3, 2}}

// A layout is a plan file. Its tensors are a, b, c, and gate and up as one.
type layout struct {
	mesh, a, b, c, fused string
	upFirst              bool
}

func (l layout) String() string {
	order := map[bool]string{false: "gate, up", true: "up, gate"}[l.upFirst]
	return fmt.Sprintf(`{mesh: "%s", shard: {a: %s, b: %s, c: %s, fused: %s}, sources: {fused: {concat: [%s]}},
tensors: {a: "parameter int32[4,6]", b: "parameter int32[6,4]", c: "parameter int32[5]", fused: "parameter int32[6,2]"}}`,
		l.mesh, l.a, l.b, l.c, l.fused, order)
}

// whole returns one of the plan's tensors.
func (l layout) whole(s state, name string) []int64 {
	switch {
	case name != "fused":
		return s[name]
	case l.upFirst:
		return slices.Concat(s["up"], s["gate"])
	}
	return slices.Concat(s["gate"], s["up"])
}

// shard returns the bytes that a rank must have of a tensor.
func (l layout) shard(s state, t *pb.TensorView) []byte {
	indexes := []int64{0}
	for dim, size := range t.Shape {
		var longer []int64
		for _, index := range indexes {
			for _, r := range t.Dims[dim].Ranges {
				for i := r.Start; i < r.Stop; i++ {
					longer = append(longer, index*size+i)
				}
			}
		}
		indexes = longer
	}
	var values []int64
	for _, index := range indexes {
		values = append(values, l.whole(s, t.Name)[index])
	}
	return weightstest.Int32s(values)
}

// A crew has a worker on each rank. Its weights are the model's own map for as long as it must see all writes.
type crew struct {
	workers []*worker
	layout  layout
	weights state
}

func (c *crew) close() {
	for _, w := range c.workers {
		w.close()
	}
}

type model struct {
	*node
	r     *rand.Rand
	peers bool
	steps []string

	processes [3]*exec.Cmd
	// file is what the checkpoint holds, origin what it held when it was loaded, and weights what a new worker must get.
	file, origin, weights state
	versions              map[int64]layout
	running               int64
	// crews has those that stay attached. The last writes, if writes is set.
	crews  []*crew
	writes bool
}

var agentRanks = [3]string{"0-1", "2", "3"}

func (m *model) note(format string, args ...any) {
	m.steps = append(m.steps, fmt.Sprintf(format, args...))
}

func (m *model) begin() {
	m.replaceCheckpoint()
	m.origin, m.weights = m.file, maps.Clone(m.file)
	l := m.randomLayout()
	m.running = m.pushSpec(l.String())
	m.versions = map[int64]layout{m.running: l}
	for i := range m.processes {
		m.spawn(i)
	}
	m.ready()
}

func (m *model) spawn(i int) {
	args := []string{"agent", "m", "--ranks", agentRanks[i], "--device", "host", "--weights", m.Weights,
		"--socket-dir", m.SocketDir, "--save-dir", m.SaveDir}
	if m.peers {
		args = append(args, "--peer-listen", "127.0.0.1:0")
	}
	cmd := m.command(args...)
	cmd.Stderr = os.Stderr
	must(0, cmd.Start())
	m.Cleanup(func() { end(cmd) })
	m.processes[i] = cmd
}

func end(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

func (m *model) randomValues(name string) []int64 {
	values := make([]int64, len(weightstest.Counting(name, 0, shapes[name]...).Data)/4)
	for i := range values {
		values[i] = 1 + m.r.Int64N(1<<30)
	}
	return values
}

func (m *model) randomLayout() layout {
	pick := func(texts ...string) string { return texts[m.r.IntN(len(texts))] }
	l := layout{mesh: pick("x=4", "x=2,y=2"), c: pick("[x]", "[_]"), upFirst: m.r.IntN(3) == 0}
	cuts := []string{"[x, _]", "[_, x]", "[_, _]"}
	if l.mesh != "x=4" {
		cuts = append(cuts, "[y, _]", "[_, y]", "[y, x]")
	}
	l.a, l.b, l.fused = pick(cuts...), pick(cuts...), pick(cuts...)
	return l
}

func (m *model) replaceCheckpoint() {
	m.note("replace the checkpoint")
	m.file = state{}
	var tensors []weightstest.Tensor
	for _, name := range slices.Sorted(maps.Keys(shapes)) {
		m.file[name] = m.randomValues(name)
		tensors = append(tensors, weightstest.Tensor{Name: name, DType: "I32", Shape: shapes[name], Data: weightstest.Int32s(m.file[name])})
	}
	weightstest.Write(m.T, m.Weights+".new", tensors...)
	must(0, os.Rename(m.Weights+".new", m.Weights))
}

// pristine reports whether the checkpoint can stand in for every rank.
func (m *model) pristine() bool {
	return maps.EqualFunc(m.weights, m.origin, slices.Equal) && maps.EqualFunc(m.file, m.origin, slices.Equal)
}

// attachAll returns a crew of a version, or why the agents refuse that.
func (m *model) attachAll(version int64) (*crew, string) {
	c := &crew{layout: m.versions[version], weights: m.weights}
	for rank := 0; rank < 4; {
		brief, cancel := context.WithTimeout(m.ctx, 300*time.Millisecond)
		a, err := client.Attach(brief, "m", rank, &client.AttachOptions{Version: version, SocketDir: m.SocketDir})
		cancel()
		if err == nil {
			c.workers = append(c.workers, m.mapped(a))
			rank++
		} else if reason := failure(m.status()); reason != "" {
			c.close()
			return nil, reason
		} else if m.ctx.Err() != nil {
			m.Fatal(err)
		}
	}
	return c, ""
}

// attachRunning returns a crew of the version that must be on offer, whatever has become of later ones.
func (m *model) attachRunning() *crew {
	c := &crew{layout: m.versions[m.running], weights: m.weights}
	for rank := range 4 {
		c.workers = append(c.workers, m.attachRank(rank, client.AttachOptions{Version: m.running}))
	}
	return c
}

// check compares every attachment with the model: the old ones, and a new one of each rank.
func (m *model) check() {
	fresh := m.attachRunning()
	defer fresh.close()
	for i, c := range append(slices.Clone(m.crews), fresh) {
		for rank, w := range c.workers {
			if w.Weights.Id != c.workers[0].Weights.Id {
				m.Fatalf("crew %d: ranks 0 and %d have different weights: %v and %v", i, rank, c.workers[0].Weights, w.Weights)
			}
			for _, t := range w.View.Tensors {
				got, want := make([]byte, t.Bytes), c.layout.shard(c.weights, t)
				must(0, w.manager.Read(got, w.addr(t.Name)))
				if !bytes.Equal(got, want) {
					m.Fatalf("crew %d of %d, version %d, rank %d: %s is\n%v, want\n%v", i, len(m.crews), w.Version, rank, t.Name, got, want)
				}
			}
		}
	}
}

// write changes one tensor on every rank, through a crew that then stays attached.
func (m *model) write() {
	if !m.writes {
		m.crews, m.writes = append(m.crews, m.attachRunning()), true
	}
	name := slices.Sorted(maps.Keys(shapes))[m.r.IntN(len(shapes))]
	m.note("write %s", name)
	m.weights[name] = m.randomValues(name)
	c := m.crews[len(m.crews)-1]
	for _, w := range c.workers {
		must(0, w.Updating(func() error {
			for _, t := range w.View.Tensors {
				must(0, w.manager.Write(w.addr(t.Name), c.layout.shard(m.weights, t)))
			}
			return nil
		}))
		if w.Superseded() {
			m.Fatalf("rank %d is told that its memory is superseded", w.View.Rank)
		}
	}
}

func (m *model) detach() {
	m.note("detach")
	for _, c := range m.crews {
		c.close()
	}
	m.crews, m.writes = nil, false
}

// supersede leaves the attached crews with what they have.
func (m *model) supersede(weights state) { m.weights, m.writes = maps.Clone(weights), false }

func (m *model) push() {
	l := m.randomLayout()
	version := m.pushSpec(l.String())
	m.note("push %d: %+v", version, []any{l.mesh, l.a, l.b, l.c, l.fused, l.upFirst})
	m.versions[version] = l
	m.follow(version)
}

func (m *model) pushAgain() {
	version := m.pushSpec(m.versions[m.running].String())
	m.note("push %d, the same", version)
	m.versions[version] = m.versions[m.running]
	m.follow(version)
}

func (m *model) rollBack() {
	version := slices.Sorted(maps.Keys(m.versions))[m.r.IntN(len(m.versions))]
	m.note("activate %d", version)
	must(0, m.Client.Activate(m.ctx, "m", version))
	m.follow(version)
}

// follow takes the job to the version that has just become active, or back if that is refused.
func (m *model) follow(version int64) {
	m.eventually("settled", func(s *pb.GetStatusResponse) bool { return allReady(s) || failure(s) != "" })
	if m.writes && m.r.IntN(2) == 0 {
		m.write() // No worker has attached to the new version yet, so this must be in it.
		if m.r.IntN(2) == 0 {
			m.detach()
		}
	}
	moves := m.versions[version] != m.versions[m.running]
	c, refusal := m.attachAll(version)
	if refusal == "" {
		c.close()
		m.running = version
		if moves {
			m.supersede(m.weights)
		}
		return
	}
	m.note("refused: %s", refusal)
	if m.peers || m.pristine() || !moves {
		m.Fatalf("version %d was refused for no reason: %s", version, refusal)
	}
	m.check()
	must(0, m.Client.Activate(m.ctx, "m", m.running))
	m.ready()
}

func (m *model) reload() {
	m.note("reload")
	must(m.Client.Reload(m.ctx, "m"))
	m.origin = m.file
	m.supersede(m.file)
}

// restore puts another program under the name, whose only version has the running one's number.
func (m *model) restore() {
	l := m.randomLayout()
	m.note("restore %+v", []any{l.mesh, l.a, l.b, l.c, l.fused, l.upFirst})
	other := newNode(m.T, "host")
	for range m.running {
		other.pushSpec(l.String())
	}
	backup := filepath.Join(m.TempDir(), "backup")
	other.run("backup", backup)
	other.stopServer()
	must(0, m.Client.Delete(m.ctx, "m", true))
	m.run("restore", backup)
	m.versions, m.origin = map[int64]layout{m.running: l}, m.file
	m.supersede(m.file)
	m.ready()
}

// kill ends an agent with no warning, and starts another in its place.
func (m *model) kill() {
	i := m.r.IntN(len(m.processes))
	m.note("kill the agent of ranks %s", agentRanks[i])
	end(m.processes[i])
	m.spawn(i)
	successor := fmt.Sprintf("%d-", m.processes[i].Process.Pid)
	m.eventually("settled", func(s *pb.GetStatusResponse) bool {
		started := slices.ContainsFunc(s.Agents, func(a *pb.Agent) bool { return strings.HasPrefix(a.Id, successor) })
		return started && (allReady(s) || failure(s) != "")
	})
	if m.writes && m.r.IntN(2) == 0 {
		m.write() // Workers outlive their agent, so some ranks get this in memory that is no longer the job's.
	}
	m.detach()
	c, refusal := m.attachAll(m.running)
	if refusal == "" {
		c.close()
		return
	}
	m.note("refused: %s", refusal)
	// What is not cut along x has a replica in another agent.
	l := m.versions[m.running]
	replicated := !strings.Contains(l.a+l.b+l.c+l.fused, "x")
	if m.pristine() || m.peers && replicated {
		m.Fatalf("the new agent was refused for no reason: %s", refusal)
	}
	m.reload()
}

func (m *model) saveAndMerge() {
	label := fmt.Sprint("step-", len(m.steps))
	m.note("save %s", label)
	must(m.Client.Save(m.ctx, "m", label))
	merged := filepath.Join(m.SaveDir, label+".safetensors")
	m.run("merge", filepath.Join(m.SaveDir, label), merged)
	data, tensors := must(os.ReadFile(merged)), must(safetensors.Open(merged))
	for _, t := range tensors {
		if !bytes.Equal(data[t.Offset:][:t.Size], weightstest.Int32s(m.versions[m.running].whole(m.weights, t.Name))) {
			m.Fatalf("the save has another %s", t.Name)
		}
	}
	if len(tensors) != 4 {
		m.Fatalf("the save has %d tensors", len(tensors))
	}
}
