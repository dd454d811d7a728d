package units

import (
	"fmt"
	"math"
	"strconv"
)

// Seconds writes a time to three digits, as in "782µs" or "2.84s". From 100 seconds on it writes whole ones.
func Seconds(seconds float64) string {
	if seconds == 0 {
		return "0s"
	}
	return scaled(seconds*1e9, "ns", "µs", "ms", "s")
}

// FLOPs writes an amount of arithmetic to three digits, as in "10.1 PFLOP".
func FLOPs(n float64) string {
	return scaled(n, " FLOP", " kFLOP", " MFLOP", " GFLOP", " TFLOP", " PFLOP", " EFLOP", " ZFLOP")
}

// scaled writes a number in the first unit that keeps it under 1,000. Each is a thousand times the one before.
func scaled(n float64, units ...string) string {
	for len(units) > 1 && math.Round(n) >= 1000 {
		n, units = n/1000, units[1:]
	}
	return Number(n) + units[0]
}

// Number writes at least three digits of a number, and all those before its point.
func Number(n float64) string {
	if n >= 100 {
		return fmt.Sprintf("%.0f", n)
	}
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", n), 64) // any float64 is read back
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}
