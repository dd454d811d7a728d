package infer

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/memo"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// A value is an interned ops.Value: equal ones are the same pointer. It is immutable.
type value struct {
	ops.Value
	id int64
	// typeOnly is the value that has this one's type, and nothing else.
	typeOnly *value
}

func (n *inferrer) intern(v ops.Value) *value {
	n.valueKey = appendValue(n.valueKey[:0], &v)
	n.work.Spend(budget.Program, 20*len(n.valueKey))
	if known := n.interned[string(n.valueKey)]; known != nil {
		return known
	}
	n.work.Hold(budget.Program, 200+5*len(n.valueKey))
	val := &value{Value: v, id: int64(len(n.interned))}
	n.interned[string(n.valueKey)] = val
	val.typeOnly = val
	if v.Elements != nil || v.Sequence != nil || v.CountsAlong > 0 {
		val.typeOnly = n.intern(ops.Value{Type: v.Type})
	}
	return val
}

// appendValue appends a key that only equal values share.
func appendValue(key []byte, v *ops.Value) []byte {
	key = appendText(key, string(v.DType))
	key = appendList(key, v.Shape)
	if v.Unranked {
		key = append(key, 'u')
	}
	if v.Elements != nil {
		key = append(key, 'n')
		for _, x := range v.Elements {
			key = memo.AppendInts(key, x.Int, int64(math.Float64bits(x.Float)))
		}
	}
	if v.CountsAlong > 0 {
		key = memo.AppendInts(append(key, 'c'), int64(v.CountsAlong))
	}
	if v.Sequence != nil {
		key = fmt.Append(key, "p", *v.Sequence)
	}
	return key
}

// appendOp appends a key that holds all that an op's outcome depends on.
func (n *inferrer) appendOp(key []byte, op *flat.Op) []byte {
	key = append(key, op.Type...)
	for side, vars := range [][]int32{op.In, op.Out} {
		key = memo.AppendInts(append(key, 0), int64(len(vars)))
		for _, v := range vars {
			switch {
			case v < 0:
				key = memo.AppendInts(key, -1)
			case side == 0:
				key = memo.AppendInts(key, n.value(v).id)
			default:
				key = memo.AppendInts(key, n.declared[v].id)
			}
		}
	}
	for _, slots := range [][]program.Slot{op.Inputs, op.Outputs} {
		for _, s := range slots {
			key = memo.AppendInts(appendText(key, s.Name), int64(len(s.Vars)))
		}
	}
	if len(op.Attrs) > 0 {
		for _, name := range slices.Sorted(maps.Keys(op.Attrs)) {
			key = appendAttr(appendText(key, name), op.Attrs[name])
		}
	}
	// An op that is an error elsewhere only lacks a rule in a body.
	if op.Owner >= 0 {
		key = append(key, 1)
	}
	return key
}

func appendAttr(key []byte, attr any) []byte {
	switch v := attr.(type) {
	case int64:
		return memo.AppendInts(append(key, 'i'), v)
	case float64:
		return memo.AppendInts(append(key, 'f'), int64(math.Float64bits(v)))
	case string:
		return appendText(append(key, 's'), v)
	case []int64:
		return appendList(append(key, 'l'), v)
	case *program.Constant:
		key = appendText(append(key, 't'), string(v.DType))
		key = appendList(key, v.Shape)
		key = memo.AppendInts(key, int64(len(v.Data)))
		return append(key, v.Data...)
	}
	return appendText(append(key, 'x'), fmt.Sprintf("%#v", attr))
}

func appendList(key []byte, list []int64) []byte {
	return memo.AppendInts(memo.AppendInts(key, int64(len(list))), list...)
}

func appendText(key []byte, s string) []byte {
	return append(memo.AppendInts(key, int64(len(s))), s...)
}
