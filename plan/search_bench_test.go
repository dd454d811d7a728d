package plan_test

import (
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
)

// BenchmarkSearch gives each search as a multiple of one plan of Llama-3-8B's joint graph under FSDP. As the
// commands do, both read their model. plannings-alone leaves that out of the plan, where it is most of the time.
func BenchmarkSearch(b *testing.B) {
	joint := corpus.Path(b, "models", "llama-3-8b.joint.json.gz")
	fsdp := must(plan.ReadSpec(corpus.Path(b, "specs", "llama-fsdp.yaml")))
	baseline := func() (whole, planning time.Duration) {
		var wholes, plannings []time.Duration
		for range 5 {
			start := time.Now()
			model := must(format.ReadFile(joint))
			read := time.Now()
			must(plan.New(b.Context(), model, fsdp))
			wholes, plannings = append(wholes, time.Since(start)), append(plannings, time.Since(read))
		}
		return slices.Sorted(slices.Values(wholes))[2], slices.Sorted(slices.Values(plannings))[2]
	}
	const job = "{cluster: H100, optimizer: adamw, dims: {seq: %d}, global_batch: %d}"
	for _, c := range []struct {
		name, model, spec string
		devices           int
	}{
		{"joint-on-a-mesh", joint, "{cluster: H100, mesh: dp=8, memory: 80GiB}", 0},
		{"8b-on-64", "../examples/llama/config.json", fmt.Sprintf(job, 4096, 512), 64},
		{"405b-on-16384", corpus.Path(b, "configs", "llama-3.1-405b-fp8"), fmt.Sprintf(job, 8192, 2048), 16384},
		{"deepseek-v3-on-2048", corpus.Path(b, "configs", "deepseek-v3"), fmt.Sprintf(job, 4096, 15360), 2048},
	} {
		b.Run(c.name, func(b *testing.B) {
			spec := must(plan.ParseSpec([]byte(c.spec)))
			whole, planning := baseline()
			for b.Loop() {
				g := must(plan.Prepare(must(format.ReadFileFor(c.model, spec))))
				result := must(g.Search(b.Context(), spec, plan.SearchOptions{Devices: c.devices}))
				if rejected := result.Candidates[0].Rejected; rejected != "" {
					b.Fatal(rejected)
				}
			}
			each := b.Elapsed().Seconds() / float64(b.N)
			b.ReportMetric(each/whole.Seconds(), "plans")
			b.ReportMetric(each/planning.Seconds(), "plannings-alone")
			// This is all that the process has taken from the system so far.
			var memory runtime.MemStats
			runtime.ReadMemStats(&memory)
			b.ReportMetric(float64(memory.Sys)/1e6, "MB")
		})
	}
}
