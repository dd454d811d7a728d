package gpu

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A Budget is the sizes of a job's two regions. For a planned program they are
// the plan's.
type Budget struct{ Graph, Variable int64 }

const (
	// logicalGap lies between the regions, so that an overrun is no valid address.
	logicalGap = 4 << 30
	// logicalSpace bounds parsed budgets, unless the device is larger still.
	logicalSpace = 256 << 30
)

// DefaultBudget gives 26/32 of a device's memory to the graph and 5/32 to variables.
func DefaultBudget(memory int64) Budget {
	part := func(n int64) int64 { return memory/32*n + memory%32*n/32 }
	return Budget{Graph: part(26), Variable: part(5)}
}

// Base is the logical address of the variable region. The graph region is at 0.
func (b Budget) Base() Ptr { return Ptr(b.Graph + logicalGap) }

// ParseBudget returns the default budget with the options "graph" and "variable"
// each replacing one part. A value is a product of decimal integers, such as
// "5 * 1024*1024", up to 256 GiB. It is [Manager.NewJob] that checks the result
// against the device.
func ParseBudget(memory int64, options map[string]string) (Budget, error) {
	if err := checkSize("device", memory, 1); err != nil {
		return Budget{}, err
	}
	b, limit := DefaultBudget(memory), max(memory, logicalSpace)
	for _, key := range slices.Sorted(maps.Keys(options)) {
		part := map[string]*int64{"graph": &b.Graph, "variable": &b.Variable}[key]
		if part == nil {
			return Budget{}, invalid("unknown budget option %q (options: graph, variable)", key)
		}
		var err error
		*part, err = parseProduct(options[key], limit)
		if err != nil {
			return Budget{}, fmt.Errorf("%s budget: %w", key, err)
		}
	}
	if b.Graph+b.Variable > limit {
		return Budget{}, invalid("graph budget %d and variable budget %d add up to more than %d",
			b.Graph, b.Variable, limit)
	}
	if int64(b.Base()) > limit {
		return Budget{}, invalid("graph budget %d puts the variables' base address beyond %d", b.Graph, limit)
	}
	return b, nil
}

func parseProduct(text string, limit int64) (int64, error) {
	product := int64(1)
	for factor := range strings.SplitSeq(text, "*") {
		n, err := strconv.ParseUint(strings.Trim(factor, " "), 10, 63)
		if err != nil || int64(n) > limit || n > 0 && product > limit/int64(n) {
			return 0, invalid("%q: want decimal integers joined by *, with a product of at most %d", text, limit)
		}
		product *= int64(n)
	}
	return product, nil
}
