package torch

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"strconv"
)

// An argument is the schema's union of values, of which one field is set.
type argument struct {
	None       bool                `json:"as_none"`
	Tensor     *named              `json:"as_tensor"`
	Tensors    []named             `json:"as_tensors"`
	Nested     [][]named           `json:"as_nested_tensors"`
	Optional   *optional           `json:"as_optional_tensor"`
	Optionals  []optional          `json:"as_optional_tensors"`
	Entries    map[string]argument `json:"as_string_to_argument"`
	Int        *int64              `json:"as_int"`
	Ints       []int64             `json:"as_ints"`
	Float      *number             `json:"as_float"`
	Floats     []number            `json:"as_floats"`
	Bool       *bool               `json:"as_bool"`
	Bools      []bool              `json:"as_bools"`
	String     *string             `json:"as_string"`
	Strings    []string            `json:"as_strings"`
	ScalarType *int                `json:"as_scalar_type"`
	Format     *int64              `json:"as_memory_format"`
	SymInt     *size               `json:"as_sym_int"`
	SymInts    []size              `json:"as_sym_ints"`
	SymBool    *struct {
		Name  string `json:"as_name"`
		Value *bool  `json:"as_bool"`
	} `json:"as_sym_bool"`
	SymFloat *struct {
		Name  string  `json:"as_name"`
		Value *number `json:"as_float"`
	} `json:"as_sym_float"`
	Graph *struct {
		Name  string
		Graph *graph
	} `json:"as_graph"`
}

type named struct{ Name string }

// An optional is a tensor, which has no name if it is None.
type optional struct {
	Tensor named `json:"as_tensor"`
}

func (a argument) isNone() bool { return a.None || a.Optional != nil && a.Optional.Tensor.Name == "" }

// A number is a float that may be written as "Infinity" or "NaN".
type number float64

func (n *number) UnmarshalJSON(data []byte) error {
	f, err := strconv.ParseFloat(string(bytes.Trim(data, `"`)), 64)
	*n = number(f)
	return err
}

// tensors returns the names of the tensors in a, with "" for an omitted one, or nil.
// Lists of lists are laid end to end, and a dictionary's values in the order of their keys.
func (a argument) tensors() (names []string) {
	if a.Tensor != nil {
		return []string{a.Tensor.Name}
	}
	if a.Optional != nil && !a.isNone() {
		return []string{a.Optional.Tensor.Name}
	}
	for _, t := range slices.Concat(a.Tensors, slices.Concat(a.Nested...)) {
		names = append(names, t.Name)
	}
	for _, t := range a.Optionals {
		names = append(names, t.Tensor.Name)
	}
	for _, key := range slices.Sorted(maps.Keys(a.Entries)) {
		names = append(names, a.Entries[key].tensors()...)
	}
	return names
}

// attribute returns a as an op's attribute, or nil if it has no bearing on
// planning. A symbolic size, truth value or float becomes its expression.
func (a argument) attribute(in *scope) any {
	text := func(s size) string {
		if s.Int == nil {
			s = in.Symbols[s.Name]
		}
		if s.Int != nil {
			return strconv.FormatInt(*s.Int, 10)
		}
		return in.expression(s)
	}
	switch {
	case a.Int != nil:
		return *a.Int
	case a.Ints != nil:
		return a.Ints
	case a.Float != nil:
		return float64(*a.Float)
	case a.Floats != nil:
		floats := make([]float64, len(a.Floats))
		for i, f := range a.Floats {
			floats[i] = float64(f)
		}
		return floats
	case a.Bool != nil:
		return *a.Bool
	case a.Bools != nil:
		return a.Bools
	case a.String != nil:
		return *a.String
	case a.Strings != nil:
		return a.Strings
	case a.ScalarType != nil:
		return string(dtypes[*a.ScalarType])
	case a.Format != nil:
		return *a.Format
	case a.SymInt != nil:
		return text(*a.SymInt)
	case a.SymBool != nil && a.SymBool.Value != nil:
		return *a.SymBool.Value
	case a.SymBool != nil:
		return cmp.Or(in.expression(in.Truths[a.SymBool.Name]), a.SymBool.Name)
	case a.SymFloat != nil && a.SymFloat.Value != nil:
		return float64(*a.SymFloat.Value)
	case a.SymFloat != nil:
		return cmp.Or(in.expression(in.Reals[a.SymFloat.Name]), a.SymFloat.Name)
	case a.SymInts != nil:
		texts := make([]string, len(a.SymInts))
		for i, s := range a.SymInts {
			texts[i] = text(s)
		}
		return texts
	}
	return nil
}
