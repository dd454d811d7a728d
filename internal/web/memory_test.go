package web_test

import (
	"fmt"
	"testing"

	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
)

// heldParts is an expression for the sum of the exact sizes in the table of what a rank holds, without its total.
const heldParts = `[...document.querySelectorAll(".whole-rank tr:not(:last-child) td [title]")]` +
	`.reduce((sum, cell) => sum + parseInt(cell.title), 0)`

func TestMemoryAddsUp(t *testing.T) {
	const joint = "../../testdata/tiny-llama.joint.json.gz"
	for name, p := range map[string]*plan.Plan{
		"training": trainedLlama(t, 8, "mesh: pp=4,dp=2,tp=2\nglobal_batch: 12\nreserve: 1GiB"),
		"framework": llama(t, 4, `{mesh: pp=2, cluster: H100, framework: nanotron, dims: {batch: 1, seq: 100},
optimizer: adamw, microbatches: 4, pipeline: {axis: pp, chunks: 2}}`),
		"forward": llama(t, 4, "{mesh: pp=4, dims: {batch: 1, seq: 3}, pipeline: {axis: pp, microbatches: 8}}"),
		"joint":   planOf(t, joint, "{mesh: pp=2, pipeline: {axis: pp, microbatches: 4}, optimizer: adam}"),
	} {
		t.Run(name, func(t *testing.T) {
			b := newTab(t)
			b.open(name, p)
			b.click("#tab-Memory")
			for i, stage := range p.Summary().Stages {
				b.click(fmt.Sprintf(".stage:nth-child(%d)", i+1))
				b.sees("h2", "ranks "+stage.Ranks+" over")
				b.sees(".alive", units.Bytes(stage.ActivationBytes+stage.BufferBytes)+" alive at the peak")
				b.sees(".whole-rank tr:last-child", "in all"+units.Bytes(stage.PeakBytes))
				b.is(heldParts, fmt.Sprint(stage.PeakBytes))
				b.is(`document.querySelector(".whole-rank").textContent.includes("in flight")`, fmt.Sprint(stage.MicrobatchesInFlight > 1))
				b.slideTo(0)
				b.is(heldParts, fmt.Sprint(stage.PeakBytes))
			}
		})
	}
}

// With no backward pass, each microbatch in flight has as much as the one that is listed.
func TestTheOtherMicrobatchesShare(t *testing.T) {
	p := llama(t, 4, "{mesh: pp=4, dims: {batch: 1, seq: 128}, pipeline: {axis: pp, microbatches: 8}}")
	stage := p.Summary().Stages[0]
	if stage.MicrobatchesInFlight != 4 {
		t.Fatal("in flight:", stage.MicrobatchesInFlight)
	}
	one := (stage.ActivationBytes + stage.BufferBytes) / 4
	b := newTab(t)
	b.open("forward", p)
	b.click("#tab-Memory")
	b.click(".stage")
	b.sees(".whole-rank tr", "this microbatch's buffers"+units.Bytes(one), "3 more microbatches in flight"+units.Bytes(3*one))
}
