package listing

import (
	"slices"
	"strings"

	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A part is a section of the program, with its instructions.
type part struct {
	*distattrv1.Section
	instructions []*distattrv1.Instruction
}

func (l *lister) parts() (parts []part) {
	rest := l.Instructions
	for _, s := range l.Sections {
		n := min(max(int(s.Instructions), 0), len(rest))
		parts = append(parts, part{s, rest[:n]})
		rest = rest[n:]
	}
	if len(rest) > 0 {
		parts = append(parts, part{&distattrv1.Section{}, rest})
	}
	return parts
}

// announce names a part's chunk, if there are several and it is not the one before.
func (l *lister) announce(p part, before int32) int32 {
	if l.Schedule.GetChunks() > 1 && p.Chunk != before {
		l.add("chunk %d", p.Chunk)
	}
	return p.Chunk
}

func (l *lister) forwardSections() {
	chunk := int32(-1)
	for _, p := range l.parts() {
		chunk = l.announce(p, chunk)
		if p.Recomputed == "" {
			l.forward(p.instructions)
			continue
		}
		copies := ""
		if len(p.Copied) > 0 {
			copies = ", with copies of " + strings.Join(p.Copied, ", ")
		}
		l.add("%s keeps only its inputs%s:", p.Recomputed, copies)
		l.indent(func() { l.forward(p.instructions) })
	}
}

func (l *lister) backwardSections() {
	chunk := int32(-1)
	for _, p := range slices.Backward(l.parts()) {
		chunk = l.announce(p, chunk)
		if p.Recomputed != "" {
			l.add("%s runs again:", p.Recomputed)
			l.indent(func() { l.forward(p.instructions) })
		}
		l.backward(p.instructions)
	}
}
