package onnx

import (
	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

// storeConstant treats a Constant node as an initializer if it is too large for its elements to be kept, and reports
// whether it did. A runtime keeps such a tensor for as long as the model is loaded.
func (b *builder) storeConstant(t *target, n *node, c *call) bool {
	if n.opType != "Constant" || !standard(n.domain) || len(n.attrs) != 1 || len(n.outputs) != 1 {
		return false
	}
	a, _ := b.resolve(c, n.attrs[0])
	value, isTensor := a.value.(*program.Constant)
	name := b.name(c, n.outputs[0])
	if !isTensor || name == "" || t.declared[name] != nil {
		return false
	}
	role := roleOf(&tensor{name, *value}, nil)
	if b.byPyTorch || c != nil {
		role = program.Const // PyTorch's weights are initializers, and a function has none of its own
	}
	elements, _ := distattr.Elements(value.Shape)
	if value.DType.Bytes(elements) <= keptBytes {
		return false
	}
	t.store(name, role, value)
	return true
}
