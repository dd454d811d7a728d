package plan

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/planfile"
)

// withoutBackward ends the warning about a key that only a backward pass uses.
const withoutBackward = " changes no figure: with no optimizer, the plan has no backward pass"

// idleKeys warns of the keys that have no effect on the plan. Some do if a backward pass is asked for later.
func idleKeys(file *planfile.File, p *lowered.Program) (warnings []string) {
	g := p.Flat
	if file.Optimizer != nil {
		isFrozen := func(v flat.Var) bool { return v.Frozen }
		if len(p.Updates) == 0 && (len(file.Frozen) > 0 || slices.ContainsFunc(g.Vars, isFrozen)) {
			return []string{"optimizer: every parameter is frozen, so nothing is trained"}
		}
		return nil
	}
	if len(file.Recompute) > 0 {
		warnings = append(warnings, "recompute"+withoutBackward)
	}
	if len(file.Frozen) > 0 {
		warnings = append(warnings, "frozen"+withoutBackward)
	}
	isGradient := func(v flat.Var) bool { return v.GradientOf != "" }
	if file.Precision.Reduce != "" && !slices.ContainsFunc(g.Vars, isGradient) {
		warnings = append(warnings, "precision.reduce"+withoutBackward)
	}
	return warnings
}

// idleTiming warns of the keys that only a predicted time uses, if there is none.
func idleTiming(file *planfile.File, predicted bool) []string {
	switch {
	case predicted:
	case file.Cluster != nil:
		return []string{"cluster: no time is predicted, since that needs a graph whose ops are planned; " +
			"for a checkpoint, give its config.json as the model"}
	case file.NamesFramework:
		return []string{"framework: no time is predicted, since the plan file has no cluster"}
	}
	return nil
}

// withoutIdleKeys returns the warnings that still hold once there is a backward pass.
func withoutIdleKeys(warnings []string) []string {
	isIdle := func(warning string) bool { return strings.HasSuffix(warning, withoutBackward) }
	return slices.DeleteFunc(slices.Clone(warnings), isIdle)
}
