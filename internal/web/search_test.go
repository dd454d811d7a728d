package web_test

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/distattr/distattrd/internal/cli"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
)

// searchPage runs the command, which must end with the given status, and returns its page and its result.
func searchPage(t *testing.T, devices, status int, planFile string, flags ...string) (url string, result *plan.SearchResult) {
	t.Helper()
	job, page := filepath.Join(t.TempDir(), "job.yaml"), filepath.Join(t.TempDir(), "search.html")
	check(t, os.WriteFile(job, []byte(planFile), 0o666))
	var output bytes.Buffer
	args := []string{"search", llamaConfig(t, 4), "--spec", job, "--devices", fmt.Sprint(devices), "--html", page, "--json"}
	if got := cli.Run(t.Context(), append(args, flags...), &output, t.Output()); got != status {
		t.Fatal("exit status", got)
	}
	result = &plan.SearchResult{}
	check(t, protojson.Unmarshal(output.Bytes(), result))
	return "file://" + page, result
}

const trainingJob = "{cluster: H100, dims: {seq: 2048}, global_batch: 16, optimizer: adamw}"

// chosenDot is an expression for the middle of the ring that marks the chosen candidate.
const chosenDot = `((c, pixels = c.getContext("2d").getImageData(0, 0, c.width, c.height).data, xs = [], ys = []) => {
	for (let i = 0; i < pixels.length; i += 4) {
		if (pixels.slice(i, i + 4).join() !== "26,32,44,255") continue;
		xs.push(i / 4 % c.width);
		ys.push(Math.floor(i / 4 / c.width));
	}
	return [xs, ys].map((all) => (Math.min(...all) + Math.max(...all)) / 2).join(" ");
})(document.querySelector("canvas"))`

func TestTheSearchsPicture(t *testing.T) {
	url, result := searchPage(t, 4, 0, trainingJob)
	checkPicture(t, url, result, (*plan.Summary).GetStepSeconds)
}

func TestThePictureOfASearchForThroughput(t *testing.T) {
	url, result := searchPage(t, 4, 0, "{cluster: H100, dims: {seq: 2048}, optimizer: adamw}", "--aim", "throughput")
	byStep := func(a, b *plan.Candidate) int { return cmp.Compare(a.Summary.StepSeconds, b.Summary.StepSeconds) }
	if slices.IsSortedFunc(result.Candidates, byStep) {
		t.Fatal("the steps' times rank these candidates too, so they test nothing")
	}
	checkPicture(t, url, result, func(s *plan.Summary) float64 { return 1 / s.Prediction.TokensPerGpuSecond })
}

// checkPicture takes the time by which the search has ranked its candidates.
func checkPicture(t *testing.T, url string, result *plan.SearchResult, timeOf func(*plan.Summary) float64) {
	b := newTab(t)
	b.do(chromedp.Navigate(url))
	b.painted()
	b.sees(".candidate pre", result.PlanFile)
	b.sees(".figure", result.Candidates[0].Spec.Mesh, units.Seconds(result.Candidates[0].Summary.StepSeconds))

	type dot struct{ x, y, bytes, seconds float64 }
	var all []dot
	for i, c := range result.Candidates {
		row := fmt.Sprintf("tbody tr:nth-child(%d)", i+1)
		b.sees(row, c.Spec.Mesh+units.Bytes(c.Summary.PeakBytes)+units.Seconds(c.Summary.StepSeconds), c.Description)
		b.click(row + " code")
		b.sees(".candidate h2", fmt.Sprintf("Candidate %d: %s", i+1, c.Spec.Mesh))
		d := dot{bytes: float64(c.Summary.PeakBytes), seconds: timeOf(c.Summary)}
		_, err := fmt.Sscan(b.text(chosenDot), &d.x, &d.y)
		check(t, err)
		all = append(all, d)
	}
	// More memory lies further right, and more time higher up.
	apart := 0
	for _, p := range all {
		for _, q := range all {
			if p.bytes > q.bytes && p.x < q.x-1 || p.seconds > q.seconds && p.y > q.y+1 {
				t.Errorf("the dots %+v and %+v are the wrong way round", p, q)
			}
			if p.x > q.x+10 && (p.y > q.y+10 || p.y < q.y-10) {
				apart++
			}
		}
	}
	if apart == 0 {
		t.Error("the dots are all in a line:", all)
	}

	b.text(fmt.Sprintf(`((c, r = c.getBoundingClientRect()) => c.dispatchEvent(new MouseEvent("click", `+
		`{clientX: r.left + %v, clientY: r.top + %v})))(document.querySelector("canvas"))`, all[0].x, all[0].y))
	b.sees(".candidate h2", "Candidate 1:")
	b.text("history.back()")
	b.sees(".candidate h2", fmt.Sprintf("Candidate %d:", len(all)))

	// Each usual layout is some row's, with the reason why it lost.
	remarks := b.text(`[...document.querySelectorAll(".choice")].map((b) => (b.click(), document.querySelector(".candidate").textContent))`)
	for _, a := range result.Alternatives {
		if !strings.Contains(remarks, a.Name+": "+a.Reason) {
			t.Errorf("the page lacks %s: %s", a.Name, a.Reason)
		}
	}
}

func TestThePictureOfASearchInWhichNothingFits(t *testing.T) {
	url, result := searchPage(t, 2, 3, "{cluster: H100, memory: 4GiB, dims: {seq: 2048}, global_batch: 16, optimizer: adamw}")
	b := newTab(t)
	b.do(chromedp.Navigate(url))
	b.painted()
	b.sees(".bad", "No plan fits", fmt.Sprintf("fits on %d devices", result.FewestDevices))
	b.sees("tbody tr", "does not fit")
	b.sees(".figure", "over by")
	b.shoot("search-nothing-fits")
}
