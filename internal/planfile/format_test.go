package planfile_test

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/distattr/distattrd/internal/planfile"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func TestFormatWritesWhatAPersonWould(t *testing.T) {
	for _, text := range []string{
		"{}\n",
		`mesh: pp=2,dp=16,tp=2
process_ids: 64-127
cluster: {gpu: H100, gpus_per_node: 8, network: 400Gbit/s}
framework: megatron
bandwidth: {tp: 450GB/s}
model: decode
dims: {batch: 32, seq: 8192}
shapes: {"*.past": [8, 2, 0, 64]}
global_batch: 512
precision: {compute: bfloat16}
optimizer: {kind: adamw, shard: [dp], stage: 2}
imbalance: 1.25
reuse_inputs: false
tensors:
  kv_cache: bfloat16[32,seq]
sources:
  a: b
  c: ignore
  "*.gate_up": {concat: ["*.gate", "*.up"], dim: 1}
rules:
  my.mm: m k, k n -> m n; sum k
overrides:
  x: [dp, _]
pipeline: {axis: pp, split_before: ["model.layers.16.*"]}
fsdp: [dp]
recompute: ["model.layers.{0..3}"]
shard:
  "{input_ids,labels}": [dp, _]
  "*.{q,k,v,gate,up}_proj.weight": [tp/dp, _]
  "*.gate_up_proj.weight": [tp(blocks=2), _]
  "model.layers.*:input": [dp, tp, _]
  "add_{3..127..7}": "[dp, _] partial(tp)"
  scale: []
`,
		"shard: [{match: a, sharding: \"[dp]\"}, {match: a, sharding: \"[dp, _]\"}]\n",
		"frozen:\n" + strings.Repeat("  - model.embed_tokens.weight\n", 5),
	} {
		spec, err := planfile.Parse(nil, []byte(text))
		if err != nil {
			t.Fatal(err)
		}
		if got := planfile.Format(spec); got != text {
			t.Errorf("got\n%swant\n%s", got, text)
		}
	}
}

var oddTexts = []string{
	"", "dp", "_", "[dp, _]", "[", "]", "{", "}", ", ", ",", " ", ": ", ":", "#", " #", "*", "&", "!", "%", "@", "`", "|", ">",
	"?", "- ", "-",
	"null", "~", "true", "no", "1", "0x1f", "1e3", "1_000", ".inf", "2001-01-01", "ignore", "<<", "=", "---", "...", "'", `"`, `\`,
	"\n", "\r", "\t", "\x00", "\x1b", "\x7f", "\u0085", "\u00a0", "\u2028", "\ufeff", "\uffff", "“", "é", "😀", strings.Repeat("long ", 300),
}

func randomValue(r *rand.Rand, field protoreflect.FieldDescriptor, blank protoreflect.Value) protoreflect.Value {
	switch field.Kind() {
	case protoreflect.MessageKind:
		fill(r, blank.Message())
		return blank
	case protoreflect.BoolKind:
		return protoreflect.ValueOf(r.IntN(2) == 0)
	case protoreflect.Int32Kind:
		return protoreflect.ValueOf(int32(r.Uint32()) >> r.IntN(32))
	case protoreflect.Int64Kind:
		return protoreflect.ValueOf(int64(r.Uint64()) >> r.IntN(64))
	case protoreflect.DoubleKind:
		return protoreflect.ValueOf([]float64{0, 2, r.NormFloat64(), 1e-300, math.Inf(1), math.Inf(-1), math.NaN()}[r.IntN(7)])
	}
	text := ""
	for range 1 + r.IntN(3) {
		text += oddTexts[r.IntN(len(oddTexts))]
	}
	// No plan file gives these fields such text.
	if field.Name() == "process_ids" || field.Name() == "fsdp" || field.FullName() == "distattr.v1.Optimizer.shard" {
		text = strings.NewReplacer("[", "", "]", "", " ", "", ",", "").Replace(text) + "0"
	}
	if field.Kind() == protoreflect.BytesKind {
		return protoreflect.ValueOf([]byte(text))
	}
	return protoreflect.ValueOf(text)
}

func fill(r *rand.Rand, m protoreflect.Message) {
	fields, odds := m.Descriptor().Fields(), 1+r.IntN(4)
	for i := range fields.Len() {
		field := fields.Get(i)
		switch {
		case r.IntN(odds) > 0 || field.FullName() == "distattr.v1.Spec.lines":
		case field.IsList():
			list := m.Mutable(field).List()
			for range 1 + r.IntN(3) {
				list.Append(randomValue(r, field, list.NewElement()))
			}
		default:
			m.Set(field, randomValue(r, field, m.NewField(field)))
		}
	}
}

func TestFormatIsReadBack(t *testing.T) {
	for seed := range uint64(500) {
		want := &distattrv1.Spec{}
		fill(rand.New(rand.NewPCG(seed, 0)), want.ProtoReflect())
		text := planfile.Format(want)
		got, err := planfile.Parse(nil, []byte(text))
		if err != nil {
			t.Fatalf("seed %d: %v in\n%s", seed, err, text)
		}
		got.Lines = nil
		if !proto.Equal(got, want) {
			t.Fatalf("seed %d:\n%s\nis read as\n%s", seed, text, planfile.Format(got))
		}
	}
}
