package format_test

import (
	"archive/zip"
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
)

// tiedGraph is what torch.export makes of modules that each apply a 2x2 weight.
// reads lists the weight that the modules embed, layer and head read.
func tiedGraph(declared, reads string) string {
	var inputs, specs, nodes []string
	values := []string{`"y": {"dtype": 7}`}
	tensor := func(name string) string { return fmt.Sprintf(`{"as_tensor": {"name": %q}}`, name) }
	for module := range strings.FieldsSeq(declared) {
		inputs = append(inputs, tensor("p_"+module))
		values = append(values, fmt.Sprintf(`"p_%s": {"dtype": 7, "sizes": [{"as_int": 2}, {"as_int": 2}]}`, module))
		specs = append(specs, fmt.Sprintf(`{"parameter": {"arg": {"name": "p_%s"}, "parameter_name": "%[1]s.weight"}}`, module))
	}
	for i, module := range []string{"embed", "layer", "head"} {
		values = append(values, fmt.Sprintf(`"%s_out": {"dtype": 7}`, module))
		nodes = append(nodes, fmt.Sprintf(`{"target": "sum", "inputs": [{"name": "self", "arg": %s}], "outputs": [%s], `+
			`"metadata": {"nn_module_stack": "key,%s,Module"}}`,
			tensor("p_"+strings.Fields(reads)[i]), tensor(module+"_out"), module))
	}
	return fmt.Sprintf(`{"graph_module": {"graph": {"inputs": [%s], "nodes": [%s], "tensor_values": {%s}}, `+
		`"signature": {"input_specs": [%s]}}}`,
		strings.Join(inputs, ","), strings.Join(nodes, ","), strings.Join(values, ","), strings.Join(specs, ","))
}

// archiveOf stores the weights of embed, layer and head, each given as "path+offset".
func archiveOf(graph, places string) []byte {
	var entries []string
	for i, module := range []string{"embed", "layer", "head"} {
		path, offset, _ := strings.Cut(strings.Fields(places)[i], "+")
		entries = append(entries, fmt.Sprintf(`"%s.weight": {"path_name": %q, "tensor_meta": {"storage_offset": {"as_int": %s}}}`,
			module, path, offset))
	}
	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	for name, data := range map[string]string{
		"models/model.json": graph, "data/weights/a": "elements", "data/weights/b": "elements", "data/weights/empty": "",
		"data/weights/model_weights_config.json": `{"config": {` + strings.Join(entries, ",") + "}}",
	} {
		w, _ := archive.Create("m/" + name)
		_, _ = w.Write([]byte(data))
	}
	_ = archive.Close()
	return out.Bytes()
}

func TestTiedWeightsAreOneTensor(t *testing.T) {
	const all, meta = "embed layer head", "empty+0 empty+0 empty+0"
	const tied = "embed.weight[head.weight] layer.weight[] reads embed.weight layer.weight embed.weight"
	const apart = "embed.weight[] layer.weight[] head.weight[] reads embed.weight layer.weight head.weight"
	for name, c := range map[string]struct {
		file []byte
		want string
	}{
		"one storage":             {archiveOf(tiedGraph(all, "head layer head"), "a+0 b+0 a+0"), tied},
		"both names are read":     {archiveOf(tiedGraph(all, all), "a+0 b+0 a+0"), tied},
		"a strict export":         {archiveOf(tiedGraph("embed layer", "embed layer embed"), "a+0 b+0 a+0"), tied},
		"views of one storage":    {archiveOf(tiedGraph(all, all), "a+0 a+4 a+8"), apart},
		"meta weights":            {archiveOf(tiedGraph(all, all), meta), apart},
		"tied meta weights":       {archiveOf(tiedGraph(all, "head layer head"), meta), tied},
		"a strict export on meta": {archiveOf(tiedGraph("embed layer", "embed layer embed"), meta), tied},
		"the graph alone":         {[]byte(tiedGraph(all, "head layer head")), tied},
	} {
		p := read(t, c.file)
		var words []string
		for _, v := range p.Vars {
			if v.Role.Persistent() {
				words = append(words, fmt.Sprint(v.Name, v.Aliases))
			}
		}
		words = append(words, "reads")
		for _, op := range p.Ops {
			words = append(words, op.InputNames()...)
		}
		same(t, name, c.want, strings.Join(words, " "))
	}
	if _, err := format.Read(archiveOf(tiedGraph(all, all), "a+0 b+0 a+")); err == nil ||
		!strings.Contains(err.Error(), "model_weights_config.json is damaged") {
		t.Errorf("got %v for a damaged list of weights", err)
	}
}
