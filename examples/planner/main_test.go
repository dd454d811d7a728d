package main

import (
	"strings"
	"testing"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/server"
)

func TestImprove(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	s, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", DataDir: t.TempDir()})
	check(err)
	defer func() { check(s.Shutdown(t.Context())) }()
	c, err := client.New(s.URL(), client.Options{})
	check(err)
	defer c.Close()
	p, err := format.ReadFile("../../testdata/tiny-llama.onnx.gz")
	check(err)
	spec, err := plan.ReadSpec("../../testdata/tiny-llama.yaml")
	check(err)
	_, err = c.Push(t.Context(), "tiny", 0, p, spec, nil)
	check(err)

	// So small a model fits whole, and data parallelism alone sends nothing.
	var out strings.Builder
	check(improve(t.Context(), c, "tiny", &out))
	if !strings.HasSuffix(out.String(), "stored dp=4,tp=1 as version 2\n") {
		t.Error(out.String())
	}
}
