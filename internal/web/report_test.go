package web_test

import (
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/distattr/distattrd/internal/cli"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/plan"
)

func TestReportByKeyboard(t *testing.T) {
	const model, planFile = "../../examples/llama/llama-3-8b.onnx.gz", "../../examples/llama/plan.yaml"
	b, p := newTab(t), planOf(t, model, readFile(t, planFile))
	file := filepath.Join(t.TempDir(), "plan.html")
	if status := cli.Run(t.Context(), []string{"plan", model, "--spec", planFile, "--html", file}, io.Discard, t.Output()); status != 0 {
		t.Fatal("exit status", status)
	}
	b.do(chromedp.Navigate("file://" + file))
	b.painted()
	b.sees("header", "llama-3-8b.onnx.gz")
	b.sees(".figure", "dp=2,tp=8", "of 80 GiB")
	b.shoot("plan")

	b.search("q_proj.weight")
	b.sees(".finder", "32 tensors in 1 row", "layers.{0…31}.self_attn.q_proj.weight")
	b.press(kb.ArrowDown + kb.ArrowRight + kb.ArrowDown + kb.ArrowDown)
	b.sees(".detail h2", "layers.1.self_attn.q_proj.weight")
	b.sees(".detail", "replicated ×2", "stated by shard: *.{q,k,v,gate,up}_proj.weight")
	b.press(kb.Tab + kb.Tab + kb.ArrowRight + kb.ArrowRight + kb.ArrowDown)
	b.sees(".held", "Rank 9 (dp=1 tp=1) holds [512:1024, 0:4096]")

	b.press("2")
	b.sees(".alive", "at the peak")
	b.sees("td", p.Summary().Stages[0].Largest[0].Name)
	b.painted()
	b.shoot("memory")

	light := b.text("getComputedStyle(document.body).backgroundColor")
	b.do(chromedp.Click(chromedp.CSS("#theme")))
	if b.text("getComputedStyle(document.body).backgroundColor") == light {
		t.Error("the dark theme has the light one's background")
	}
	b.press("3")
	why, err := p.ExplainCollective(0)
	check(t, err)
	b.sees("details", why.Subject, why.Reason, "self_attn.o_proj.weight", "mlp.down_proj.weight")
	b.shoot("collectives")
	if loaded := b.text("performance.getEntriesByType('resource').map((r) => r.name)"); loaded != "" {
		t.Error("the report loaded", loaded)
	}
}

const kindsOfLayout = `
mesh: dp=2,tp=4
process_ids: 7,6,5,4,3,2,1,0
tensors:
  a: "float32[10,5]"
  b: "float32[24,8]"
  c: "float32[8,8]"
  d: "float32[6,32,4]"
  e: "float32[]"
shard:
  a: [dp, tp]
  b: "[tp(blocks=3), dp]"
  c: "[dp, _] partial(tp)"
  d: "[dp, 16@tp + 16@tp:2, _]"
`

// The page must give every rank the shard that the planner gives it.
func TestTiles(t *testing.T) {
	b, p := newTab(t), planOf(t, "", kindsOfLayout)
	b.open("kinds", p)
	for i, want := range []string{"uneven", "strided", "partial, 4 terms", "strided,replicated ×1.5", "replicated ×8"} {
		name := string(rune('a' + i))
		b.do(chromedp.Click(chromedp.CSS(fmt.Sprintf(".row[title=%s]", name))))
		b.sees(".detail h2 code", name)
		b.painted()
		b.shoot("tiles-" + name)
		if got := b.text(`[...document.querySelectorAll(".facts .badge")].map((e) => e.textContent)`); got != want {
			t.Errorf("%s is marked %q, want %q", name, got, want)
		}
		l, err := p.Layout(name)
		check(t, err)
		b.do(chromedp.Focus(chromedp.CSS("canvas.mesh")))
		for _, shard := range l.Shards() {
			var dims []string
			for _, ranges := range shard.Dims {
				text := "nothing"
				for _, r := range ranges {
					text = strings.TrimPrefix(fmt.Sprintf("%s %d:%d", text, r.Start, r.Stop), "nothing ")
				}
				dims = append(dims, text)
			}
			b.press(kb.ArrowRight)
			b.sees(".held", fmt.Sprintf("Rank %d (", shard.Rank), "holds ["+strings.Join(dims, ", ")+"]")
		}
		b.press(kb.Escape)
	}

	// The last column of a is the short piece [4,5), which dp=1 tp=2 holds of rows [5,10).
	b.do(chromedp.Click(chromedp.CSS(".row[title=a]")))
	b.painted()
	b.text(`((c, r = c.getBoundingClientRect()) => c.dispatchEvent(new MouseEvent("click", ` +
		`{clientX: r.right - 20, clientY: r.bottom - 30})))(document.querySelector("canvas"))`)
	b.sees(".held", "Rank 1 (dp=1 tp=2) holds [5:10, 4:5]")
}

func TestPipelineThatDoesNotFit(t *testing.T) {
	b := newTab(t)
	p := planOf(t, "../../testdata/tiny-llama.joint.json.gz", `
mesh: pp=2,dp=2,tp=2
memory: 256KiB
shard: {"*.{q,k,v,gate,up}_proj.weight": [tp, _], "*.{o,down}_proj.weight": [_, tp]}
pipeline: {axis: pp, microbatches: 4}
optimizer: {kind: adam, shard: dp}
bandwidth: {pp: 50GB/s, dp: 50GB/s, tp: 450GB/s}`)
	b.open("pipeline", p)
	b.sees(".figure", "over by")
	b.sees(".detail h3", "pp=2,dp=2,tp=2")
	b.shoot("pipeline-tensors")
	b.press("2")
	for i, stage := range p.Summary().Stages {
		b.do(chromedp.Click(chromedp.CSS(fmt.Sprintf(".stage:nth-child(%d)", i+1))))
		b.sees("h2", "ranks "+stage.Ranks)
		b.sees(".alive", fmt.Sprintf("op %d ", stage.PeakOpIndex))
	}
	b.sees(".legend", "gradients", "optimizer")
	b.shoot("pipeline-memory")
	b.press("3")
	b.sees("h2", "By time")
	b.sees("summary", "send")
	b.shoot("pipeline-collectives")
}

func TestDerivedBackwardPass(t *testing.T) {
	spec, err := plan.ParseSpec([]byte(`{mesh: dp=2, fsdp: [dp], optimizer: sgd, shard: {x: [dp, _], down: [dp, _], up: [_, _]}}`))
	check(t, err)
	p, err := plan.New(t.Context(), plantest.MLP(), spec)
	check(t, err)
	b := newTab(t)
	b.open("backward", p)
	b.sees(".figure", "Received forwards and back5 KiB")
	b.press("2")
	b.sees(".alive", "at the peak, during the backward pass of op 2 MatMul")
	// The first product keeps x, and Relu's backward pass is the last to read the gradient of a.
	b.sees("td", "gradient", "0–back 0", "back 2–back 1")
	// Three ops have the ticks 0 to 8, and undo them in 9 to 17.
	for _, c := range []struct {
		tick int
		want string
	}{
		{8, "after op 2 MatMul"}, {9, "before the backward pass of op 2 MatMul"},
		{13, "during the backward pass of op 1 Relu"}, {17, "after the backward pass of op 0 MatMul"},
	} {
		const slide = `((e) => { e.value = %d; e.dispatchEvent(new Event("input")); })(document.querySelector("[type=range]"))`
		b.text(fmt.Sprintf(slide, c.tick))
		b.sees(".alive", c.want)
	}
	b.press("3")
	// down is gathered in both passes and its gradient scattered, 1 KiB each time. All 2 KiB of up's gradient are summed.
	b.sees("tr", "forward11 KiB", "backward22 KiB", "optimizer12 KiB")
	b.sees("summary", "reduce_scatter backward over dp of down.grad for the backward pass of MatMul")
}

func TestTrainedLlama(t *testing.T) {
	const model, planFile = "../../examples/llama/llama-3-8b.onnx.gz", "../../examples/llama/plan.yaml"
	b, p := newTab(t), planOf(t, model, readFile(t, planFile)+"optimizer: {kind: adamw, shard: dp}")
	b.open("trained", p)
	b.press("2")
	b.sees(".alive", fmt.Sprintf("the backward pass of op %d ", p.Summary().Stages[0].PeakOpIndex))
	b.painted()
	b.shoot("trained-memory")
	b.do(chromedp.Focus(chromedp.CSS("[type=range]")))
	b.press(kb.End)
	b.sees(".alive", "in the optimizer's step")
	b.sees("td", "optimizer–optimizer")
	b.press("3")
	b.sees("h2", "By pass")
	b.shoot("trained-collectives")
}

func TestNamesStayText(t *testing.T) {
	const name = `</script></title><img src=x><b>&amp;`
	b := newTab(t)
	b.open(name, planOf(t, "", fmt.Sprintf("{mesh: tp=2, tensors: {%q: \"float32[4]\"}}", name)))
	for _, selector := range []string{"header", ".row", ".detail h2", ".detail p"} {
		b.sees(selector, name)
	}
	if n := b.text(`document.querySelectorAll("img, b").length`); n != "0" {
		t.Errorf("the name made %s elements", n)
	}
}

func TestTooFineToDraw(t *testing.T) {
	for reason, planFile := range map[string]string{
		"too many ranges":        `{mesh: tp=2, tensors: {w: "int8[4000000]"}, shard: {w: "[tp(blocks=1000000)]"}}`,
		"more than 131072 ranks": `{mesh: tp=262144, tensors: {w: "int8[4000000]"}, shard: {w: "[tp]"}}`,
	} {
		b := newTab(t)
		url, _ := writeReport(t, "fine", planOf(t, "", planFile))
		b.do(chromedp.Navigate(url))
		b.sees(".detail", "No tiles are drawn", reason)
	}
}

func TestManyRanks(t *testing.T) {
	const planFile = `{mesh: %q, tensors: {w: "bfloat16[53248,16384]"}, shard: {w: "[dp, tp]"}}`
	p := planOf(t, "", fmt.Sprintf(planFile, "dp=1024,tp=16"))
	_, least := writeReport(t, "", planOf(t, "", fmt.Sprintf(planFile, "dp=1,tp=1")))
	if _, size := writeReport(t, "", p); size-least > 5000 {
		t.Errorf("the report for 16,384 ranks has %d bytes, and that for one %d", size, least)
	}
	b := newTab(t)
	b.open("many", p)
	b.do(chromedp.SendKeys(chromedp.CSS(".detail input"), "16383"))
	b.sees(".held", "(dp=1023 tp=15) holds [53196:53248, 15360:16384]")
	b.shoot("many")
}

// BenchmarkReport405B times a report from navigation until its tiles are drawn,
// in a browser that is already running, and then a search and the memory tab.
func BenchmarkReport405B(b *testing.B) {
	model, planFile := corpus.Path(b, "models", "llama-3.1-405b.onnx.gz"), readFile(b, corpus.Path(b, "specs", "llama-tp16.yaml"))
	for _, mesh := range []string{"tp=16", "dp=1024,tp=16"} {
		b.Run(mesh, func(b *testing.B) {
			page, p := newTab(b), planOf(b, model, strings.Replace(planFile, "mesh: tp=16", "mesh: "+mesh, 1))
			start := time.Now()
			url, size := writeReport(b, "405B", p)
			write := time.Since(start)
			var open, slowest, search, memory time.Duration
			for b.Loop() {
				page.do(chromedp.Navigate("about:blank"))
				start = time.Now()
				page.do(chromedp.Navigate(url))
				page.painted()
				open, slowest, start = open+time.Since(start), max(slowest, time.Since(start)), time.Now()
				page.search("k_proj.w")
				page.sees(".detail h2", "k_proj.weight")
				search, start = search+time.Since(start), time.Now()
				page.press(kb.ArrowDown + "2")
				page.painted()
				memory += time.Since(start)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(size)/1e6, "MB")
			b.ReportMetric(float64(write.Milliseconds()), "write-ms")
			b.ReportMetric(float64(slowest.Milliseconds()), "slowest-open-ms")
			for unit, total := range map[string]time.Duration{"open-ms": open, "search-ms": search, "memory-ms": memory} {
				b.ReportMetric(float64(total.Milliseconds())/float64(b.N), unit)
			}
		})
	}
}
