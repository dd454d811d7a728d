package quant

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/program"
)

// Values describes the float32 tensor that a quantised weight stands for. Each
// element is (code - zero point) × scale. It is immutable.
type Values struct {
	// Tensor has the weight's name, and its dims in the order of the codes'. File and Offset are the codes'.
	safetensors.Tensor
	// Transposed says that the weight, unquantised, has its last two dims the other way round.
	Transposed bool

	codes, scale, zero *matrix
	// blocks says, for each dim, how many indexes share a scale, and grid how many scales there are.
	blocks, grid []int64
	// groups, if not nil, gives the scale's index for each index of dim groupDim.
	groups   []int64
	groupDim int
	// Every scale is multiplied by one and divided by the other.
	multiplier, divisor float32
}

// Values returns how to work out a weight's values, or says why they cannot be known.
func (c *Checkpoint) Values(w *Weight, read ReadFunc) (*Values, error) {
	codes := c.stored[w.Codes()]
	v := &Values{
		Tensor: safetensors.Tensor{Name: w.Name, DType: program.Float32, File: codes.File, Offset: codes.Offset},
	}
	err := errors.New("it is empty, or has no dims")
	if len(codes.Shape) > 0 && codes.Size > 0 {
		err = cmp.Or(c.configErr, c.unpack(v, w, read))
	}
	if err == nil {
		err = c.findScales(v, w, read)
	}
	if err != nil {
		return nil, fmt.Errorf("%q is quantised, and cannot be scaled: %w", codes.Name, err)
	}
	return v, nil
}

// unpack sets the shape, and how the codes and zero points are stored.
func (c *Checkpoint) unpack(v *Values, w *Weight, read ReadFunc) (err error) {
	codes := c.stored[w.Codes()]
	last := len(codes.Shape) - 1
	v.Shape = slices.Clone(codes.Shape)
	var zero *safetensors.Tensor
	if m := w.Member(Zero); m != nil {
		zero = &c.stored[m.Tensor]
	}
	switch {
	case w.Layout == Bytes:
		v.codes, err = plain(codes, v.Shape[last])
		if err == nil && zero != nil {
			v.zero, err = plain(*zero, lastSize(zero.Shape))
		}
		return err
	case (w.Layout == Float4 || w.Layout == Blocks) && zero == nil:
		v.Shape[last] *= 2
		if w.Layout == Blocks {
			v.Shape = append(v.Shape[:last-1], v.Shape[last-1]*v.Shape[last])
			v.Transposed = true
		}
		v.codes = &matrix{Tensor: codes, bits: 4, rowBytes: lastSize(v.Shape) / 2, table: float4s}
		return nil
	case last != 1 || zero != nil && (zero.DType != program.Int32 || len(zero.Shape) != 2):
	case w.Layout == Packed && w.Member(Shape) != nil:
		return c.unpackWords(v, w, zero, read)
	case w.Layout == GPTQ && gptqBits(w, c.tensors) > 0:
		return c.unpackGPTQ(v, w, *zero)
	case w.Layout == AWQ && zero != nil:
		if version, ok := c.config.Version.(string); ok && !strings.EqualFold(version, "gemm") {
			return fmt.Errorf("its AWQ version is %q, and only gemm is known", version)
		}
		v.Shape[1] *= 8
		v.codes, v.zero, v.Transposed = packed(codes, 4, 0), packed(*zero, 4, 0), true
		v.codes.shuffled, v.zero.shuffled = true, true
		return nil
	}
	return errors.New("its layout is not one whose values can be worked out; load its tensors as they are")
}

func (c *Checkpoint) unpackGPTQ(v *Values, w *Weight, zero safetensors.Tensor) error {
	bits := gptqBits(w, c.tensors)
	var offset int
	switch {
	case c.config.Bits == 0:
		return errors.New("GPTQ stores zero points in two ways, and no config.json beside it says which")
	case c.config.Format == "" || c.config.Format == "gptq":
		offset = 1
	case c.config.Format != "gptq_v2":
		return fmt.Errorf("its checkpoint_format is %q, and only gptq and gptq_v2 are known", c.config.Format)
	}
	if c.config.DescAct && w.Member(Groups) == nil && zero.Shape[0] > 1 {
		return errors.New("its config has desc_act, but it has no g_idx")
	}
	v.Shape[0] = v.Shape[0] * 32 / bits
	v.codes, v.zero, v.Transposed = packed(c.stored[w.Codes()], bits, 0), packed(zero, bits, offset), true
	v.codes.down = true
	return nil
}

// unpackWords is unpack for the Packed layout, whose signed numbers are stored plus half their range.
func (c *Checkpoint) unpackWords(v *Values, w *Weight, zero *safetensors.Tensor, read ReadFunc) error {
	codes := c.stored[w.Codes()]
	shape, err := readInts(c.stored[w.Member(Shape).Tensor], read)
	if err != nil {
		return err
	}
	widths := []int64{2, 4, 8}
	if len(c.config.Groups) > 0 {
		widths = nil
	}
	for _, group := range c.config.Groups {
		widths = append(widths, group.Weights.Bits)
	}
	slices.Sort(widths)
	widths = slices.DeleteFunc(slices.Compact(widths), func(bits int64) bool {
		return len(shape) != 2 || bits < 1 || bits > 8 || shape[0] != codes.Shape[0] ||
			shape[1] < 1 || ceilDiv(shape[1], 32/bits) != codes.Shape[1]
	})
	if len(widths) != 1 || 32%widths[0] != 0 {
		return fmt.Errorf("its words of shape %v and its weight_shape %v do not show codes of 2, 4 or 8 bits",
			codes.Shape, shape)
	}
	bits := widths[0]
	v.Shape, v.codes = shape, packed(codes, bits, -1<<(bits-1))
	if zero != nil {
		v.zero = packed(*zero, bits, -1<<(bits-1))
		v.zero.down = true
	}
	return nil
}

// findScales sets which scale each element has.
func (c *Checkpoint) findScales(v *Values, w *Weight, read ReadFunc) (err error) {
	m := w.Member(Scale)
	scale := c.stored[m.Tensor]
	if w.Guessed && w.Member(Groups) == nil {
		return fmt.Errorf("the shape %v of its scales fits more than one size of block; "+
			"it needs a config.json with weight_block_size beside it, or a group index", scale.Shape)
	}
	v.blocks, v.grid = slices.Clone(v.Shape), slices.Repeat([]int64{1}, len(v.Shape))
	for dim, l := range m.Links {
		switch l.Dim {
		case Unknown:
			return fmt.Errorf("the shape %v of its scales does not show which elements each is for", scale.Shape)
		case Everywhere:
			continue
		}
		// A link counts the stored words, in which values may be packed.
		stored := c.stored[w.Codes()].Shape[l.Dim]
		v.blocks[l.Dim], v.grid[l.Dim] = l.Codes*v.Shape[l.Dim]/(stored*l.Own), scale.Shape[dim]
		if v.blocks[l.Dim] < 1 || l.Codes*v.Shape[l.Dim]%(stored*l.Own) != 0 {
			return fmt.Errorf("the shape %v of its scales does not fit its %v values", scale.Shape, v.Shape)
		}
	}
	columns := lastSize(v.grid)
	if w.Layout == Float4 || w.Layout == Blocks {
		if err := checkFloat4(w, scale.DType, lastSize(v.blocks)); err != nil {
			return err
		}
	}
	if scale.DType == program.Uint8 || scale.DType == program.Float8E8M0 {
		v.scale = &matrix{Tensor: scale, bits: 8, rowBytes: columns, table: exponents}
	} else {
		v.scale, err = plain(scale, columns)
	}
	if err != nil {
		return err
	}
	v.multiplier, v.divisor = 1, 1
	return cmp.Or(
		v.checkZero(),
		c.readGlobal(w, Multiplier, &v.multiplier, read),
		c.readGlobal(w, Divisor, &v.divisor, read),
		c.readGroups(v, w, read),
	)
}

// checkFloat4 tells the two formats of 4-bit floats from any other bytes with 8-bit scales.
func checkFloat4(w *Weight, scale program.DType, group int64) error {
	hasGlobal := w.Member(Multiplier) != nil || w.Member(Divisor) != nil
	nvfp4 := scale == program.Float8E4M3FN && group == 16 && hasGlobal
	mxfp4 := (scale == program.Uint8 || scale == program.Float8E8M0) && group == 32
	if !nvfp4 && !mxfp4 {
		return errors.New("it is neither NVFP4, with a global scale and an e4m3 one for each 16 values, " +
			"nor MXFP4, with an exponent for each 32")
	}
	return nil
}

// checkZero makes sure that there is a zero point for each scale.
func (v *Values) checkZero() error {
	if v.zero == nil {
		return nil
	}
	want := v.scale.Shape
	switch {
	case v.zero.DType != program.Int32 || v.zero.table == nil:
		v.zero.rowBytes = v.zero.DType.Bytes(lastSize(v.grid))
	case v.zero.down:
		want = []int64{ceilDiv(v.grid[0]*v.zero.bits, 32), v.grid[1]}
	default:
		want = []int64{v.grid[0], ceilDiv(v.grid[1]*v.zero.bits, 32)}
	}
	if !slices.Equal(v.zero.Shape, want) {
		return fmt.Errorf("its zero points have shape %v, but its scales need %v", v.zero.Shape, want)
	}
	return nil
}

func (c *Checkpoint) readGlobal(w *Weight, role Role, value *float32, read ReadFunc) error {
	m := w.Member(role)
	if m == nil {
		return nil
	}
	t := c.stored[m.Tensor]
	if t.Size != t.DType.Bytes(1) {
		return fmt.Errorf("its %s %q has shape %v, and not one element", role, t.Name, t.Shape)
	}
	scalar, err := plain(t, 1)
	if err != nil {
		return err
	}
	var one window
	err = scalar.load(&one, read, 0, 0, 1)
	*value = one.values[0]
	return err
}

func (c *Checkpoint) readGroups(v *Values, w *Weight, read ReadFunc) (err error) {
	m := w.Member(Groups)
	if m == nil {
		return nil
	}
	t := c.stored[m.Tensor]
	v.groups, err = readInts(t, read)
	if err != nil {
		return err
	}
	v.groupDim = w.inputDim()
	inputs, count := v.Shape[v.groupDim], v.grid[v.groupDim]
	if int64(len(v.groups)) != inputs ||
		slices.ContainsFunc(v.groups, func(g int64) bool { return g < 0 || g >= count }) {
		return fmt.Errorf("%q must give each of %d inputs a group below %d", t.Name, inputs, count)
	}
	return nil
}

func lastSize(shape []int64) int64 {
	if len(shape) == 0 {
		return 1
	}
	return shape[len(shape)-1]
}
