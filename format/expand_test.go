package format_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/budget"
)

func list(item string, n int) string { return strings.Repeat(item+",", n-1) + item }

func pirFile(ops string) []byte {
	return []byte(`{"base_code":{"magic":"pir"},"program":{"regions":[{"blocks":[{"ops":[` + ops + `]}]}]}}`)
}

func torchFile(graph string) []byte { return []byte(`{"graph_module":{"graph":{` + graph + `}}}`) }

// onnxCalls returns a model that calls one function many times.
func onnxCalls(name string, calls int, function []byte) []byte {
	graph := bytes.Repeat(msg(1, msg(4, name)), calls)
	return msg(1, 8, 8, msg(2, 18), 7, graph, 25, append(msg(1, name), function...))
}

func TestFilesThatRepeatTheirPartsAreRefused(t *testing.T) {
	long, tensor := strings.Repeat("n", 60_000), `{"as_tensor":{"name":"a"}}`
	doubling := `{"#":"1.data","O":[{"%":1}]}`
	for i := 1; i < 40; i++ {
		doubling += fmt.Sprintf(`,{"#":"0.combine","I":[{"%%":%d},{"%%":%[1]d}],"O":[{"%%":%d}]}`, i, i+1)
	}
	sum := msg(7, append(bytes.Repeat(msg(1, "a"), 20_000), msg(4, "Sum")...))
	var owner, forward []byte
	for i := range 2000 {
		owner = append(owner, msg(4, msg(3, "while", 4, msg(12, i+2)))...)
		forward = append(forward, msg(3, msg(1, fmt.Sprint(i)))...)
	}
	for name, data := range map[string][]byte{
		"lists of lists": pirFile(doubling),
		"a list's name": pirFile(`{"#":"p","A":[0,0,0,"` + long + `"],` +
			`"O":{"%":1,"TT":{"#":"0.t_vec","D":[` + list("{}", 5000) + `]}}}`),
		"a function's name":  onnxCalls(long, 1, sum),
		"a function's body":  onnxCalls("F", 20_000, sum),
		"a function's input": onnxCalls("F", 20_000, bytes.Repeat(msg(4, "a"), 20_000)),
		"a very long name":   msg(1, 8, 7, msg(1, msg(1, strings.Repeat(long, 200)))),
		"a forward block":    append(msg(1, append(msg(1, 0), owner...), 1, forward), bytes.Repeat(msg(1, msg(5, 1)), 2000)...),
		"a tensor's sizes": torchFile(`"inputs":[` + list(tensor, 3000) + `],` +
			`"tensor_values":{"a":{"dtype":7,"sizes":[` + list(`{"as_int":1}`, 3000) + `]}}`),
		"a graph's name": torchFile(`"nodes":[{"inputs":[{"arg":{"as_graph":{"name":"` + long + `",` +
			`"graph":{"outputs":[` + list(tensor, 3000) + `]}}}}]}]`),
		"a symbol": torchFile(`"nodes":[{"inputs":[` + list(`{"arg":{"as_sym_int":{"as_name":"s"}}}`, 3000) + `]}],` +
			`"sym_int_values":{"s":{"as_expr":{"expr_str":"` + long + `"}}}`),
		"a scope": torchFile(`"nodes":[{"metadata":{"nn_module_stack":"k,` + long + `,c"},` +
			`"inputs":[` + list(`{"arg":`+tensor+`}`, 3000) + `]}]`),
	} {
		if _, err := format.Read(gzipped(data)); err == nil || !strings.Contains(err.Error(), "expands to far more") {
			t.Errorf("%s: %.200v", name, err)
		}
	}
}

func TestReadingIsChargedBeforeItIsDone(t *testing.T) {
	for name, data := range map[string][]byte{
		"a safetensors header": safetensors(`{"a":{"shape":[`+list("0", 100_000)+`]}}`, 0),
		"a list of weights":    zipped("m/data/weights/model_weights_config.json", []byte(`{"config":{`+list(`"":{}`, 300_000)+`}}`)),
		"short items":          torchFile(`"inputs":[` + list("0", 30_000) + `]`),
		"a long name":          torchFile(`"inputs":[{"as_tensor":{"name":"` + strings.Repeat("n", 300_000) + `"}}]`),
		"a shared attribute":   onnxCalls("F", 100, msg(7, msg(5, append(msg(1, "texts"), bytes.Repeat(msg(9, "a"), 10_000)...)))),
	} {
		ctx, _ := budget.New(t.Context(), budget.NewPool("files", 1<<40, 0), func() budget.Limits {
			return budget.Limits{Steps: 1 << 40, Bytes: 8 << 20}
		})
		if _, err := format.ReadContext(ctx, data); !budget.Exceeded(err) {
			t.Errorf("%s: %.200v", name, err)
		}
	}
}
