// Package sourcecheck refuses the entries of a plan file's sources that are
// malformed or can never apply.
package sourcecheck

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/planfile"
)

// Run checks the entries against a plan's tensors, which must include the optimiser's.
func Run(work *budget.Meter, tensors *flat.Roster, file *planfile.File) error {
	rules, err := file.SourceRules(work)
	if len(rules) == 0 {
		return err
	}
	tensors.Flat.Charge(work)
	var names [][]string
	for _, v := range tensors.Persistent() {
		names = append(names, tensors.CheckpointNames(v))
		if former := tensors.FormerName(v); former != "" {
			names = append(names, []string{former})
		}
	}
	reached, err := rules.Reached(work.Context(), names)
	if err != nil {
		return file.At("sources", planfile.Whole, err)
	}
	if i := slices.Index(reached, false); i >= 0 {
		const format = "pattern %q matches no persistent tensor and no name that another entry reads%s"
		return file.At("sources", i, fmt.Errorf(format, rules[i].Match, tensors.Hint(work, rules[i].Pattern)))
	}
	return nil
}
