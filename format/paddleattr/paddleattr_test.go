package paddleattr_test

import (
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format/paddleattr"
	"github.com/distattr/distattrd/mesh"
)

const sample = "0a1a08020804100010011002100310041005100610071a01781a0179100010ffffffffffffffffff011800200120002800"

func sampleAttr() *distattr.TensorAttr {
	return &distattr.TensorAttr{
		Mesh: mesh.MustParse("x=2,y=4"), Sharding: distattr.FromDimsMapping(0, -1), DynamicDims: []bool{true, false},
	}
}

func Example() {
	data, _ := hex.DecodeString(sample)
	attr, err := paddleattr.UnmarshalTensor(data)
	fmt.Println(len(data), attr.Sharding.Text(attr.Mesh), attr.Mesh, err)
	// Output: 49 [x, _] x=2,y=4 <nil>
}

func TestByteForByte(t *testing.T) {
	if data, lost, err := paddleattr.MarshalTensor(sampleAttr()); hex.EncodeToString(data) != sample || lost != nil || err != nil {
		t.Errorf("%x, %v, %v", data, lost, err)
	}
	if data, _, _ := paddleattr.MarshalOp(distattr.NewOpAttr()); hex.EncodeToString(data) != "1a00220764656661756c7428003000" {
		t.Errorf("an empty op is %x", data)
	}
}

func TestOpRoundTripNamesWhatIsLost(t *testing.T) {
	op := distattr.NewOpAttr()
	op.SetMesh(sampleAttr().Mesh)
	op.SetInput("Y", sampleAttr())
	op.SetInput("X", sampleAttr())
	op.SetOutputDimsMapping("Out", 1)
	op.ImplType, op.ImplIdx, op.ChunkID = "dist_mul", 2, -1
	want := op.Clone()
	op.IsRecompute = true
	op.MarkAnnotated(distattr.FieldMesh)
	data, lost, _ := paddleattr.MarshalOp(op)
	back, err := paddleattr.UnmarshalOp(data)
	if diff := cmp.Diff(want, back); err != nil || diff != "" || fmt.Sprint(lost) != "[annotated is_recompute]" {
		t.Error(err, lost, diff)
	}
	op.SetInputAt(1, "X", distattr.NewTensorAttr(2))
	if _, _, err := paddleattr.MarshalOp(op); err == nil || !strings.Contains(err.Error(), "in two ways") {
		t.Error(err)
	}
}

func TestWhatPaddleCannotExpress(t *testing.T) {
	for text, want := range map[string]string{"[x*y, _]": "cannot express [x*y, _]", "[x, _] partial(y)": "would come back replicated"} {
		a := sampleAttr()
		a.Sharding, _ = distattr.Parse(text, a.Mesh, 2)
		if _, _, err := paddleattr.MarshalTensor(a); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestCoShardMessagesAreNotMisread(t *testing.T) {
	// A reader of plain numbers takes [[0], []] for [8, 0].
	if _, err := paddleattr.UnmarshalTensor([]byte{0x12, 2, 8, 0, 0x12, 0}); !errors.Is(err, paddleattr.ErrCoShard) {
		t.Error(err)
	}
}

func FuzzUnmarshal(f *testing.F) {
	data, _ := hex.DecodeString(sample)
	f.Add(data)
	f.Add(append([]byte{0x0a, byte(len(data) + 5), 0x0a, 1, 'X', 0x12, byte(len(data))}, data...))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = paddleattr.UnmarshalOp(data)
		if attr, err := paddleattr.UnmarshalTensor(data); err == nil {
			again, _, _ := paddleattr.MarshalTensor(attr)
			if back, err := paddleattr.UnmarshalTensor(again); err != nil || !back.Equal(attr) {
				t.Fatal(attr, back, err)
			}
		}
	})
}
