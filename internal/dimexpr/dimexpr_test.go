package dimexpr

import (
	"fmt"
	"testing"
)

func TestEval(t *testing.T) {
	values := map[string]int64{"batch": 3, "seq": 7, "batch size": 5}
	for expr, want := range map[string]int64{
		"batch size": 5, "batch*seq": 21, "seq - 1": 6, "((seq + 1)//2)": 4, "2*seq//4 + 1": 4, "seq % batch": 1, "2*batch**2": 18,
		"Max(1, batch - seq)": 1, "floor(seq/2)": 3, "ceiling(seq/2)": 4, "Add(Mul(-1, batch), FloorDiv(seq, 2), 1)": 1,
		"u0": -1, "seq/2": -1, "batch - seq": -1, "seq//0": -1, "seq**63**63": -1, "log(seq)": -1, "": -1,
	} {
		if got, ok := Eval(expr, values); ok != (want >= 0) || ok && got != want {
			t.Errorf("%s: got %d, %t; want %d", expr, got, ok, want)
		}
	}
	if got := fmt.Sprint(Names("Max(a, b//2)"), Names("batch size")); got != "[a b] [batch size]" {
		t.Error(got)
	}
}
