package listing

import (
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file lists the instructions of routed experts.

func (l *lister) routing(r *distattrv1.Routing) {
	l.add("%s = count the rows for each of %d experts, from %s", r.Output, r.Experts, r.Input)
	l.moves(r.Input)
	l.indent(func() {
		l.addCollective("all_to_all", nil,
			"all_to_all (ranks %s), receives %s", groupText(r.Group), units.Bytes(r.RecvBytes))
	})
}

func (l *lister) exchange(value, output, input, routing string, home bool, bytes int64) {
	where := "to their experts"
	if home {
		where = "home"
	}
	l.add("%s = send the rows of %s %s, by %s", output, input, where, routing)
	l.moves(value)
	l.indent(func() { l.addCollective("all_to_all", nil, "all_to_all, receives about %s", units.Bytes(bytes)) })
}
