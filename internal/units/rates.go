package units

import (
	"fmt"
	"strconv"
	"strings"
)

// ParseSeconds reads a time such as "20us" or "1.5 ms". Only 0 needs no unit.
func ParseSeconds(text string) (float64, error) {
	scales := map[string]float64{"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}
	plain := strings.NewReplacer("µ", "u", "μ", "u").Replace(text)
	if seconds, ok := parseScaled(plain, scales); ok {
		return seconds, nil
	}
	return 0, fmt.Errorf("%q is no time; write a number and ns, us, ms or s, as in 20us", text)
}

// ParseFLOPs reads FLOPs a second from "989TFLOP/s", "989 TFLOPS" or "2.25PFLOP/s".
func ParseFLOPs(text string) (float64, error) {
	scales := map[string]float64{"gflop": 1e9, "tflop": 1e12, "pflop": 1e15}
	plain := strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "/s"), "s")
	if flops, ok := parseScaled(plain, scales); ok && flops > 0 {
		return flops, nil
	}
	return 0, fmt.Errorf("%q is no rate of arithmetic; write one above 0, as in 989TFLOP/s", text)
}

// ParseWatts reads a power such as "500W".
func ParseWatts(text string) (float64, error) {
	if watts, ok := parseScaled(text, map[string]float64{"w": 1, "kw": 1e3}); ok && watts > 0 {
		return watts, nil
	}
	return 0, fmt.Errorf("%q is no power; write one above 0, as in 500W", text)
}

// parseScaled reads a number and one of some units, which are in lower case.
func parseScaled(text string, scales map[string]float64) (float64, bool) {
	m := quantity.FindStringSubmatch(strings.TrimSpace(text))
	if m == nil {
		return 0, false
	}
	n, err := strconv.ParseFloat(strings.ReplaceAll(m[1], "_", ""), 64)
	scale, known := scales[strings.ToLower(m[2])]
	return n * scale, err == nil && (known || n == 0 && m[2] == "")
}
