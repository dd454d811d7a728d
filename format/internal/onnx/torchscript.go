package onnx

import (
	"regexp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/program"
)

// foldedMatrix matches the name that TorchScript's exporter gives to a linear layer's weight once it has transposed it.
var foldedMatrix = regexp.MustCompile(`^onnx::MatMul_\d+$`)

// nameLinearWeights gives such weights their names and dim order back. The file does not say what was folded, so the
// module must look like a linear layer: a MatMul, at most an Add besides, and no module inside.
func nameLinearWeights(b *program.Block) {
	vars := make(map[string]*program.Var, len(b.Vars))
	for _, v := range b.Vars {
		vars[v.Name] = v
	}
	var paths []string
	modules := map[string][]*program.Op{}
	for _, op := range b.Ops {
		if end := strings.LastIndexByte(op.Name, '/'); end > 0 && op.Name[0] == '/' {
			path := op.Name[1 : end+1]
			paths = append(paths, path)
			modules[path] = append(modules[path], op)
		}
	}
	sorted := slices.Compact(slices.Sorted(slices.Values(paths)))
	for _, path := range paths {
		ops := modules[path]
		if ops[0].Type != "MatMul" || len(ops) > 2 || len(ops) == 2 && ops[1].Type != "Add" {
			continue
		}
		at, _ := slices.BinarySearch(sorted, path)
		in := ops[0].InputNames()
		if len(in) != 2 || at+1 < len(sorted) && strings.HasPrefix(sorted[at+1], path) {
			continue
		}
		v, name := vars[in[1]], layerName(path, ops)+".weight"
		if v == nil || !v.Role.Persistent() || !foldedMatrix.MatchString(v.Name) {
			continue
		}
		if len(v.Shape) == 2 && v.DType.IsFloat() && v.OriginalName == "" && vars[name] == nil {
			v.Role, v.Value, v.OriginalName, v.OriginalDims = program.Parameter, nil, name, []int{1, 0}
		}
	}
}

// layerName returns a linear layer's name. Its bias has that in full, whereas a path leaves out a ModuleDict.
func layerName(path string, ops []*program.Op) string {
	for _, input := range ops[len(ops)-1].InputNames() {
		if name, isBias := strings.CutSuffix(input, ".bias"); isBias {
			return name
		}
	}
	return moduleName(path)
}

// moduleName turns a node's path into a module's name. A path repeats the name of a Sequential in that of each
// of its items, so "net/net.0/fc/" is net.0.fc.
func moduleName(path string) string {
	var parts []string
	previous := ""
	for part := range strings.SplitSeq(strings.TrimSuffix(path, "/"), "/") {
		parts = append(parts, strings.TrimPrefix(part, previous+"."))
		previous = part
	}
	return strings.Join(parts, ".")
}
