// Package caveat says how far a predicted time can be trusted. The terminal, the viewer and traces share its words.
package caveat

import (
	"fmt"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// OfSummary returns sentences on what its prediction is for, how well it was checked, and what it leaves out.
// It returns none if there is no prediction.
func OfSummary(s *distattrv1.Summary) []string {
	p := s.GetPrediction()
	if p == nil {
		return nil
	}
	sentences := []string{fmt.Sprintf("This is a prediction, for %s GPUs and the framework %s.", p.Gpu, p.Framework)}
	switch {
	case p.TokenSeconds > 0:
		sentences = append(sentences, "No measured run has checked predictions for decoding.")
	case !trains(s):
		sentences = append(sentences,
			"The plan has no optimizer, and no measured run has checked predictions without one.")
	default:
		sentences = append(sentences, fmt.Sprintf(
			"On published training runs of dense transformers, predictions were %.0f%% off on average, "+
				"and %.0f%% in the worst set.", 100*p.MeanError, 100*p.WorstError))
	}
	if s.OpsWithoutRule > 0 {
		sentences = append(sentences, fmt.Sprintf(
			"The time leaves out the arithmetic of %d op(s) without a rule: only their bytes are priced.",
			s.OpsWithoutRule))
	}
	if len(s.NotCounted) > 0 {
		sentences = append(sentences, "The time leaves out what is listed as not counted.")
	}
	return sentences
}

func trains(s *distattrv1.Summary) bool {
	updates := func(stage *distattrv1.Stage) bool { return stage.GradientBytes > 0 || stage.OptimizerBytes > 0 }
	return s.DerivedBackward || slices.ContainsFunc(s.Stages, updates)
}

// OfTimeline returns a sentence if a timeline is not the step that its plan's summary describes.
func OfTimeline(s *distattrv1.Summary, t *distattrv1.Timeline) []string {
	shown, whole := units.Seconds(t.Seconds), units.Seconds(s.StepSeconds)
	switch {
	case t.Microbatches < s.Microbatches:
		return []string{fmt.Sprintf("The step only repeats its middle, "+
			"so %d of its %d microbatches are shown: %s of %s.", t.Microbatches, s.Microbatches, shown, whole)}
	case math.Abs(t.Seconds-s.StepSeconds) > 0.005*s.StepSeconds:
		return []string{fmt.Sprintf("The timeline is predicted anew, and takes %s. "+
			"The release that stored this version predicted %s.", shown, whole)}
	}
	return nil
}
