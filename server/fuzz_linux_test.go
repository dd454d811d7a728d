package server_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// No request of up to smallRequest bytes on the wire may cost more than this.
const (
	smallRequest = 64 << 10
	mostMemory   = 256_000_000
	mostCPU      = 2 * time.Second
)

// mostCPUFor allows a search 16 times as much, since it has 16 times the steps.
func mostCPUFor(path string) time.Duration {
	if path == routeOf("Search") {
		return 16 * mostCPU
	}
	return mostCPU
}

// FuzzRequests sends a server the calls that a seed generates. Any plan file is
// used in place of the generated one, and any body goes to a method as it is.
func FuzzRequests(f *testing.F) {
	for seed := range uint64(150) {
		f.Add(seed, "", []byte(nil))
	}
	// This one trains sums of thousands of operands.
	f.Add(uint64(237), "", []byte(nil))
	for _, text := range hostilePlanFiles() {
		if len(text) <= smallRequest {
			f.Add(uint64(0), text, []byte(nil))
		}
	}
	for _, body := range []string{
		allToAll,
		`{"name": "m", "rank": 1}`,
		`{"from": {"mesh": {"axes": "x=4194304"}}}`,
		string(must(os.ReadFile("../examples/curl/mul.json"))),
	} {
		f.Add(uint64(0), "", []byte(body))
	}
	s := newMeasuredServer(f)
	f.Fuzz(func(t *testing.T, seed uint64, planFile string, body []byte) {
		// Every mutation, even of an argument that goes unused, gives other calls.
		mixed := seed ^ uint64(crc32.ChecksumIEEE(append([]byte(planFile), body...)))<<32
		c := &fuzzCase{measuredServer: s, T: t, generator: newGenerator(mixed), name: store.NewID()}
		defer c.call("DeleteProgram", &pb.DeleteProgramRequest{Name: c.name, Force: true})
		if len(body) > 0 && seed%4 == 0 {
			c.sendEverywhere(body)
			return
		}
		if seed%4 != 0 {
			planFile = ""
		}
		c.run(strings.ToValidUTF8(planFile, "?"))
	})
}

// A measuredServer is the command as users build it: the test binary would add
// the costs of the race detector and of coverage.
type measuredServer struct {
	binary, root, url string
	cmd               *exec.Cmd
	log               *os.File
	// idle is the memory that the process took before any request.
	idle int64
}

func newMeasuredServer(t testing.TB) *measuredServer {
	dir := t.TempDir()
	s := &measuredServer{binary: filepath.Join(dir, "distattrd"), root: newRoot(), log: must(os.Create(filepath.Join(dir, "log")))}
	if out, err := exec.Command("go", "build", "-o", s.binary, "../cmd/distattrd").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	t.Cleanup(func() {
		s.stop()
		s.log.Close()
	})
	return s
}

func (s *measuredServer) restart(t testing.TB) {
	s.stop()
	must(0, s.log.Truncate(0))
	must(s.log.Seek(0, io.SeekStart))
	p := &process{child: child{Listen: freeAddr()}}
	s.url = p.url()
	s.cmd = exec.Command(s.binary, "serve", "--listen", p.Listen, "--etcd", etcd.Endpoint, "--root", s.root, "--log-level", "error")
	s.cmd.Stderr, s.cmd.SysProcAttr = s.log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(0, s.cmd.Start())
	p.awaitListening(t)
	s.idle = s.peakMemory()
}

func (s *measuredServer) stop() {
	if s.cmd != nil {
		_ = s.cmd.Process.Kill() // It may be dead already.
		_ = s.cmd.Wait()
		s.cmd = nil
	}
}

// peakMemory returns the most that has been resident, or 0 if the process has died.
func (s *measuredServer) peakMemory() int64 {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", s.cmd.Process.Pid)))), "VmHWM:")
	var kilobytes int64
	_, _ = fmt.Sscan(rest, &kilobytes)
	return kilobytes << 10
}

func (s *measuredServer) cpu() time.Duration {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", s.cmd.Process.Pid)))), ") ")
	fields := strings.Fields(rest)
	return time.Duration(must(strconv.Atoi(fields[11]))+must(strconv.Atoi(fields[12]))) * 10 * time.Millisecond
}

// A measured call is the start of an answer, and what it cost.
type measured struct {
	status int
	answer string
	cpu    time.Duration
	memory int64
}

// measure makes one request, and hangs up if it has not ended when it has cost too much.
func (s *measuredServer) measure(t testing.TB, path string, body []byte, headers ...string) measured {
	// A process's peak never falls, so one that has grown cannot measure another call.
	if s.cmd == nil || s.peakMemory() > s.idle+mostMemory/8 {
		s.restart(t)
	}
	ctx, hangUp := context.WithCancel(context.Background())
	defer hangUp()
	req := must(http.NewRequestWithContext(ctx, http.MethodPost, s.url+path, bytes.NewReader(body)))
	if body == nil {
		req.Method = http.MethodGet
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	var m measured
	before, done := s.cpu(), make(chan error, 1)
	go func() {
		res, err := http.DefaultTransport.RoundTrip(req)
		if err == nil {
			defer res.Body.Close()
			start, _ := io.ReadAll(io.LimitReader(res.Body, 600))
			m.status, m.answer = res.StatusCode, string(start)
			_, err = io.Copy(io.Discard, res.Body)
		}
		done <- err
	}()
	for ended := false; !ended; {
		select {
		case err := <-done:
			ended = true
			if err != nil {
				m.status, m.answer = 0, err.Error()
			}
		case <-time.After(20 * time.Millisecond):
		}
		m.cpu, m.memory = s.cpu()-before, s.peakMemory()-s.idle
		if m.cpu > 2*mostCPUFor(path) || m.memory > 2*mostMemory {
			hangUp()
		}
	}
	return m
}

func TestRanksOfALargeCheckpointMayAllAskAtOnce(t *testing.T) {
	t.Parallel()
	s := newMeasuredServer(t)
	s.restart(t)
	c := dial(t, s.url)
	checkpoint := &program.Program{}
	for i := range 20_000 {
		checkpoint.AddVar(fmt.Sprintf("experts.%d.weight", i), program.Parameter, program.BFloat16, 64, 64)
	}
	must(c.Push(t.Context(), "m", 0, checkpoint, &pb.Spec{Mesh: "dp=200"}, nil))
	var ranks sync.WaitGroup
	for rank := range int32(200) {
		ranks.Go(func() {
			body := must(proto.Marshal(&pb.GetRankRequest{Name: "m", Version: 1, Rank: rank}))
			res := must(http.Post(s.url+routeOf("GetRank"), "application/proto", bytes.NewReader(body)))
			defer res.Body.Close()
			if _, err := io.Copy(io.Discard, res.Body); err != nil || res.StatusCode != http.StatusOK {
				t.Errorf("rank %d: %s, %v", rank, res.Status, err)
			}
		})
	}
	ranks.Wait()
	// A list takes about 5 MB, and one is made for each core at a time.
	if memory := s.peakMemory() - s.idle; memory > mostMemory+int64(runtime.GOMAXPROCS(0))*20e6 {
		t.Errorf("the server took %d MB", memory/1e6)
	}
}

type fuzzCase struct {
	*measuredServer
	*testing.T
	*generator
	name string
}

// send reports whether the request was small enough to send, and succeeded.
func (c *fuzzCase) send(path string, body []byte, headers ...string) bool {
	if len(body) > smallRequest {
		return false
	}
	m := c.measure(c.T, path, body, headers...)
	c.Logf("%s: %d bytes, %v, %d MB: %d %.300q", path, len(body), m.cpu, m.memory/1e6, m.status, m.answer)
	log := must(os.ReadFile(c.log.Name()))
	if m.cpu > mostCPUFor(path) || m.memory > mostMemory || m.status == 0 || len(log) > 0 {
		c.stop()
		c.Fatalf("%s took %v and %d MB with %v extreme; the server's log has: %.3000s", path, m.cpu, m.memory/1e6, c.extreme, log)
	}
	return m.status == http.StatusOK
}

// call sends a request in binary or JSON, and compressed if it is too large otherwise.
func (c *fuzzCase) call(method string, req proto.Message) bool {
	body, codec := must(proto.Marshal(req)), "proto"
	if c.chance(2) {
		body, codec = must(protojson.Marshal(req)), "json"
	}
	return c.sendAs(method, codec, body)
}

func (c *fuzzCase) sendAs(method, codec string, body []byte) bool {
	encoding := "identity"
	if len(body) > smallRequest {
		body, encoding = gzipped(body), "gzip"
	}
	headers := []string{"Content-Type", "application/" + codec, "Content-Encoding", encoding}
	if slices.Contains(streamMethods, method) {
		compressed := map[string]byte{"gzip": 1}[encoding]
		body = append(binary.BigEndian.AppendUint32([]byte{compressed}, uint32(len(body))), body...)
		headers = []string{"Content-Type", "application/connect+" + codec, "Connect-Content-Encoding", encoding}
	}
	if strings.HasPrefix(method, "Wait") || method == "Watch" {
		headers = append(headers, "Connect-Timeout-Ms", "10")
	}
	return c.send(routeOf(method), append([]byte{}, body...), headers...)
}

var streamMethods = []string{"UploadProgram", "DownloadProgram", "DownloadPlan", "Watch", "Backup", "Restore"}

// sendEverywhere sends a body to every method, about a small stored program if it names one.
func (c *fuzzCase) sendEverywhere(body []byte) {
	c.call("PutProgram", &pb.PutProgramRequest{Name: c.name, Program: mulRequest().Program})
	body = bytes.ReplaceAll(body, []byte(`"m"`), []byte(strconv.Quote(c.name)))
	for _, method := range slices.Sorted(maps.Keys(methodRoutes)) {
		c.sendAs(method, map[bool]string{true: "json", false: "proto"}[body[0] == '{'], body)
	}
}

func (c *fuzzCase) run(planFile string) {
	p := c.program()
	if planFile == "" {
		planFile = c.planFile(p)
	}
	switch c.IntN(8) {
	case 0:
		c.reshard()
		return
	case 1:
		c.call("Evaluate", &pb.EvaluateRequest{Program: p, PlanFiles: c.candidates(p, planFile)})
		c.call("Search", c.searchRequest("", p, planFile))
		return
	case 2:
		c.inflate()
		return
	}
	if !c.push(p, planFile) {
		return
	}
	latest := &pb.VersionRef{Name: c.name, Version: -1}
	if c.chance(2) {
		c.call("PutProgram", &pb.PutProgramRequest{Name: c.name, PlanFile: c.planFile(p), Complete: true, Force: true})
	}
	first, rank := &pb.VersionRef{Name: c.name, Version: 1}, int32(c.IntN(c.ranks()))
	v := oneOf(c.generator, c.given()...)
	lookups := c.upTo("lookups", 2, 16000)
	calls := []func() bool{
		func() bool { return c.call("GetRank", &pb.GetRankRequest{Name: c.name, Rank: rank}) },
		func() bool { return c.call("GetRankProgram", c.rankProgramRequest(c.name, rank)) },
		func() bool {
			return c.call("GetPlan", &pb.GetPlanRequest{Name: c.name, Tensors: true, Collectives: true})
		},
		func() bool { return c.call("GetProgram", &pb.GetProgramRequest{Name: c.name}) },
		func() bool { return c.call("DownloadProgram", &pb.DownloadProgramRequest{Name: c.name}) },
		func() bool { return c.call("DownloadPlan", &pb.DownloadPlanRequest{Name: c.name}) },
		func() bool { return c.call("GetStatus", &pb.GetStatusRequest{Name: c.name}) },
		func() bool { return c.call("Diff", &pb.DiffRequest{From: first, To: latest}) },
		func() bool { return c.call("GetTransfers", &pb.GetTransfersRequest{From: first, To: latest}) },
		func() bool {
			return c.call("GetTransfers", &pb.GetTransfersRequest{From: first, To: latest, Rank: &rank})
		},
		func() bool {
			return c.send("/viewer/plan?name="+c.name, nil) && c.send("/viewer/plan?part=program&rank=0&name="+c.name, nil)
		},
		func() bool {
			return c.call("GetAttrs", &pb.GetAttrsRequest{
				Name: c.name, Tensors: slices.Repeat([]string{v.Name}, min(lookups, 1<<22/len(v.Name))),
			})
		},
		func() bool {
			return c.call("GetAttrs", &pb.GetAttrsRequest{Name: c.name, Ops: slices.Repeat([]string{fmt.Sprint(c.IntN(3))}, lookups)})
		},
		func() bool {
			return c.call("Explain", &pb.ExplainRequest{
				Name: c.name, Subject: &pb.ExplainRequest_Tensor{Tensor: oneOf(c.generator, c.tensors...).Name},
			})
		},
		func() bool {
			return c.call("Evaluate", &pb.EvaluateRequest{Name: c.name, PlanFiles: c.candidates(p, planFile)})
		},
		func() bool {
			edits := []*pb.Edit{{Tensor: v.Name, TensorAttr: c.attr(v.Shape)}, {Op: "0", OpAttr: &pb.OpAttr{}}}
			return c.call("UpdateAttrs", &pb.UpdateAttrsRequest{
				Name: c.name, Edits: slices.Repeat(edits[:1+c.IntN(2)], min(lookups, 100)), Force: true,
			})
		},
	}
	for _, i := range c.Perm(len(calls))[:4] {
		calls[i]()
	}
	if strings.Contains(planFile, "cluster:") {
		c.send("/viewer/plan?part=timeline&version=1&name="+c.name, nil)
	}
	if c.chance(4) {
		c.call("Search", c.searchRequest(c.name, nil, planFile))
	}
}

// push sends the program in one of the forms that the server takes.
func (c *fuzzCase) push(p *pb.Program, planFile string) bool {
	req := &pb.PutProgramRequest{Name: c.name, PlanFile: planFile, Complete: !c.chance(5), Force: true}
	parsed, err := program.FromProto(p)
	switch form := c.IntN(4); {
	case p == nil:
	case form == 0 && err == nil && c.ranks() < smallRequest:
		c.call("UploadProgram", &pb.UploadProgramRequest{Request: req, Packed: must(parsed.MarshalBinary())})
		return c.call("GetHead", &pb.GetHeadRequest{Name: c.name})
	case form == 1:
		req.ModelFile = gzipped(oneOf(c.generator, must(proto.Marshal(p)), must(protojson.Marshal(p))))
	default:
		req.Program = p
	}
	return c.call("PutProgram", req)
}

func (c *fuzzCase) candidates(p *pb.Program, planFile string) []string {
	texts := []string{planFile}
	for size := len(planFile); len(texts) < c.upTo("candidates", 3, 4096) && size < 1<<20; size += len(texts[len(texts)-1]) {
		texts = append(texts, oneOf(c.generator, planFile, c.planFile(p), "{}"))
	}
	return append(texts, slices.Repeat([]string{"{}"}, min(c.upTo("candidates", 1, 4096), 4096-len(texts)))...)
}

func (c *fuzzCase) reshard() {
	shape := c.shape()
	req := &pb.PlanReshardRequest{Shape: shape, Mesh: c.mesh(), From: c.sharding(shape), To: c.sharding(shape)}
	req.ToMesh = oneOf(c.generator, "", c.mesh())
	c.call("PlanReshard", req)
	req.Transfers, req.Rank = true, oneOf(c.generator, nil, new(int32(0)))
	c.call("PlanReshard", req)
	a := &pb.TensorAttr{ProcessMesh: &pb.Mesh{Axes: c.mesh()}, DimsMapping: []int32{0}}
	op := &pb.OpAttr{ProcessMesh: a.ProcessMesh}
	for i := range c.upTo("operands", 2, 2000) {
		op.Inputs = append(op.Inputs, &pb.OpAttr_Entry{Name: fmt.Sprint(i), Attr: &pb.TensorAttr{}})
	}
	forms := []*pb.AttrForm{
		{Form: &pb.AttrForm_Mesh{Mesh: a.ProcessMesh}}, {Form: &pb.AttrForm_Tensor{Tensor: a}}, {Form: &pb.AttrForm_Op{Op: op}},
	}
	c.call("ConvertPaddle", &pb.ConvertPaddleRequest{From: oneOf(c.generator, forms...)})
}

// inflate sends megabytes of one small item, which compress to nearly nothing.
func (c *fuzzCase) inflate() {
	repeated := func(item string) string {
		return strings.Repeat(item, oneOf(c.generator, 1<<18, 1<<19, 1<<20, 1<<21, 1<<22, 1<<24, 60<<20)/len(item))
	}
	delimited := func(field byte, data string) string {
		return string(binary.AppendUvarint([]byte{field<<3 | 2}, uint64(len(data)))) + data
	}
	model := func(data string) {
		c.call("PutProgram", &pb.PutProgramRequest{Name: c.name, ModelFile: gzipped([]byte(data)), PlanFile: "mesh: x=2", Complete: true})
	}
	oneOf(c.generator,
		func() {
			c.sendAs("Evaluate", "json", []byte(`{"program":{"ops":[`+repeated(`{"type":"a"},`)+`{"type":"a"}]}}`))
		},
		func() { c.sendAs("Evaluate", "json", []byte(`{"program":{"inputs":[`+repeated(`"",`)+`""]}}`)) },
		func() { c.sendAs("Evaluate", "json", []byte(`{"planFiles":["fsdp: [`+repeated(`a,`)+`]"]}`)) },
		func() { c.sendAs("Evaluate", "proto", []byte(delimited(3, repeated(delimited(3, delimited(2, "a")))))) },
		func() {
			c.sendAs("Evaluate", "proto", []byte(delimited(3, delimited(2, delimited(3, repeated("\x01"))))))
		},
		func() {
			c.sendAs("UploadProgram", "proto", []byte(delimited(1, delimited(1, c.name))+delimited(3, delimited(6, repeated("\x0a\x00")))))
		},
		func() {
			backup := backupWithIndex(oneOf(c.generator, " ", "{},"), oneOf(c.generator, 1, 20, 40, 250))
			c.sendAs("Restore", "proto", []byte(delimited(1, string(backup))))
		},
		func() { model(`{"vars":[` + repeated(`{},`) + `{}]}`) },
		func() {
			model(`{"graph_module":{"graph":{"nodes":[` + repeated(`{},`) + `{}]}},"schema_version":{"major":8}}`)
		},
		func() {
			model(`{"base_code":{},"program":{"regions":[{"blocks":[{"ops":[` + repeated(`{},`) + `{}]}]}]}}`)
		},
		func() { model("\x08\x08" + delimited(7, repeated(delimited(1, delimited(4, "a"))))) },
		func() { model("\x08\x08" + delimited(7, repeated(delimited(1, "")))) },
		func() { model(delimited(1, "\x08\x00"+repeated(delimited(4, delimited(3, "a"))))) },
		func() { model(delimited(2, delimited(1, "a")) + repeated(delimited(3, ""))) },
	)()
}
