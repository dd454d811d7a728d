// Package listing writes a rank's program for a person to read.
package listing

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/escape"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxListed is how many ranks or pieces a line names.
const maxListed = 8

// A Line is one line of a listing.
type Line struct {
	// Text is indented, and has nothing left in it that a terminal would act on.
	Text string
	// Section is the heading that it stands under, such as "forward", "backward" or "step".
	Section string
	// Op is the index of the op that it runs or goes back through, or else sharded.OptimizerOp or NoOp.
	Op int32
	// Moved names the tensor that it moves, or whose gradient it moves, if any.
	Moved string
	// Collectives has those that are listed below it, each as "all_gather over dp,tp", or as its kind alone.
	Collectives []string
}

// NoOp is the Op of a line that runs neither an op nor the optimiser.
const NoOp = sharded.OptimizerOp - 1

// Text returns the lines as one text.
func Text(work *budget.Meter, p *distattrv1.RankProgram) string {
	var text strings.Builder
	for _, line := range Lines(work, p) {
		text.WriteString(line.Text + "\n")
	}
	return text.String()
}

// Lines returns the listing.
func Lines(work *budget.Meter, p *distattrv1.RankProgram) []Line {
	l := &lister{
		RankProgram: p,
		work:        work,
		values:      map[string]*distattrv1.LocalValue{},
		gathers:     map[string]*distattrv1.Move{},
		regathered:  map[int32][]*distattrv1.Move{},
	}
	for _, v := range p.Values {
		l.values[v.Name] = v
	}
	l.add("rank %d of mesh %s receives %s in a step", p.Rank, p.Mesh, units.Bytes(p.RecvBytes))
	if p.Microbatches > 1 {
		l.add("a step has %d microbatches", p.Microbatches)
	}
	if s := p.Schedule; len(p.PipelineRanks) > 1 {
		l.add("the stage has %d chunk(s), and makes %d forward pass(es) ahead, in rounds of %d",
			s.GetChunks(), s.GetWarmup(), s.GetRoundSize())
	}
	l.section("tensors", len(p.Tensors) > 0, func() {
		for _, t := range p.Tensors {
			l.add("%s %s%s", t.Role, l.declaration(t.Value), l.ranges(t.Value))
		}
	})
	l.ports("inputs", p.Inputs)
	l.section("forward", true, l.forwardSections)
	l.ports("outputs", p.Outputs)
	l.section("backward", p.Backward, l.backwardSections)
	l.section("step", len(p.Updates) > 0, l.updates)
	l.section("warnings", len(p.Warnings) > 0, func() {
		for _, warning := range p.Warnings {
			l.add("%s", warning)
		}
	})
	return l.lines
}

type lister struct {
	*distattrv1.RankProgram
	work   *budget.Meter
	values map[string]*distattrv1.LocalValue
	// gathers and regathered hold, by output and by bucket, the moves that the backward pass makes again.
	gathers    map[string]*distattrv1.Move
	regathered map[int32][]*distattrv1.Move
	lines      []Line
	// heading is the section's, and parent the index of the last op's or move's line.
	heading string
	parent  int
	depth   int
}

func (l *lister) add(format string, args ...any) {
	line := strings.Repeat("  ", l.depth) + escape.Text(fmt.Sprintf(format, args...))
	l.work.Hold(budget.Answer, 240+3*len(line))
	l.work.Spend(budget.Answer, 500+5*len(line))
	l.lines = append(l.lines, Line{Text: line, Section: l.heading, Op: NoOp})
}

// addOp adds the line of an op.
func (l *lister) addOp(index int32, format string, args ...any) {
	l.add(format, args...)
	l.parent = len(l.lines) - 1
	l.lines[l.parent].Op = index
}

// moves notes that the last line moves a value. A tensor's further values have names such as "x~2".
func (l *lister) moves(value string) {
	l.parent = len(l.lines) - 1
	l.lines[l.parent].Moved = copyNumber.ReplaceAllString(value, "")
}

var copyNumber = regexp.MustCompile(`~\d+$`)

// addCollective adds a line below the last op or move.
func (l *lister) addCollective(kind string, axes []string, format string, args ...any) {
	l.add(format, args...)
	if len(axes) > 0 {
		kind += " over " + strings.Join(axes, ",")
	}
	l.lines[l.parent].Collectives = append(l.lines[l.parent].Collectives, kind)
}

func (l *lister) indent(write func()) {
	l.depth++
	write()
	l.depth--
}

func (l *lister) section(title string, present bool, write func()) {
	if present {
		l.add("")
		l.heading = title
		l.add("%s", title)
		l.indent(write)
	}
}

func (l *lister) ports(title string, ports []*distattrv1.LocalPort) {
	l.section(title, len(ports) > 0, func() {
		for _, port := range ports {
			if port.Value == "" {
				l.add("%s is on other ranks", port.Name)
			} else {
				l.add("%s%s", l.declaration(port.Value), l.ranges(port.Value))
			}
		}
	})
}

func (l *lister) forward(instructions []*distattrv1.Instruction) {
	for _, in := range instructions {
		switch move, assignment := in.GetMove(), in.GetAssignment(); {
		case move != nil:
			if move.Regather {
				l.gathers[move.Output] = move
				l.regathered[move.RegatherBucket] = append(l.regathered[move.RegatherBucket], move)
			}
			l.move(valueOf(move), move.Output, move.Input, move.Route, move.Bucket, move.Cause)
		case assignment != nil && assignment.Output != "":
			l.add("%s = %s, overwritten by %s", assignment.Output, assignment.Target, assignment.Source)
		case assignment != nil:
			l.add("%s is overwritten by %s", assignment.Target, assignment.Source)
		case in.GetRouting() != nil:
			l.routing(in.GetRouting())
		case in.GetExchange() != nil:
			x := in.GetExchange()
			l.exchange(x.Input, x.Output, x.Input, x.Routing, x.Home, x.RecvBytes)
		default:
			l.op(in.GetOp())
		}
	}
}

func (l *lister) backward(instructions []*distattrv1.Instruction) {
	for _, in := range slices.Backward(instructions) {
		if move := in.GetMove(); move != nil && move.Backward != nil {
			cause := move.Cause
			if len(l.Routes[move.Route].Steps) > 0 {
				cause = "forwards, " + cause
			}
			to, from := gradient(move.Input), gradient(move.Output)
			l.move(valueOf(move), to, from, *move.Backward, move.BackwardBucket, cause)
		}
		if x := in.GetExchange(); x != nil && x.BackwardRecvBytes != nil {
			l.exchange(x.Input, gradient(x.Input), gradient(x.Output), x.Routing, !x.Home, *x.BackwardRecvBytes)
		}
		if op := in.GetOp(); op.GetDifferentiated() {
			l.backwardOp(op)
		}
	}
}

func (l *lister) backwardOp(op *distattrv1.LocalOp) {
	for _, name := range op.Keeps {
		first := l.gathers[name]
		if first == nil {
			continue
		}
		moves := []*distattrv1.Move{first}
		if first.RegatherBucket > 0 {
			moves = l.regathered[first.RegatherBucket]
			delete(l.regathered, first.RegatherBucket)
		}
		for _, move := range moves {
			delete(l.gathers, move.Output)
			l.move(valueOf(move), move.Output, move.Input, move.Route, move.RegatherBucket, "it was freed")
		}
	}
	reads := ""
	if len(op.Keeps) > 0 {
		reads = ", which reads " + strings.Join(op.Keeps, ", ")
	}
	l.addOp(op.Index, "back through %s #%d%s", op.Op.Type, op.Index, reads)
	l.indent(func() {
		for _, s := range op.GetStatistics().GetReductions() {
			if s.Differentiated {
				l.steps(s.Route, "the gradient of "+s.Name+": ")
			}
		}
		for _, block := range op.Blocks {
			l.add("%s:", block.Name)
			l.indent(func() { l.backward(block.Instructions) })
		}
	})
}

func (l *lister) updates() {
	for _, u := range l.Updates {
		if m := u.Move; m.Backward != nil && len(l.Routes[*m.Backward].Steps) > 0 {
			name := cmp.Or(u.Gradient, gradient(u.Value))
			cause := "the optimizer needs it"
			if u.EachMicrobatch {
				cause = "after each microbatch, to keep only the part that the optimizer needs"
			}
			l.move(u.Value, name, name, *m.Backward, m.BackwardBucket, cause)
		}
	}
	l.addOp(sharded.OptimizerOp, "the optimizer updates %d parameter(s)", len(l.Updates))
	for _, u := range l.Updates {
		if m := u.Move; len(l.Routes[m.Route].Steps) > 0 {
			l.move(u.Value, u.Value, u.Value, m.Route, m.Bucket, m.Cause)
		}
	}
}

func valueOf(move *distattrv1.Move) string { return cmp.Or(move.Input, move.Output) }

func gradient(name string) string {
	if name == "" {
		return ""
	}
	return name + ".grad"
}

// move lists one of a value, or of its gradient.
func (l *lister) move(value, output, input string, route, bucket int32, cause string) {
	if bucket > 0 {
		cause += fmt.Sprintf("; in bucket %d", bucket)
	}
	switch {
	case output == "":
		l.add("send %s  # %s", input, cause)
	case input == "":
		l.add("%s = receive  # %s", output, cause)
	case len(l.Routes[route].Steps) == 0:
		l.add("%s = %s", output, input)
	default:
		l.add("%s = move %s  # %s", output, input, cause)
	}
	l.moves(value)
	l.indent(func() { l.steps(route, "") })
}

func (l *lister) steps(route int32, prefix string) {
	for _, s := range l.Routes[route].Steps {
		l.addCollective(s.Kind, s.Axes, "%s%s", prefix, stepText(s, l.Rank))
	}
}

func (l *lister) op(op *distattrv1.LocalOp) {
	var outputs []string
	for _, slot := range op.Op.Outputs {
		outputs = append(outputs, convert.Each(slot.Vars, l.declaration)...)
	}
	call := fmt.Sprintf("%s(%s)  #%d", op.Op.Type, strings.Join(l.arguments(op.Op), ", "), op.Index)
	if len(outputs) > 0 {
		call = strings.Join(outputs, ", ") + " = " + call
	}
	l.addOp(op.Index, "%s", call)
	l.indent(func() {
		for _, lookup := range op.Lookups {
			others := "give zeros"
			if lookup.Writes {
				others = "write nothing"
			}
			l.add("input %d counts in all %d of dim %d, of which the rank has %s; the others %s",
				lookup.Indices, lookup.Size, lookup.Dim, rangesText(lookup.Held), others)
		}
		for _, s := range op.GetStatistics().GetReductions() {
			l.steps(s.Route, s.Name+": ")
		}
		if op.RandomStream != nil {
			l.add("draws from stream %d", *op.RandomStream)
		}
		if op.Scale != nil {
			l.add("times %g", *op.Scale)
		}
		for _, block := range op.Blocks {
			l.add("%s(%s) -> %s:", block.Name, strings.Join(block.Inputs, ", "), strings.Join(block.Outputs, ", "))
			l.indent(func() { l.forward(block.Instructions) })
		}
	})
}

func (l *lister) arguments(op *distattrv1.Op) (texts []string) {
	for _, slot := range op.Inputs {
		text := strings.Join(convert.Each(slot.Vars, l.operand), ", ")
		switch {
		case len(slot.Vars) == 0:
			continue
		case slot.Name != "" && len(slot.Vars) > 1:
			text = slot.Name + "=(" + text + ")"
		case slot.Name != "":
			text = slot.Name + "=" + text
		}
		texts = append(texts, text)
	}
	for _, name := range slices.Sorted(maps.Keys(op.Attrs)) {
		texts = append(texts, name+"="+attrText(op.Attrs[name]))
	}
	return texts
}

func (l *lister) operand(name string) string {
	switch v := l.values[name]; {
	case v == nil:
		return "none"
	case v.Constant != nil:
		return listText(v.Constant.Values)
	case v.StandIn:
		return "any " + typeText(l.Types[v.Type])
	}
	return name
}

func (l *lister) declaration(name string) string {
	v := l.values[name]
	if v == nil {
		return "_"
	}
	return name + ": " + typeText(l.Types[v.Type])
}

// ranges says which part of the whole tensor a value is, or is "" if it is all of it.
func (l *lister) ranges(name string) string {
	t := l.Types[l.values[name].Type]
	if slices.Equal(t.Shape, t.WholeShape) {
		return ""
	}
	return fmt.Sprintf(", which is %s of %s", boxText(t.Dims), listText(t.WholeShape))
}
