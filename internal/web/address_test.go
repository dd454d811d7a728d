package web_test

import (
	"fmt"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
)

const upProjection = "model.layers.5.mlp.up_proj.weight"

// pipelined has four stages of four ranks, with two layers each.
func pipelined(t *testing.T) *plan.Plan {
	t.Helper()
	return trainedLlama(t, 8, "mesh: pp=4,dp=2,tp=2\nglobal_batch: 12")
}

func TestTheAddressHoldsTheSelection(t *testing.T) {
	p := pipelined(t)
	url, c := serveOpenly(t)
	push(t, c, "m", p)
	file, _ := writeReport(t, "m", p)
	for name, start := range map[string]string{"served": url + "/#name=m&version=1", "file": file} {
		t.Run(name, func(t *testing.T) {
			b := newTab(t)
			seesSelection := func(b tab) {
				b.Helper()
				b.sees(".detail h2", upProjection)
				b.sees(".held", "Rank 11 (pp=2 dp=1 tp=1) holds [7168:14336, 0:4096]")
				b.is(`document.querySelector("#rank").value`, "11")
				b.sees(".finder", "1 tensor in 1 row")
			}
			b.do(chromedp.Navigate(start))
			b.painted()
			b.search("layers.5.mlp.up_proj.w")
			b.choose(".finder select", "parameter")
			b.do(chromedp.SendKeys(chromedp.CSS("#rank"), "11"))
			seesSelection(b)
			address := b.text("location.href")

			b.reload()
			seesSelection(b)

			b.click("#tab-Memory")
			b.sees("h2", "The graph region of ranks 8-11")
			b.reload()
			b.sees("h2", "The graph region of ranks 8-11")
			b.text("history.back()")
			seesSelection(b)
			b.text("history.forward()")
			b.sees("h2", "The graph region of ranks 8-11")

			other := newTab(t)
			other.do(chromedp.Navigate(address))
			seesSelection(other)
		})
	}
}

func TestBackUndoesClicksAndNotKeys(t *testing.T) {
	b := newTab(t)
	b.open("kinds", planOf(t, "", kindsOfLayout))
	b.click(".row[title=b]")
	b.click(".row[title=c]")
	b.press(kb.ArrowDown + kb.ArrowDown)
	b.sees(".detail h2", "e")
	b.text("history.back()")
	b.is(`document.querySelector(".detail h2").textContent`, "b")

	// A browser drops changes of the address that come as fast as a held key's.
	b.text(`((list) => { for (let i = 0; i < 401; i++) ` +
		`list.dispatchEvent(new KeyboardEvent("keydown", {key: i % 2 ? "Home" : i < 400 ? "ArrowDown" : "End"})); })` +
		`(document.querySelector(".list"))`)
	b.is("location.hash", "#tensor=e")
}

func TestTheAddressHoldsTheComparison(t *testing.T) {
	url, c := serveOpenly(t)
	pushVersions(t, c, "m", 3)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=m&tab=versions"))
	b.sees(".comparison", "From version 2 to version 3")
	b.choose("#from", "1")
	b.choose("#to", "2")
	b.is("location.hash", "#name=m&tab=versions&from=1&to=2")
	b.reload()
	b.sees(".comparison", "From version 1 to version 2")
	b.text("history.back()")
	b.sees(".comparison", "From version 1 to version 3")
}

func TestAnAddressThatNamesWhatThePlanLacks(t *testing.T) {
	url, _ := writeReport(t, "m", pipelined(t))
	b := newTab(t)
	b.do(chromedp.Navigate(url + "#tab=nothing&tensor=%3Cb%3Egone&rank=99&stage=9&pass=-1"))
	b.sees(".detail .bad", "This plan has no tensor <b>gone")
	b.sees(".held", "Rank 99 holds none")
	b.click("#tab-Memory")
	b.sees(".alive", "at the peak")
	b.click("#tab-Time")
	b.sees(".run", "Stage 0, forward pass of microbatch 0")

	// A search that does not find the address's tensor gives way to it.
	b.text(fmt.Sprintf(`location.hash = "q=partial&tensor=%s"`, upProjection))
	b.sees(".detail h2", upProjection)
}

func TestTitlesTellPagesApart(t *testing.T) {
	url, c := serveOpenly(t)
	pushVersions(t, c, "m", 2)
	b := newTab(t)
	for _, c := range [][2]string{
		{"", "Programs · distattrd"},
		{"name=m", "m@2 · Tensors · distattrd"},
		{"name=m&tensor=w", "m@2 · w · distattrd"},
		{"name=m&version=1&tab=memory", "m@1 · Memory · distattrd"},
		{"name=other", "other · distattrd"},
	} {
		b.do(chromedp.Navigate("about:blank"), chromedp.Navigate(url+"/#"+c[0]))
		b.is("document.title", c[1])
	}
	b.open("llama/config.json", planOf(t, "", kindsOfLayout))
	b.is("document.title", "llama/config.json, dp=2,tp=4 · Tensors · distattrd")
}

// pushVersions stores so many. Version n has the tensor w cut n ways.
func pushVersions(t *testing.T, c *client.Client, name string, versions int) {
	t.Helper()
	for n := 1; n <= versions; n++ {
		push(t, c, name, planOf(t, "", fmt.Sprintf(`{mesh: tp=%d, tensors: {w: "float32[60]"}, shard: {w: [tp]}}`, n)))
	}
}

func push(t *testing.T, c *client.Client, name string, p *plan.Plan) {
	t.Helper()
	_, err := c.Push(t.Context(), name, client.Any, p.Graph().Program(), p.Spec(), nil)
	check(t, err)
}
