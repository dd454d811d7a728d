package weights

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/distattr/distattrd/internal/weights/weightstest"
)

func fingerprint(t *testing.T, path string, wantExact bool) string {
	c := must(Open(path))
	defer c.Close()
	digest, exact, err := c.Fingerprint()
	if err != nil || exact != wantExact {
		t.Fatalf("exact is %v: %v", exact, err)
	}
	return string(digest)
}

func TestFingerprintIsOfWhatLoads(t *testing.T) {
	a, b := weightstest.Counting("a", 0, 2, 3), weightstest.Counting("b", 9, 4)
	want := fingerprint(t, checkpointOf(t, a, b), true)
	split := t.TempDir()
	weightstest.Write(t, filepath.Join(split, "1.safetensors"), b)
	weightstest.Write(t, filepath.Join(split, "2.safetensors"), a)
	if fingerprint(t, split, true) != want {
		t.Error("it depends on how the tensors are split into files")
	}
	for what, other := range map[string]weightstest.Tensor{
		"values": weightstest.Counting("a", 1, 2, 3),
		"shape":  weightstest.Counting("a", 0, 3, 2),
		"name":   weightstest.Counting("c", 0, 2, 3),
		"dtype":  {Name: "a", DType: "F32", Shape: a.Shape, Data: a.Data},
	} {
		if fingerprint(t, checkpointOf(t, other, b), true) == want {
			t.Errorf("it does not depend on a tensor's %s", what)
		}
	}

	path := checkpointOf(t, weightstest.Tensor{Name: "w.weight", DType: "F8_E4M3", Shape: []int64{4, 4}, Data: make([]byte, 16)},
		weightstest.Tensor{Name: "w.weight_scale_inv", DType: "F32", Shape: []int64{2, 2}, Data: make([]byte, 16)})
	before := fingerprint(t, path, true)
	must(0, os.WriteFile(filepath.Join(filepath.Dir(path), "config.json"),
		[]byte(`{"quantization_config": {"weight_block_size": [3, 3]}}`), 0o600))
	if fingerprint(t, path, true) == before {
		t.Error("it does not depend on the scales' blocks")
	}
}

func TestFingerprintOfALargeCheckpointSamplesEachTensor(t *testing.T) {
	big := weightstest.Tensor{Name: "big", DType: "U8", Shape: []int64{65 << 20}, Data: make([]byte, 65<<20)}
	small := weightstest.Counting("small", 0, 100)
	seen := map[string]bool{fingerprint(t, checkpointOf(t, big, small), false): true}
	for _, changed := range [][]byte{big.Data[:1], big.Data[65<<20-1:], big.Data[30<<20:][:64<<10], small.Data[200:201]} {
		copy(changed, bytes.Repeat([]byte{0xff}, len(changed)))
		digest := fingerprint(t, checkpointOf(t, big, small), false)
		if seen[digest] {
			t.Errorf("change %d went unseen", len(seen))
		}
		seen[digest] = true
	}
}
