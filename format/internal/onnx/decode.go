package onnx

import (
	"bytes"
	"encoding/binary"
	"math"
	"unicode/utf8"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format/internal/wire"
	"github.com/distattr/distattrd/internal/onnxtype"
	"github.com/distattr/distattrd/program"
)

// keptBytes is the size of the largest constant whose value is kept.
const keptBytes = 4096

// The types below hold ONNX's messages, less what planning has no use for.

type model struct {
	irVersion int64
	producer  string
	opset     int
	graph     *graph
	functions map[string]*function
}

type graph struct {
	nodes                  []*node
	initializers           []*tensor
	inputs, outputs, infos []*valueInfo
}

type node struct {
	name, opType, domain, overload string
	inputs, outputs                []string
	attrs                          []attribute
	scope                          string
}

type attribute struct {
	name, ref string
	value     any
	graphs    []*graph
}

type tensor struct {
	name string
	program.Constant
}

type valueInfo struct {
	program.Var
	// kind is PyTorch's word for an initializer: PARAMETER, BUFFER, CONSTANT_TENSOR.
	kind string
	// foldedFrom lists what the exporter's optimiser computed it from.
	foldedFrom string
}

type function struct {
	nodes           []*node
	inputs, outputs []string
	defaults        []attribute
}

type decoder struct {
	*wire.Reader
	interned map[string]string
}

// intern returns a string field that many nodes repeat.
func (d *decoder) intern() string {
	if s, ok := d.interned[string(d.Peek())]; ok && s != "" {
		return s
	}
	s := d.Text()
	d.interned[s] = s
	return s
}

func (d *decoder) model() *model {
	m := &model{functions: map[string]*function{}}
	for d.Next() {
		switch d.Field {
		case 1:
			m.irVersion = d.Int()
		case 2:
			m.producer = string(d.Bytes())
		case 7:
			m.graph = d.graph()
		case 8:
			var domain string
			var version int64
			d.Message(func() {
				switch d.Field {
				case 1:
					domain = d.Text()
				case 2:
					version = d.Int()
				}
			})
			if standard(domain) {
				m.opset = int(min(max(version, 1), math.MaxInt32))
			}
		case 25:
			d.function(m.functions)
		}
	}
	return m
}

func standard(domain string) bool { return domain == "" || domain == "ai.onnx" }

func (n *node) functionKey() string { return n.domain + "\x00" + n.opType + "\x00" + n.overload }

func (d *decoder) function(into map[string]*function) {
	f, id := &function{}, node{}
	d.Message(func() {
		switch d.Field {
		case 1:
			id.opType = d.Text()
		case 4:
			f.inputs = append(f.inputs, d.Text())
		case 5:
			f.outputs = append(f.outputs, d.Text())
		case 7:
			f.nodes = append(f.nodes, d.node())
		case 10:
			id.domain = d.Text()
		case 11:
			f.defaults = append(f.defaults, d.attribute())
		case 13:
			id.overload = d.Text()
		}
	})
	into[id.functionKey()] = f
}

func (d *decoder) graph() *graph {
	g := &graph{}
	d.Message(func() {
		switch d.Field {
		case 1:
			g.nodes = append(g.nodes, d.node())
		case 5:
			g.initializers = append(g.initializers, d.tensor())
		case 11:
			g.inputs = append(g.inputs, d.valueInfo())
		case 12:
			g.outputs = append(g.outputs, d.valueInfo())
		case 13:
			g.infos = append(g.infos, d.valueInfo())
		case 15:
			g.initializers = append(g.initializers, d.sparseTensor())
		}
	})
	return g
}

// metadata calls visit at the value of a key-value entry whose key is wanted.
func (d *decoder) metadata(visit func(key string)) {
	var key string
	d.Message(func() {
		switch d.Field {
		case 1:
			key = d.intern()
		case 2:
			visit(key)
		}
	})
}

func (d *decoder) node() *node {
	n := &node{}
	d.Spend(400)
	d.Message(func() {
		switch d.Field {
		case 1:
			n.inputs = append(n.inputs, d.Text())
		case 2:
			n.outputs = append(n.outputs, d.Text())
		case 3:
			n.name = d.Text()
		case 4:
			n.opType = d.intern()
		case 5:
			n.attrs = append(n.attrs, d.attribute())
		case 7:
			n.domain = d.intern()
		case 8:
			n.overload = d.Text()
		case 9:
			d.metadata(func(key string) {
				if key == "pkg.torch.onnx.name_scopes" {
					n.scope = d.moduleOf(d.Peek())
				}
			})
		}
	})
	return n
}

// moduleOf returns the last item but one of a list such as ['model', 'model.mlp', 'silu'].
func (d *decoder) moduleOf(scopes []byte) string {
	list := scopes[:max(bytes.LastIndex(scopes, []byte("', '")), 0)]
	module := list[bytes.LastIndexByte(list, '\'')+1:]
	s, ok := d.interned[string(module)]
	if !ok && utf8.Valid(module) && d.Spend(int64(len(module))) {
		s = string(module)
		d.interned[s] = s
	}
	return s
}

func (d *decoder) attribute() attribute {
	var a attribute
	var kind int64
	var ints []int64
	var floats []float64
	var texts []string
	d.Message(func() {
		switch d.Field {
		case 1:
			a.name = d.intern()
		case 2:
			a.value = d.Float()
		case 3:
			a.value = d.Int()
		case 4:
			if b := d.Bytes(); utf8.Valid(b) {
				a.value = string(b)
			} else {
				a.value = b
			}
		case 5:
			a.value = &d.tensor().Constant
		case 6, 11:
			a.graphs = append(a.graphs, d.graph())
		case 7:
			floats = d.Floats(floats, 4)
			a.value = floats
		case 8:
			ints = d.Ints(ints)
			a.value = ints
		case 9:
			texts = append(texts, string(bytes.ToValidUTF8(d.Bytes(), []byte("\uFFFD"))))
			a.value = texts
		case 20:
			kind = d.Int()
		case 21:
			a.ref = d.Text()
		case 22:
			a.value = &d.sparseTensor().Constant
		}
	})
	if a.value == nil {
		// A writer may leave out a zero or an empty list.
		a.value = map[int64]any{1: 0.0, 2: int64(0), 3: "", 6: []float64(nil), 7: []int64(nil), 8: []string(nil)}[kind]
	}
	return a
}

func (d *decoder) dtype() program.DType {
	t, ok := onnxtype.DType(d.Int())
	if !ok {
		d.Fail("element type %d is newer than this release knows", d.Int())
	}
	return t
}

func (d *decoder) tensor() *tensor {
	t := &tensor{}
	var ints []int64
	var floats []float64
	large := false
	d.Spend(200)
	d.Message(func() {
		switch d.Field {
		case 1:
			t.Shape = d.Ints(t.Shape)
		case 2:
			t.DType = d.dtype()
		case 8:
			t.name = d.Text()
		case 4, 5, 7, 9, 10, 11:
			large = large || d.Len() > 2*keptBytes || len(ints)+len(floats) > keptBytes
			switch {
			case large:
			case d.Field == 9:
				t.Data = d.Bytes()
			case d.Field == 4:
				floats = d.Floats(floats, 4)
			case d.Field == 10:
				floats = d.Floats(floats, 8)
			default:
				ints = d.Ints(ints)
			}
		}
	})
	elements, err := distattr.Elements(t.Shape)
	if err != nil {
		d.Fail("tensor %q: %w", t.name, err)
	}
	for _, f := range floats {
		if t.DType == program.Float32 || t.DType == program.Complex64 {
			t.Data = binary.LittleEndian.AppendUint32(t.Data, math.Float32bits(float32(f)))
		} else {
			t.Data = binary.LittleEndian.AppendUint64(t.Data, math.Float64bits(f))
		}
	}
	// Each entry of ONNX's integer lists holds one element, or for types narrower than a byte, one packed byte.
	for _, n := range ints {
		t.Data = append(t.Data, binary.LittleEndian.AppendUint64(nil, uint64(n))[:min(t.DType.Bytes(1), 8)]...)
	}
	switch size := t.DType.Bytes(elements); {
	case large || size > keptBytes || len(t.Data) == 0:
		t.Data = nil
	case int64(len(t.Data)) != size:
		d.Fail("tensor %q has %d bytes of data, but %s%v needs %d", t.name, len(t.Data), t.DType, t.Shape, size)
	}
	return t
}

// sparseTensor returns the dense tensor that a sparse one stands for, without its value.
func (d *decoder) sparseTensor() *tensor {
	t := &tensor{}
	d.Message(func() {
		switch d.Field {
		case 1:
			values := d.tensor()
			t.name, t.DType = values.name, values.DType
		case 3:
			t.Shape = d.Ints(t.Shape)
		}
	})
	return t
}

func (d *decoder) valueInfo() *valueInfo {
	v := &valueInfo{Var: program.Var{Unranked: true}}
	d.Spend(300)
	d.Message(func() {
		switch d.Field {
		case 1:
			v.Name = d.Text()
		case 2:
			d.Message(func() {
				switch d.Field {
				case 1, 8:
					d.tensorType(&v.Var)
				case 4, 5, 9:
					v.Opaque = true
				}
			})
		case 4:
			d.metadata(func(key string) {
				switch key {
				case "pkg.torch.export.graph_signature.InputSpec.kind":
					v.kind = d.intern()
				case "pkg.onnxscript.optimizer.folded_from":
					v.foldedFrom = d.Text()
				}
			})
		}
	})
	return v
}

func (d *decoder) tensorType(v *program.Var) {
	d.Message(func() {
		if d.Field == 1 {
			v.DType = d.dtype()
		}
		if d.Field != 2 {
			return
		}
		v.Unranked = false
		var names []string
		named := false
		d.Message(func() {
			if d.Field != 1 {
				return
			}
			size, name := int64(-1), ""
			d.Message(func() {
				switch d.Field {
				case 1:
					size = max(d.Int(), -1)
				case 2:
					name, named = d.intern(), true
				}
			})
			v.Shape, names = append(v.Shape, size), append(names, name)
		})
		if named {
			v.DimNames = names
		}
	})
}
