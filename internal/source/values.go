package source

import (
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxValueGap is the most padding that is written to join two values in one copy.
const maxValueGap = 512

// Values returns the values that a program keeps for its small constants and buffers, by stored name.
func Values(p *plan.Plan) map[string][]byte {
	values := map[string][]byte{}
	for _, v := range p.Graph().Program().Vars {
		if v.Role.Persistent() && v.Role != program.Parameter && len(v.Value) > 0 {
			values[v.Name] = v.Value
		}
	}
	return values
}

// cutValue returns t's shard of a value, both in the stored dim order. It is
// nil where the shard would split a byte.
func cutValue(t *pb.TensorView, whole []byte) []byte {
	if int64(len(whole)) == t.Bytes {
		return whole
	}
	dtype, elements := program.DType(t.Dtype), int64(1)
	for _, size := range t.Shape {
		elements *= size
	}
	if dtype.Bits()%8 != 0 || dtype.Bytes(elements) != int64(len(whole)) {
		return nil
	}
	var part []byte
	var cut func(value []byte, depth int)
	cut = func(value []byte, depth int) {
		if depth == len(t.Shape) {
			part = append(part, value...)
			return
		}
		dim := depth
		if order := t.Stored.GetOriginalDims(); len(order) > 0 {
			dim = int(order[depth])
		}
		step := int64(len(value)) / t.Shape[dim]
		for _, r := range t.Dims[dim].Ranges {
			for i := r.Start; i < r.Stop; i++ {
				cut(value[i*step:(i+1)*step], depth+1)
			}
		}
	}
	cut(whole, 0)
	return part
}

// A placedValue is a shard's bytes, and their offset in its rank's memory.
type placedValue struct {
	offset int64
	bytes  []byte
	// padding is the gap between it and the shard before.
	padding int64
}

// writeValues writes values that are in order of offset, neighbours in one copy.
func writeValues(to *shard.Region, values []placedValue) error {
	var runs []placedValue
	for _, v := range values {
		if len(runs) == 0 || v.offset-runs[len(runs)-1].end() > min(v.padding, maxValueGap) {
			runs = append(runs, placedValue{offset: v.offset})
		}
		run := &runs[len(runs)-1]
		run.bytes = append(run.bytes, make([]byte, v.offset-run.end())...)
		run.bytes = append(run.bytes, v.bytes...)
	}
	for _, run := range runs {
		if err := to.Manager.Write(to.Addr().Add(run.offset), run.bytes); err != nil {
			return err
		}
	}
	return nil
}

func (v placedValue) end() int64 { return v.offset + int64(len(v.bytes)) }
