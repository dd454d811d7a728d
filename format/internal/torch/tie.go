package torch

import (
	"maps"
	"slices"
	"strings"

	"github.com/distattr/distattrd/program"
)

// tie makes one variable of the names that a weight has. The first that the
// graph declares is kept, as named_parameters and save_pretrained keep it.
func tie(top *program.Block, storage Storage) {
	weights := map[string]*program.Var{}
	var names []string
	for _, v := range top.Vars {
		if v.Role == program.Parameter || v.Role == program.Buffer {
			weights[v.Name] = v
			names = append(names, v.Name)
		}
	}
	// A strict export declares only one of the names.
	for _, name := range slices.Sorted(maps.Keys(storage)) {
		if weights[name] == nil {
			names = append(names, name)
		}
	}
	standIns := findStandIns(top, weights, names)
	kept := map[[2]string]*program.Var{}
	renamed := map[string]string{}
	for _, name := range names {
		key := [2]string{"elements", storage[name]}
		if storage[name] == "" {
			key = [2]string{"read as", standIns[name]}
		}
		v, first := weights[name], kept[key]
		switch {
		case key[1] == "":
		case first == nil:
			kept[key] = v
		case v == nil || v.Role == first.Role && sameType(v, first):
			first.Aliases = append(first.Aliases, name)
			if v != nil {
				renamed[name] = first.Name
			}
		}
	}
	if len(renamed) > 0 {
		top.Vars = slices.DeleteFunc(top.Vars, func(v *program.Var) bool { return renamed[v.Name] != "" })
		rename(top, renamed)
	}
}

func sameType(a, b *program.Var) bool { return a.DType == b.DType && slices.Equal(a.Shape, b.Shape) }

// findStandIns returns, by name, the weight that the graph reads for it. The
// exporter reads a tied weight under just one of its names. So if nothing reads
// "embed.weight", and the module "embed" reads "head.weight", the two are tied.
func findStandIns(top *program.Block, weights map[string]*program.Var, names []string) map[string]string {
	standIns := map[string]string{}
	// inPlaceOf lists, by the name that a module's weight would have, up to two weights that the module reads.
	inPlaceOf := map[string][]string{}
	eachBlock(top, func(b *program.Block) {
		for _, op := range b.Ops {
			for _, name := range op.InputNames() {
				if weights[name] == nil {
					continue
				}
				standIns[name] = name
				own := op.Scope + "." + name[strings.LastIndexByte(name, '.')+1:]
				if op.Scope != "" && !strings.HasPrefix(name, op.Scope+".") &&
					len(inPlaceOf[own]) < 2 && !slices.Contains(inPlaceOf[own], name) {
					inPlaceOf[own] = append(inPlaceOf[own], name)
				}
			}
		}
	})
	for _, name := range names {
		read := inPlaceOf[name]
		if standIns[name] == "" && len(read) == 1 &&
			(weights[name] == nil || sameType(weights[name], weights[read[0]])) {
			standIns[name] = read[0]
		}
	}
	return standIns
}

func eachBlock(b *program.Block, visit func(*program.Block)) {
	visit(b)
	for _, op := range b.Ops {
		for _, body := range op.Blocks {
			eachBlock(body, visit)
		}
	}
}

// rename changes every use of some variables.
func rename(top *program.Block, renamed map[string]string) {
	replace := func(names []string) {
		for i, name := range names {
			if to, ok := renamed[name]; ok {
				names[i] = to
			}
		}
	}
	eachBlock(top, func(b *program.Block) {
		replace(b.Outputs)
		for _, op := range b.Ops {
			for _, slot := range op.Inputs {
				replace(slot.Vars)
			}
		}
	})
	for _, v := range top.Vars {
		if to, ok := renamed[v.GradientOf]; ok {
			v.GradientOf = to
		}
	}
}
