package web_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/distattr/distattrd/internal/listing"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
)

// seesProgram waits until the page has each line of a rank's listing.
func (b tab) seesProgram(p *plan.Plan, rank int) {
	b.Helper()
	own, err := p.Lower(rank)
	check(b, err)
	b.is(`[...document.querySelectorAll(".lines > *")]`+
		`.map((line) => " ".repeat(parseInt(line.style.marginLeft)) + line.textContent + "\n").join("")`, listing.Text(nil, own))
}

// seesMark waits until the listing has scrolled to its marked line.
func (b tab) seesMark() {
	b.Helper()
	b.is(`((line, list) => line.bottom > list.top && line.top < list.bottom)`+
		`(...[".marked", ".listing"].map((selector) => document.querySelector(selector).getBoundingClientRect()))`, "true")
}

func TestTheMarkOfAListingThatIsOutOfSight(t *testing.T) {
	url, _ := writeReport(t, "m", trainedLlama(t, 16, "mesh: pp=2,dp=2,tp=2\nglobal_batch: 4"))
	b := newTab(t)
	b.do(chromedp.EmulateViewport(360, 600), chromedp.Navigate(url+"#tab=time&rank=4&pass=1"))
	b.sees(".marked", "back through")
	b.text(`document.querySelector(".listing").scrollIntoView()`)
	b.text(nextFrame)
	b.text(nextFrame)
	b.seesMark()
}

func TestAServedProgramBesideItsTimeline(t *testing.T) {
	url, c := serveOpenly(t)
	p := pipelined(t)
	push(t, c, "m", p)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=m&tab=time&rank=11"))
	b.sees(".run", "Stage 2, forward pass")
	b.seesProgram(p, 11)

	b.do(chromedp.Focus(chromedp.CSS("canvas")))
	b.press(kb.ArrowRight)
	b.is("location.hash", "#name=m&tab=time&rank=11&stage=2&pass=1")
	b.press(kb.ArrowUp)
	b.seesProgram(p, 4)
	b.retype("#program-rank", "14")
	b.sees(".run", "Stage 3, forward pass")
	b.seesProgram(p, 14)
	b.retype("#program-rank", "16")
	b.sees(".program .bad", "This is the program of rank", "rank 16", "0-15")
}

func TestEachEventMarksItsLine(t *testing.T) {
	p := trainedLlama(t, 2, "mesh: pp=2,dp=2,tp=2\nglobal_batch: 2\nrecompute: [model.layers.0]")
	step, err := p.Timeline(t.Context())
	check(t, err)
	b := newTab(t)
	b.open("m", p)
	checked := map[string]int{}
	for i, run := range step.Stages[0].Runs {
		pass := step.Stages[0].Passes[run.Pass]
		b.text(fmt.Sprintf(`location.hash = "tab=time&pass=%d"`, i))
		b.sees(".pass h2", pass.Kind+" pass")
		b.sees(".listing", "rank 0 of mesh")
		for _, e := range pass.Events {
			if e.Lane != 0 {
				continue
			}
			b.sees(".event code", e.Name)
			again := strings.Contains(e.Name, "(again)")
			switch {
			case e.Kind == "collective":
				b.sees(".marked", "= move "+e.Tensor)
				b.sees(".marked + *", strings.Fields(e.Name)[0])
				checked["collective"]++
			case e.OpIndex >= 0:
				b.until(fmt.Sprintf(`/ #%d(,|$)/.test(document.querySelector(".marked").textContent)`, e.OpIndex))
				isBack := pass.Kind == "backward" && !again
				b.is(`document.querySelector(".marked").textContent.startsWith("back through")`, fmt.Sprint(isBack))
				checked[fmt.Sprint(pass.Kind, again)]++
			case pass.Kind == "optimizer":
				b.sees(".marked", "the optimizer updates")
			default:
				b.is(`document.querySelector(".marked")`, "null")
			}
			if e.Kind == "collective" || e.OpIndex >= 0 {
				b.seesMark()
			}
			b.text(`document.querySelector(".pass canvas").dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowRight"}))`)
		}
	}
	if len(checked) != 4 {
		t.Error("not every kind of event was met:", checked)
	}
}

func TestProgramsInAFile(t *testing.T) {
	p := llama(t, 2, `{mesh: "pp=2,tp=2", dims: {batch: 1, seq: 8}, pipeline: {axis: pp}}`)
	url, _ := write(t, web.Report{Title: "m", Plan: p, Rank: new(int32(3))})
	b := newTab(t)
	b.do(chromedp.Navigate(url + "#tab=time"))
	b.sees(".panel", "No time is predicted")
	b.seesProgram(p, 0)
	b.retype("#program-rank", "3")
	b.seesProgram(p, 3)
	b.retype("#program-rank", "1")
	b.sees(".program .bad", "This is the program of rank 0", "only rank 0,2-3", "lower --rank 1")
	b.seesProgram(p, 0)
}
