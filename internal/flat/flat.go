// Package flat numbers a program's variables and ops, so that passes can index
// slices instead of resolving names.
package flat

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/symbols"
	"github.com/distattr/distattrd/program"
)

// A Graph lists variables block by block, and ops in execution order, with the
// ops of a body right after the op that owns it. It is immutable.
type Graph struct {
	Program *program.Program
	Vars    []Var
	Ops     []Op
	Root    Block
	// Operands counts the inputs and outputs of all ops.
	Operands int
	// Names maps each name of the outermost block to its variable.
	Names map[string]int32
}

// A Var is a variable and its place among the ops.
type Var struct {
	*program.Var
	// Writer is the first op that writes it, or -1, and Writes counts them.
	Writer, Writes int32
	// Result says that it is one of the program's results.
	Result bool
	// Nested says that a body declares it.
	Nested bool
}

// SettledBefore reports whether the variable has one value, and has it before op i.
func (v Var) SettledBefore(i int32) bool { return v.Writes <= 1 && v.Writer < i }

// An Op is an op with its operands resolved; -1 is an omitted operand.
type Op struct {
	*program.Op
	In, Out []int32
	// First is the number of operands that earlier ops have.
	First int32
	// Owner is the op whose body holds it, or -1.
	Owner  int32
	Bodies []Block
	// End is the first op after its bodies.
	End int32
}

// A Block is a block's arguments, results and span of ops and of variables.
type Block struct {
	Name       string
	In, Out    []int32
	Start, End int32
	Vars       int32 // the first one that it declares
}

// New numbers a verified program.
func New(p *program.Program) *Graph {
	g := &Graph{Program: p, Vars: make([]Var, 0, len(p.Vars)), Ops: make([]Op, 0, len(p.Ops))}
	g.Root = g.add(&p.Block, nil, -1)
	for _, v := range g.Root.Out {
		g.Vars[v].Result = true
	}
	if len(g.Root.Out) == 0 {
		// With no declared results, whatever nothing reads is one.
		for _, op := range g.Ops {
			for _, v := range op.In {
				if v >= 0 {
					g.Vars[v].Result = false
				}
			}
			for _, v := range op.Out {
				if v >= 0 {
					g.Vars[v].Result = !g.Vars[v].Nested
				}
			}
		}
	}
	return g
}

// A scope has the names of the variables numbered from first.
type scope struct {
	names *symbols.Table
	first int32
}

func (g *Graph) add(b *program.Block, scopes []scope, owner int32) Block {
	out := Block{Name: b.Name, Start: int32(len(g.Ops)), Vars: int32(len(g.Vars))}
	names := symbols.New(len(b.Vars))
	for _, v := range b.Vars {
		names.Add(v.Name)
		g.Vars = append(g.Vars, Var{Var: v, Writer: -1, Nested: owner >= 0})
	}
	if owner < 0 {
		g.Names = names.Index
	}
	scopes = append(scopes, scope{names, out.Vars})
	var arena []int32
	resolve := func(names []string) []int32 {
		if cap(arena)-len(arena) < len(names) {
			arena = make([]int32, 0, max(len(names), min(4*len(b.Ops), 4096)))
		}
		start := len(arena)
		for _, name := range names {
			id := int32(-1)
			for _, s := range slices.Backward(scopes) {
				if v := s.names.Find(name); v >= 0 {
					id = s.first + v
					break
				}
			}
			arena = append(arena, id)
		}
		return arena[start:len(arena):len(arena)]
	}
	out.In, out.Out = resolve(b.Inputs), resolve(b.Outputs)
	for _, source := range b.Ops {
		i := int32(len(g.Ops))
		op := Op{Op: source, In: resolve(source.InputNames()), Out: resolve(source.OutputNames()), First: int32(g.Operands), Owner: owner}
		g.Operands += len(op.In) + len(op.Out)
		for _, v := range op.Out {
			if v >= 0 {
				if g.Vars[v].Writes++; g.Vars[v].Writer < 0 {
					g.Vars[v].Writer = i
				}
			}
		}
		g.Ops = append(g.Ops, op)
		for _, inner := range source.Blocks {
			op.Bodies = append(op.Bodies, g.add(inner, scopes, i))
		}
		op.End = int32(len(g.Ops))
		g.Ops[i] = op
	}
	out.End = int32(len(g.Ops))
	return out
}

// Label names op i in a message.
func (g *Graph) Label(i int32) string { return g.Ops[i].Label(int(i)) }

// CheckOrder reports an activation that is read before anything writes it,
// which is a cycle or ops out of order.
func (g *Graph) CheckOrder() error {
	given := make([]bool, len(g.Vars))
	for _, v := range g.Root.In {
		given[v] = true
	}
	for i, op := range g.Ops {
		for _, v := range op.In {
			if v < 0 || given[v] || g.Vars[v].Role != program.Activation || g.Vars[v].Opaque {
				continue
			}
			// A body may read what its later ops wrote on an earlier round.
			if w := g.Vars[v].Writer; w >= int32(i) && op.Owner < 0 && len(op.Bodies) == 0 {
				return fmt.Errorf("%s reads %q before %s writes it: the ops form a cycle or are out of order",
					g.Label(int32(i)), g.Vars[v].Name, g.Label(w))
			}
		}
		for _, b := range op.Bodies {
			for _, v := range b.In {
				given[v] = true
			}
		}
	}
	return nil
}
