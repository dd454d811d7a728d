package format_test

import (
	"archive/zip"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func Example() {
	p, err := format.ReadFile("../testdata/tiny-llama.opt.onnx.gz")
	if err != nil {
		panic(err)
	}
	k := p.Var("val_100")
	fmt.Println(len(p.Ops), k.Shape, k.OriginalName)

	l, _ := distattr.ParseLayout(mesh.MustParse("dp=2,tp=2"), k.Shape, "[tp/dp, _]")
	fmt.Println(format.Spell(l, format.Torch))
	// Output:
	// 137 [64 32] model.layers.0.self_attn.k_proj.weight
	// [_StridedShard(0, split_factor=2), Shard(0)] <nil>
}

// msg encodes field numbers and values in turn. A value is an int, a string or a message.
func msg(fields ...any) []byte {
	var data []byte
	for i := 0; i < len(fields); i += 2 {
		field := protowire.Number(fields[i].(int))
		switch v := fields[i+1].(type) {
		case int:
			data = protowire.AppendVarint(protowire.AppendTag(data, field, protowire.VarintType), uint64(v))
		case string:
			data = protowire.AppendString(protowire.AppendTag(data, field, protowire.BytesType), v)
		case []byte:
			data = protowire.AppendBytes(protowire.AppendTag(data, field, protowire.BytesType), v)
		}
	}
	return data
}

func onnxInfo(name string, dtype, size int) []byte {
	return msg(1, name, 2, msg(1, msg(1, dtype, 2, msg(1, msg(1, size)))))
}

// onnxModel has a function that calls another, a branch, and small constants in both encodings.
func onnxModel(callee string) []byte {
	branch := func(name, op string) []byte {
		return msg(1, name, 6, msg(1, msg(1, "h", 2, "r", 4, op), 12, msg(1, "r")), 20, 5)
	}
	graph := msg(
		1, msg(1, "x", 2, "h", 4, "Outer", 7, "my", 5, msg(1, "along", 3, -1, 20, 2)),
		1, msg(1, "c", 2, "y", 4, "If", 5, branch("then_branch", "Neg"), 5, branch("else_branch", "Relu")),
		5, msg(1, 3, 2, 22, 8, "nibbles", 5, 0x21, 5, 0x03), 5, msg(1, 2, 2, 7, 8, "sizes", 7, []byte{2, 3}),
		5, msg(1, 4096, 2, 1, 8, "w", 14, 1, 13, msg(1, "location", 2, "absent.data")),
		11, onnxInfo("x", 1, 8), 11, onnxInfo("c", 9, 1), 12, onnxInfo("y", 1, 8))
	return msg(1, 10, 7, graph, 8, msg(2, 21),
		25, msg(1, "Outer", 10, "my", 4, "a", 5, "b",
			7, msg(1, "a", 2, "t", 4, callee, 7, "my", 5, msg(1, "k", 21, "along")),
			7, msg(1, "t", 2, "b", 4, "Exp")),
		25, msg(1, "Inner", 10, "my", 4, "a", 5, "b", 7, msg(1, "a", 2, "b", 4, "Softmax", 5, msg(1, "axis", 21, "k"))))
}

func paddleDesc(subBlock int) []byte {
	tensor := func(name string, persistable int) []byte {
		return msg(1, name, 2, msg(1, 7, 3, msg(1, msg(1, 5, 2, 4, 2, 4))), 3, persistable)
	}
	mul := msg(1, msg(1, "X", 2, "x"), 1, msg(1, "Y", 2, "w"), 2, msg(1, "Out", 2, "y"),
		3, "mul", 4, msg(1, "op_callstack", 2, 5, 8, "line 1"))
	loop := msg(1, msg(1, "X", 2, "x"), 2, msg(1, "Out", 2, "y"), 3, "while", 4, msg(1, "sub_block", 2, 8, 12, subBlock))
	return msg(1, msg(1, 0, 2, -1, 3, tensor("x", 0), 3, tensor("w", 1), 3, tensor("y", 0), 4, loop), 1, msg(1, 1, 2, 0, 4, mul))
}

const (
	pirMesh   = `{"#":"4.a_process_mesh","D":[[2],[4,5],["mp"]]}`
	pirTensor = `{"#":"0.t_dtensor","D":[{"#":"0.t_f32"},[8],"NCHW",[],0]}`
	pirCut    = `{"#":"4.a_tensor_dist","D":[` + pirMesh + `,[0],[]]}`
	pirMax    = `{"#":"4.a_tensor_dist","D":[` + pirMesh + `,[-1],[[0,1]]]}`
	pir       = `{"base_code":{"magic":"pir","version":1},"program":{"regions":[{"blocks":[{"args":[],"ops":[
		{"#":"p","A":[0,1,1,"w"],"O":{"%":1,"TT":{"#":"4.t_dist_dtensor","D":[` + pirTensor + `,` + pirCut + `,[4]]}}},
		{"#":"1.my_max","I":[{"%":1},{"%":0}],"O":[{"%":2,"TT":` + pirTensor + `}],
		 "A":[{"N":"op_dist_attr","AT":{"#":"4.a_op_dist","D":[` + pirMesh + `,[` + pirCut + `],[` + pirMax + `],-1]}},
{"N":"f","AT":{"#":"0.a_f32","VD":"-INF"}}]}]}]}]}}`
	torchJSON = `{"schema_version":{"major":8},"graph_module":{"graph":{
"inputs":[{"as_tensor":{"name":"x"}}],"outputs":[{"as_tensor":{"name":"y"}}],
		"nodes":[{"target":"torch.ops.aten.softmax.int","inputs":[{"name":"self","arg":{"as_tensor":{"name":"x"}}},
{"name":"dim","arg":{"as_int":0}}],
		"outputs":[{"as_tensor":{"name":"y"}}]}],"tensor_values":{"x":{"dtype":13,"sizes":[{"as_int":4}]},
		"y":{"dtype":13,"sizes":[{"as_expr":{"expr_str":"Mul(Integer(2), Symbol('s0', positive=True))"}}]}}}}}`
)

func safetensors(header string, data int) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), make([]byte, data))
}

const twoTensors = `{"b":{"dtype":"F4","shape":[2,3],"data_offsets":[8,11]},"__metadata__":{},` +
	`"a":{"dtype":"BF16","shape":[4],"data_offsets":[0,8]}}`

func read(t *testing.T, data []byte) *program.Program {
	t.Helper()
	p, err := format.Read(data)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestONNXFunctionsSubgraphsAndConstants(t *testing.T) {
	p := read(t, gzipped(onnxModel("Inner")))
	same(t, "ops", map[string]int{"Softmax": 1, "Exp": 1, "If": 1}, histogram(p.Ops))
	same(t, "inlined", []any{int64(-1), "x", "h"}, []any{p.Ops[0].Attrs["axis"], p.Ops[0].InputNames()[0], p.Ops[1].OutputNames()[0]})
	same(t, "branches", []string{"then_branch", "Neg", "Relu"}, []string{
		p.Ops[2].Blocks[0].Name, p.Ops[2].Blocks[0].Ops[0].Type, p.Ops[2].Blocks[1].Ops[0].Type,
	})
	same(t, "values", [][]byte{{0x21, 3}, {2, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0}, nil}, [][]byte{
		p.Var("nibbles").Value, p.Var("sizes").Value, p.Var("w").Value,
	})
	same(t, "types", []any{program.Int4, program.Parameter}, []any{p.Var("nibbles").DType, p.Var("w").Role})
}

func TestSmallFilesOfEachFormat(t *testing.T) {
	p := read(t, paddleDesc(1))
	same(t, "ProgramDesc", []any{"mul", program.Input, program.Parameter, 0}, []any{
		p.Ops[0].Blocks[0].Ops[0].Type, p.Var("x").Role, p.Var("w").Role, len(p.Ops[0].Blocks[0].Ops[0].Attrs),
	})
	p = read(t, []byte("\ufeff"+pir))
	attr := p.Ops[1].DistAttr
	same(t, "PIR", "[mp] mp=2@4-5 [_] partial(mp=max) -1 -Inf",
		fmt.Sprint(p.Var("w").DistAttr.Sharding.Text(attr.Mesh()), " ", attr.Mesh(), " ",
			attr.Output("%2").Sharding.Text(attr.Mesh()), " ", attr.ChunkID, p.Ops[1].Attrs["f"]))
	same(t, "torch.export", []string{"Mul(2, s0)"}, read(t, zipped("any/models/model.json", []byte(torchJSON))).Var("y").DimNames)
	same(t, "safetensors", amount{2, 10, 11}, total(read(t, safetensors(twoTensors, 11)), persistent))
	for _, marshal := range []func(proto.Message) ([]byte, error){proto.Marshal, protojson.Marshal} {
		for _, p := range []*program.Program{p, read(t, paddleDesc(1))} {
			data, _ := marshal(p.Proto())
			same(t, "a program read back", true, proto.Equal(p.Proto(), read(t, data).Proto()))
		}
	}
}

func TestSafetensorsInSeveralFiles(t *testing.T) {
	dir := t.TempDir()
	save := func(name string, data []byte) string {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			t.Fatal(err)
		}
		return filepath.Join(dir, name)
	}
	save("1.safetensors", safetensors(twoTensors, 11))
	save("2.safetensors", safetensors(`{"c":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}`, 1))
	count := func(path string) string {
		p, err := format.ReadFile(path)
		if err != nil {
			return err.Error()[strings.LastIndex(err.Error(), ": ")+2:]
		}
		return fmt.Sprint(len(p.Vars), len(p.Ops))
	}
	same(t, "a folder", "3 0", count(dir))
	for weights, want := range map[string]string{
		`"a":"1.safetensors","c":"2.safetensors"`: "2 0",
		`"c":"1.safetensors"`:                     `it puts tensor "c" in "1.safetensors", which does not hold it`,
		`"a":"../1.safetensors"`:                  `it names "../1.safetensors", which is outside its folder`,
	} {
		index := save("model.safetensors.index.json", []byte(`{"metadata":{},"weight_map":{`+weights+`}}`))
		same(t, weights, []string{want, want}, []string{count(index), count(dir)})
	}
}

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	_, _ = w.Write(data)
	_ = w.Close()
	return out.Bytes()
}

func zipped(name string, data []byte) []byte {
	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	w, _ := archive.Create(name)
	_, _ = w.Write(data)
	_ = archive.Close()
	return out.Bytes()
}

func TestBadFiles(t *testing.T) {
	swap := func(text, old, replacement string) []byte { return []byte(strings.Replace(text, old, replacement, 1)) }
	model := onnxModel("Inner")
	endless := append(msg(1, 10), protowire.AppendVarint([]byte{7<<3 | 2}, 2<<30)...)
	for want, data := range map[string][]byte{
		"the file is empty":             nil,
		"no known format":               []byte("mesh: dp=2"),
		"Git LFS":                       []byte("version https://git-lfs.github.com/spec/v1"),
		"ONNX: at byte":                 model[:len(model)/2],
		"the file is truncated":         gzipped(model)[:200],
		"a function may call itself":    onnxModel("Outer"),
		"element type 99":               msg(1, 10, 7, msg(5, msg(2, 99))),
		"has 1 bytes of data":           msg(1, 10, 7, msg(5, msg(2, 1, 8, "a", 9, "x"))),
		`input "gone" is not declared`:  msg(1, 10, 7, msg(1, msg(1, "gone", 4, "Neg")), 8, msg(2, 20)),
		"expands to far more":           gzipped(append(endless, bytes.Repeat([]byte{0x0a, 0}, 1<<20)...)),
		"names block 7":                 paddleDesc(7),
		"names block 0":                 paddleDesc(0),
		"reads value 9":                 swap(pir, `{"%":1},`, `{"%":9},`),
		"version 99 is newer":           swap(pir, `"version":1`, `"version":99`),
		"schema 9.0 is newer":           swap(torchJSON, `"major":8`, `"major":9`),
		"unexpected end of JSON":        []byte(torchJSON[:300]),
		"none of the keys":              []byte(`{"ops": [], "chunkNum": 1}`),
		"pickles, which are not read":   zipped("archive/data.pkl", nil),
		"archive is truncated":          zipped("a/models/model.json", []byte(torchJSON))[:100],
		"expands past":                  zipped("a/models/model.json", append([]byte("{"), bytes.Repeat([]byte(" "), 24<<20)...)),
		`tensor "b" ends at byte`:       safetensors(twoTensors, 10),
		"its tensors end at":            safetensors(twoTensors, 12),
		"no gap or overlap":             safetensors(strings.Replace(twoTensors, "[8,11]", "[7,10]", 1), 10),
		"but bfloat16[5] takes 10":      safetensors(strings.Replace(twoTensors, "[4]", "[5]", 1), 11),
		"overflows":                     safetensors(strings.Replace(twoTensors, "[4]", "[4294967296,4294967296]", 1), 11),
		`unknown field "dims_mappings"`: []byte(`{"vars": [{"name": "a", "distAttr": {"dims_mappings": []}}]}`),
	} {
		if _, err := format.Read(data); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// largeONNX writes a sparse file with 1 GiB of inline weights.
func largeONNX(t testing.TB) string {
	const weights, each = 16, 64 << 20
	head := func(i int) []byte {
		fields := protowire.AppendVarint(append(msg(1, each/4, 2, 1, 8, fmt.Sprintf("w%02d", i)), 9<<3|2), each)
		return append(protowire.AppendVarint([]byte{5<<3 | 2}, uint64(len(fields)+each)), fields...)
	}
	f, err := os.Create(filepath.Join(t.TempDir(), "large.onnx"))
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	_, _ = f.Write(protowire.AppendVarint(append(msg(1, 10), 7<<3|2), uint64(weights*(len(head(0))+each))))
	for i := range weights {
		_, _ = f.Write(head(i))
		_, _ = f.Seek(each, io.SeekCurrent)
	}
	_, _ = f.Write(msg(8, msg(2, 20)))
	return f.Name()
}

func TestInlineWeightsAreNotLoaded(t *testing.T) {
	path := largeONNX(t)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	p, err := format.ReadFile(path)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; err != nil || total(p, persistent).Bytes != 1<<30 || allocated > 8<<20 {
		t.Errorf("%v, after allocating %d bytes", err, allocated)
	}
}

func BenchmarkReadGigabyte(b *testing.B) {
	path := largeONNX(b)
	for b.ReportAllocs(); b.Loop(); {
		if _, err := format.ReadFile(path); err != nil {
			b.Fatal(err)
		}
	}
}

func TestSpell(t *testing.T) {
	for _, c := range [][5]string{
		{"[y, _]", "[Replicate(), Shard(0)]", "P('y', None)", `#sdy.sharding<@mesh, [{"y"}, {}]>`, "[1,-1]"},
		{"[_, x*y]", "nearest", "even cuts", `#sdy.sharding<@mesh, [{}, {"x", "y"}]>`, "nearest"},
		{"[y:2, _]", "parts of axes", "parts of axes", `[{"y":(1)2}, {}]`, "nearest"},
		{"[y(blocks=2), _]", "_StridedShard(0, split_factor=2)", "nearest", "nearest", "nearest"},
		{"[_, _] partial(x)", `[Partial("sum"), Replicate()]`, "unreduced={'x'}", `unreduced={"x"}`, "no partial status"},
	} {
		l, _ := distattr.ParseLayout(mesh.MustParse("x=2,y=4"), []int64{8, 9}, c[0])
		for i, spelling := range []format.Spelling{format.Torch, format.JAX, format.Shardy, format.Paddle} {
			if text, err := format.Spell(l, spelling); !strings.Contains(fmt.Sprint(text, err), c[i+1]) {
				t.Errorf("%s for %s: got %q, %v; want %s", c[0], spelling, text, err, c[i+1])
			}
		}
	}
	// PyTorch can say any even cut by whole axes.
	r := rand.New(rand.NewPCG(5, 5))
	for range 300 {
		l := layouttest.Layout(r, layouttest.Mesh(r), []int64{1728, 1728})
		if _, err := format.Spell(l, format.Torch); err != nil && !strings.ContainsAny(l.String(), ":@") {
			t.Error(err)
		}
	}
}

// fuzz reads files like the seeds, and plans those that it can read.
func fuzz(f *testing.F, seeds ...[]byte) {
	for _, seed := range seeds {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := format.Read(data)
		if err != nil {
			return
		}
		spec := &plan.Spec{Mesh: "x=2", Optimizer: &plan.Optimizer{Kind: "sgd"}}
		if len(p.Inputs) > 0 {
			spec.Shard = []*plan.ShardPattern{{Match: p.Inputs[0], Sharding: "P('x')"}}
		}
		if result, err := plan.New(t.Context(), p, spec); err == nil {
			parts, err := result.Parts()
			if err == nil {
				_, err = plan.FromParts(parts)
			}
			if err != nil {
				t.Fatal(err)
			}
			result.Program()
		}
	})
}

func FuzzONNX(f *testing.F)        { fuzz(f, onnxModel("Inner")) }
func FuzzProgramDesc(f *testing.F) { fuzz(f, paddleDesc(1)) }
func FuzzPIR(f *testing.F)         { fuzz(f, []byte(pir)) }
func FuzzSafetensors(f *testing.F) { fuzz(f, safetensors(twoTensors, 11)) }
func FuzzTorchExport(f *testing.F) {
	fuzz(f, []byte(strings.Replace(torchJSON, `{"as_expr":`, `{"as_int":4,"as_expr":`, 1)),
		zipped("a/models/model.json", []byte(torchJSON)))
}
