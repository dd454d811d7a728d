package planfile_test

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/plantest"
)

func manual(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../../docs/time.md")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// documented returns each column of the manual's table under a heading, as the keys of a YAML mapping.
func documented(t *testing.T, heading string, columns int) []string {
	t.Helper()
	_, section, _ := strings.Cut(manual(t), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	keys, overlaps := make([]string, columns), make([]string, columns)
	for line := range strings.Lines(section) {
		if !strings.HasPrefix(line, "| `") {
			continue
		}
		cells, value := strings.Split(line, "|"), ""
		key, into := strings.Trim(cells[1], " `"), keys
		if inner, nested := strings.CutPrefix(key, "overlap."); nested {
			key, into = inner, overlaps
		}
		for i := range columns {
			value = cmp.Or(strings.TrimSpace(cells[2+i]), value)
			into[i] += key + ": " + value + ", "
		}
	}
	for i, overlap := range overlaps {
		if overlap != "" {
			keys[i] += "overlap: {" + overlap + "}"
		}
	}
	return keys
}

// Each preset is made from each other by the manual's figures, which also shows that all can be overridden.
func TestTheManualHasThePresets(t *testing.T) {
	ignored := gocmp.Options{
		cmpopts.EquateApprox(1e-9, 0),
		cmpopts.IgnoreFields(cost.Cluster{}, "GPU", "RatedPower"),
		cmpopts.IgnoreFields(cost.Framework{}, "Name"),
	}
	for i, keys := range documented(t, "Clusters", len(cost.Clusters)) {
		for _, other := range cost.Clusters {
			got := plantest.File(t, fmt.Sprintf("mesh: x=1\ncluster: {gpu: %s, %s}", other.GPU, keys)).Cluster
			if diff := gocmp.Diff(cost.Clusters[i], *got, ignored); diff != "" {
				t.Errorf("%s, made from %s:\n%s", cost.Clusters[i].GPU, other.GPU, diff)
			}
		}
	}
	for i, keys := range documented(t, "Frameworks", len(cost.Frameworks)) {
		for _, other := range cost.Frameworks {
			got := plantest.File(t, fmt.Sprintf("mesh: x=1\nframework: {name: %s, %s}", other.Name, keys)).Framework
			if diff := gocmp.Diff(cost.Frameworks[i], got, ignored); diff != "" {
				t.Errorf("%s, made from %s:\n%s", cost.Frameworks[i].Name, other.Name, diff)
			}
		}
	}
}

func TestTheManualHasTheErrorsThatPlansReport(t *testing.T) {
	for _, share := range []float64{cost.MeanError, cost.WorstError} {
		if cell := fmt.Sprintf("**%.4g%%**", 100*share); !strings.Contains(manual(t), cell) {
			t.Errorf("the table of accuracy has no %s", cell)
		}
	}
}
