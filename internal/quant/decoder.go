package quant

import "math"

// A Decoder reads Values. It keeps the scales of the last row, and is not safe for concurrent use.
type Decoder struct {
	*Values
	read                 ReadFunc
	row, scales, offsets window
	// scaleRow is the row of scales that is loaded, or -1.
	scaleRow int64
}

// NewDecoder returns a decoder that gets the stored bytes from read.
func (v *Values) NewDecoder(read ReadFunc) *Decoder {
	return &Decoder{Values: v, read: read, scaleRow: -1}
}

// Read fills data with the bytes that the float32 tensor has at an offset. Both are whole elements.
func (d *Decoder) Read(data []byte, offset int64) error {
	columns := lastSize(d.Shape)
	for at := offset / 4; len(data) > 0; {
		count := min(columns-at%columns, int64(len(data)/4))
		if err := d.readRow(data[:4*count], at/columns, at%columns); err != nil {
			return err
		}
		at, data = at+count, data[4*count:]
	}
	return nil
}

func (d *Decoder) readRow(data []byte, row, start int64) error {
	if err := d.loadScales(row); err != nil {
		return err
	}
	if err := d.codes.load(&d.row, d.read, row, start, int64(len(data)/4)); err != nil {
		return err
	}
	last := len(d.Shape) - 1
	block, scattered := d.blocks[last], d.groups != nil && d.groupDim == last
	for codes := d.row.values; len(codes) > 0; {
		// The codes up to the end of a block share a scale.
		group, count := start/block, min(block-start%block, int64(len(codes)))
		if scattered {
			group, count = d.groups[start], 1
		}
		var zero float32
		if d.zero != nil {
			zero = d.offsets.values[group]
		}
		scaleCodes(data, codes[:count], zero, d.scales.values[group])
		data, codes, start = data[4*count:], codes[count:], start+count
	}
	return nil
}

func scaleCodes(out []byte, codes []float32, zero, scale float32) {
	for i, code := range codes {
		le.PutUint32(out[4*i:4*i+4], math.Float32bits((code-zero)*scale))
	}
}

// loadScales loads the scales and zero points of a row.
func (d *Decoder) loadScales(row int64) error {
	var scaleRow int64
	stride := int64(1)
	for dim := len(d.Shape) - 2; dim >= 0; dim-- {
		index := row % d.Shape[dim] / d.blocks[dim]
		if d.groups != nil && d.groupDim == dim {
			index = d.groups[row%d.Shape[dim]]
		}
		scaleRow += index * stride
		row, stride = row/d.Shape[dim], stride*d.grid[dim]
	}
	if scaleRow == d.scaleRow {
		return nil
	}
	d.scaleRow = -1
	if err := d.scale.load(&d.scales, d.read, scaleRow, 0, lastSize(d.grid)); err != nil {
		return err
	}
	if d.multiplier != 1 || d.divisor != 1 {
		for i, scale := range d.scales.values {
			d.scales.values[i] = scale * d.multiplier / d.divisor
		}
	}
	if d.zero != nil {
		if err := d.zero.load(&d.offsets, d.read, scaleRow, 0, lastSize(d.grid)); err != nil {
			return err
		}
	}
	d.scaleRow = scaleRow
	return nil
}
