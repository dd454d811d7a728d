package cli

import (
	"path/filepath"
	"testing"
)

func TestExportAndPushKeepTheOpset(t *testing.T) {
	s := startServe(t)
	s.expect("push tiny ../../testdata/tiny-llama.opset23.onnx.gz --spec ../../testdata/tiny-llama.yaml", 0)
	for _, format := range []string{"json", "protobuf"} {
		file := filepath.Join(t.TempDir(), "exported")
		s.expect("export tiny --format "+format+" --output "+file, 0)
		s.expect("push "+format+" "+file+" --spec ../../testdata/tiny-llama.yaml", 0)
		s.expect("export "+format+" --format json", 0, `"onnxOpset":23`)
	}
}
