package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func TestAStagesColumnsAddUpToItsPeak(t *testing.T) {
	for peak, want := range map[int64]string{
		10 << 30:     "RANKS PARAMETERS ACTIVATIONS OTHER PEAK 0-1 4 GiB 3 GiB 3 GiB 10 GiB",
		7<<30 + 4096: "RANKS PARAMETERS ACTIVATIONS PEAK 0-1 4 GiB 3 GiB 7 GiB",
	} {
		var text strings.Builder
		stage := &distattrv1.Stage{Ranks: "0-1", ParameterBytes: 4 << 30, ActivationBytes: 3 << 30, PeakBytes: peak}
		printStages(&text, &plan.Summary{Stages: []*distattrv1.Stage{stage}})
		if got := strings.Join(strings.Fields(text.String()), " "); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAPageReplacesNothingThatItIsMadeFrom(t *testing.T) {
	files, dir := searchFiles(t, smallJob)
	for _, command := range []string{"plan " + files + " --mesh dp=2", "search " + files + " --devices 2"} {
		wantRun(t, command+" --html "+dir+"/config.json", 2, "is the model")
		wantRun(t, command+" --html "+dir+"/./job.yaml", 2, "is a plan file")
		wantRun(t, command+" --html "+dir+"/absent/page.html", 2, "there is no folder")
	}
	wantRun(t, "search "+files+" --devices 2 -o "+dir+"/out --html "+dir+"/./out", 2, "is a plan file")
	if got := string(must(os.ReadFile(dir + "/job.yaml"))); got != smallJob || len(must(os.ReadDir(dir))) != 2 {
		t.Errorf("the job is %q, in a folder of %v", got, must(os.ReadDir(dir)))
	}
}

func TestTitles(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "qwen")
	must(0, os.Mkdir(dir, 0o700))
	t.Chdir(dir)
	for _, c := range [][3]string{
		{"config.json", "plans/tp8.yaml", "qwen/config.json with tp8.yaml"},
		{".", "job.yaml", "qwen with job.yaml"},
		{"../model.mlir", "", "model.mlir"},
		{"", "tensors.yaml", "tensors.yaml"},
	} {
		if got := titleOf(c[0], c[1]); got != c[2] {
			t.Errorf("%q and %q have the title %q, want %q", c[0], c[1], got, c[2])
		}
	}
}
