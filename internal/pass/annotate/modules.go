package annotate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/modules"
	"github.com/distattr/distattrd/internal/planfile"
)

func namesModules(pattern string) bool {
	return strings.HasSuffix(pattern, modules.InputSuffix) || strings.HasSuffix(pattern, modules.OutputSuffix)
}

// matchModules returns the tensors that such a pattern names. Only those count whose number of dims suits its sharding.
func (a *annotator) matchModules(entry planfile.Pattern) (found []int32, err error) {
	colon := strings.LastIndexByte(entry.Match, ':')
	suffix := entry.Match[colon:]
	calls, err := modules.Find(a.work, a.tensors.Flat, entry.Match[:colon])
	if err != nil {
		return nil, err
	}
	a.tensors.Flat.Charge(a.work)
	suits := map[int]bool{}
	unsuitable := func(v int32) bool {
		rank := a.tensors.TypeOf(v).Rank()
		if _, known := suits[rank]; !known {
			metered.ShardingText(a.work, entry.Sharding)
			_, err := distattr.Parse(entry.Sharding, a.file.Mesh, rank)
			suits[rank] = err == nil
		}
		return !suits[rank]
	}
	for _, call := range calls {
		all := call.Outputs(a.work, a.tensors.Flat)
		if suffix == modules.InputSuffix {
			all = call.Inputs(a.tensors.Flat)
		}
		if len(all) == 0 {
			continue
		}
		own := slices.DeleteFunc(slices.Clone(all), unsuitable)
		switch {
		case len(own) == 0:
			own = all[:1] // the error that it leads to says what is wrong with the sharding
		case suffix == modules.InputSuffix:
			own = own[:1]
		}
		found = append(found, own...)
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("the modules that %q matches, such as %q, have no %s in the graph",
			entry.Match, calls[0].Module, suffix[1:])
	}
	return found, nil
}
