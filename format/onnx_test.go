package format_test

import (
	"testing"

	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func planOf(t *testing.T, p *program.Program, text string) *plan.Plan {
	t.Helper()
	spec, err := plan.ParseSpec([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	planned, err := plan.New(t.Context(), p, spec)
	if err != nil {
		t.Fatal(err)
	}
	return planned
}

func TestWeightsInConstantNodesArePersistent(t *testing.T) {
	constant := func(name string, rows, columns int) []byte {
		value := msg(1, rows, 1, columns, 2, 1, 9, make([]byte, 4*rows*columns))
		return msg(2, name, 4, "Constant", 5, msg(1, "value", 5, value, 20, 4))
	}
	graph := msg(11, onnxInfo("h", 1, 256), 1, constant("half", 1, 1))
	for name := "h"; len(name) <= 8; name += "h" {
		graph = append(graph, msg(1, constant("w"+name, 256, 256), 1, msg(1, name, 1, "w"+name, 2, name+"h", 4, "MatMul"))...)
	}
	for producer, role := range map[string]program.Role{"converter": program.Parameter, "pytorch": program.Const} {
		p := read(t, msg(1, 10, 2, producer, 7, graph, 8, msg(2, 21)))
		if p.Var("wh").Role != role || p.Var("half").Role != program.Activation || len(p.Ops) != 9 {
			t.Errorf("from %s, a weight is a %v, a setting a %v, and there are %d ops",
				producer, p.Var("wh").Role, p.Var("half").Role, len(p.Ops))
		}
		if s := planOf(t, p, "{mesh: tp=1, memory: 1MiB}").Summary(); s.Fits != "no" || s.PeakBytes < 2<<20 {
			t.Errorf("2 MiB of weights from %s take %d bytes; fits: %s", producer, s.PeakBytes, s.Fits)
		}
	}
}

func TestTorchScriptsMatricesGetTheirModulesNames(t *testing.T) {
	graph := msg(11, onnxInfo("x", 1, 4),
		1, msg(1, "x", 1, "onnx::MatMul_7", 2, "a", 3, "/net/net.0/fc/MatMul", 4, "MatMul"),
		1, msg(1, "x", 1, "onnx::MatMul_8", 2, "b", 3, "/net/MatMul", 4, "MatMul"),
		1, msg(1, "x", 1, "onnx::MatMul_9", 2, "c", 3, "/q/MatMul", 4, "MatMul"),
		1, msg(1, "blocks.q.bias", 1, "c", 2, "d", 3, "/q/Add", 4, "Add"),
		5, msg(1, 4, 1, 6, 2, 1, 8, "onnx::MatMul_9"), 5, msg(1, 6, 2, 1, 8, "blocks.q.bias"),
		5, msg(1, 4, 1, 6, 2, 1, 8, "onnx::MatMul_7"), 5, msg(1, 4, 1, 6, 2, 1, 8, "onnx::MatMul_8"))
	p := read(t, msg(1, 10, 7, graph, 8, msg(2, 14)))
	if name := p.Var("onnx::MatMul_8").OriginalName; name != "" {
		t.Errorf("the matrix of a module that is no linear layer is named %q", name)
	}
	if name := p.Var("onnx::MatMul_9").OriginalName; name != "blocks.q.weight" {
		t.Errorf("the matrix beside blocks.q.bias is named %q", name)
	}
	for _, entry := range []string{`net.0.fc.weight: "[tp, _]"`, `"onnx::MatMul_7": "[_, tp]"`} {
		a, err := planOf(t, p, "{mesh: tp=2, shard: {"+entry+"}}").Tensor("a")
		if err != nil || a.Sharding != "[tp]" {
			t.Errorf("with %s, the product is %v: %v", entry, a, err)
		}
	}
}
