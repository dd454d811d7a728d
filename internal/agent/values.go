package agent

import (
	"cmp"

	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxValueGap is the most padding that is written to join two values in one copy.
const maxValueGap = 512

// programValues returns the values that a program keeps for its small constants and buffers, by stored name.
func programValues(p *plan.Plan) map[string][]byte {
	values := map[string][]byte{}
	for _, v := range p.Graph().Program().Vars {
		if v.Role.Persistent() && v.Role != program.Parameter && len(v.Value) > 0 {
			values[v.Name] = v.Value
		}
	}
	return values
}

// takeValues cuts out s's shard of each value that the checkpoint does not supply.
func (s *share) takeValues(values map[string][]byte) {
	s.values = map[string][]byte{}
	for _, t := range s.view.Tensors {
		if whole := values[cmp.Or(t.Stored.GetName(), t.Name)]; whole != nil && s.fills[t.Name] == nil {
			if shard := cutValue(t, whole); shard != nil {
				s.values[t.Name] = shard
			}
		}
	}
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
	var shard []byte
	var cut func(value []byte, depth int)
	cut = func(value []byte, depth int) {
		if depth == len(t.Shape) {
			shard = append(shard, value...)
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
	return shard
}

// writeValues writes the values outside kept, neighbours in one copy.
func (s *share) writeValues(kept map[string]*pb.TensorView) error {
	var run []byte
	var start int64
	flush := func() error {
		if len(run) == 0 {
			return nil
		}
		defer func() { run = nil }()
		return s.manager.Write(s.variables.Addr().Add(start), run)
	}
	for _, t := range s.view.Tensors {
		value := s.values[t.Name]
		if skip := value == nil || kept[t.Name] != nil; skip || t.Offset-start-int64(len(run)) > maxValueGap {
			if err := flush(); err != nil {
				return err
			} else if skip {
				continue
			}
		}
		if run == nil {
			start = t.Offset
		}
		run = append(append(run, make([]byte, t.Offset-start-int64(len(run)))...), value...)
	}
	return flush()
}
