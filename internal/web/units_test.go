package web_test

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/units"
)

// agree checks that one of the page's functions writes each value as the terminal does.
func agree[T int64 | float64](t *testing.T, b tab, function string, values []T, terminal func(T) string) {
	t.Helper()
	list, err := json.Marshal(values)
	check(t, err)
	source := readFile(t, "assets/units.js")
	texts := strings.Split(b.text(fmt.Sprintf("(() => { %s\nreturn %s.map((n) => %s).join('|'); })()", source, list, function)), "|")
	for i, value := range values {
		if want := terminal(value); texts[i] != want {
			t.Errorf("%s of %v is %q in the page and %q in the terminal", function, value, texts[i], want)
		}
	}
}

func TestThePageAndTheTerminalAgree(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	sizes := []int64{0, 1, 1023, 1024, 1<<20 - 1, 1 << 60}
	numbers := []float64{0, 0.0625, 0.001, 0.9995, 1.125, 1.375, 2.845, 9.995, 10, 12.25, 99.95, 99.99, 100, 100.5, 101.5, 999.5}
	for range 3000 {
		// An eighth of a unit ends in 5 at the third decimal, which is where ways of rounding differ.
		sizes = append(sizes, random.Int64N(1<<random.IntN(60)+1), random.Int64N(8192)<<(7+10*random.IntN(5)))
		numbers = append(numbers, math.Pow(10, 14*random.Float64()-10), float64(random.IntN(20000))/16, float64(random.IntN(20000))/1e4)
	}
	b := newTab(t)
	agree(t, b, "bytes(n)", sizes, units.Bytes)
	agree(t, b, "duration(n)", numbers, units.Seconds)
	agree(t, b, "threeDigits(n)", numbers, units.Number)
	agree(t, b, "share(n, 1)", numbers, func(n float64) string { return fmt.Sprintf("%.1f%%", 100*n) })

	b.open("sizes", planOf(t, "", `{mesh: tp=1, tensors: {large: "int8[129536000]", tie: "int8[1152]"}}`))
	b.sees(".row", "123.54 MiB", "1.12 KiB")
}
