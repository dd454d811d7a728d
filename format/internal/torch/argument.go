package torch

import (
	"bytes"
	"strconv"
)

// An argument is the schema's union of values, of which one field is set.
type argument struct {
	None     bool    `json:"as_none"`
	Tensor   *named  `json:"as_tensor"`
	Tensors  []named `json:"as_tensors"`
	Optional []struct {
		Tensor named `json:"as_tensor"`
	} `json:"as_optional_tensors"`
	Int        *int64   `json:"as_int"`
	Ints       []int64  `json:"as_ints"`
	Float      *number  `json:"as_float"`
	Floats     []number `json:"as_floats"`
	Bool       *bool    `json:"as_bool"`
	Bools      []bool   `json:"as_bools"`
	String     *string  `json:"as_string"`
	Strings    []string `json:"as_strings"`
	ScalarType *int     `json:"as_scalar_type"`
	Format     *int64   `json:"as_memory_format"`
	SymInt     *size    `json:"as_sym_int"`
	SymInts    []size   `json:"as_sym_ints"`
	Graph      *struct {
		Name  string
		Graph *graph
	} `json:"as_graph"`
}

type named struct{ Name string }

// A number is a float that may be written as "Infinity" or "NaN".
type number float64

func (n *number) UnmarshalJSON(data []byte) error {
	f, err := strconv.ParseFloat(string(bytes.Trim(data, `"`)), 64)
	*n = number(f)
	return err
}

// tensors returns the names of the tensors in a, with "" for an omitted one, or nil.
func (a argument) tensors() (names []string) {
	if a.Tensor != nil {
		return []string{a.Tensor.Name}
	}
	for _, t := range a.Tensors {
		names = append(names, t.Name)
	}
	for _, t := range a.Optional {
		names = append(names, t.Tensor.Name)
	}
	return names
}

// attribute returns a as an op's attribute, or nil if it has no bearing on
// planning. A symbolic size becomes its expression.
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
	case a.SymInts != nil:
		texts := make([]string, len(a.SymInts))
		for i, s := range a.SymInts {
			texts[i] = text(s)
		}
		return texts
	}
	return nil
}
