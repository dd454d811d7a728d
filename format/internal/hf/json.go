package hf

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"

	"github.com/distattr/distattrd/internal/budget"
)

// MaxBytes bounds the size of a config.
const MaxBytes = 16 << 20

// An Object is a JSON object as package json decodes it.
type Object map[string]any

// textOrNonFinite matches a string, or outside one a number that Python writes and JSON lacks.
var textOrNonFinite = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|-?Infinity|NaN`)

// Parse reads JSON as Python writes it. NaN and Infinity become text, which no key takes for a number.
func Parse(work *budget.Meter, data []byte) (Object, error) {
	work.Hold(budget.Request, 50*len(data))
	work.Spend(budget.Request, 200*len(data))
	data = textOrNonFinite.ReplaceAllFunc(data, func(match []byte) []byte {
		if match[0] == '"' {
			return match
		}
		return fmt.Appendf(nil, "%q", match)
	})
	var object Object
	if err := json.Unmarshal(data, &object); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, fmt.Errorf("line %d: %w", 1+bytes.Count(data[:syntax.Offset], []byte("\n")), err)
		}
		return nil, err
	}
	return object, nil
}

// IsConfig reports whether the object has a key that only a model's config would.
func (o Object) IsConfig() bool {
	for _, key := range []string{"model_type", "architectures", "hidden_size", "n_embd"} {
		if _, ok := o[key]; ok {
			return true
		}
	}
	return false
}
