package shard_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A side is one plan's tensor, whose every element the twin can work out alone.
type side struct {
	plan *plan.Plan
	text string
	name string
	// Dim i of the source is dim fromDims[i] of this side. Dim i in memory is dim stored[i].
	fromDims, stored []int
}

// The dtypes of a source and of its target.
var dtypePairs = [][2]program.DType{
	{program.Int32, program.Int32}, {program.Uint8, program.Uint8}, {program.Int64, program.Int64},
	{program.Int16, program.Int64}, {program.Int64, program.Int16},
	{program.Float32, program.BFloat16}, {program.BFloat16, program.Float64},
	{program.Uint4, program.Uint4}, {program.Uint2, program.Uint2}, {program.Float6E2M3, program.Float6E2M3},
}

func listText[T int | int64](numbers []T) string {
	return strings.ReplaceAll(fmt.Sprint(numbers), " ", ",")
}

// shuffled returns an order of dims, which is the plain one half of the time.
func shuffled(r *rand.Rand, dims int) []int {
	order := r.Perm(dims)
	if r.IntN(2) == 0 {
		slices.Sort(order)
	}
	return order
}

func randomSide(t testing.TB, r *rand.Rand, name string, dtype program.DType, shape []int64, sources string) side {
	l := layouttest.Layout(r, layouttest.Mesh(r), shape)
	text := fmt.Sprintf(`{mesh: %q, tensors: {%s: "parameter %s%s"}, shard: {%[2]s: %[5]q}, sources: {%s}}`,
		l.Mesh(), name, dtype, listText(shape), l, sources)
	return side{plan: stated(t, text), text: text, name: name, stored: shuffled(r, len(shape))}
}

// randomSides draws a tensor in two layouts. The second may transpose and cast it.
func randomSides(t testing.TB, r *rand.Rand) (from, to side) {
	dtypes, shape := dtypePairs[r.IntN(len(dtypePairs))], layouttest.Shape(r)
	narrow := dtypes[0].Bits() < 8
	if narrow && len(shape) > 0 && r.IntN(3) > 0 {
		// Most cuts of such a last dim fall on a whole byte.
		shape[len(shape)-1] = 48
	}
	turn, turned := shuffled(r, len(shape)), make([]int64, len(shape))
	for i, dim := range turn {
		turned[i] = shape[dim]
	}
	entry := fmt.Sprintf("w: {rename: v, cast: %t", dtypes[0] != dtypes[1])
	if !slices.IsSorted(turn) {
		entry += ", transpose: " + listText(turn)
	}
	from = randomSide(t, r, "v", dtypes[0], shape, "")
	to = randomSide(t, r, "w", dtypes[1], turned, entry+"}")
	for dim := range shape {
		from.fromDims = append(from.fromDims, dim)
		to.fromDims = append(to.fromDims, slices.Index(turn, dim))
	}
	return from, to
}

// margin is how many bytes before and after a shard must stay as they are.
const margin = 64

// view returns a rank's shard, in the side's order in memory and after a margin.
func (s side) view(rank int) *pb.TensorView {
	view := proto.CloneOf(must(shard.NewIndex(s.plan).Shard(s.name, rank)))
	view.Offset, view.Stored = margin, &pb.Stored{}
	for _, dim := range s.stored {
		view.Stored.OriginalDims = append(view.Stored.OriginalDims, int32(dim))
	}
	return view
}

// image is the twin: it returns a rank's memory, made one element at a time.
func (s side) image(view *pb.TensorView) []byte {
	dtype, data := program.DType(view.Dtype), make([]byte, view.Bytes)
	at, position := 0, make([]int64, len(view.Shape))
	var walk func(stored []int)
	walk = func(stored []int) {
		if len(stored) > 0 {
			for _, r := range view.Dims[stored[0]].Ranges {
				for i := r.Start; i < r.Stop; i++ {
					position[stored[0]] = i
					walk(stored[1:])
				}
			}
			return
		}
		var index int64
		for _, dim := range s.fromDims {
			index = index*view.Shape[dim] + position[dim]
		}
		code := encode(dtype, index)
		for bit := range dtype.Bits() {
			data[at/8] |= byte(code>>bit&1) << (at % 8)
			at++
		}
	}
	walk(s.stored)
	fence := bytes.Repeat([]byte{0xa5}, margin)
	return slices.Concat(fence, data, fence)
}

// encode gives an element a value that its neighbours are unlikely to share, and that every cast keeps exactly.
func encode(dtype program.DType, index int64) uint64 {
	hash := uint64(index+1) * 0x9e3779b97f4a7c15
	hash = (hash ^ hash>>29) * 0xbf58476d1ce4e5b9 >> 49
	value := math.Ldexp(float64(128+hash%128), int(hash/128%64))
	switch dtype {
	case program.BFloat16:
		return uint64(math.Float32bits(float32(value)) >> 16)
	case program.Float32:
		return uint64(math.Float32bits(float32(value)))
	case program.Float64:
		return math.Float64bits(value)
	}
	return hash
}

// placeBytes is enough for any random shard.
const placeBytes = 1 << 20

// A mover carries out random transfer lists from one place to another.
type mover struct {
	testing.TB
	*rand.Rand
	to, from         place
	sender, receiver *shard.Lane
	// seen counts the kinds of case that were carried out.
	seen map[string]int
}

// checkRandomMoves compares what ranks receive with the twin's image of them.
func checkRandomMoves(t *testing.T, to, from place, cases int) {
	m := &mover{t, rand.New(rand.NewPCG(11, uint64(cases))), to, from, newLane(t), newLane(t), map[string]int{}}
	for range cases {
		source, target := randomSides(t, m.Rand)
		ranks := target.plan.Ranks()
		for range 2 {
			m.fill(source, target, ranks[m.IntN(len(ranks))])
		}
	}
	for _, kind := range []string{"cast", "narrow", "narrow in part", "refused", "empty", "split", "reordered"} {
		if m.seen[kind] == 0 {
			t.Errorf("no case was %s: %v", kind, m.seen)
		}
	}
}

func (m *mover) note(kind string, is bool) {
	if is {
		m.seen[kind]++
	}
}

func (m *mover) lists(source, target side, rank int) []*plan.TensorTransfers {
	if m.IntN(2) == 0 {
		return must(target.plan.TransfersFrom(m.Context(), source.plan, rank))
	}
	lists, rest, err := target.plan.CarryFrom(m.Context(), source.plan, rank)
	if err != nil || len(rest) > 0 {
		m.Fatalf("from %s to %s: %v, %v", source.text, target.text, err, rest)
	}
	return lists
}

func (m *mover) fill(source, target side, rank int) {
	view, limit := target.view(rank), int64(8)<<m.IntN(12)
	want := target.image(view)
	narrow := program.DType(view.Dtype).Bits() < 8
	got := bytes.Repeat([]byte{0xa5}, len(want))
	m.to.store(got)
	var received int64
	for _, list := range m.lists(source, target, rank) {
		for _, transfer := range list.Transfers {
			if int(transfer.ToRank) != rank {
				continue
			}
			held := source.view(int(transfer.FromRank))
			pieces, err := shard.Cut(list, transfer, held, view, limit)
			if err != nil && narrow && strings.Contains(err.Error(), "between whole bytes") {
				m.note("refused", true)
				return
			}
			must(0, err)
			m.from.store(source.image(held))
			received += m.move(pieces, limit)
			m.note("cast", held.Dtype != view.Dtype)
			m.note("narrow", narrow)
			m.note("narrow in part", narrow && !slices.Equal(transfer.Shape, view.LocalShape))
			m.note("split", len(pieces) > 1)
			m.note("reordered", !slices.IsSorted(target.fromDims) && !slices.IsSorted(source.stored))
		}
	}
	m.note("empty", view.Bytes == 0)
	m.to.load(got)
	if !bytes.Equal(got, want) || received != view.Bytes {
		m.Fatalf("rank %d is wrong after %d of %d bytes, in pieces of %d\nfrom %s stored as %v\nto %s stored as %v",
			rank, received, view.Bytes, limit, source.text, source.stored, target.text, target.stored)
	}
}

// move carries each piece as an agent does its own, or as it does another agent's. It returns the bytes written.
func (m *mover) move(pieces []shard.Piece, limit int64) (written int64) {
	for _, p := range pieces {
		if max(p.From().Size(), p.To().Size()) > limit {
			m.Fatalf("the piece from %v to %v is over %d bytes", p.From(), p.To(), limit)
		}
		written += p.To().Size()
		if m.IntN(2) == 0 {
			must(0, m.receiver.Copy(m.to.Memory, m.from.Memory, p))
			continue
		}
		sent := must(m.sender.Read(m.from.Memory, p.From()))
		must(0, m.receiver.Receive(m.to.Memory, p, func(packed []byte) error {
			if copy(packed, sent) != len(sent) || len(packed) != len(sent) {
				return fmt.Errorf("%d bytes are sent, and %d expected", len(sent), len(packed))
			}
			return nil
		}))
	}
	return written
}

func checkMovesBetween(t *testing.T, to, from *gpu.Manager, cases int) {
	checkRandomMoves(t, placeOn(to, placeBytes), placeOn(from, placeBytes), cases)
}

func TestMovesInHostMemory(t *testing.T) {
	m := hostManager(t)
	checkMovesBetween(t, m, m, 2000)
}

func TestMovesThroughFiles(t *testing.T) {
	memory, file := placeOn(hostManager(t), placeBytes), placeOnDisk(t, placeBytes)
	t.Run("to", func(t *testing.T) { checkRandomMoves(t, file, memory, 300) })
	t.Run("from", func(t *testing.T) { checkRandomMoves(t, memory, file, 301) })
}

func TestMovesWithoutPeerAccess(t *testing.T) {
	standIn := gputest.NewStandIn(t, gputest.Options{Devices: 2, NoPeerAccess: true})
	checkMovesBetween(t, managerOf(t, standIn.Open(t, 0)), managerOf(t, standIn.Open(t, 1)), 150)
}

func TestGPUMoves(t *testing.T) {
	gpus, memory := gpuManagers(t), hostManager(t)
	t.Run("within", func(t *testing.T) { checkMovesBetween(t, gpus[0], gpus[0], 151) })
	t.Run("from_host", func(t *testing.T) { checkMovesBetween(t, gpus[0], memory, 152) })
	t.Run("to_host", func(t *testing.T) { checkMovesBetween(t, memory, gpus[0], 153) })
	t.Run("to_file", func(t *testing.T) { checkRandomMoves(t, placeOnDisk(t, placeBytes), placeOn(gpus[0], placeBytes), 154) })
	t.Run("across", func(t *testing.T) {
		if len(gpus) < 2 {
			t.Skip("there is only one GPU")
		}
		checkMovesBetween(t, gpus[1], gpus[0], 155)
	})
}
