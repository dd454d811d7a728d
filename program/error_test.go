package program_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

func TestErrorsDoNotMultiplyLongNames(t *testing.T) {
	long := strings.Repeat("n", 100_000)
	nested := &program.Program{}
	nested.AddOp("outer").AddBlock("").AddOp("inner").In("", long)

	wide := &program.Program{}
	wide.AddVar(long, program.Input, program.Float32)
	op := wide.AddOp("Sum").In("", slices.Repeat([]string{long}, 100)...)
	op.DistAttr = distattr.NewOpAttr()
	op.DistAttr.SetInput("other", distattr.NewTensorAttr(0))

	for want, p := range map[string]*program.Program{"is not declared": nested, "is not among": wide} {
		if err := p.Verify(); err == nil || len(err.Error()) > 20_000 || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q in a short error, not %.200v", want, err)
		}
	}
}
