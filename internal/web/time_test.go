package web_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// trainedLlama plans the training of a Llama of so many layers, given the plan file's lines for the mesh and batch.
func trainedLlama(t *testing.T, layers int, planFile string) *plan.Plan {
	t.Helper()
	config := filepath.Join(t.TempDir(), "config.json")
	check(t, os.WriteFile(config, fmt.Appendf(nil, `{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
"num_hidden_layers": %d, "num_attention_heads": 32, "vocab_size": 1024, "torch_dtype": "bfloat16"}`, layers), 0o666))
	spec, err := plan.ParseSpec([]byte(planFile + `
cluster: H100
dims: {seq: 2048}
pipeline: {axis: pp}
optimizer: {kind: adamw, shard: dp}
shard: {"{input_ids,labels}": [dp, _], "*.{q,k,v,gate,up}_proj.weight": [tp, _], "*.{o,down}_proj.weight": [_, tp]}`))
	check(t, err)
	prog, err := format.ReadFileFor(config, spec)
	check(t, err)
	p, err := plan.New(t.Context(), prog, spec)
	check(t, err)
	return p
}

// pointOfStep is an expression for the place in the first canvas of a share of the step, on one of a few stages.
func pointOfStep(stage int, share float64) string {
	return fmt.Sprintf(`((c) => [c, 70 + (c.clientWidth - 70) * %v, 23 + 24 * %d])(document.querySelector("canvas"))`, share, stage)
}

// colourAt returns what is painted there, as in "#6f9bf2ff".
func (b tab) colourAt(point string) string {
	b.Helper()
	return b.text(`(([c, x, y]) => "#" + [...c.getContext("2d").getImageData(x, y, 1, 1).data]` +
		`.map((n) => n.toString(16).padStart(2, "0")).join(""))(` + point + `)`)
}

func TestTheTimelineIsThePlanners(t *testing.T) {
	b, p := newTab(t), trainedLlama(t, 8, "mesh: pp=4,dp=2,tp=2\nglobal_batch: 12")
	step, err := p.Timeline(t.Context())
	check(t, err)
	b.open("timed", p)
	b.sees(".figure", "Predicted step on H100")
	b.press("4")
	b.sees(".rates", fmt.Sprintf("%.1f%% model FLOPs", 100*p.Summary().Prediction.Utilisation), "tokens a second for each GPU")
	b.sees(".parts", "matrix products", "Exposed communication", "pipeline bubble")
	b.sees(".note", "This is a prediction, for H100 GPUs", "off on average")
	b.sees(".run", "Stage 0, forward pass of microbatch 0")
	b.painted()
	b.shoot("time")

	for s, stage := range step.Stages {
		for _, run := range stage.Runs {
			pass := stage.Passes[run.Pass]
			if run.Microbatch < 0 {
				continue
			}
			point := pointOfStep(s, (run.Start+pass.Seconds/2)/step.Seconds)
			want := b.text(fmt.Sprintf(`getComputedStyle(document.body).getPropertyValue("--%s")`, pass.Kind)) + "ff"
			if got := b.colourAt(point); got != want {
				t.Errorf("stage %d, %s pass %d has the colour %s, want %s", s, pass.Kind, run.Microbatch, got, want)
			}
			b.text(`(([c, x, y], r = c.getBoundingClientRect()) => ` +
				`c.dispatchEvent(new MouseEvent("click", {clientX: r.left + x, clientY: r.top + y})))(` + point + `)`)
			b.sees(".pass h2", fmt.Sprintf("Stage %d, %s pass of microbatch %d", s, pass.Kind, run.Microbatch))
		}
	}
	// The last stage waits for the first microbatch to reach it.
	if got := b.colourAt(pointOfStep(3, step.Stages[3].Runs[0].Start/4/step.Seconds)); got != "#00000000" {
		t.Error("the bubble has the colour", got)
	}

	b.do(chromedp.Focus(chromedp.CSS("canvas")))
	b.press(kb.Home + kb.ArrowRight)
	b.sees(".run", "Stage 3, backward pass of microbatch 0", "ranks 12-15")
	b.sees(".pass td", "mlp.down_proj")
	b.do(chromedp.Focus(chromedp.CSS(".pass canvas")))
	for _, e := range step.Stages[3].Passes[step.Stages[3].Runs[1].Pass].Events[:5] {
		b.sees(".event code", e.Name)
		b.press(kb.ArrowRight)
	}

	// Zooming centres on the chosen pass, which then fills the chart.
	b.text(`((e) => { e.value = 1024; e.dispatchEvent(new Event("change")); })(document.querySelector("select"))`)
	if left, right := b.colourAt(pointOfStep(3, 0.02)), b.colourAt(pointOfStep(3, 0.98)); left != right || left == "#00000000" {
		t.Errorf("the zoomed chart has %s on the left and %s on the right", left, right)
	}
	b.do(chromedp.Click(chromedp.CSS("#theme")), chromedp.EmulateViewport(380, 1600))
	b.painted()
	b.until("document.documentElement.scrollWidth <= innerWidth")
	b.shoot("time-narrow")
}

func TestTheTimelineOfAVeryLargeCluster(t *testing.T) {
	p := trainedLlama(t, 128, "mesh: pp=128,dp=16,tp=8\nglobal_batch: 1048576")
	url, size := writeReport(t, "large", p)
	if size > 1_500_000 {
		t.Errorf("the report for 128 stages has %d bytes", size)
	}
	b := newTab(t)
	b.do(chromedp.Navigate(url))
	b.sees(".figure", "16,384 ranks")
	b.press("4")
	b.sees(".note", "of its 65536 microbatches are shown")
	b.do(chromedp.Focus(chromedp.CSS("canvas")))
	b.press(kb.ArrowDown + kb.End)
	b.sees(".run", "Stage 1, optimizer pass")
	b.shoot("time-large")
}

func TestATimelineCutDownToSize(t *testing.T) {
	const name = `</script><img src=x><b>&amp;`
	pass := &pb.Pass{Kind: "forward", Seconds: 1}
	stage := &pb.StageTimeline{Ranks: "0", Passes: []*pb.Pass{pass}}
	for i := range int32(100) {
		pass.Events = append(pass.Events, &pb.PassEvent{Name: fmt.Sprint(name, i), Kind: "memory", Start: float64(i) / 100, Seconds: 0.01})
		stage.Runs = append(stage.Runs, &pb.PassRun{Microbatch: i, Start: float64(i)})
	}
	step := &plan.Timeline{Seconds: 100, Stages: []*pb.StageTimeline{stage}}
	page, err := web.ReportWith(t.Context(), trainedLlama(t, 1, "mesh: pp=1,dp=1,tp=1\nglobal_batch: 1"), step, 10, 30)
	check(t, err)
	path := filepath.Join(t.TempDir(), "plan.html")
	check(t, os.WriteFile(path, page, 0o666))
	b := newTab(t)
	b.do(chromedp.Navigate("file://" + path))
	b.sees(".tabs", "Time")
	b.press("4")
	b.sees(".legend", "90 passes left out")
	b.sees(".note", "The last 70 kernels and collectives are left out")
	b.sees(".pass td", name+"0 and 29 like it")
	b.sees(".event", name)
	b.painted()
	if n := b.text(`document.querySelectorAll("img, b").length`); n != "0" {
		t.Errorf("the name made %s elements", n)
	}
	if b.colourAt(pointOfStep(0, 0.5)) == "#00000000" {
		t.Error("the passes that are left out look like a bubble")
	}
	b.do(chromedp.Focus(chromedp.CSS("canvas")))
	b.press(strings.Repeat(kb.ArrowRight, 5))
	b.sees(".run", "microbatch 95, from 95.000s", "for 0.0% of the step")
}

func TestALiveTimeline(t *testing.T) {
	url, c := serve(t)
	p := trainedLlama(t, 2, "mesh: pp=2,dp=1,tp=1\nglobal_batch: 3")
	spec := p.Spec()
	cluster := spec.Cluster
	spec.Cluster = nil
	_, err := c.Push(t.Context(), "m", 0, p.Graph().Program(), spec, nil)
	check(t, err)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=m"))
	b.sees("h2", "needs a token")
	b.press(readToken + kb.Enter)
	b.sees(".tabs", "Time")
	b.press("4")
	b.sees(".panel", "No time is predicted", "cluster: {gpu: H100}")

	spec.Cluster = cluster
	_, err = c.Push(t.Context(), "m", 1, p.Graph().Program(), spec, nil)
	check(t, err)
	b.sees(".run", "Stage 0, forward pass of microbatch 0")
	b.sees(".pass td", "model.layers.0.mlp.up_proj")
}
