package server_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A generator makes programs and plan files that are mostly valid, so that they
// get deep into the server, and in which a few sizes are extreme.
type generator struct {
	*rand.Rand
	// extreme holds the kinds of size that this generator takes to their limits.
	extreme map[string]bool
	axes    []string
	ways    []int
	// plain keeps shardings simple, and dtype is most tensors'.
	plain bool
	// firstAxis is 1 if the plan file has a pipeline, on axis 0.
	firstAxis int
	dtype     string
	tensors   []*pb.Var
	// timing draws the keys for a predicted time. It has its own numbers, so that those keys change no other choice.
	timing *generator
}

var sizeKinds = strings.Fields("ranks axes ids dims size blocks segments cuts name alternatives stars patterns tensors ops operands attr " +
	"sources stages candidates lookups meshes depth rule")

func newGenerator(seed uint64) *generator {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 0)), extreme: map[string]bool{}}
	g.timing = &generator{Rand: rand.New(rand.NewPCG(seed, 1))}
	for range 1 + g.IntN(5) {
		g.extreme[oneOf(g, sizeKinds...)] = true
	}
	g.extreme["ranks"] = g.extreme["ranks"] || g.chance(3)
	g.extreme["size"] = g.extreme["size"] || g.chance(2)
	g.plain, g.dtype = g.chance(3), oneOf(g, "float32", "bfloat16", "float32", "float4_e2m1", "float8_e4m3fn")
	left := g.upTo("ranks", 64, 1<<22)
	for i := range g.upTo("axes", 3, 16) {
		ways := 1 + g.IntN(left)
		if g.extreme["axes"] {
			ways = min(ways, 1+g.IntN(4))
		} else if g.chance(2) {
			ways = min(left, 2<<g.IntN(20))
		}
		g.axes, g.ways = append(g.axes, string(rune('a'+i))), append(g.ways, ways)
		left /= ways
	}
	if g.ways[0] <= 1024 && g.extreme["stages"] || g.ways[0] <= 4 && g.chance(2) {
		g.firstAxis = 1
		g.extreme["ops"], g.extreme["tensors"] = g.ways[0] > 4, g.ways[0] > 4
	}
	return g
}

func oneOf[T any](g *generator, options ...T) T { return options[g.IntN(len(options))] }

func (g *generator) chance(oneIn int) bool { return g.IntN(oneIn) == 0 }

// upTo returns a number from 1 to usual, or if the kind is extreme one of any magnitude up to most.
func (g *generator) upTo(kind string, usual, most int) int {
	if !g.extreme[kind] {
		return 1 + g.IntN(usual)
	}
	return max(most>>oneOf(g, 0, 0, 1, 2, 3, 4, 6, 8), 1)
}

func joined(n int, separator string, item func(i int) string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = item(i)
	}
	return strings.Join(items, separator)
}

func (g *generator) ranks() int {
	n := 1
	for _, ways := range g.ways {
		n *= ways
	}
	return n
}

func (g *generator) mesh() string {
	text := joined(len(g.axes), ",", func(i int) string { return fmt.Sprint(g.axes[i], "=", g.ways[i]) })
	if n := g.ranks(); g.extreme["ids"] && n > 1 {
		first := g.IntN(10_000)
		return text + oneOf(g, fmt.Sprintf("@%d-%d", first, first+n-1), fmt.Sprintf("@%d-%d,0", first+2, first+n))
	}
	return text
}

func (g *generator) shape() []int64 {
	shape := make([]int64, g.upTo("dims", 3, 64))
	for i := range shape {
		shape[i] = int64(oneOf(g, 1, 4, 8, 12, 64))
		if len(shape) > 3 {
			shape[i] = int64(1 + g.IntN(2))
		}
	}
	for i := range min(len(shape), 2) {
		if g.extreme["size"] && len(shape) <= 32 {
			shape[i] = int64(g.upTo("size", 1, 1<<(24-len(shape)/2)) + oneOf(g, 0, 0, 1, 3))
		}
	}
	return shape
}

func (g *generator) sharding(shape []int64) string {
	byDim := make([][]int, len(shape))
	var partial []string
	for _, axis := range g.Perm(len(g.axes)) {
		switch dim := g.IntN(min(len(shape), oneOf(g, 2, 64))); {
		case axis < g.firstAxis || g.chance(5):
		case g.chance(12):
			partial = append(partial, g.axes[axis])
		default:
			byDim[dim] = append(byDim[dim], axis)
		}
	}
	if len(g.axes) == 1 && len(shape) == 1 && g.chance(10) {
		return fmt.Sprintf("{devices=[%d]<=[%d]}", g.ranks(), g.ranks())
	}
	text := "[" + joined(len(shape), ", ", func(i int) string { return g.dim(shape[i], byDim[i]) }) + "]"
	if partial != nil {
		text += " partial(" + strings.Join(partial, " ") + ")"
	}
	return text
}

func (g *generator) dim(size int64, axes []int) string {
	segments := int64(min(g.upTo("segments", 2, 2048), int(size)))
	if len(axes) == 0 || segments == 1 || g.plain || g.chance(2) {
		return g.cuts(size, axes)
	}
	return joined(int(segments), "+", func(i int) string {
		length := size / segments
		if i == 0 {
			length += size % segments
		}
		return fmt.Sprint(length, "@", g.cuts(length, axes))
	})
}

func (g *generator) cuts(size int64, axes []int) string {
	if len(axes) == 0 {
		return "_"
	}
	if g.plain {
		return joined(len(axes), "*", func(i int) string { return g.axes[axes[i]] })
	}
	if ways := int64(g.ways[axes[0]]); len(axes) == 1 && ways <= 4096 && g.extreme["cuts"] && g.chance(2) {
		return fmt.Sprintf("%s(sizes=%d%s)",
			g.axes[axes[0]], size-size/ways*(ways-1), strings.Repeat(fmt.Sprint("+", size/ways), int(ways-1)))
	}
	text := joined(len(axes), "/", func(i int) string {
		blocks := min(g.upTo("blocks", 3, 1<<22/len(axes)), int(size))
		inBlocks := fmt.Sprintf("(blocks=%d)", blocks)
		return g.axes[axes[i]] + oneOf(g, "", "", "(balanced)", "(unit=3)", inBlocks, inBlocks)
	})
	if g.extreme["cuts"] && g.ways[axes[0]] == 1 {
		return strings.Repeat(g.axes[axes[0]]+":1/", 30) + g.axes[axes[0]] + ":1"
	}
	return text
}

func (g *generator) addTensor(role string, shape []int64) *pb.Var {
	name := fmt.Sprint("l.", len(g.tensors), ".weight")
	if last := len(g.tensors) - 1; role == "parameter" && last >= 0 && g.chance(6) {
		name = g.tensors[last].Name + "_scale_inv"
	}
	if role == "" {
		name = fmt.Sprint(len(g.tensors))
	}
	if len(g.tensors) < 2 {
		name += strings.Repeat("n", g.upTo("name", 1, 16000)-1)
	}
	v := &pb.Var{Name: name, Role: role, Shape: shape}
	if shape != nil {
		v.Dtype = g.dtype
	}
	g.tensors = append(g.tensors, v)
	return v
}

func (g *generator) given() []*pb.Var {
	return slices.DeleteFunc(slices.Clone(g.tensors), func(v *pb.Var) bool { return v.Shape == nil })
}

func (g *generator) attr(shape []int64) *pb.TensorAttr {
	a := &pb.TensorAttr{Sharding: g.sharding(shape)}
	if g.extreme["meshes"] {
		first := g.IntN(1000)
		a.ProcessMesh = &pb.Mesh{Axes: fmt.Sprintf("%s@%d-%d", strings.Split(g.mesh(), "@")[0], first, first+g.ranks()-1)}
	}
	return a
}

// program returns nil if the plan file is to declare the tensors.
func (g *generator) program() *pb.Program {
	shape := g.shape()
	if g.chance(4) {
		for range g.upTo("tensors", 4, 1000) {
			g.addTensor("parameter", oneOf(g, shape, shape, g.shape()))
		}
		return nil
	}
	p := &pb.Program{OnnxOpset: 18, Meshes: []*pb.Mesh{{Axes: g.mesh()}}}
	same := []string{g.addTensor("input", shape).Name}
	for range g.upTo("tensors", 4, 500) {
		v := g.addTensor("parameter", shape)
		if g.chance(4) || g.extreme["meshes"] {
			v.DistAttr = g.attr(shape)
		}
		same = append(same, v.Name)
	}
	for range g.upTo("ops", 8, 1200) {
		p.Ops = append(p.Ops, g.op(&same, shape))
	}
	if g.extreme["depth"] {
		for range g.upTo("depth", 1, 30) {
			p.Ops = []*pb.Op{{Type: oneOf(g, "Loop", "while"), Blocks: []*pb.Block{{Ops: p.Ops}}}}
		}
	}
	p.Vars = g.tensors
	return p
}

// op reads some of the tensors that have the one shape, and adds its result to them if it has that too.
func (g *generator) op(same *[]string, shape []int64) *pb.Op {
	inputs := func(n int) []*pb.Slot {
		slot := &pb.Slot{}
		for range n {
			slot.Vars = append(slot.Vars, oneOf(g, (*same)[len(*same)-1], oneOf(g, *same...)))
		}
		return []*pb.Slot{slot}
	}
	many := 1
	if len(g.tensors) < 600 && g.chance(3) {
		many = g.upTo("operands", 3, 3000)
	}
	out := g.addTensor("", nil).Name
	op := &pb.Op{Type: "Add", Inputs: inputs(2), Outputs: []*pb.Slot{{Vars: []string{out}}}}
	op.Scope = fmt.Sprint("m.", len(g.tensors)/oneOf(g, 4, 4, 64), strings.Repeat(".n", g.upTo("name", 1, 400)))
	number := func(n int) *pb.AttrValue { return &pb.AttrValue{Value: &pb.AttrValue_Int{Int: int64(n)}} }
	switch g.IntN(14) {
	case 0:
		op.Type, op.Inputs, op.Attrs = "Concat", inputs(many), map[string]*pb.AttrValue{"axis": number(0)}
		return op
	case 1:
		op.Type, op.Inputs, op.Attrs = "Split", inputs(1), map[string]*pb.AttrValue{"num_outputs": number(min(many, int(shape[0])))}
		for range min(many, int(shape[0])) - 1 {
			op.Outputs[0].Vars = append(op.Outputs[0].Vars, g.addTensor("", nil).Name)
		}
		return op
	case 2:
		op.Type, op.Inputs = oneOf(g, "Transpose", "ReduceSum", "Flatten", "SplitToSequence", "Shape", "ArgMax"), inputs(1)
		return op
	case 3:
		letters := strings.Repeat("ij", g.upTo("attr", 1, 4000))
		op.Type, op.Attrs = "Einsum", map[string]*pb.AttrValue{
			"equation": {Value: &pb.AttrValue_String_{String_: "..." + letters[1:] + ",...j->..."}},
		}
		return op
	case 4:
		axes := make([]int64, g.upTo("attr", 1, 16000))
		op.Type, op.Inputs, op.Attrs = "Unsqueeze", inputs(1), map[string]*pb.AttrValue{
			"axes": {Value: &pb.AttrValue_Ints{Ints: &pb.IntList{Values: axes}}},
		}
		return op
	case 5, 6:
		op.Type, op.Inputs = oneOf(g, "Sum", "Max"), inputs(many)
	case 7, 8:
		op.Type, op.Inputs = oneOf(g, "Softmax", "Relu", "Identity", "aten.relu_.default"), inputs(1)
	case 9:
		op.Type, op.Inputs = "my.op", inputs(1)
		g.tensors[len(g.tensors)-1].Shape, g.tensors[len(g.tensors)-1].Dtype = shape, g.dtype
	case 10:
		op.DistAttr = &pb.OpAttr{Outputs: []*pb.OpAttr_Entry{{Name: out, Attr: &pb.TensorAttr{Sharding: g.sharding(shape)}}}}
	}
	*same = append(*same, out)
	return op
}

// searchRequest has the plan file, or else a number of devices and a file that leaves the mesh open.
func (g *generator) searchRequest(name string, p *pb.Program, planFile string) *pb.SearchRequest {
	req := &pb.SearchRequest{Name: name, Program: p, PlanFile: planFile, Aim: oneOf(g, "", "throughput"), Top: oneOf[int32](g, 0, 1, 100)}
	if g.chance(2) {
		req.Devices = oneOf[int32](g, 1, 6, 64, 16384, 720720, 1<<22)
		req.PlanFile = oneOf(g, "{}", "{optimizer: adamw, memory: 1KiB}", "{optimizer: sgd, global_batch: 720720}")
	}
	return req
}

// rankProgramRequest may ask for the gradient of the program's input, which is the first tensor, many times over.
func (g *generator) rankProgramRequest(name string, rank int32) *pb.GetRankProgramRequest {
	req := &pb.GetRankProgramRequest{Name: name, Rank: rank, Backward: g.chance(2), Listing: g.chance(2)}
	if input := g.tensors[0].Name; g.chance(3) {
		req.InputGradients = slices.Repeat([]string{input}, min(g.upTo("lookups", 2, 16000), 1<<22/len(input)))
	}
	return req
}

// pattern matches the name, and perhaps much more.
func (g *generator) pattern(name string) string {
	if len(name) > 1000 {
		name = name[:20] + "*"
	}
	text := oneOf(g, name, name, "*"+name[len(name)/2:])
	if g.extreme["stars"] {
		text = strings.Repeat("*", g.upTo("stars", 1, 2000)) + text
	}
	if g.extreme["alternatives"] {
		text = fmt.Sprintf("{,0..%d}", g.upTo("alternatives", 1, 4000)) + strings.Repeat("{}", oneOf(g, 0, 0, 500)) + text
	}
	return text
}

func (g *generator) planFile(p *pb.Program) string {
	var text strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&text, format+"\n", args...) }
	line("mesh: %q", g.mesh())
	given := g.given()
	if g.firstAxis > 0 {
		line("pipeline: {axis: a, chunks: %d, schedule: %s}", oneOf(g, 1, 1, 2, g.upTo("stages", 3, 1024)), oneOf(g, "1f1b", "gpipe"))
	}
	if g.firstAxis > 0 || g.chance(4) {
		line("microbatches: %d", oneOf(g, 1+g.IntN(1000), 1<<31-1))
	}
	if p == nil {
		line("tensors:")
		for _, v := range given {
			line(" ? %s\n : %s%s", v.Name, v.Dtype, strings.ReplaceAll(fmt.Sprint(v.Shape), " ", ","))
		}
	}
	line("shard:")
	for range g.upTo("patterns", 3, 400) {
		v := oneOf(g, given...)
		match := g.pattern(v.Name)
		if p != nil && g.chance(4) {
			match = oneOf(g, "*.weight*", "*.weight*", g.pattern("m.*")+oneOf(g, ":input", ":output"))
		}
		line(" - {match: %q, sharding: %q}", match, g.sharding(v.Shape))
	}
	last := g.axes[len(g.axes)-1]
	for _, key := range []string{
		"memory: 80GiB", "fsdp: " + last, "bandwidth: {a: 1GB/s}", "bucket: 1", "imbalance: 1.5",
		fmt.Sprintf("optimizer: {kind: adam, shard: %s, stage: %d}", last, 1+g.IntN(2)),
		"precision: {compute: bfloat16, reduce: float32}", "model: {attention: unfused, loss: fused}",
	} {
		if g.chance(4) && (g.firstAxis == 0 || last != "a") {
			line("%s", key)
		}
	}
	patterns := func(name string) string {
		return joined(g.upTo("patterns", 1, 400), ", ", func(int) string { return fmt.Sprintf("%q", g.pattern(name)) })
	}
	if len(p.GetOps()) > 0 && g.chance(4) {
		line("recompute: [%s]", patterns("m.*"))
	}
	if g.chance(8) {
		line("frozen: [%s]", patterns(oneOf(g, given...).Name))
	}
	if g.extreme["rule"] && slices.ContainsFunc(p.GetOps(), func(op *pb.Op) bool { return op.Type == "my.op" }) {
		factors := joined(g.upTo("rule", 1, 250), " ", func(i int) string { return fmt.Sprint("f", i) })
		line("rules: {my.op: '... (%s z) -> ... (%s z); %s=1'}", factors, factors, strings.ReplaceAll(factors, " ", "=1;"))
	}
	if g.extreme["sources"] {
		line("sources:\n '*weight*': {%s: ['*.{0..%d}.x']}", oneOf(g, "concat", "stack", "interleave"), g.upTo("sources", 1, 4000))
		if g.chance(2) {
			line(" '*.x': {concat: ['*.{0..%d}.%s']}", g.upTo("sources", 1, 500), strings.Repeat("y", g.upTo("name", 1, 900)))
		}
	}
	return text.String() + g.timing.timingKeys()
}

// timingKeys returns lines for cluster, framework and global_batch, or none.
func (g *generator) timingKeys() (text string) {
	some := func(name string, settings ...string) string {
		return strings.Join(append(slices.DeleteFunc(settings, func(string) bool { return !g.chance(4) }), name), ", ")
	}
	rate := oneOf(g, "400Gbit/s", "1B/s", "900000GB/s")
	if g.chance(2) {
		text += fmt.Sprintf("cluster: {%s}\n", some("gpu: "+oneOf(g, "A100", "H100", "H200", "B200"),
			fmt.Sprint("gpus_per_node: ", oneOf(g, 1, 3, 72, 1024)), "network: "+rate, "nvlink: "+rate, "memory_rate: "+rate,
			"flops: "+oneOf(g, "0.000001GFLOP/s", "9e99PFLOP/s"), "power: 1W", "kernel_latency: 0", "network_latency: 100s",
			"contention: 1"))
	}
	if g.chance(3) {
		text += fmt.Sprintf("framework: {%s}\n", some("name: "+oneOf(g, "megatron", "torchtitan", "cuda-graphs"),
			"kernel_time: "+oneOf(g, "0", "100s"), "fusion: false", "overlap: {activations: true, sends: false}"))
	}
	if g.chance(10) {
		text += fmt.Sprintln("global_batch:", oneOf(g, int64(192), 192<<10, 192<<23, 1<<55))
	}
	return text
}
