package web_test

import (
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/distattr/distattrd/internal/cli"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

const (
	listedVersions = `[...document.querySelectorAll(".history td:first-child")].map((cell) => cell.textContent)`
	shownMesh      = `document.querySelector(".figure strong")?.textContent`
)

func optionsOf(selector string) string {
	return `[...document.querySelector("` + selector + `").options].map((option) => option.value)`
}

func TestVersionsFollowPruningAndActivation(t *testing.T) {
	url, c := serveOpenly(t)
	pushVersions(t, c, "m", 4)
	b, ctx := newTab(t), t.Context()
	b.do(chromedp.Navigate(url + "/#name=m&version=4&tab=versions&from=1&to=active"))
	b.is(listedVersions, "4 active,3,2,1")
	b.sees(".comparison", "From version 1 to version 4")

	check(t, c.Activate(ctx, "m", 3))
	b.is(listedVersions, "4,3 active,2,1")
	b.sees(".comparison", "From version 1 to version 3", "tp=3")

	_, err := c.Service().Prune(ctx, &pb.PruneRequest{Name: "m", Keep: 2})
	check(t, err)
	b.is(listedVersions, "4,3 active")
	b.is(optionsOf("#version"), "active,latest,4,3")
	b.is(optionsOf("#to"), "active,latest,4,3")
	b.sees(".comparison", `Version 1 of "m" is not stored`)
	b.choose("#from", "4")
	b.sees(".comparison", "From version 4 to version 3")
}

func TestAComparisonOutlastsAChangeOfTheActiveVersion(t *testing.T) {
	url, c := serveOpenly(t)
	pushVersions(t, c, "m", 4)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=m&tab=versions"))
	b.sees(".comparison", "From version 3 to version 4")
	check(t, c.Activate(t.Context(), "m", 3))
	b.sees(".comparison", "From version 2 to version 3")

	b.choose("#from", "1")
	check(t, c.Activate(t.Context(), "m", 2))
	b.is(shownMesh, "tp=2")
	b.sees(".comparison", "From version 1 to version 3")
}

func TestLinksToVersions(t *testing.T) {
	url, c := serveOpenly(t)
	pushVersions(t, c, "m", 4)
	b, ctx := newTab(t), t.Context()
	check(t, c.Activate(ctx, "m", 3))

	// A version that is pruned while it is open goes the way of one that was pruned before.
	b.do(chromedp.Navigate(url + "/#name=m&version=1&tab=memory"))
	b.is(shownMesh, "tp=1")
	_, err := c.Service().Prune(ctx, &pb.PruneRequest{Name: "m", Keep: 2})
	check(t, err)
	b.sees(".bad", `Version 1 of "m" is not stored`)
	b.reload()
	b.sees(".bad", `Version 1 of "m" is not stored`)
	b.is(shownMesh, "undefined")
	b.click("main a[href*=active]")
	b.is(shownMesh, "tp=3")
	b.sees("[aria-selected=true]", "Memory")

	b.text(`location.hash = "name=m&version=__proto__"`)
	b.sees(".bad", `"m" has no version "__proto__"`)
	b.text(`location.hash = "name=m&version=latest"`)
	b.is(shownMesh, "tp=4")
	b.is(`document.querySelector("#version").selectedOptions[0].textContent`, "latest (version 4)")
	pushVersions(t, c, "m", 1)
	b.is(shownMesh, "tp=1")
}

func TestAProgramThatIsPushedAnewUnderItsName(t *testing.T) {
	url, c := serveOpenly(t)
	pushVersions(t, c, "m", 1)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=m"))
	b.is(shownMesh, "tp=1")
	check(t, c.Delete(t.Context(), "m", false))
	push(t, c, "m", planOf(t, "", kindsOfLayout))
	b.is(shownMesh, "dp=2,tp=4@7,6,5,4,…")
}

func TestAProgramStoredAsStated(t *testing.T) {
	url, c := serveOpenly(t)
	p := trainedLlama(t, 1, "mesh: pp=1,dp=1,tp=2\nglobal_batch: 1")
	_, err := c.Put(t.Context(), "stated", 0, p.Program(), nil, nil)
	check(t, err)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "/#name=stated"))
	b.sees(".figure", "CommunicationNot worked out", "activations are not worked out")
	var listed strings.Builder
	cli.Run(t.Context(), []string{"explain", "stated", "--server", url}, &listed, t.Output())
	if !strings.Contains(listed.String(), "not worked out") {
		t.Error("explain says:", listed.String())
	}
	for _, name := range []string{"Memory", "Collectives", "Time"} {
		b.click("#tab-" + name)
		b.sees(".panel", "Not worked out", "distattrd push stated --spec FILE")
	}

	// The advice works, and a plan that really has no communication says so.
	b.click("#tab-Collectives")
	_, err = c.Push(t.Context(), "stated", 1, nil, planOf(t, "", "mesh: pp=1,dp=1,tp=2").Spec(), nil)
	check(t, err)
	b.sees("details", "all_reduce")
	b.click("#tab-Versions")
	b.sees(".comparison li", "collectives: from not worked out to ")
	pushVersions(t, c, "quiet", 1)
	b.text(`location.hash = "name=quiet&tab=collectives"`)
	b.sees(".panel", "The plan has no communication")
}
