package spmd

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
)

// A finding's text is shared by ops that are alike, so it marks operand k as
// {k}, for the name to be filled in.
func mark(k int) string { return "{" + strconv.Itoa(k) + "}" }

// disagreement says how the stated entries differ from the nearest way to run the op.
func (c *chooser) disagreement(d *decision) string {
	var agree, differ []string
	for k, o := range c.operands {
		switch need := d.operands[k]; {
		case o.entry == nil || need == nil:
		case o.entry == need:
			agree = append(agree, mark(k)+" as "+c.text(need))
		default:
			differ = append(differ, mark(k)+" must be "+c.text(need)+", not "+c.text(o.entry))
		}
	}
	text := "its stated attribute does not agree with what it computes: "
	if len(agree) > 0 {
		text += "with " + strings.Join(agree, " and ") + ", "
	}
	return text + strings.Join(differ, ", and ")
}

// cutUnit reports an input that is cut through its heads or other units, or returns "".
func (c *chooser) cutUnit(d *decision) string {
	g := c.grid(c.mesh)
	for k, t := range c.rule.In {
		for i, dim := range t.Dims {
			if len(dim.Factors) < 2 || dim.Concat || len(c.lies[k]) == 0 {
				continue
			}
			inside, cut, n := c.rule.Factors[dim.Factors[len(dim.Factors)-1]], c.lies[k][0].dims[i], c.shape(c.lies[k][0])[i]
			if inside.Unit == "" || cut.Whole() || inside.Size == 0 {
				continue
			}
			// Only the pieces of one plain cut can be meant as whole units.
			cuts := g.Dim(cut, n).Cuts
			least, most := g.Bounds(cut, n)
			if len(cuts) != 1 || cuts[0].Blocks > 1 || most%inside.Size == 0 && least%inside.Size == 0 {
				continue
			}
			return unitAdvice(g, g.Spans(cut), n/inside.Size, inside.Size, most, inside.Unit, mark(k))
		}
	}
	return ""
}

func unitAdvice(g digit.Grid, spans []digit.Span, units, size, held int64, unit, name string) string {
	ways := int64(1)
	for _, s := range spans {
		ways *= s.Size()
	}
	share := fmt.Sprintf("%.3g %ss", float64(held)/float64(size), unit)
	if 2*held == size {
		share = "half a " + unit
	}
	g.Work.Spend(budget.Shardings, 10_000)
	var degrees []string
	for k := int64(1); k <= min(units, 1024); k++ {
		if units%k == 0 {
			degrees = append(degrees, strconv.FormatInt(k, 10))
		}
	}
	list := degrees[len(degrees)-1]
	if len(degrees) > 1 {
		list = strings.Join(degrees[:len(degrees)-1], ", ") + " or " + list
	}
	text := fmt.Sprintf("%s has %d %ss of %d, cut over %d ranks, so a rank would hold %s; use %s ranks", name, units, unit, size, ways, share, list)
	if part := digit.GCD(units, ways); len(spans) == 1 && part > 1 {
		s := spans[0]
		s.Lo = s.Hi / part
		text += ", or " + g.Part(s).Text(g.Mesh)
	}
	if len(spans) == 1 && units > ways {
		text += fmt.Sprintf(", or %s(unit=%d balanced)", g.Part(spans[0]).Text(g.Mesh), size)
	}
	return text
}

func (s *pass) findings() []Finding {
	var found []Finding
	index := map[string]int{}
	for i, d := range s.decided {
		if d == nil || d.finding == "" {
			continue
		}
		if j, seen := index[d.finding]; seen {
			found[j].Count++
			continue
		}
		var names []string
		op := s.graph.Ops[i]
		for k, name := range append(op.InputNames()[:len(op.In):len(op.In)], op.OutputNames()...) {
			s.work.Hold(budget.Names, 300+4*len(name))
			names = append(names, mark(k), strconv.Quote(name))
		}
		index[d.finding] = len(found)
		found = append(found, Finding{int32(i), 1, strings.NewReplacer(names...).Replace(d.finding)})
	}
	return found
}

// CutUnit reports a layout that keeps units whole in one cut of a dim and goes
// through them in another, or returns "".
func CutUnit(work *budget.Meter, l *distattr.Layout) string {
	g, shape := digit.Grid{Mesh: l.Mesh(), Work: work}, l.Shape()
	least, most := metered.Bounds(work, l)
	for i, d := range l.Sharding().Dims {
		for _, c := range d.Cuts {
			if unit := c.Unit; unit > 1 && shape[i] > 0 && shape[i]%unit == 0 && (least[i]%unit != 0 || most[i]%unit != 0) {
				return unitAdvice(g, g.Spans(digit.Dim{Odd: &d}), shape[i]/unit, unit, most[i], "unit", "in dim "+strconv.Itoa(i))
			}
		}
	}
	return ""
}
