package plan_test

import (
	"maps"
	"math"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
)

// Each figure is the MiB that a rank receives in a plan that was worked out by hand. Counts, norms and the loss may add one.
func TestTodaysModelsPlanAsByHand(t *testing.T) {
	type received = map[string]float64
	for _, c := range []struct {
		graph, spec string
		want        received
	}{
		{"qwen3.fwd", "qwen3.tp", received{"all_reduce": 2240}},
		{"qwen3dyn.fwd", "qwen3dyn.tp", received{"all_reduce": 2240}},
		{"qwen3.joint", "qwen3.tp", received{"all_reduce": 4480}},
		{"qwen3amp.fwd", "qwen3.tp", received{"all_reduce": 2688}},
		{"qwen3.fwd", "qwen3.sp", received{"all_gather": 1120, "reduce_scatter": 1120}},
		{"qwen3.joint", "qwen3.sp", received{"all_gather": 3360, "reduce_scatter": 2240}},
		{"qwen3.fwd", "qwen3.cp", received{"all_gather": 224}},
		{"qwen3.joint", "qwen3.cp", received{"all_gather": 224, "reduce_scatter": 224, "all_reduce": 5442}},
		{"qwen3.joint", "qwen3.zero1", received{"reduce_scatter": 2721, "all_gather": 2721}},
		{"qwen3.joint", "qwen3.fsdp", received{"reduce_scatter": 2721, "all_gather": 4404}},
		{"qwen3.joint", "qwen3.hsdp", received{"reduce_scatter": 2332, "all_gather": 3775, "all_reduce": 778}},
		{"qwen3.joint", "qwen3.2d", received{"reduce_scatter": 1200, "all_gather": 2197}},
		{"qwen3.decode", "decode.tp", nil},
		{"qwen3moe.fwd", "moe.dp", nil},
		{"dsv3.fwd", "moe.dp", nil},
		{"qwen3moe.fwd", "moe.ep", received{"all_to_all": 448}},
		{"qwen3moe.joint", "moe.ep", received{"all_to_all": 896, "all_reduce": 2205}},
		{"dsv3.fwd", "moe.ep", received{"all_to_all": 784}},
		{"qwen3moe.fwd", "qwen3moe.tp", received{"all_reduce": 768}},
		{"qwen3moe.joint", "qwen3moe.tp", received{"all_reduce": 1537}}, // with the routing weights' gradients
		{"dsv3.fwd", "dsv3.tp", received{"all_reduce": 3136}},
		{"phi3.fwd", "phi3.tp", received{"all_reduce": 1280}},
		{"phi3.joint", "phi3.tp", received{"all_reduce": 2560}},
		{"lora.fwd", "lora.dp", received{"all_reduce": 1.4}},
		{"lora.joint", "lora.dp", received{"all_reduce": 1.4}},
	} {
		t.Run(c.graph+" under "+c.spec, func(t *testing.T) {
			p := planToday(t, c.graph, must(plan.ReadSpec(corpus.Path(t, "torch/"+c.spec+".yaml"))))
			off := maps.Clone(c.want)
			if off == nil {
				off = received{}
			}
			for _, total := range p.Summary().Collectives {
				off[total.Kind] -= float64(total.RecvBytes) / (1 << 20)
			}
			for kind, mib := range off {
				if math.Abs(mib) > 1 {
					t.Errorf("%s receives %.1f MiB, want %v", kind, c.want[kind]-mib, c.want[kind])
				}
			}
			expect(t, p.Summary().OpsWithoutRule, 0)
		})
	}
}

func planToday(t *testing.T, graph string, spec *plan.Spec) *plan.Plan {
	t.Helper()
	return must(plan.New(t.Context(), must(format.ReadFile(corpus.Path(t, "torch/"+graph+".json.gz"))), spec))
}

func TestACacheIsCutLikeWhatIsWrittenIntoIt(t *testing.T) {
	p := planToday(t, "qwen3.decode", must(plan.ReadSpec(corpus.Path(t, "torch/decode.tp.yaml"))))
	expect(t, sharding(p, "model.model.layers.0.self_attn.lifted_tensor_2"), "[dp, tp, _, _]")
}

func TestAttentionThatWasFusedIsCountedSo(t *testing.T) {
	spec := must(plan.ReadSpec(corpus.Path(t, "torch/qwen3.fsdp.yaml")))
	spec.Mesh = "dp=64"
	summary := planToday(t, "qwen3-8b.joint", spec).Summary()
	const eager = 39.5 * (1 << 30)
	if got := float64(summary.ActivationBytes); math.Abs(got-eager) > eager/20 || summary.FusedAttentions != 36 {
		t.Errorf("activations take %.1f GiB, with %d attentions fused", got/(1<<30), summary.FusedAttentions)
	}
}

// A completed program has an attribute on every op. Those of routed experts must still add up.
func TestRoutedExpertsPlanAlikeFromTheirOwnAttributes(t *testing.T) {
	first := planToday(t, "qwen3moe.fwd", must(plan.ReadSpec(corpus.Path(t, "torch/moe.ep.yaml"))))
	again := must(plan.New(t.Context(), first.Program(), must(plan.ParseSpec([]byte("{mesh: ep=8, strict: true}")))))
	expect(t, again.Summary().RecvBytes, first.Summary().RecvBytes, len(again.Warnings()), 0)
	checkLastRanks(t, again)
}
