package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func transfersOf(t testing.TB, shape []int64, fromMesh, from, toMesh, to string, rank int) *distattrv1.Reshard {
	t.Helper()
	a, err := distattr.ParseLayout(mesh.MustParse(fromMesh), shape, from)
	if err != nil {
		t.Fatal(err)
	}
	b, err := distattr.ParseLayout(mesh.MustParse(toMesh), shape, to)
	if err != nil {
		t.Fatal(err)
	}
	msg, err := plan.Transfers(t.Context(), a, b, program.Float32, rank)
	if err != nil {
		t.Fatal(err)
	}
	return msg
}

// traffic counts the elements that each rank sends to others and receives from them.
func traffic(list []*plan.Transfer) (sent, received map[int32]int64) {
	sent, received = map[int32]int64{}, map[int32]int64{}
	for _, t := range list {
		if n, _ := distattr.Elements(t.Shape); t.FromRank != t.ToRank {
			sent[t.FromRank] += n
			received[t.ToRank] += n
		}
	}
	return sent, received
}

func TestTransfersLeaveNoPadding(t *testing.T) {
	_, received := traffic(transfersOf(t, []int64{1001, 1024}, "x=2", "[x, _]", "x=2", "[_, _]", plan.AllRanks).Transfers)
	if received[0] != 500*1024 || received[1] != 501*1024 {
		t.Errorf("received %v, want 500 and 501 rows", received)
	}
}

func TestTransfersFromEightPiecesToFour(t *testing.T) {
	for rank := range int32(4) {
		var senders []int32
		for _, tr := range transfersOf(t, []int64{64, 3}, "x=8", "[x, _]", "x=4", "[x, _]", int(rank)).Transfers {
			if tr.ToRank == rank {
				senders = append(senders, tr.FromRank)
			}
		}
		if !slices.Equal(senders, []int32{2 * rank, 2*rank + 1}) {
			t.Errorf("rank %d reads pieces %v", rank, senders)
		}
	}
}

func TestTransfersSpreadOverReplicas(t *testing.T) {
	for _, c := range [][4]string{
		{"r=4", "[_, _]", "a=8@8-15", "[_, _]"}, {"r=4", "[_, _]", "a=8@8-15", "[a, _]"},
		{"r=2,x=2", "[_, x]", "a=2,b=2@8-11", "[a, b]"}, {"x=2,r=4", "[x, _]", "a=2,b=4@8-15", "[_, b]"},
	} {
		sent, _ := traffic(transfersOf(t, []int64{16, 16}, c[0], c[1], c[2], c[3], plan.AllRanks).Transfers)
		for rank := range int32(mesh.MustParse(c[0]).Size()) {
			if sent[rank] == 0 || sent[rank] != sent[0] {
				t.Errorf("%v: the ranks send %v", c, sent)
			}
		}
	}
}

func TestTransfersMeetTheLowerBound(t *testing.T) {
	type side struct{ Dims [][]string }
	text := func(s side) string {
		dims := make([]string, len(s.Dims))
		for i, axes := range s.Dims {
			dims[i] = strings.Join(axes, "*")
			if dims[i] == "" {
				dims[i] = "_"
			}
		}
		return "[" + strings.Join(dims, ", ") + "]"
	}
	checked := 0
	for _, c := range corpus.Read[struct {
		Shape []int64
		Mesh  struct {
			Shape []int
			Names []string
			IDs   []int `json:"process_ids"`
		}
		Src, Dst side
		Bound    *int64 `json:"lower_bound_bytes"`
	}](t, "layout", "reshard.jsonl") {
		if c.Bound == nil {
			continue
		}
		var axes []string
		for i, name := range c.Mesh.Names {
			axes = append(axes, fmt.Sprintf("%s=%d", name, c.Mesh.Shape[i]))
		}
		m := strings.Join(axes, ",") + "@" + mesh.FormatIDs(c.Mesh.IDs)
		msg := transfersOf(t, c.Shape, m, text(c.Src), m, text(c.Dst), plan.AllRanks)
		var most int64
		_, received := traffic(msg.Transfers)
		for _, n := range received {
			most = max(most, 4*n)
		}
		checked++
		if most != *c.Bound || msg.RecvBytes != most {
			t.Errorf("%s to %s on %s: listed %d bytes and reported %d, want %d", msg.From, msg.To, m, most, msg.RecvBytes, *c.Bound)
		}
	}
	if checked != 230 {
		t.Errorf("checked %d cases, want 230", checked)
	}
}

// Each list is carried out on arrays in which an element's value is its index,
// plus a multiple of 2^32 that tells the terms of a partial source apart.
func TestTransfersOnArrays(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 14))
	for range 1500 {
		shape := layouttest.Shape(r)
		from, to := layouttest.Layout(r, layouttest.Mesh(r), shape), layouttest.Layout(r, layouttest.Mesh(r), shape)
		terms, partialAxis := int64(1), -1
		if m, s := from.Mesh(), from.Sharding(); !strings.Contains(from.String(), m.Axis(0).Name) && r.IntN(2) == 0 {
			s.Partial, terms, partialAxis = []distattr.Partial{{}}, int64(m.Axis(0).Size), 0
			from, _ = distattr.NewLayout(m, shape, s)
		}
		name := fmt.Sprintf("%v from %s on %s to %s on %s", shape, from, from.Mesh(), to, to.Mesh())
		msg, err := plan.Transfers(t.Context(), from, to, program.Uint8, plan.AllRanks)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		var busiest int64
		for _, shard := range to.Shards() {
			want := layouttest.Indexes(shape, shard)
			got, remote := make([]int64, len(want)), int64(0)
			for _, tr := range msg.Transfers {
				if int(tr.ToRank) != shard.Rank {
					continue
				}
				source, _ := from.Shard(int(tr.FromRank))
				values, mark := layouttest.Indexes(shape, source), int64(1)<<32
				if coords, _ := from.Mesh().Coords(source.Rank); partialAxis >= 0 {
					mark <<= 2 * coords[partialAxis]
				}
				reads, whole := layouttest.Box(source.Shape(), tr.FromOffset, tr.FromShape), layouttest.Box(shape, tr.Start, tr.Shape)
				for i, at := range layouttest.Box(shard.Shape(), tr.ToOffset, tr.Shape) {
					got[at] += values[reads[i]] + mark
					if whole[i] != want[at] {
						t.Fatalf("%s: %v is not where it says", name, tr)
					}
					if tr.FromRank != tr.ToRank {
						remote++
					}
				}
			}
			needed := terms * int64(len(want))
			own, holds := from.Shard(shard.Rank)
			held := layouttest.Indexes(shape, own)
			for i, index := range want {
				if got[i] != terms*index+(1<<(2*terms)-1)/3<<32 {
					t.Fatalf("%s: rank %d has %#x for element %d", name, shard.Rank, got[i], index)
				}
				if _, has := slices.BinarySearch(held, index); holds && has {
					needed--
				}
			}
			busiest = max(busiest, remote)
			if remote != needed {
				t.Fatalf("%s: rank %d receives %d elements, but lacks %d", name, shard.Rank, remote, needed)
			}
		}
		if msg.RecvBytes != busiest {
			t.Fatalf("%s: RecvBytes is %d, want %d", name, msg.RecvBytes, busiest)
		}
		for _, rank := range slices.Concat(from.Mesh().ProcessIDs(), to.Mesh().ProcessIDs()) {
			want := slices.DeleteFunc(slices.Clone(msg.Transfers), func(t *plan.Transfer) bool {
				return int(t.FromRank) != rank && int(t.ToRank) != rank
			})
			mine, err := plan.Transfers(t.Context(), from, to, program.Uint8, rank)
			if err != nil || !slices.EqualFunc(mine.Transfers, want, func(a, b *plan.Transfer) bool { return proto.Equal(a, b) }) {
				t.Fatalf("%s: rank %d's own list is not its part of the whole (%v)", name, rank, err)
			}
		}
	}
}

// BenchmarkTransfersFrom lists one rank's transfers for Llama 3.1 405B, from 1,024 ranks to 16.
func BenchmarkTransfersFrom(b *testing.B) {
	prog, err := format.ReadFile(corpus.Path(b, "models", "llama-3.1-405b.onnx.gz"))
	if err != nil {
		b.Fatal(err)
	}
	g, err := plan.Prepare(prog)
	if err != nil {
		b.Fatal(err)
	}
	spec, err := plan.ReadSpec(corpus.Path(b, "specs", "llama-tp16.yaml"))
	if err != nil {
		b.Fatal(err)
	}
	to, err := g.AsStated(b.Context(), spec)
	if err != nil {
		b.Fatal(err)
	}
	for name, text := range map[string]string{
		"fsdp":    `{mesh: dp=1024, shard: {"*norm.weight": [dp], "*.weight": [dp, _]}}`,
		"fsdp+tp": `{mesh: "dp=128,tp=8", shard: {"*norm.weight": [dp], "*.{o,down}_proj.weight": [dp, tp], "*.weight": [tp/dp, _]}}`,
	} {
		from := statedPlan(b, g, text)
		b.Run(name, func(b *testing.B) {
			var lists []*plan.TensorTransfers
			for b.Loop() {
				lists, err = to.TransfersFrom(b.Context(), from, 3)
				if err != nil {
					b.Fatal(err)
				}
			}
			count := 0
			for _, list := range lists {
				count += len(list.Transfers)
			}
			b.ReportMetric(float64(count), "transfers")
		})
	}
}
