package flat

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// The roles that a tensor can have besides those of package program.
const (
	RoleGradient  = "gradient"
	RoleOptimizer = "optimizer"
)

// An Extra is a tensor that a plan has and its program lacks: one that the plan
// file declares, or a gradient or state that the optimiser adds.
type Extra struct {
	Name string
	// Role is RoleGradient, RoleOptimizer or the text of a persistent program.Role.
	Role         string
	OriginalDims []int
}

// OfOptimizer reports whether the optimiser added e, which may be nil.
func (e *Extra) OfOptimizer() bool {
	return e != nil && (e.Role == RoleGradient || e.Role == RoleOptimizer)
}

// Parameter splits the name of an optimiser's tensor, as "w.exp_avg" into "w" and "exp_avg".
func (e *Extra) Parameter() (name, suffix string) {
	dot := strings.LastIndexByte(e.Name, '.')
	return e.Name[:max(dot, 0)], e.Name[dot+1:]
}

// A Roster names all the tensors of a plan. They are numbered as the graph's
// variables are, and the extras follow those.
type Roster struct {
	// Flat is the program.
	Flat   *Graph
	Extras []Extra
	// Trains says that the plan has an optimiser, which makes gradients persistent.
	Trains bool

	extraNames map[string]int32
}

// NewRoster takes ownership of extras.
func NewRoster(g *Graph, extras []Extra, trains bool) *Roster {
	r := &Roster{Flat: g, Extras: extras, Trains: trains, extraNames: make(map[string]int32, len(extras))}
	for i, e := range extras {
		r.extraNames[e.Name] = int32(len(g.Vars) + i)
	}
	return r
}

// Clone returns a roster that can be added to without changing r.
func (r *Roster) Clone() *Roster { return NewRoster(r.Flat, slices.Clone(r.Extras), r.Trains) }

// Add appends an extra and returns its number. Only the maker of a roster may call it.
func (r *Roster) Add(work *budget.Meter, e Extra) (int32, error) {
	if _, taken := r.Find(e.Name); taken {
		return 0, fmt.Errorf("there is already a tensor named %q", e.Name)
	}
	work.Hold(budget.Program, 300+len(e.Name))
	work.Spend(budget.Program, 200)
	v := r.Count()
	r.extraNames[e.Name] = v
	r.Extras = append(r.Extras, e)
	return v, nil
}

// Count returns the number of tensors.
func (r *Roster) Count() int32 { return int32(len(r.Flat.Vars) + len(r.Extras)) }

// Extra returns tensor v if it is an extra, and nil if it is the program's own.
func (r *Roster) Extra(v int32) *Extra {
	if i := int(v) - len(r.Flat.Vars); i >= 0 {
		return &r.Extras[i]
	}
	return nil
}

// Var returns v's declaration. That of an extra has only its name.
func (r *Roster) Var(v int32) *program.Var {
	if e := r.Extra(v); e != nil {
		return &program.Var{Name: e.Name}
	}
	return r.Flat.Vars[v].Var
}

// Name returns v's name in plan files and reports.
func (r *Roster) Name(v int32) string {
	if e := r.Extra(v); e != nil {
		return e.Name
	}
	return r.Flat.Name(v)
}

// Aliases returns the other names under which a checkpoint may hold v.
func (r *Roster) Aliases(v int32) []string {
	if r.Extra(v) != nil {
		return nil
	}
	source := r.Var(v)
	if source.OriginalName == r.Name(v) {
		return source.Aliases
	}
	return OriginalNames(source)
}

// CheckpointNames returns v's name and aliases. A name that an exporter made up
// is left out, since another export may give it to another tensor.
func (r *Roster) CheckpointNames(v int32) []string {
	return append([]string{r.Name(v)}, r.Aliases(v)...)
}

// FormerName returns the name that TorchScript's exporter made up for a transposed matrix, if reports give v its
// module's. Plan files may still say under that name where its elements come from.
func (r *Roster) FormerName(v int32) string {
	source := r.Var(v)
	if r.Renamed(v) && strings.HasPrefix(source.Name, "onnx::") && slices.Equal(source.OriginalDims, []int{1, 0}) {
		return source.Name
	}
	return ""
}

// Renamed reports whether reports give v its original name and not its stored
// one. The stored name then stands for the tensor in its stored dim order.
func (r *Roster) Renamed(v int32) bool {
	source := r.Var(v)
	return source.OriginalName != source.Name && source.OriginalName == r.Name(v)
}

// Role returns RoleGradient, RoleOptimizer or the text of a program.Role.
func (r *Roster) Role(v int32) string {
	if e := r.Extra(v); e != nil {
		return e.Role
	}
	if r.Flat.Vars[v].GradientOf != "" {
		return RoleGradient
	}
	return r.Flat.Vars[v].Role.String()
}

// OriginalDims returns the order that ToStored and ToOriginal take for v.
func (r *Roster) OriginalDims(v int32) []int {
	if e := r.Extra(v); e != nil {
		return e.OriginalDims
	}
	return r.Flat.Vars[v].OriginalDims
}

// Staged reports whether a pipeline, if there is one, chooses v's stages. A tensor
// that is declared beside a graph is on all stages, and the pipeline's axis may cut it.
func (r *Roster) Staged(v int32) bool { return r.Extra(v) == nil || len(r.Flat.Ops) == 0 }

// KeepsGradient reports whether the graph's variable v is a gradient that the optimiser keeps between microbatches.
func (r *Roster) KeepsGradient(v int32) bool {
	source := r.Flat.Vars[v]
	return r.Trains && source.GradientOf != "" && !source.Role.Persistent()
}

// Persistent returns a new list of the tensors that outlive a step, in the order of their slots in memory.
func (r *Roster) Persistent() []int32 {
	vars := slices.Clone(r.Flat.Persistent)
	for v := range r.Count() {
		if r.Extra(v) != nil || r.KeepsGradient(v) {
			vars = append(vars, v)
		}
	}
	return vars
}

// Find returns the tensor that has a name.
func (r *Roster) Find(name string) (int32, bool) {
	v, ok := r.Flat.Find(name)
	if !ok {
		v, ok = r.extraNames[name]
	}
	return v, ok
}

// Lookup is Find with an error that wraps ErrNotFound and suggests a name.
func (r *Roster) Lookup(work *budget.Meter, name string) (int32, error) {
	v, ok := r.Find(name)
	if !ok {
		return 0, fmt.Errorf("tensor %q %w%s", name, ErrNotFound, suggest.HintAmong(work, name, r.allNames()))
	}
	return v, nil
}

// Hint suggests the name that a pattern which matches nothing was meant for.
func (r *Roster) Hint(work *budget.Meter, pattern glob.Pattern) string {
	return suggest.HintWithin(work, pattern.Fragment(), r.allNames())
}

// allNames lists the persistent tensors first, so that hints prefer them.
func (r *Roster) allNames() []string {
	var names []string
	for _, v := range r.Flat.Persistent {
		names = append(names, r.Name(v))
	}
	for _, e := range r.Extras {
		names = append(names, e.Name)
	}
	for i, v := range r.Flat.Vars {
		if !v.Role.Persistent() {
			names = append(names, r.Flat.names[i])
		}
	}
	return names
}
