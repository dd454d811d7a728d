package frozen_test

import (
	"cmp"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/pass/memory"
	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// stored returns the graph and the stored message of a plan that has something in every list.
func stored(t *testing.T) (*flat.Graph, *distattrv1.FrozenPlan) {
	t.Helper()
	finished := plantest.Finished(t, plantest.MLP(), "{mesh: tp=2, shard: {down: [tp, _]}, optimizer: sgd}")
	data, err := frozen.Encode(finished)
	msg := &distattrv1.FrozenPlan{}
	if err := cmp.Or(err, proto.Unmarshal(data, msg)); err != nil {
		t.Fatal(err)
	}
	return finished.Flat, msg
}

func TestDamageIsRefused(t *testing.T) {
	type message = distattrv1.FrozenPlan
	g, sound := stored(t)
	for name, damage := range map[string]func(*message){
		"":                    func(*message) {},
		"no spec":             func(m *message) { m.Spec = nil },
		"no mesh":             func(m *message) { m.Meshes = nil },
		"a lost extra":        func(m *message) { m.Extras = m.Extras[1:] },
		"a tensor's place":    func(m *message) { m.VarPlaces[0] = int32(len(m.Places)) },
		"a pattern":           func(m *message) { m.Spec.Shard = nil },
		"an operand":          func(m *message) { m.OperandPlaces[0] = -2 },
		"an impl":             func(m *message) { m.ImplTypes = nil },
		"a place's mesh":      func(m *message) { m.Places[0].Mesh = 1 },
		"a sharding":          func(m *message) { m.Places[0].Sharding = "[dp, _]" },
		"a step's time":       func(m *message) { m.Routes[0].Seconds = nil },
		"a step's kind":       func(m *message) { m.Routes[0].Reshard.Steps[0].Kind = "broadcast" },
		"a reshard's route":   func(m *message) { m.Reshards[0].Route = -1 },
		"a reshard's operand": func(m *message) { m.Reshards[0].Operand = 2 },
		"a slot":              func(m *message) { m.Stages[0].Offsets = nil },
		"a buffer's tensor":   func(m *message) { m.Stages[0].BufferVars[1] = -100 },
		"a buffer's kind":     func(m *message) { m.Stages[0].BufferKinds[0] = int32(memory.Kinds) },
		"a reshard's cause":   func(m *message) { m.Reshards[0].Cause = int32(sharded.Causes) },
	} {
		msg := proto.CloneOf(sound)
		damage(msg)
		data, err := proto.Marshal(msg)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := frozen.Decode(g, data); (err == nil) != (name == "") {
			t.Errorf("with damage to %q: got the error %v", name, err)
		}
	}
}
