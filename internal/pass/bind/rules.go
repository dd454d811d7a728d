package bind

import (
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/suggest"
)

// parseRules returns the file's rules by op type. One that no op can use is only a warning, so that models can
// share a file.
func parseRules(
	work *budget.Meter, g *flat.Graph, file *planfile.File,
) (rules map[string]*ops.Custom, warnings []string, err error) {
	if len(file.Rules) == 0 {
		return nil, nil, nil
	}
	hasBodies := map[string]bool{}
	for _, op := range g.Ops {
		hasBodies[op.Type] = hasBodies[op.Type] || len(op.Bodies) > 0
	}
	rules = map[string]*ops.Custom{}
	var unused []string
	for i, r := range file.Rules {
		parsed, err := ops.ParseCustom(work, r.Text)
		if err == nil && rules[r.OpType] != nil {
			err = fmt.Errorf("the type %q has a rule already", r.OpType)
		}
		if err != nil {
			return nil, nil, file.At("rules", i, err)
		}
		rules[r.OpType] = parsed
		if bodies, occurs := hasBodies[r.OpType]; bodies || !occurs {
			unused = append(unused, r.OpType)
		}
	}
	return rules, warnOfUnused(work, unused, hasBodies), nil
}

// warnOfUnused says why the rules of some types are not used. hasBodies has an entry for each type in the graph.
func warnOfUnused(work *budget.Meter, unused []string, hasBodies map[string]bool) (warnings []string) {
	present := slices.Sorted(maps.Keys(hasBodies))
	for _, opType := range unused[:min(len(unused), sharded.MaxWarnings)] {
		text := "rules: the rule for %.200q cannot apply to an op with a body; the ops inside it take their own rules%s"
		hint := ""
		if !hasBodies[opType] {
			text = "rules: no op has the type %.200q, so its rule is not used%s"
			hint = suggest.HintAmong(work, opType, present)
		}
		warnings = append(warnings, fmt.Sprintf(text, opType, hint))
	}
	if more := len(unused) - sharded.MaxWarnings; more > 0 {
		warnings = append(warnings, fmt.Sprintf("rules: %d more are not used", more))
	}
	return warnings
}
