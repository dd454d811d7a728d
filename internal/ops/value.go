package ops

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/program"
)

// maxStatic is the most elements of a value that is followed through the graph.
const maxStatic = 256

// A value is what is known of a variable. Interned ones are immutable.
type value struct {
	Type
	// nums holds the elements of a small value that is known, and is otherwise nil.
	nums []num
	// pieces, if set, says that this is a sequence: a tensor split along an axis.
	pieces *pieces

	id int64
	// plain is the interned value with only this one's type.
	plain *value
}

type pieces struct {
	axis  int
	sizes []int64
	drop  bool // the axis is gone from each piece
}

// A num is an element, as an integer and as a real number.
type num struct {
	i int64
	f float64
}

func integer(i int64) num { return num{i, float64(i)} }

func boolean(b bool) num {
	if b {
		return integer(1)
	}
	return num{}
}

// as converts a number as a cast does. It reports false for types whose rounding is not followed.
func (n num) as(t program.DType) (num, bool) {
	switch t {
	case program.Bool:
		return boolean(n.f != 0), true
	case program.Int64:
		return integer(n.i), true
	case program.Int32:
		return integer(int64(int32(n.i))), true
	case program.Float32:
		return floating(float64(float32(n.f))), true
	case program.Float64:
		return floating(n.f), true
	}
	return n, false
}

func floating(f float64) num {
	if math.Abs(f) < 1<<63 {
		return num{int64(f), f}
	}
	return num{f: f}
}

func (v *value) rank() int { return len(v.Shape) }

func product(sizes []int64) int64 {
	n := int64(1)
	for _, size := range sizes {
		n *= size
	}
	return n
}

// small reports whether a shape's elements are few enough to follow.
func small(shape []int64) bool {
	n := int64(1)
	for _, size := range shape {
		if size < 0 || size > maxStatic || n*size > maxStatic {
			return false
		}
		n *= size
	}
	return true
}

// decode returns the elements of a small constant, or nil.
func decode(t Type, data []byte) []num {
	width := t.DType.Bits() / 8
	if t.Unranked || !small(t.Shape) || int64(len(data)) != product(t.Shape)*int64(width) {
		return nil
	}
	nums := make([]num, product(t.Shape))
	for i := range nums {
		switch b := data[i*width:]; t.DType {
		case program.Bool, program.Uint8:
			nums[i] = integer(int64(b[0]))
		case program.Int32:
			nums[i] = integer(int64(int32(binary.LittleEndian.Uint32(b))))
		case program.Int64:
			nums[i] = integer(int64(binary.LittleEndian.Uint64(b)))
		case program.Float32:
			nums[i] = floating(float64(math.Float32frombits(binary.LittleEndian.Uint32(b))))
		case program.Float64:
			nums[i] = floating(math.Float64frombits(binary.LittleEndian.Uint64(b)))
		default:
			return nil
		}
	}
	return nums
}

func (n *inferrer) intern(v *value) *value {
	if v.plain != nil {
		return v
	}
	key := appendInts(appendText(n.valueKey[:0], string(v.DType)), int64(len(v.Shape)))
	if key = appendInts(key, v.Shape...); v.Unranked {
		key = append(key, 'u')
	}
	if v.nums != nil {
		key = append(key, 'n')
		for _, x := range v.nums {
			key = appendInts(key, x.i, int64(math.Float64bits(x.f)))
		}
	}
	if v.pieces != nil {
		key = fmt.Append(key, "p", *v.pieces)
	}
	n.valueKey = key
	n.work.Spend(budget.Program, 20*len(key))
	if known := n.interned[string(key)]; known != nil {
		return known
	}
	n.work.Hold(budget.Program, 200+5*len(key))
	v.id, v.plain = int64(len(n.interned)), v
	if n.interned[string(key)] = v; v.nums != nil || v.pieces != nil {
		v.plain = n.intern(&value{Type: v.Type})
	}
	return v
}

func appendInts(key []byte, values ...int64) []byte {
	for _, v := range values {
		key = binary.AppendVarint(key, v)
	}
	return key
}

func appendText(key []byte, s string) []byte { return append(appendInts(key, int64(len(s))), s...) }

func appendAttr(key []byte, attr any) []byte {
	switch v := attr.(type) {
	case int64:
		return appendInts(append(key, 'i'), v)
	case float64:
		return appendInts(append(key, 'f'), int64(math.Float64bits(v)))
	case string:
		return appendText(append(key, 's'), v)
	case []int64:
		return appendInts(appendInts(append(key, 'l'), int64(len(v))), v...)
	case *program.Constant:
		key = appendInts(appendText(append(key, 't'), string(v.DType)), int64(len(v.Shape)), int64(len(v.Data)))
		return append(appendInts(key, v.Shape...), v.Data...)
	}
	return appendText(append(key, 'x'), fmt.Sprintf("%#v", attr))
}

func fields(s string) []string { return strings.Fields(s) }

// at returns the element at an index, of which a broadcast value uses the last dims.
func (v *value) at(index []int64) num {
	var offset int64
	for i, at := range index[len(index)-v.rank():] {
		offset = offset*v.Shape[i] + min(at, v.Shape[i]-1)
	}
	return v.nums[offset]
}

// fold computes output k's elements, if it is small and every given input is known.
func (c *call) fold(k int, inputs []int, element func(index []int64) num) {
	out := c.out[k]
	if out == nil || !small(out.Shape) || slices.ContainsFunc(inputs, func(i int) bool { return c.in[i].nums == nil }) {
		return
	}
	c.work.Spend(budget.Program, int(product(out.Shape))*(50+10*out.rank())*(1+len(inputs)))
	nums, index := make([]num, product(out.Shape)), make([]int64, out.rank())
	for i := range nums {
		rest := int64(i)
		for d := len(index) - 1; d >= 0; d-- {
			index[d], rest = rest%out.Shape[d], rest/out.Shape[d]
		}
		var ok bool
		if nums[i], ok = element(index).as(out.DType); !ok {
			return
		}
	}
	out.nums = nums
}

// foldEach computes an element-wise op's first output from all its inputs.
func (c *call) foldEach(f func(x []num) num) {
	inputs, x := c.present(), make([]num, len(c.in))
	c.fold(0, inputs, func(index []int64) num {
		for _, k := range inputs {
			x[k] = c.in[k].at(index)
		}
		return f(x)
	})
}
