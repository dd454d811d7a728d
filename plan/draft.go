package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A tensorKind is a dtype and a shape, in which -1 is unknown.
type tensorKind struct {
	dtype    program.DType
	shape    []int64
	unranked bool
}

func (t tensorKind) known() bool { return !t.unranked && !slices.Contains(t.shape, -1) }

func (t tensorKind) rank() int {
	if t.unranked {
		return -1
	}
	return len(t.shape)
}

// A draft is a plan under construction.
type draft struct {
	*Plan
	work *budget.Meter
	cfg  *config
	// kinds and stated hold an entry per variable, extras included.
	kinds  []tensorKind
	stated []*statement
	// opAttrs holds the attribute stated for each op that has one.
	opAttrs  map[int32]*distattr.OpAttr
	placeIDs map[string]int32
	// stageMeshes holds the pipeline's stages, as indexes into meshes.
	stageMeshes []int32
	// foreign says that a stated attribute brought a mesh of its own.
	foreign bool
	// uncounted counts the tensors whose size is not known.
	uncounted      int
	firstUncounted int32
	routeIDs       map[[2]int32]int32
	// completion is set once the program is completed.
	*completion
}

func newDraft(work *budget.Meter, g *Graph, cfg *config, complete bool) *draft {
	metered.Mesh(work, cfg.mesh)
	frozen := &distattrv1.FrozenPlan{Spec: cfg.Spec, Completed: complete, Summary: &Summary{
		Mesh: cfg.mesh.String(), Ops: int32(len(g.flat.Ops)), MemoryBytes: cfg.memory, ReserveBytes: cfg.reserve,
	}}
	p := &Plan{graph: g, frozen: frozen, meshes: distattr.Meshes{cfg.mesh}, extraNames: map[string]int32{}}
	return &draft{Plan: p, work: work, cfg: cfg, opAttrs: map[int32]*distattr.OpAttr{}, placeIDs: map[string]int32{},
		routeIDs: map[[2]int32]int32{}}
}

func (d *draft) warn(format string, args ...any) {
	d.frozen.Warnings = append(d.frozen.Warnings, fmt.Sprintf(format, args...))
}

func (d *draft) notCounted(what string) {
	if s := d.frozen.Summary; !slices.Contains(s.NotCounted, what) {
		s.NotCounted = append(s.NotCounted, what)
	}
}

// declare adds the plan file's own tensors.
func (d *draft) declare() error {
	d.kinds = make([]tensorKind, len(d.graph.flat.Vars), len(d.graph.flat.Vars)+len(d.cfg.declared))
	// With no model they are the model; beside one, they are its caches.
	usual := program.State
	if len(d.kinds) == 0 {
		usual = program.Parameter
	}
	for i, v := range d.cfg.declared {
		if _, err := d.addExtra(v.Name, cmp.Or(v.Role, usual).String(), nil, tensorKind{dtype: v.DType, shape: v.Shape}); err != nil {
			return at(d.cfg.Spec, "tensors", i, err)
		}
	}
	return nil
}

func (d *draft) addExtra(name, role string, originalDims []int, kind tensorKind) (int32, error) {
	if _, taken := d.find(name); taken {
		return 0, fmt.Errorf("there is already a tensor named %q", name)
	}
	d.work.Hold(budget.Program, 300+len(name))
	v := int32(len(d.kinds))
	d.extraNames[name], d.kinds = v, append(d.kinds, kind)
	d.frozen.Extras = append(d.frozen.Extras, &distattrv1.FrozenTensor{Name: name, Role: role, OriginalDims: toInt32(originalDims)})
	return v, nil
}

// bind gives each variable its declared type, with the plan file's dims and shapes filled in.
func (d *draft) bind() error {
	g := d.graph.flat
	// An input's whole shape also binds the names of its dims.
	for _, s := range d.cfg.Shapes {
		if v, ok := d.graph.find(s.GetName()); ok && len(g.Vars[v].DimNames) == len(s.GetShape()) {
			for dim, name := range g.Vars[v].DimNames {
				if _, bound := d.cfg.dims[name]; !bound && name != "" && s.Shape[dim] >= 0 {
					d.cfg.dims[name] = s.Shape[dim]
				}
			}
		}
	}
	sizes := map[string]int64{}
	for i, v := range g.Vars {
		kind := tensorKind{v.DType, v.Shape, v.Unranked}
		for dim, name := range v.DimNames {
			if name == "" || v.Shape[dim] != -1 {
				continue
			}
			size, seen := sizes[name]
			if !seen {
				d.work.Spend(budget.Names, 2000+1000*min(len(name), 1024))
				if size, seen = dimexpr.Eval(name, d.cfg.dims); !seen {
					size = -1
				}
				sizes[name] = size
			}
			d.work.Spend(budget.Program, 100+8*len(kind.shape))
			kind.shape = slices.Clone(kind.shape)
			kind.shape[dim] = size
		}
		d.kinds[i] = kind
	}
	for i, s := range d.cfg.Shapes {
		if err := d.bindShape(s); err != nil {
			return at(d.cfg.Spec, "shapes", i, err)
		}
	}
	return nil
}

func (d *draft) bindShape(s *InputShape) error {
	v, ok := d.graph.find(s.GetName())
	if !ok {
		var inputs []string
		for _, v := range d.graph.flat.Vars {
			if v.Role == program.Input {
				inputs = append(inputs, v.Name)
			}
		}
		return fmt.Errorf("the program has no tensor %q%s", s.GetName(), suggest.HintAmong(d.work, s.GetName(), inputs))
	}
	if _, err := distattr.Elements(s.Shape); err != nil {
		return fmt.Errorf("%q: %w", s.Name, err)
	}
	kind := &d.kinds[v]
	if !kind.unranked && !slices.EqualFunc(kind.shape, s.Shape, func(a, b int64) bool { return a == -1 || a == b }) {
		return fmt.Errorf("%q has shape %v (-1 is free), which %v contradicts", s.Name, kind.shape, s.Shape)
	}
	kind.shape, kind.unranked = s.Shape, false
	return nil
}

// place returns the index of a type with a sharding on a mesh.
func (d *draft) place(kind tensorKind, m int32, s distattr.Sharding) (int32, error) {
	metered.Sharding(d.work, s)
	text := s.Text(d.meshes[m])
	d.work.Spend(budget.Shardings, 1000+len(text))
	key := fmt.Sprint(kind, m, text)
	if i, ok := d.placeIDs[key]; ok {
		return i, nil
	}
	d.work.Hold(budget.Shardings, 500+3*len(text)+100*metered.Terms(s.Dims...))
	pl, err := newPlace(d.work, kind, m, d.meshes[m], s)
	if err != nil {
		return 0, err
	}
	d.placeIDs[key], d.places = int32(len(d.places)), append(d.places, pl)
	d.frozen.Places = append(d.frozen.Places,
		&distattrv1.FrozenPlace{Dtype: string(kind.dtype), Shape: kind.shape, Unranked: kind.unranked, Mesh: m, Sharding: text})
	return int32(len(d.places) - 1), nil
}

// placeAsStated places each variable as stated, or replicated.
func (d *draft) placeAsStated() error {
	if d.cfg.Pipeline != nil {
		return at(d.cfg.Spec, "pipeline", -1, errors.New("stages are assigned by completing the program; it cannot be stored as stated"))
	}
	if len(d.graph.flat.Ops) > 0 {
		d.notCounted("activations and communication: the program is stored as stated")
	}
	d.frozen.VarPlaces = make([]int32, len(d.kinds))
	for v, kind := range d.kinds {
		m, s := int32(0), distattr.Replicated(len(kind.shape))
		if st := d.stated[v]; st != nil && st.mesh >= 0 {
			m, s = st.mesh, st.sharding
		}
		var err error
		if d.frozen.VarPlaces[v], err = d.place(kind, m, s); err != nil {
			return fmt.Errorf("tensor %q: %w", d.name(int32(v)), err)
		}
	}
	return nil
}

func (d *draft) finish() *Plan {
	d.frozen.Spec.Lines = nil
	return d.Plan
}

func toInt32(list []int) []int32 {
	var out []int32
	for _, n := range list {
		out = append(out, int32(n))
	}
	return out
}
