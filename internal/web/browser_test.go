package web_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

var screenshots = flag.String("screenshots", "", "save the tests' screenshots in this `folder`")

// A tab is a page in headless Chromium. An uncaught exception or a breach of
// the content security policy fails the test.
type tab struct {
	testing.TB
	ctx context.Context
}

func newTab(t testing.TB) tab {
	t.Helper()
	path, err := exec.LookPath("chromium")
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatal(err)
	} else if err != nil {
		t.Skip("put chromium on the PATH to run this")
	}
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(path), chromedp.StartTimeout(time.Minute), chromedp.Headless, chromedp.DisableGPU, chromedp.NoFirstRun,
	}
	for _, name := range []string{
		"disable-quic", "disable-background-networking", "disable-component-update", "disable-sync", "disable-dev-shm-usage",
	} {
		options = append(options, chromedp.Flag(name, true))
	}
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	var mu sync.Mutex
	var faults []string
	ctx, stopBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, stopTab := chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		mu.Lock()
		defer mu.Unlock()
		switch e := event.(type) {
		case *runtime.EventExceptionThrown:
			faults = append(faults, fmt.Sprintf("%+v", e.ExceptionDetails.Exception))
		case *log.EventEntryAdded:
			if e.Entry.Source == "security" {
				faults = append(faults, e.Entry.Text)
			}
		}
	}))
	t.Cleanup(func() {
		stopTab()
		stopBrowser()
		mu.Lock()
		defer mu.Unlock()
		for _, fault := range faults {
			t.Error("in the page:", fault)
		}
	})
	if err := chromedp.Do(ctx, chromedp.EmulateViewport(1360, 860)); err != nil {
		t.Fatal(err)
	}
	return tab{t, ctx}
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	if err := chromedp.Do(ctx, steps...); err != nil {
		b.Fatal(err)
	}
}

func (b tab) press(keys string) {
	b.Helper()
	b.do(chromedp.KeyEvent(keys))
}

// search uses the "/" key. chromedp types a key's character even when the page
// has cancelled the key, so that is rubbed out.
func (b tab) search(query string) {
	b.Helper()
	b.press("/" + kb.Backspace + query)
}

func (b tab) text(expression string) string {
	b.Helper()
	value, err := chromedp.Run(b.ctx,
		chromedp.Evaluate[string]("(async () => String(await ("+expression+")))()", chromedp.EvalAwaitPromise))
	if err != nil {
		b.Fatal(err)
	}
	return value
}

// until waits for an expression to be true.
func (b tab) until(expression string) {
	b.Helper()
	for deadline := time.Now().Add(20 * time.Second); b.text("!!("+expression+")") != "true"; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.Fatalf("never true: %s\nthe page says:\n%.1500s", expression, b.text("document.body.innerText"))
		}
	}
}

// sees waits until an element that matches selector has each of the texts.
func (b tab) sees(selector string, texts ...string) {
	b.Helper()
	for _, text := range texts {
		b.until(fmt.Sprintf("[...document.querySelectorAll(%q)].some((e) => e.textContent.includes(%q))", selector, text))
	}
}

// painted waits until the first canvas has been drawn on.
func (b tab) painted() {
	b.Helper()
	b.until(`((c) => c?.width === c?.clientWidth && ` +
		`c?.getContext("2d").getImageData(0, 0, c.width, c.height).data.some(Boolean))(document.querySelector("canvas"))`)
}

func (b tab) shoot(name string) {
	b.Helper()
	if *screenshots == "" {
		return
	}
	b.text("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
	image, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
	check(b, err)
	check(b, os.WriteFile(filepath.Join(*screenshots, name+".png"), image, 0o666))
}

// open shows p's report.
func (b tab) open(title string, p *plan.Plan) {
	b.Helper()
	url, _ := writeReport(b, title, p)
	b.do(chromedp.Navigate(url))
	b.painted()
}

func writeReport(t testing.TB, title string, p *plan.Plan) (url string, size int) {
	t.Helper()
	page, err := web.Report{Title: title, Plan: p}.Page(t.Context())
	check(t, err)
	path := filepath.Join(t.TempDir(), "plan.html")
	check(t, os.WriteFile(path, page, 0o666))
	return "file://" + path, len(page)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

// planOf plans a model file, or none if model is empty.
func planOf(t testing.TB, model, planFile string) *plan.Plan {
	t.Helper()
	spec, err := plan.ParseSpec([]byte(planFile))
	check(t, err)
	var prog *program.Program
	if model != "" {
		prog, err = format.ReadFile(model)
		check(t, err)
	}
	p, err := plan.New(t.Context(), prog, spec)
	check(t, err)
	return p
}
