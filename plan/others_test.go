package plan_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
)

func TestOtherExportersModelsMoveNothingUnderDataParallelism(t *testing.T) {
	specs := must(filepath.Glob(corpus.Path(t, "others", "*.plan.json")))
	expect(t, len(specs), 4)
	for _, spec := range specs {
		model := must(format.ReadFile(strings.TrimSuffix(spec, ".plan.json")))
		p := must(plan.New(t.Context(), model, must(plan.ReadSpec(spec))))
		expect(t, p.Summary().OpsWithoutRule, 0, communication(p), "", len(p.Warnings()), 0)
	}
}
