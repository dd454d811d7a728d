package plan

import (
	"context"
	"fmt"
	"os"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/planfile"
)

// ReadSpec reads a plan file from disk.
func ReadSpec(path string) (*Spec, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	spec, err := ParseSpec(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return spec, nil
}

// ParseSpec reads a plan file in YAML or JSON, or the JSON of a Spec message.
// It checks the file's form; planning checks the values.
func ParseSpec(data []byte) (*Spec, error) { return ParseSpecContext(context.Background(), data) }

// ParseSpecContext is ParseSpec, but gives up when ctx ends.
func ParseSpecContext(ctx context.Context, data []byte) (_ *Spec, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	return planfile.Parse(work, data)
}
