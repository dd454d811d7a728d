package web

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/caveat"
	"github.com/distattr/distattrd/internal/pass/memory"
	"github.com/distattr/distattrd/plan"
)

const (
	// Each explanation searches the graph, so only the first rows of a list get one.
	maxExplained = 1000
	// A longer chain keeps this many links at each end.
	chainEnds = 4
	// Past this many ops, the memory chart calls them by number.
	maxNamedOps = 200_000
)

// A view is all that the page shows of one plan.
type view struct {
	Summary  json.RawMessage `json:"summary"`
	Warnings []string        `json:"warnings"`
	Caveats  []string        `json:"caveats"`
	// Completed is false for a program that is stored as stated, whose activations and collectives are not known.
	Completed bool `json:"completed"`
	geometry
	Tensors     []*tensorGroup     `json:"tensors"`
	Collectives []*collectiveGroup `json:"collectives"`
	Stages      []buffers          `json:"stages"`
	// Alignment is that of the stages' buffers.
	Alignment int64    `json:"alignment"`
	Ops       []string `json:"ops"`
	// writers has the index of the op that first writes each tensor. Exporters
	// number activations, so that op is often all that tells two kinds apart.
	writers map[string]int
}

// A tensorGroup is one row for tensors that differ only in their meshes, and in the numbers in
// their own names and those of the ops that write them.
type tensorGroup struct {
	Label      string   `json:"label"`
	Writer     string   `json:"writer"`
	Role       string   `json:"role"`
	Dtype      string   `json:"dtype"`
	Origin     string   `json:"origin"`
	ShardBytes int64    `json:"shardBytes"`
	Layout     int      `json:"layout"`
	Names      []string `json:"names"`
	Meshes     []int    `json:"meshes"`
	// Writers indexes view.Ops for each name, or is -1.
	Writers []int `json:"writers"`
	// Why explains the first name.
	Why *explanation `json:"why"`
}

// A collectiveGroup is one row for identical collectives whose tensors and ops have names that
// differ only in their numbers.
type collectiveGroup struct {
	Label     string `json:"label"`
	Op        string `json:"op"`
	Pass      string `json:"pass"`
	Kind      string `json:"kind"`
	Axes      string `json:"axes"`
	From      string `json:"from"`
	To        string `json:"to"`
	GroupSize int32  `json:"groupSize"`
	EachBytes int64  `json:"eachBytes"`
	// Runs says how often each runs, and Seconds is for all the runs of all.
	Runs    int64    `json:"runs"`
	Seconds float64  `json:"seconds"`
	Indexes []int32  `json:"indexes"`
	Tensors []string `json:"tensors"`
	ops     []string
	// Why explains the first index.
	Why *explanation `json:"why"`
}

type explanation struct {
	Subject string  `json:"subject"`
	Reason  string  `json:"reason"`
	Chains  []chain `json:"chains"`
}

type chain struct {
	Axis   string `json:"axis"`
	Origin string `json:"origin"`
	// Each link is a tensor, its sharding and an op. Skipped counts the links left out after the first chainEnds.
	Links   [][3]string `json:"links"`
	Skipped int         `json:"skipped"`
}

// buffers is a stage's graph region by column, which compresses better than by row.
type buffers struct {
	Names   []string `json:"names"`
	Kinds   []string `json:"kinds"`
	Offsets []int64  `json:"offsets"`
	Bytes   []int64  `json:"bytes"`
	Starts  []int32  `json:"starts"`
	Ticks   []int32  `json:"ticks"`
}

// Encode returns what the page needs to show p, as gzipped JSON.
func Encode(ctx context.Context, p *plan.Plan) (_ []byte, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	v, err := newView(work, p)
	if err != nil {
		return nil, err
	}
	return gzipJSON(v)
}

func gzipJSON(v any) ([]byte, error) {
	var out bytes.Buffer
	zip := gzip.NewWriter(&out)
	if err := json.NewEncoder(zip).Encode(v); err != nil {
		return nil, err
	}
	err := zip.Close()
	return out.Bytes(), err
}

func newView(work *budget.Meter, p *plan.Plan) (v *view, err error) {
	v = &view{
		Warnings:  p.Warnings(),
		Caveats:   caveat.OfSummary(p.Summary()),
		Completed: p.Completed(),
		geometry:  newGeometry(work, p.Mesh()),
		Alignment: memory.Alignment,
	}
	v.Summary, err = (protojson.MarshalOptions{EmitDefaultValues: true}).Marshal(p.Summary())
	if err != nil {
		return nil, err
	}
	for _, add := range []func(*plan.Plan) error{v.addOps, v.addTensors, v.addCollectives, v.addMemory} {
		if err := add(p); err != nil {
			return nil, err
		}
	}
	return v, nil
}

// chargeRow pays for grouping, encoding and compressing an entry with some texts.
func (v *view) chargeRow(texts ...string) {
	bytes := 100
	for _, text := range texts {
		bytes += len(text)
	}
	v.work.Hold(budget.Answer, 3*bytes)
	v.work.Spend(budget.Answer, 30*bytes)
}

func (v *view) addTensors(p *plan.Plan) error {
	type key struct {
		name, writer, role, dtype, origin string
		layout                            int
	}
	groups := map[key]*tensorGroup{}
	for _, t := range slices.Concat(p.Tensors(), p.Activations()) {
		writer, title := v.writerOf(t.Name)
		v.chargeRow(t.Name, t.Sharding, t.Origin, title)
		v.work.Spend(budget.Ranks, len(t.Mesh)/4)
		m, layout := v.place(p, t)
		k := key{pattern(t.Name), pattern(title), t.Role, t.Dtype, t.Origin, layout}
		g := groups[k]
		if g == nil {
			g = &tensorGroup{Role: t.Role, Dtype: t.Dtype, Origin: t.Origin, ShardBytes: t.ShardBytes, Layout: layout}
			if len(groups) < maxExplained {
				release := v.work.Scratch()
				e, err := p.ExplainContext(v.work.Context(), t.Name)
				release()
				if err != nil {
					return err
				}
				g.Why = v.shorten(e)
			}
			groups[k], v.Tensors = g, append(v.Tensors, g)
		}
		g.Names, g.Meshes = append(g.Names, t.Name), append(g.Meshes, m)
		g.Writers = append(g.Writers, writer)
	}
	for _, g := range v.Tensors {
		writers := make([]string, len(g.Names))
		for i, name := range g.Names {
			_, writers[i] = v.writerOf(name)
		}
		g.Label, g.Writer = fold(g.Names), fold(writers)
	}
	return nil
}

func (v *view) addCollectives(p *plan.Plan) error {
	type key struct {
		tensor, writer, op, pass, kind, axes, from, to string
		size                                           int32
		bytes, runs                                    int64
	}
	groups := map[key]*collectiveGroup{}
	for _, c := range p.Collectives() {
		s := c.Step
		_, writer := v.writerOf(c.Tensor)
		v.chargeRow(c.Tensor, c.Op, c.From, s.Sharding, writer)
		k := key{
			tensor: pattern(c.Tensor),
			writer: pattern(writer),
			op:     pattern(c.Op),
			pass:   passOf(c),
			kind:   s.Kind,
			axes:   strings.Join(s.Axes, ", "),
			from:   c.From,
			to:     s.Sharding,
			size:   s.GroupSize,
			bytes:  s.RecvBytes,
			runs:   1,
		}
		if c.Runs != nil {
			k.runs = *c.Runs
		}
		g := groups[k]
		if g == nil {
			g = &collectiveGroup{
				Pass:      k.pass,
				Kind:      k.kind,
				Axes:      k.axes,
				From:      k.from,
				To:        k.to,
				GroupSize: k.size,
				EachBytes: k.bytes,
				Runs:      k.runs,
			}
			groups[k], v.Collectives = g, append(v.Collectives, g)
		}
		g.Indexes, g.Tensors, g.ops = append(g.Indexes, c.Index), append(g.Tensors, c.Tensor), append(g.ops, c.Op)
		g.Seconds += float64(k.runs) * c.Seconds
	}
	received := func(g *collectiveGroup) float64 {
		return float64(g.EachBytes) * float64(g.Runs) * float64(len(g.Indexes))
	}
	slices.SortStableFunc(v.Collectives, func(a, b *collectiveGroup) int {
		return cmp.Or(cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(received(b), received(a)))
	})
	for i, g := range v.Collectives {
		g.Label, g.Op = fold(g.Tensors), fold(g.ops)
		if i < maxExplained {
			release := v.work.Scratch()
			e, err := p.ExplainCollectiveContext(v.work.Context(), int(g.Indexes[0]))
			release()
			if err != nil {
				return err
			}
			g.Why = v.shorten(e)
		}
	}
	return nil
}

// passOf names the part of a step that a collective is in. A graph's own backward ops count as forward.
func passOf(c *plan.Collective) string {
	switch {
	case c.Backward:
		return "backward"
	case c.OpIndex < 0:
		return "optimizer"
	}
	return "forward"
}

func (v *view) addMemory(p *plan.Plan) error {
	v.Stages = make([]buffers, len(p.Summary().Stages))
	for i := range v.Stages {
		all, err := p.Buffers(i)
		if err != nil {
			return err
		}
		s := &v.Stages[i]
		for _, b := range all {
			v.chargeRow(b.Name)
			s.Names, s.Kinds = append(s.Names, b.Name), append(s.Kinds, b.Kind)
			s.Offsets, s.Bytes = append(s.Offsets, b.Offset), append(s.Bytes, b.Bytes)
			s.Starts, s.Ticks = append(s.Starts, b.Start), append(s.Ticks, b.End-b.Start)
		}
	}
	return nil
}

func (v *view) addOps(p *plan.Plan) error {
	v.writers = map[string]int{}
	for i := range min(int(p.Summary().Ops), maxNamedOps) {
		// The sign keeps an index from being taken for an op that is named by a number.
		op, err := p.Op("+" + strconv.Itoa(i))
		if err != nil {
			return err
		}
		v.chargeRow(op.Type, op.Scope)
		ranks, operands := len(op.Attr.GetProcessMesh().GetProcessIds()), len(op.Inputs)+len(op.Outputs)
		v.work.Spend(budget.Answer, 30*ranks+2000*operands)
		title := op.Type
		if op.Scope != "" {
			title += " in " + op.Scope
		}
		v.Ops = append(v.Ops, title)
		for _, name := range op.Outputs {
			if _, written := v.writers[name]; !written {
				v.writers[name] = i
			}
		}
	}
	return nil
}

// writerOf returns the index and title of the op that first writes a tensor, or -1 and "".
func (v *view) writerOf(tensor string) (index int, title string) {
	index, written := v.writers[tensor]
	if !written {
		return -1, ""
	}
	return index, v.Ops[index]
}

func (v *view) shorten(e *plan.Explanation) *explanation {
	out := &explanation{Subject: e.Subject, Reason: e.Reason}
	for _, c := range e.Chains {
		v.chargeRow(c.Origin)
		short := chain{Axis: c.Axis, Origin: c.Origin, Skipped: max(0, len(c.Links)-2*chainEnds)}
		for i, l := range c.Links {
			if i < chainEnds || i >= chainEnds+short.Skipped {
				v.chargeRow(l.Tensor, l.Sharding, l.Op)
				short.Links = append(short.Links, [3]string{l.Tensor, l.Sharding, l.Op})
			}
		}
		out.Chains = append(out.Chains, short)
	}
	return out
}
