package onnx

import (
	"regexp"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

func isStatistic(name string) bool {
	return strings.HasSuffix(name, "running_mean") || strings.HasSuffix(name, "running_var") ||
		strings.HasSuffix(name, "num_batches_tracked")
}

// roleOf tells weights from constants. ONNX does not, so where PyTorch left no
// note, a weight is what has a module's dotted name or is too large to be a
// setting, and is not plainly a table of indexes or a mask.
func roleOf(t *tensor, info *valueInfo) program.Role {
	if info != nil {
		switch {
		case info.kind == "PARAMETER":
			return program.Parameter
		case info.kind == "BUFFER":
			return program.Buffer
		case info.kind != "" || info.foldedFrom != "":
			return program.Const
		}
	}
	elements, _ := distattr.Elements(t.Shape)
	quantised := t.DType.Bits() <= 8 && t.DType != program.Bool && t.DType != program.String
	switch {
	case isStatistic(t.name):
		return program.Buffer
	case !t.DType.IsFloat() && !quantised:
		return program.Const
	case elements > 8 || strings.HasSuffix(t.name, "weight") || strings.HasSuffix(t.name, "bias"):
		return program.Parameter
	}
	return program.Const
}

var (
	onlySource = regexp.MustCompile(`^\['([^']+)'\]$`)
	// The exporter names a value val_N when it made it up, as for the transpose
	// inside a linear layer, and otherwise after the op that the model called.
	transposed = regexp.MustCompile(`^(val|t|transpose|numpy_t)(_\d+)?$`)
)

// restoreNames gives weights back the names that PyTorch's exporter dropped.
func restoreNames(b *program.Block, g *graph) {
	vars := make(map[string]*program.Var, len(g.initializers))
	for _, v := range b.Vars {
		if v.Role.Persistent() {
			vars[v.Name] = v
		}
	}
	multiplies := map[string]bool{}
	for _, op := range b.Ops {
		if in := op.InputNames(); op.Type == "MatMul" && len(in) == 2 {
			multiplies[in[1]] = true
		}
	}
	for _, info := range g.infos {
		v := vars[info.Name]
		if v == nil || !v.DType.IsFloat() {
			continue
		}
		// The exporter's metadata names the weight that a constant was folded from, but not the op
		// that was folded. So a name is restored only where the dim order is certain too.
		source := onlySource.FindStringSubmatch(info.foldedFrom)
		if source == nil || !strings.Contains(source[1], ".") {
			continue
		}
		if len(v.Shape) == 2 && multiplies[v.Name] && transposed.MatchString(v.Name) {
			v.Role, v.Value, v.OriginalName, v.OriginalDims = program.Parameter, nil, source[1], []int{1, 0}
		} else if strings.HasSuffix(source[1], ".weight") || strings.HasSuffix(source[1], ".bias") {
			v.Role, v.Value = program.Parameter, nil
		}
	}
	// The exporter keeps only one name of a tied weight. Recover the embedding's name for it from
	// the module whose Gather reads it.
	aliased := map[[2]string]bool{}
	for _, op := range b.Ops {
		in := op.InputNames()
		if op.Type != "Gather" || len(in) != 2 || !strings.HasPrefix(op.Name, "node_embedding") || op.Scope == "" {
			continue
		}
		v, alias := vars[in[0]], op.Scope+".weight"
		if v != nil && v.Role == program.Parameter && vars[alias] == nil &&
			!strings.HasPrefix(v.Name, op.Scope+".") && !aliased[[2]string{v.Name, alias}] {
			aliased[[2]string{v.Name, alias}] = true
			v.Aliases = append(v.Aliases, alias)
		}
	}
}
