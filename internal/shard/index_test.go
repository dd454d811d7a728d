package shard_test

import (
	"fmt"
	"testing"

	"github.com/distattr/distattrd/internal/shard"
)

func TestReplicas(t *testing.T) {
	index := shard.NewIndex(stated(t, `{mesh: "dp=2,tp=2",
tensors: {cut: "f32[4]", whole: "f32[4]", short: "f32[1]", terms: "f32[4]"},
shard: {cut: [tp], whole: [_], short: [tp], terms: "[tp] partial(dp)"}}`))
	for name, want := range map[string]string{
		"cut":   "map[0:[0 2] 1:[1 3] 2:[0 2] 3:[1 3]]",
		"whole": "map[0:[0 1 2 3] 1:[0 1 2 3] 2:[0 1 2 3] 3:[0 1 2 3]]",
		"short": "map[0:[0 2] 2:[0 2]]",
		"terms": "map[0:[0] 1:[1] 2:[2] 3:[3]]",
	} {
		if got := fmt.Sprint(must(index.Replicas(name))); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
	if _, err := index.Replicas("absent"); err == nil {
		t.Error("a tensor that the plan lacks has replicas")
	}
}
