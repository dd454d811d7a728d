package caveat_test

import (
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/caveat"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func TestOnlyTrainingQuotesTheMeasuredError(t *testing.T) {
	const measured = "were 7% off on average, and 19% in the worst set"
	prediction := &pb.Prediction{Gpu: "A100", Framework: "fsdp", MeanError: 0.07, WorstError: 0.19}
	for _, c := range []struct {
		summary *pb.Summary
		want    string
	}{
		{&pb.Summary{Prediction: prediction, DerivedBackward: true}, measured},
		{&pb.Summary{Prediction: prediction, Stages: []*pb.Stage{{}, {GradientBytes: 1}}}, measured},
		{&pb.Summary{Prediction: prediction}, "for A100 GPUs and the framework fsdp. The plan has no optimizer, and no measured run"},
		{&pb.Summary{Prediction: &pb.Prediction{TokenSeconds: 1}}, "No measured run has checked predictions for decoding"},
		{&pb.Summary{Prediction: prediction, OpsWithoutRule: 3}, "the arithmetic of 3 op(s) without a rule"},
		{&pb.Summary{Prediction: prediction, NotCounted: []string{"x"}}, "listed as not counted"},
	} {
		got := strings.Join(caveat.OfSummary(c.summary), " ")
		if !strings.Contains(got, c.want) || strings.Contains(got, "%") != (c.want == measured) {
			t.Errorf("got %q, want %q in it", got, c.want)
		}
	}
	if got := caveat.OfSummary(&pb.Summary{OpsWithoutRule: 3}); got != nil {
		t.Errorf("with no prediction: %q", got)
	}
}

func TestATimelineThatIsAnotherStep(t *testing.T) {
	summary := &pb.Summary{StepSeconds: 8, Microbatches: 100}
	for want, timeline := range map[string]*pb.Timeline{
		"": {Seconds: 8, Microbatches: 100},
		"25 of its 100 microbatches are shown: 2s of 8s":               {Seconds: 2, Microbatches: 25},
		"takes 9s. The release that stored this version predicted 8s.": {Seconds: 9, Microbatches: 100},
	} {
		got := strings.Join(caveat.OfTimeline(summary, timeline), " ")
		if !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("got %q, want %q in it", got, want)
		}
	}
}
