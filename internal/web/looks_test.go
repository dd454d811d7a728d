package web_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/distattr/distattrd/client"
)

const pageTheme = "document.documentElement.dataset.theme"

func TestTheThemeOutlastsAReload(t *testing.T) {
	served, _ := serveOpenly(t)
	file, _ := writeReport(t, "kinds", planOf(t, "", kindsOfLayout))
	for _, url := range []string{served, file} {
		b := newTab(t)
		b.do(chromedp.Navigate(url))
		for _, want := range []string{"dark", "light"} {
			b.click("#theme")
			b.reload()
			b.is(pageTheme, want)
		}
	}
}

// sticksOut is an expression for the elements that reach past the window or their card, outside of what scrolls or is clipped.
const sticksOut = `[...document.querySelectorAll("body *")].filter((e) => {
	if (e.parentElement.closest(".table, .list, .listing, .stages, pre") || !e.checkVisibility()) return false;
	const own = e.getBoundingClientRect(), frame = (e.parentElement.closest(".card") ?? document.body).getBoundingClientRect();
	return own.width > 0 && (own.right > frame.right + 1 || own.left < frame.left - 1);
}).map((e) => e.outerHTML.slice(0, 100)).concat(document.documentElement.scrollWidth > innerWidth ? ["the page"] : [])`

// With -screenshots, this also keeps a picture of each view.
func TestEveryViewFitsItsWindow(t *testing.T) {
	url, c := serveOpenly(t)
	name := "llama-pipelined-" + strings.Repeat("with-a-long-name-", 3) + "end"
	push(t, c, name, trainedLlama(t, 8, "mesh: pp=4,dp=4,tp=1\nglobal_batch: 12"))
	push(t, c, name, pipelined(t))
	_, err := c.Put(t.Context(), "stated", 0, pipelined(t).Program(), nil, nil)
	check(t, err)
	claim, err := c.Claim(t.Context(), name, []int{0, 1}, time.Hour)
	check(t, err)
	check(t, claim.Report(t.Context(), client.Report{Version: 2, State: "ready", Ranks: []client.RankReport{{Rank: 0, Bytes: 1 << 30}}}))
	search, _ := searchPage(t, 4, 0, trainingJob)
	locked, _ := serve(t)

	program := url + "/#name=" + name
	b := newTab(t)
	for _, view := range []struct{ name, url, ready string }{
		{"programs", url, "td a"},
		{"tensors", program + "&rank=11&tensor=" + upProjection, ".held code"},
		{"memory", program + "&tab=memory&stage=1", ".whole-rank"},
		{"collectives", program + "&tab=collectives", "details"},
		{"time", program + "&tab=time&rank=5&pass=3", ".marked"},
		{"versions", program + "&tab=versions", ".comparison td"},
		{"agents", program + "&tab=agents", "td"},
		{"warnings", url + "/#name=stated&tab=warnings", "#tab-Warnings[aria-selected=true]"},
		{"missing", program + "&version=7", "td a"},
		{"stated", url + "/#name=stated&tab=collectives", ".panel code"},
		{"search", search, "pre"},
		{"token", locked, "#token"},
	} {
		b.do(chromedp.EmulateViewport(1360, 860), chromedp.Navigate("about:blank"), chromedp.Navigate(view.url))
		b.until(fmt.Sprintf("document.querySelector(%q)", view.ready))
		for _, theme := range []string{"light", "dark"} {
			b.is(pageTheme, theme)
			for _, width := range []int64{1360, 820, 360} {
				b.do(chromedp.EmulateViewport(width, 860))
				b.is(sticksOut, "")
				b.shoot(fmt.Sprint("view-", view.name, "-", theme, "-", width))
			}
			b.click("#theme")
		}
	}
}
