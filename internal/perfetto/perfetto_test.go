package perfetto_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/perfetto"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

type event struct {
	Ph, Name, Cat string
	Pid, Tid      int
	Ts, Dur       float64
	Args          struct{ Name string }
}

// tracksOf returns a trace's slices by "process/thread", having checked that none overlaps the next.
func tracksOf(t *testing.T, s *pb.Summary, timeline *pb.Timeline, maxEvents int) (tracks map[string][]event, notes string) {
	t.Helper()
	var out bytes.Buffer
	sentences, err := perfetto.Write(&out, s, timeline, maxEvents)
	check(t, err)
	var trace struct {
		TraceEvents []event
		Metadata    struct{ About string }
	}
	check(t, json.Unmarshal(out.Bytes(), &trace))
	notes = strings.Join(sentences, " ")
	if !strings.HasSuffix(trace.Metadata.About, notes) {
		t.Errorf("the trace says %q, and not %q", trace.Metadata.About, notes)
	}
	names, tracks := map[int]string{}, map[string][]event{}
	for _, e := range trace.TraceEvents {
		switch id := max(e.Pid, e.Tid); {
		case e.Ph == "M" && strings.HasSuffix(e.Name, "_name"):
			if names[id] != "" {
				t.Errorf("%q and %q have one id", names[id], e.Args.Name)
			}
			names[id] = e.Args.Name
		case e.Ph == "X":
			track := names[e.Pid] + "/" + names[e.Tid]
			// A reader may add microseconds, or first cut each figure down to whole nanoseconds.
			if n := len(tracks[track]); n > 0 {
				last := tracks[track][n-1]
				if last.Dur < 0 || last.Ts+last.Dur > e.Ts || int64(last.Ts*1000)+int64(last.Dur*1000) > int64(e.Ts*1000) {
					t.Fatalf("on %s, %+v overlaps %+v", track, last, e)
				}
			}
			tracks[track] = append(tracks[track], e)
		}
	}
	return tracks, notes
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func interleaved(t *testing.T) (*pb.Summary, *pb.Timeline) {
	t.Helper()
	spec, err := plan.ParseSpec([]byte(`
mesh: pp=2,dp=2,tp=2
cluster: H100
framework: {overlap: {gradients: true, weights: true, sends: true}}
pipeline: {axis: pp, chunks: 2, microbatches: 10}
optimizer: adamw
fsdp: dp
shard: {input_ids: [dp, _], "*.{q,k,v,gate,up}_proj.weight": [tp, dp], "*.{o,down}_proj.weight": [dp, tp]}`))
	check(t, err)
	prog, err := format.ReadFile("../../testdata/tiny-llama.onnx.gz")
	check(t, err)
	p, err := plan.New(t.Context(), prog, spec)
	check(t, err)
	timeline, err := p.Timeline(t.Context())
	check(t, err)
	return p.Summary(), timeline
}

func TestATraceAddsUpToItsSummary(t *testing.T) {
	s, timeline := interleaved(t)
	tracks, notes := tracksOf(t, s, timeline, perfetto.MaxEvents)
	if notes != "" {
		t.Error("a short step has the notes:", notes)
	}
	for _, track := range []string{
		"passes", "kernels", "collectives between kernels", "fetching weights", "summing gradients", "sending to stages",
	} {
		if len(tracks["stage 1 (ranks 4-7)/"+track]) == 0 {
			t.Errorf("no track %q among %q", track, slices.Sorted(maps.Keys(tracks)))
		}
	}
	var end, kernels, count float64
	for track, events := range tracks {
		for _, e := range events {
			end = max(end, e.Ts+e.Dur)
			if strings.HasSuffix(track, "/kernels") {
				kernels, count = kernels+e.Dur, count+1
			}
		}
	}
	if math.Abs(end-s.StepSeconds*1e6) > 0.25 || math.Abs(kernels-2*s.Prediction.ComputeSeconds*1e6) > count/8 {
		t.Errorf("the trace ends at %vµs with %vµs of kernels, for a step of %vs with %v", end, kernels, s.StepSeconds, s.Prediction)
	}
	passes := tracks["stage 0 (ranks 0-3)/passes"]
	if first, last := passes[0].Name, passes[len(passes)-1].Name; first != "forward 0, chunk 0" || last != "optimizer" {
		t.Errorf("the passes go from %q to %q", first, last)
	}
}

// repeated returns one stage that runs a pass of a second once for each microbatch.
func repeated(microbatches int32, events ...*pb.PassEvent) *pb.Timeline {
	stage := &pb.StageTimeline{Ranks: "0", Passes: []*pb.Pass{{Kind: "forward", Seconds: 1, Events: events}}}
	for i := range microbatches {
		stage.Runs = append(stage.Runs, &pb.PassRun{Microbatch: i, Start: float64(i)})
	}
	return &pb.Timeline{Seconds: float64(microbatches), Microbatches: microbatches, Stages: []*pb.StageTimeline{stage}}
}

const onlyStage = "stage 0 (ranks 0)/"

func TestTheLimitKeepsTheEndsAndSpreadsTheRest(t *testing.T) {
	const name = "\"\\</b>\n"
	timeline := repeated(101, &pb.PassEvent{Name: name, Kind: "product", Seconds: 0.5})
	for limit, want := range map[int]string{0: "[]", 1: "[0]", 2: "[0 100]", 5: "[0 25 50 75 100]"} {
		tracks, notes := tracksOf(t, &pb.Summary{StepSeconds: 101}, timeline, limit)
		var detailed []float64
		for _, e := range tracks[onlyStage+"kernels"] {
			detailed = append(detailed, e.Ts/1e6)
			if e.Name != name {
				t.Errorf("the kernel is called %q", e.Name)
			}
		}
		if fmt.Sprint(detailed) != want || len(tracks[onlyStage+"passes"]) != 101 ||
			!strings.Contains(notes, fmt.Sprintf("only %d of 101 microbatches", limit)) {
			t.Errorf("a limit of %d keeps microbatches %v, want %s: %s", limit, detailed, want, notes)
		}
	}
}

func TestKernelsThatTouchStayOnOneTrack(t *testing.T) {
	var events []*pb.PassEvent
	// Many of these end half way between two ticks, and some are shorter than one.
	for start, i := 0.0, 0; i < 2000; i++ {
		seconds := float64(1+i%7) * 62.5e-9
		events = append(events, &pb.PassEvent{Kind: "memory", Start: start, Seconds: seconds})
		start += seconds
	}
	tracks, _ := tracksOf(t, &pb.Summary{}, repeated(5, events...), perfetto.MaxEvents)
	if len(tracks) != 2 || len(tracks[onlyStage+"kernels"]) != 5*2000 {
		t.Errorf("the tracks are %q", slices.Sorted(maps.Keys(tracks)))
	}
}

func TestSendsThatOutlastTheNextPassTakeMoreRows(t *testing.T) {
	send := &pb.PassEvent{Kind: "collective", Lane: 3, Start: 1, Seconds: 1.5}
	tracks, notes := tracksOf(t, &pb.Summary{StepSeconds: 20}, repeated(20, send), perfetto.MaxEvents)
	second := tracks[onlyStage+"sending to stages (2)"]
	if len(second) != 10 || second[0].Ts != 2e6 || second[0].Dur != 1.5e6 || notes != "" {
		t.Errorf("the second row has %v; the notes are %q", second, notes)
	}
	send.Seconds = 100
	tracks, notes = tracksOf(t, &pb.Summary{StepSeconds: 20}, repeated(20, send), perfetto.MaxEvents)
	if len(tracks) != 1+16 || !strings.HasPrefix(notes, "4 collectives are left out") {
		t.Errorf("there are %d tracks; the notes are %q", len(tracks), notes)
	}
}

func TestWhatPerfettoCannotHoldIsRefused(t *testing.T) {
	crowded := &pb.StageTimeline{Runs: make([]*pb.PassRun, 5000)}
	for want, timeline := range map[string]*pb.Timeline{
		"check the units":    {Seconds: 1e12},
		"fewer microbatches": {Stages: slices.Repeat([]*pb.StageTimeline{crowded}, 1000)},
	} {
		if _, err := perfetto.Write(io.Discard, &pb.Summary{}, timeline, 1); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
