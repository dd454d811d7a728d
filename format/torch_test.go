package format_test

import (
	"testing"

	"github.com/distattr/distattrd/program"
)

func TestTorchReadsTheNewerDTypes(t *testing.T) {
	p := read(t, torchFile(`"inputs":[{"as_tensors":[{"name":"a"},{"name":"b"},{"name":"c"}]}],
		"tensor_values":{"a":{"dtype":33},"b":{"dtype":34},"c":{"dtype":35}}`))
	same(t, "dtypes", []program.DType{program.Float8E8M0, program.Uint32, program.Uint64},
		[]program.DType{p.Vars[0].DType, p.Vars[1].DType, p.Vars[2].DType})
}

func TestTorchFindsTensorsInEveryKindOfArgument(t *testing.T) {
	p := read(t, torchFile(`"inputs":[{"as_nested_tensors":[[{"name":"a"}],[{"name":"b"},{"name":"c"}]]}],
		"nodes":[{"target":"torch.ops.my.op.default","inputs":[
			{"name":"nested","arg":{"as_nested_tensors":[[{"name":"c"},{"name":"a"}],[],[{"name":"b"}]]}},
			{"name":"given","arg":{"as_optional_tensor":{"as_tensor":{"name":"b"}}}},
			{"name":"omitted","arg":{"as_optional_tensor":{"as_none":true}}},
			{"name":"options","arg":{"as_string_to_argument":{
				"z":{"as_tensor":{"name":"a"}},"n":{"as_int":1},"k":{"as_tensor":{"name":"c"}}}}},
			{"name":"tiles","arg":{"as_int_lists":[[1],[2,3]]}}],
			"outputs":[{"as_optional_tensor":{"as_none":true}},{"as_optional_tensor":{"as_tensor":{"name":"y"}}}]}],
		"outputs":[{"as_optional_tensor":{"as_tensor":{"name":"y"}}}],
		"tensor_values":{"a":{"dtype":7},"b":{"dtype":7},"c":{"dtype":7},"y":{"dtype":7}}`))
	same(t, "the program's inputs", []string{"a", "b", "c"}, p.Inputs)
	same(t, "the op's inputs", []program.Slot{
		{Name: "nested", Vars: []string{"c", "a", "b"}},
		{Name: "given", Vars: []string{"b"}},
		{Name: "options", Vars: []string{"c", "a"}},
	}, p.Ops[0].Inputs)
	same(t, "the op's outputs", []string{"", "y"}, p.Ops[0].OutputNames())
	same(t, "the program's outputs", []string{"y"}, p.Outputs)
}

// A flag that is known only when the program runs must not be taken for one that is off.
func TestTorchKeepsSymbolicFlagsAndFloats(t *testing.T) {
	p := read(t, torchFile(`"nodes":[{"target":"torch.ops.my.op.default","inputs":[
			{"name":"is_causal","arg":{"as_sym_bool":{"as_name":"gt"}}},
			{"name":"train","arg":{"as_sym_bool":{"as_bool":true}}},
			{"name":"scale","arg":{"as_sym_float":{"as_name":"item"}}},
			{"name":"p","arg":{"as_sym_float":{"as_float":0.5}}}]}],
		"sym_bool_values":{"gt":{"as_expr":{"expr_str":"StrictGreaterThan(Symbol('s0'), Integer(1))"}}},
		"sym_float_values":{"item":{"as_expr":{"expr_str":"Symbol('zuf0', real=True)"}}}`))
	want := map[string]any{"is_causal": "StrictGreaterThan(s0, 1)", "train": true, "scale": "zuf0", "p": 0.5}
	same(t, "attributes", want, p.Ops[0].Attrs)
}
