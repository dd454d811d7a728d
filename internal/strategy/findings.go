package strategy

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
)

// Placeholder returns what stands for operand k's name in a finding, which ops that are alike share.
func Placeholder(k int) string { return "{" + strconv.Itoa(k) + "}" }

// disagreement says how the op's stated layouts differ from those of a choice.
func (c *chooser) disagreement(choice *Choice) string {
	var agree, differ []string
	for k, o := range c.Operands {
		switch need := choice.Operands[k]; {
		case o.Stated == nil || need == nil:
		case o.Stated == need:
			agree = append(agree, Placeholder(k)+" as "+c.Text(need))
		default:
			differ = append(differ, Placeholder(k)+" must be "+c.Text(need)+", not "+c.Text(o.Stated))
		}
	}
	text := "its stated attribute does not agree with what it computes: "
	if len(agree) > 0 {
		text += "with " + strings.Join(agree, " and ") + ", "
	}
	return text + strings.Join(differ, ", and ")
}

// cutThroughUnit reports an input that is cut through its heads or other units, or returns "".
func (c *chooser) cutThroughUnit() string {
	g := c.grid(c.Mesh)
	for k, t := range c.Rule.In {
		for i, dim := range t.Dims {
			if len(dim.Factors) < 2 || dim.Concat || len(c.offers[k]) == 0 {
				continue
			}
			have := c.offers[k][0]
			inside := c.Rule.Factors[dim.Factors[len(dim.Factors)-1]]
			cut, size := have.Dims[i], c.shape(have)[i]
			if inside.Unit == "" || cut.Whole() || inside.Size == 0 {
				continue
			}
			// Only the pieces of one plain cut can be meant as whole units.
			cuts := g.Dim(cut, size).Cuts
			least, most := g.Bounds(cut, size)
			if len(cuts) != 1 || cuts[0].Blocks > 1 || most%inside.Size == 0 && least%inside.Size == 0 {
				continue
			}
			parted := partedUnits{name: inside.Unit, count: size / inside.Size, size: inside.Size, held: most}
			return Placeholder(k) + " " + parted.advice(g, g.Spans(cut))
		}
	}
	return ""
}

// CutThroughUnit reports a layout that keeps units whole in one cut of a dim
// and goes through them in another, or returns "".
func CutThroughUnit(work *budget.Meter, l *distattr.Layout) string {
	g, shape := digit.Grid{Mesh: l.Mesh(), Work: work}, l.Shape()
	least, most := metered.Bounds(work, l)
	for i, d := range l.Sharding().Dims {
		for _, c := range d.Cuts {
			unit := c.Unit
			if unit > 1 && shape[i] > 0 && shape[i]%unit == 0 && (least[i]%unit != 0 || most[i]%unit != 0) {
				parted := partedUnits{name: "unit", count: shape[i] / unit, size: unit, held: most[i]}
				return fmt.Sprintf("in dim %d %s", i, parted.advice(g, g.Spans(digit.Dim{Odd: &d})))
			}
		}
	}
	return ""
}

// partedUnits describes a dim of count units, such as heads, of which a rank holds so many elements.
type partedUnits struct {
	name              string
	count, size, held int64
}

// advice says what is wrong with cutting the dim by the spans, and what would be right.
func (u partedUnits) advice(g digit.Grid, spans []digit.Span) string {
	ways := int64(1)
	for _, s := range spans {
		ways *= s.Size()
	}
	share := fmt.Sprintf("%.3g %ss", float64(u.held)/float64(u.size), u.name)
	if 2*u.held == u.size {
		share = "half a " + u.name
	}
	g.Work.Spend(budget.Shardings, 10_000)
	var degrees []string
	for k := int64(1); k <= min(u.count, 1024); k++ {
		if u.count%k == 0 {
			degrees = append(degrees, strconv.FormatInt(k, 10))
		}
	}
	list := degrees[len(degrees)-1]
	if len(degrees) > 1 {
		list = strings.Join(degrees[:len(degrees)-1], ", ") + " or " + list
	}
	text := fmt.Sprintf("has %d %ss of %d, cut over %d ranks, so a rank would hold %s; use %s ranks",
		u.count, u.name, u.size, ways, share, list)
	if part := digit.GCD(u.count, ways); len(spans) == 1 && part > 1 {
		s := spans[0]
		s.Lo = s.Hi / part
		text += ", or " + g.Part(s).Text(g.Mesh)
	}
	if len(spans) == 1 && u.count > ways {
		text += fmt.Sprintf(", or %s(unit=%d balanced)", g.Part(spans[0]).Text(g.Mesh), u.size)
	}
	return text
}
