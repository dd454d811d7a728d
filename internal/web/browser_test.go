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

	"github.com/distattr/distattrd/plan"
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

func (b tab) click(selector string) {
	b.Helper()
	b.do(chromedp.Click(chromedp.CSS(selector)))
}

func (b tab) reload() {
	b.Helper()
	b.do(chromedp.Reload())
}

// retype replaces what an input has.
func (b tab) retype(selector, keys string) {
	b.Helper()
	b.text(fmt.Sprintf("((input) => (input.focus(), input.select()))(document.querySelector(%q))", selector))
	b.press(keys)
}

// choose picks the option that has a value, once there is one.
func (b tab) choose(selector, value string) {
	b.Helper()
	b.until(fmt.Sprintf("[...document.querySelector(%q)?.options ?? []].some((option) => option.value === %q)", selector, value))
	b.text(fmt.Sprintf(`((e) => { e.value = %q; e.dispatchEvent(new Event("change")); })(document.querySelector(%q))`, value, selector))
}

// slideTo moves the memory chart to a tick.
func (b tab) slideTo(tick int) {
	b.Helper()
	b.text(fmt.Sprintf(`((e) => { e.value = %d; e.dispatchEvent(new Event("input")); })(document.querySelector("[type=range]"))`, tick))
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

// is waits for an expression to have a value, as text.
func (b tab) is(expression, want string) {
	b.Helper()
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		got := b.text("(() => { try { return " + expression + "; } catch (e) { return e; } })()")
		if got == want {
			return
		}
		if time.Now().After(deadline) {
			b.Fatalf("%s\nis %.1000q, want %.1000q", expression, got, want)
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

const nextFrame = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"

func (b tab) shoot(name string) {
	b.Helper()
	if *screenshots == "" {
		return
	}
	b.text(nextFrame)
	image, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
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
