package program

import distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"

// A Build records how a program was made from a Hugging Face config, so that
// a plan file which asks for another graph can be refused.
type Build struct {
	// Task, Attention, Loss and Quantised are as under a plan file's key model.
	Task, Attention, Loss string
	Quantised             bool
	// Compute is the dtype of the activations if the parameters have another, and otherwise "".
	// The program's types then agree only under a plan file with that precision.
	Compute DType
	// Positions is the number of rows in a learned table of positions, or 0 if there is none.
	Positions int64
	// Notes says what was assumed or left out. Each plan repeats them as warnings.
	Notes []string
}

func (b *Build) proto() *distattrv1.Build {
	if b == nil {
		return nil
	}
	return &distattrv1.Build{
		Task: b.Task, Attention: b.Attention, Loss: b.Loss, Quantised: b.Quantised,
		Compute: string(b.Compute), Positions: b.Positions, Notes: b.Notes,
	}
}

func buildFromProto(msg *distattrv1.Build) *Build {
	if msg == nil {
		return nil
	}
	return &Build{
		Task: msg.Task, Attention: msg.Attention, Loss: msg.Loss, Quantised: msg.Quantised,
		Compute: DType(msg.Compute), Positions: msg.Positions, Notes: msg.Notes,
	}
}
