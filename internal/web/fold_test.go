package web

import "testing"

func TestFold(t *testing.T) {
	for want, names := range map[string][]string{
		"lm_head":            {"lm_head"},
		"layers.{2…10}.w1":   {"layers.9.w1", "layers.10.w1", "layers.2.w1"},
		"{0…1}.expert{3…12}": {"1.expert3", "0.expert12"},
	} {
		if got := fold(names); got != want {
			t.Errorf("fold(%q) = %q, want %q", names, got, want)
		}
	}
	if pattern("a1.b") != pattern("a22.b") || pattern("a1.b") == pattern("a.b") {
		t.Error("names must have one pattern just when only their numbers differ")
	}
}
