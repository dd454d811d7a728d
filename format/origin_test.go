package format_test

import (
	"testing"

	"github.com/distattr/distattrd/program"
)

func TestReadersSetTheOrigin(t *testing.T) {
	onnxWith := func(domain, opType string) []byte {
		graph := msg(1, msg(1, "x", 2, "y", 4, opType, 7, domain), 11, onnxInfo("x", 1, 8), 12, onnxInfo("y", 1, 8))
		return msg(1, 10, 7, graph, 8, msg(2, 21))
	}
	for name, c := range map[string]struct {
		file []byte
		want program.Origin
	}{
		"ONNX":                    {onnxWith("", "Relu"), program.ONNX},
		"ONNX with a vendor's op": {onnxWith("com.microsoft", "Gelu"), program.ONNX},
		"ONNX with an ATen op":    {onnxWith("aten", "relu"), ""},
		"torch.export":            {[]byte(torchJSON), program.ATen},
		"ProgramDesc":             {paddleDesc(1), program.Paddle},
		"PIR":                     {[]byte(pir), program.Paddle},
		"safetensors":             {safetensors(twoTensors, 11), ""},
	} {
		same(t, name, c.want, read(t, c.file).Origin)
	}
}
