package plan

import (
	"iter"

	"github.com/distattr/distattrd/internal/rule"
)

// mutations yields each op that writes in place into a persistent tensor or a view of one, with that tensor.
func (d *draft) mutations() iter.Seq2[int32, int32] {
	return func(yield func(op, tensor int32) bool) {
		if len(d.Ties) == 0 {
			return
		}
		tied := map[[2]int32]bool{}
		for _, tie := range d.Ties {
			tied[tie] = true
		}
		behind := map[int32]int32{} // the persistent tensor whose memory a variable shares
		for _, v := range d.graph.persistent {
			behind[v] = v
		}
		for i, op := range d.graph.flat.Ops {
			if len(op.In) == 0 || len(op.Out) == 0 || len(op.Bodies) > 0 {
				continue
			}
			v, ok := behind[op.In[0]]
			mutates := tied[[2]int32{op.In[0], op.Out[0]}] && op.Owner < 0
			if !ok || !mutates && d.Rules[i].View == rule.Copies {
				continue
			}
			if mutates && !yield(int32(i), v) {
				return
			}
			for _, out := range op.Out {
				if out >= 0 {
					behind[out] = v
				}
			}
		}
	}
}

// warnOfWritesToCopies reports the writes in place that land in a resharded copy, since a plan has no step that copies back.
func (d *draft) warnOfWritesToCopies() {
	count := 0
	for i, v := range d.mutations() {
		if op := d.graph.flat.Ops[i]; d.reads[op.First] >= 0 {
			if count++; count <= maxFindings {
				d.warn("%s writes into a resharded copy of %q; copy %q back into it, or shard it as the op needs",
					d.graph.flat.Label(i), d.name(v), d.name(op.Out[0]))
			}
		}
	}
	if count > maxFindings {
		d.warn("%d more ops write into resharded copies", count-maxFindings)
	}
}
