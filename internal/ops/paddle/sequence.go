package paddle

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineSequenceModels(t table) {
	t.defineDesc("rnn", "Input SequenceLength PreState* -> Out Reserve DropoutState State*", rnn)
	t.defineDesc("gru", "Input Weight -> Hidden BatchGate BatchHidden BatchResetHiddenPrev", gru)
	t.defineDesc("crf_decoding", "Emission Label Length -> ViterbiPath", crfDecoding)
	t.defineDesc("viterbi_decode", "Input Length -> Path Scores", func(c *ops.Call) {
		dims := c.BindNew(0)
		c.KeepWhole(dims[1:]...)
		c.Bind(1, dims[0])
		c.Give(0, program.Int64, dims[:2]...)
		c.Give(1, c.DType(0), dims[0])
	})
}

// rnn has an input [steps, batch, features], of which only the batch can be cut.
func rnn(c *ops.Call) {
	dims := c.BindNew(0)
	c.KeepWhole(dims[0], dims[2])
	steps, batch := dims[0], dims[1]
	c.BindPerChannel(batch, 1)
	width := c.AttrInt("hidden_size", 0) * (1 + c.AttrInt("is_bidirec", 0))
	c.Give(0, c.DType(0), steps, batch, c.WholeDim(width))
	// In each direction, a gate multiplies the layer's input and that direction's state.
	gates := map[string]int64{"LSTM": 4, "GRU": 3}[c.AttrText("mode", "LSTM")]
	hidden, later := c.AttrInt("hidden_size", 0), max(c.AttrInt("num_layers", 1)-1, 0)
	c.CountProductOf([]int{0}, c.Size(steps), c.Size(batch), max(gates, 1), width, c.Size(dims[2])+hidden)
	c.CountProductOf([]int{0}, c.Size(steps), c.Size(batch), max(gates, 1), width, width+hidden, later)
	c.GivePassive(1, program.Uint8, c.WholeDim(0))
	c.GivePassive(2, program.Uint8, c.WholeDim(0))
	for k := 2; k < len(c.Inputs); k++ {
		c.Bind(k, ops.Replace(c.WholeDims(c.Shape(k)), 1, batch)...)
		c.GiveLike(k+1, k)
	}
}

// gru takes a LoD tensor, whose dim 0 holds sequences of differing lengths end to end, and so cannot be cut.
func gru(c *ops.Call) {
	c.CountProductOf([]int{0, 1}, c.Shape(0)[0], 3, c.Shape(1)[0], c.Shape(1)[0])
	for k, gates := range []int64{1, 3, 1, 1} {
		c.Give(k, c.DType(0), c.WholeDim(c.Shape(0)[0]), c.WholeDim(gates*c.Shape(1)[0]))
	}
}

// crfDecoding takes a LoD tensor as gru does, or with Length a padded batch.
func crfDecoding(c *ops.Call) {
	if !c.Has(2) {
		c.Give(0, program.Int64, c.WholeDim(c.Shape(0)[0]), nil)
		return
	}
	dims := c.BindNew(0)
	c.KeepWhole(dims[1:]...)
	for _, k := range c.Present()[1:] {
		c.Bind(k, ops.Replace(c.WholeDims(c.Shape(k)), 0, dims[0])...)
	}
	c.Give(0, program.Int64, dims[:2]...)
}
