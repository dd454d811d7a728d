package listing

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/mesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxAttrText is where the text of an attribute is cut short.
const maxAttrText = 60

func listText[T any](list []T) string {
	return "[" + strings.Join(convert.Each(list, func(x T) string { return fmt.Sprint(x) }), ",") + "]"
}

// someOf joins the texts of the first few items.
func someOf[T any](items []T, text func(T) string, separator string) string {
	joined := strings.Join(convert.Each(items[:min(len(items), maxListed)], text), separator)
	if len(items) > maxListed {
		joined += fmt.Sprintf("%sand %d more", separator, len(items)-maxListed)
	}
	return joined
}

func typeText(t *distattrv1.LocalType) string {
	text := cmp.Or(t.Dtype, "?") + listText(t.Shape)
	if t.Unranked {
		text = cmp.Or(t.Dtype, "?") + "[...]"
	}
	if t.Partial {
		text += " partial"
	}
	return text
}

func rangesText(ranges []*distattrv1.Range) string {
	text := func(r *distattrv1.Range) string { return fmt.Sprintf("%d:%d", r.Start, r.Stop) }
	return cmp.Or(someOf(ranges, text, "+"), "nothing")
}

func boxText(dims []*distattrv1.DimRanges) string {
	text := func(d *distattrv1.DimRanges) string { return rangesText(d.Ranges) }
	return "[" + strings.Join(convert.Each(dims, text), ", ") + "]"
}

func groupText(ranks []int32) string {
	return brief.IDs(mesh.FormatIDs(convert.Each(ranks, func(id int32) int { return int(id) })), 80)
}

func stepText(s *distattrv1.LocalStep, rank int32) string {
	text := s.Kind
	if s.Reduce != "" {
		text += " " + s.Reduce
	}
	if s.Kind == "scale" {
		text += fmt.Sprintf(" by %g", s.Number)
	}
	if len(s.Group) > 0 {
		text += fmt.Sprintf(" over %s (ranks %s)", strings.Join(s.Axes, " "), groupText(s.Group))
	}
	if len(s.Dims) > 0 {
		text += " along dims " + listText(s.Dims)
	}
	text += " -> " + s.Dtype + listText(s.Shape)
	if s.RecvBytes > 0 {
		text += ", receives " + units.Bytes(s.RecvBytes)
	}
	return text + piecesText(s, rank)
}

// piecesText names the pieces that the step's kind, group and dims leave open.
func piecesText(s *distattrv1.LocalStep, rank int32) (text string) {
	list := func(verb, preposition string, pieces []*distattrv1.Piece) {
		if len(pieces) == 0 {
			return
		}
		text += "; " + verb + " " + someOf(pieces, func(p *distattrv1.Piece) string {
			if p.Peer == rank {
				return boxText(p.Dims)
			}
			return fmt.Sprintf("%s %s %d", boxText(p.Dims), preposition, p.Peer)
		}, ", ")
	}
	switch s.Kind {
	case "slice":
		list("takes", "", s.Sends)
	case "pad", "all_gather", "all_reduce":
		list("fills", "from", s.Receives)
	case "to_partial":
		list("keeps", "", s.Receives)
		return cmp.Or(text, "; keeps nothing")
	case "reduce_scatter":
		list("sends", "to", s.Sends)
	default:
		list("sends", "to", s.Sends)
		list("fills", "from", s.Receives)
	}
	return text
}

func attrText(a *distattrv1.AttrValue) string {
	var text string
	switch v := a.Value.(type) {
	case *distattrv1.AttrValue_Int:
		return fmt.Sprint(v.Int)
	case *distattrv1.AttrValue_Float:
		return fmt.Sprint(v.Float)
	case *distattrv1.AttrValue_Bool:
		return fmt.Sprint(v.Bool)
	case *distattrv1.AttrValue_Tensor:
		return v.Tensor.Dtype + listText(v.Tensor.Shape)
	case *distattrv1.AttrValue_Bytes:
		return fmt.Sprintf("%d bytes", len(v.Bytes))
	case *distattrv1.AttrValue_Ints:
		return listText(v.Ints.Values) // these are sizes, and a reader needs them all
	case *distattrv1.AttrValue_String_:
		text = strconv.Quote(v.String_)
	case *distattrv1.AttrValue_Floats:
		text = listText(v.Floats.Values)
	case *distattrv1.AttrValue_Strings:
		text = listText(v.Strings.Values)
	case *distattrv1.AttrValue_Bools:
		text = listText(v.Bools.Values)
	}
	if short := fmt.Sprintf("%.*s", maxAttrText, text); short != text {
		return short + "…"
	}
	return text
}
