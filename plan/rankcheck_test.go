package plan_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file checks what must hold of any ranks' programs, knowing only docs/lowering.md.

// A scope holds the values that have been defined.
type scope struct {
	testing.TB
	own     *plan.RankProgram
	defined map[string]bool
}

// checkValues checks that a program defines each value before it reads it.
func checkValues(t testing.TB, own *plan.RankProgram) {
	t.Helper()
	s := scope{t, own, map[string]bool{}}
	for _, v := range own.Values {
		if _, twice := s.defined[v.Name]; twice {
			t.Errorf("rank %d declares %q twice", own.Rank, v.Name)
		}
		s.defined[v.Name] = v.Constant != nil || v.StandIn
	}
	for _, tensor := range own.Tensors {
		s.write(tensor.Value)
	}
	for _, port := range own.Inputs {
		s.write(port.Value)
	}
	s.follow(own.Instructions)
	for _, port := range own.Outputs {
		s.read(port.Value)
	}
	for _, u := range own.Updates {
		s.read(u.Value, u.Gradient)
	}
}

func (s scope) read(names ...string) {
	for _, name := range names {
		if name != "" && !s.defined[name] {
			s.Errorf("rank %d reads %q before it is defined", s.own.Rank, name)
		}
	}
}

func (s scope) write(names ...string) {
	for _, name := range names {
		if _, declared := s.defined[name]; !declared && name != "" {
			s.Errorf("rank %d writes %q, which it does not declare", s.own.Rank, name)
		}
		s.defined[name] = true
	}
}

func (s scope) follow(instructions []*distattrv1.Instruction) {
	for _, in := range instructions {
		switch move, assignment := in.GetMove(), in.GetAssignment(); {
		case move != nil:
			s.read(move.Input)
			s.write(move.Output)
		case assignment != nil:
			s.read(assignment.Source, assignment.Target)
			s.write(assignment.Output)
		case in.GetRouting() != nil:
			s.read(in.GetRouting().Input)
			s.write(in.GetRouting().Output)
		case in.GetExchange() != nil:
			s.read(in.GetExchange().Input, in.GetExchange().Routing)
			s.write(in.GetExchange().Output)
		default:
			s.followOp(in.GetOp())
		}
	}
}

func (s scope) followOp(op *distattrv1.LocalOp) {
	for _, slot := range op.Op.Inputs {
		if op.Op.Type != "feed" { // Paddle's feed reads the executor's list of inputs, which is no tensor
			s.read(slot.Vars...)
		}
	}
	for _, block := range op.Blocks {
		// A body may not run, so nothing outside it can count on what it defines.
		inner := scope{s.TB, s.own, maps.Clone(s.defined)}
		inner.write(block.Inputs...)
		inner.follow(block.Instructions)
		inner.read(block.Outputs...)
	}
	for _, slot := range op.Op.Outputs {
		s.write(slot.Vars...)
	}
	s.read(op.Keeps...)
}

// A call is a step, with the part of the program that makes it and its bucket.
type call struct {
	*distattrv1.LocalStep
	phase  string
	bucket int32
}

// A callList gathers a rank's steps in the order in which it takes them.
type callList struct {
	own     *plan.RankProgram
	phase   string
	calls   []call
	gathers map[string]*distattrv1.Move
}

func callsOf(own *plan.RankProgram) []call {
	l := &callList{own: own, phase: "ports", gathers: map[string]*distattrv1.Move{}}
	for _, port := range slices.Concat(own.Inputs, own.Outputs) {
		if port.Move != nil {
			l.add(&port.Move.Route, 0)
			l.add(port.Move.Backward, 0)
		}
		l.add(port.Broadcast, 0)
	}
	l.phase = "forward"
	l.forward(own.Instructions)
	l.phase = "backward"
	rest := own.Instructions
	for _, section := range slices.Backward(own.Sections) {
		first := len(rest) - int(section.Instructions)
		if section.Recomputed != "" {
			l.forward(rest[first:])
		}
		l.backward(rest[first:])
		rest = rest[:first]
	}
	l.backward(rest)
	for _, u := range own.Updates {
		l.phase = "step"
		if u.EachMicrobatch {
			l.phase = "backward"
		}
		l.add(u.Move.Backward, u.Move.BackwardBucket)
	}
	l.phase = "step"
	for _, u := range own.Updates {
		l.add(&u.Move.Route, u.Move.Bucket)
	}
	return l.calls
}

func (l *callList) add(route *int32, bucket int32) {
	if route == nil {
		return
	}
	for _, step := range l.own.Routes[*route].Steps {
		l.calls = append(l.calls, call{step, l.phase, bucket})
	}
}

// addRouted adds the bytes of routed experts, which have no pieces to compare.
func (l *callList) addRouted(bytes int64) {
	if bytes > 0 {
		l.calls = append(l.calls, call{LocalStep: &distattrv1.LocalStep{Kind: "all_to_all", RecvBytes: bytes}, phase: l.phase})
	}
}

func (l *callList) forward(instructions []*distattrv1.Instruction) {
	for _, in := range instructions {
		if move := in.GetMove(); move != nil {
			l.add(&move.Route, move.Bucket)
			if move.Regather {
				l.gathers[move.Output] = move
			}
		}
		l.addRouted(in.GetRouting().GetRecvBytes() + in.GetExchange().GetRecvBytes())
		for _, reduction := range in.GetOp().GetStatistics().GetReductions() {
			l.add(&reduction.Route, 0)
		}
		for _, block := range in.GetOp().GetBlocks() {
			l.forward(block.Instructions)
		}
	}
}

func (l *callList) backward(instructions []*distattrv1.Instruction) {
	for _, in := range slices.Backward(instructions) {
		if move := in.GetMove(); move != nil {
			l.add(move.Backward, move.BackwardBucket)
		}
		l.addRouted(in.GetExchange().GetBackwardRecvBytes())
		op := in.GetOp()
		if !op.GetDifferentiated() {
			continue
		}
		for _, name := range op.Keeps {
			if move := l.gathers[name]; move != nil {
				l.add(&move.Route, move.RegatherBucket)
				delete(l.gathers, name)
			}
		}
		for _, reduction := range op.GetStatistics().GetReductions() {
			if reduction.Differentiated {
				l.add(&reduction.Route, 0)
			}
		}
		for _, block := range op.Blocks {
			l.backward(block.Instructions)
		}
	}
}

// pieceShape returns the shape of the piece that goes to a peer or comes from it, and whether there is one.
func pieceShape(pieces []*distattrv1.Piece, peer int32) (shape []int64, found bool) {
	i := slices.IndexFunc(pieces, func(p *distattrv1.Piece) bool { return p.Peer == peer })
	if i < 0 {
		return nil, false
	}
	for _, dim := range pieces[i].Dims {
		var size int64
		for _, r := range dim.Ranges {
			size += r.Stop - r.Start
		}
		shape = append(shape, size)
	}
	return shape, true
}

// A meeting is what two ranks must agree on in a call. Up is the shape of what goes to the higher rank.
type meeting struct {
	Phase, Kind, Reduce, Dtype string
	Bucket                     int32
	Group                      []int32
	Up, Down, Reduced          []int64
}

// meetings lists the calls in which a rank deals with a peer.
func meetings(calls []call, rank, peer int32) (all []meeting) {
	for _, c := range calls {
		sent, sends := pieceShape(c.Sends, peer)
		received, receives := pieceShape(c.Receives, peer)
		if !sends && !receives && !slices.Contains(c.Group, peer) {
			continue
		}
		m := meeting{Phase: c.phase, Kind: c.Kind, Reduce: c.Reduce, Dtype: c.Dtype, Bucket: c.bucket, Group: c.Group}
		m.Up, m.Down = sent, received
		if peer < rank {
			m.Up, m.Down = received, sent
		}
		if c.Kind == "all_reduce" {
			m.Reduced = c.Shape
			if part, partly := pieceShape(c.Receives, rank); partly {
				m.Reduced = part
			}
		}
		all = append(all, m)
	}
	return all
}

func sameMeeting(a, b meeting) bool {
	return a.Phase == b.Phase && a.Kind == b.Kind && a.Reduce == b.Reduce && a.Dtype == b.Dtype && a.Bucket == b.Bucket &&
		slices.Equal(a.Group, b.Group) && slices.Equal(a.Up, b.Up) && slices.Equal(a.Down, b.Down) && slices.Equal(a.Reduced, b.Reduced)
}

// checkPrograms checks each program, and that any two ranks make the calls that they share in one order, with pieces that match.
func checkPrograms(t testing.TB, programs ...*plan.RankProgram) {
	t.Helper()
	calls := make([][]call, len(programs))
	for i, own := range programs {
		calls[i] = callsOf(own)
		checkValues(t, own)
		checkOwnCalls(t, own, calls[i])
		for j, other := range programs[:i] {
			mine, theirs := meetings(calls[i], own.Rank, other.Rank), meetings(calls[j], other.Rank, own.Rank)
			if !slices.EqualFunc(mine, theirs, sameMeeting) {
				t.Fatalf("ranks %d and %d disagree:\n%.3000s", own.Rank, other.Rank, cmp.Diff(mine, theirs))
			}
		}
	}
}

func checkOwnCalls(t testing.TB, own *plan.RankProgram, calls []call) {
	t.Helper()
	var received int64
	called := map[int32]bool{}
	for i, c := range calls {
		switch c.phase {
		case "forward", "backward":
			received += c.RecvBytes * int64(own.Microbatches)
		case "step":
			received += c.RecvBytes
		}
		if len(c.Group) > 0 && !slices.Contains(c.Group, own.Rank) || !slices.IsSorted(c.Group) {
			t.Errorf("rank %d makes a call of the group %v", own.Rank, c.Group)
		}
		sent, _ := pieceShape(c.Sends, own.Rank)
		if kept, _ := pieceShape(c.Receives, own.Rank); c.Kind != "all_reduce" && !slices.Equal(sent, kept) {
			t.Errorf("in a %s, rank %d sends itself %v and receives %v", c.Kind, own.Rank, sent, kept)
		}
		if c.phase == "forward" && c.bucket > 0 && called[c.bucket] && calls[i-1].bucket != c.bucket {
			t.Errorf("on rank %d, the moves of bucket %d are apart", own.Rank, c.bucket)
		}
		called[c.bucket] = true
	}
	if received != own.RecvBytes {
		t.Errorf("the steps of rank %d receive %d bytes, but it says %d", own.Rank, received, own.RecvBytes)
	}
}

// lowerAll returns the checked programs of all a plan's ranks.
func lowerAll(t testing.TB, p *plan.Plan, options plan.LowerOptions) (programs []*plan.RankProgram) {
	t.Helper()
	for _, rank := range p.Ranks() {
		own, err := p.LowerContext(t.Context(), rank, options)
		if err != nil {
			t.Fatalf("rank %d with %+v: %v", rank, options, err)
		}
		programs = append(programs, own)
	}
	checkPrograms(t, programs...)
	return programs
}

// steps writes those of one phase of a rank's program as "kind[result's shape]; ...".
func steps(own *plan.RankProgram, phase string) string {
	var parts []string
	for _, c := range callsOf(own) {
		if c.phase == phase {
			parts = append(parts, fmt.Sprintf("%s%v", c.Kind, c.Shape))
		}
	}
	return strings.Join(parts, "; ")
}
