package hf

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"

	"github.com/distattr/distattrd/program"
)

const (
	// maxSize bounds each size in a config, so that a product of two cannot overflow.
	maxSize   = 1 << 26
	maxLayers = 4096
)

// A report gathers what reading a config has to say. It keeps the first error.
type report struct {
	err   error
	notes []string
}

func (r *report) fail(format string, args ...any) {
	r.err = cmp.Or(r.err, fmt.Errorf(format, args...))
}

func (r *report) note(format string, args ...any) {
	r.notes = append(r.notes, "config: "+fmt.Sprintf(format, args...))
}

// Settings reads the keys of one object. After an error its methods return harmless values, such as a size of 1.
type settings struct {
	*report
	// path comes before a key in messages: "text_config.".
	path string
	// defaults has the values of absent keys. A key that is null takes no default.
	values, defaults Object
}

func (s settings) get(key string) any {
	value, ok := s.values[key]
	if !ok {
		value = s.defaults[key]
	}
	if whole, ok := value.(int); ok {
		return float64(whole)
	}
	return value
}

// has reports whether a key has a value, be it by default.
func (s settings) has(key string) bool { return s.get(key) != nil }

// states reports whether the config itself gives a key a value.
func (s settings) states(key string) bool { return s.values[key] != nil }

// spelling returns the first of a setting's keys that the config states, or else the last.
func (s settings) spelling(keys ...string) string {
	for _, key := range keys {
		if s.states(key) {
			return key
		}
	}
	return keys[len(keys)-1]
}

// describe returns a key and its value, as the start of a message.
func (s settings) describe(key string) string {
	text, _ := json.Marshal(s.get(key)) // It came from JSON.
	_, present := s.values[key]
	switch {
	case present:
		return fmt.Sprintf("%s%s is %.100s", s.path, key, text)
	case s.has(key):
		return fmt.Sprintf("%s%s is %.100s by default", s.path, key, text)
	}
	return s.path + key + " is missing"
}

func (s settings) expect(key, wanted string) { s.fail("%s; it must be %s", s.describe(key), wanted) }

// refuse reports a setting that would change the graph.
func (s settings) refuse(key, feature string) {
	s.fail("%s, but %s is not modelled; %s", s.describe(key), feature, exportInstead)
}

const exportInstead = "export the model with torch.export.save or to ONNX, and plan that file"

func (s settings) whole(key string, least, most int64) int64 {
	n, ok := s.get(key).(float64)
	if !ok || n != math.Trunc(n) || n < float64(least) || n > float64(most) {
		s.expect(key, fmt.Sprintf("a whole number from %d to %d", least, most))
		return 1
	}
	return int64(n)
}

func (s settings) size(key string) int64 { return s.whole(key, 1, maxSize) }

func (s settings) count(key string) int64 { return s.whole(key, 0, maxSize) }

// sizeOr is size for a key that may have no value.
func (s settings) sizeOr(key string, otherwise int64) int64 {
	if !s.has(key) {
		return otherwise
	}
	return s.size(key)
}

// number returns a number that is not negative, or otherwise if the key has no value.
func (s settings) number(key string, otherwise float64) float64 {
	n, ok := s.get(key).(float64)
	if s.has(key) && (!ok || n < 0) {
		s.expect(key, "a number that is not negative")
	}
	if !ok || n < 0 {
		return otherwise
	}
	return n
}

// positive is number for a key that must have a value, and above 0.
func (s settings) positive(key string) float64 {
	n, _ := s.get(key).(float64)
	if n <= 0 {
		s.expect(key, "a number above 0")
		return 1
	}
	return n
}

// rate returns a probability, which is 0 if the key has no value.
func (s settings) rate(key string) float64 {
	p := s.number(key, 0)
	if p > 1 {
		s.expect(key, "from 0 to 1")
	}
	return p
}

// flag takes null for false, unless that could as well mean a default of true.
func (s settings) flag(key string) bool {
	value, ok := s.get(key).(bool)
	if !ok && (s.has(key) || s.defaults[key] == true) {
		s.expect(key, "true or false")
	}
	return value
}

// nullableFlag is for a key whose null transformers takes for false, whatever its default.
func (s settings) nullableFlag(key string) bool { return s.has(key) && s.flag(key) }

func (s settings) text(key string) string {
	value, ok := s.get(key).(string)
	if !ok && s.has(key) {
		s.expect(key, "text")
	}
	return value
}

func (s settings) dtypeOf(key string) program.DType {
	dtype, err := program.ParseDType(s.text(key))
	if err != nil {
		s.expect(key, "a dtype, such as bfloat16")
		return program.Float32
	}
	return dtype
}

// isSet reports whether the config gives a key a value that Python takes for true.
func (s settings) isSet(key string) bool {
	switch value := s.values[key].(type) {
	case []any:
		return len(value) > 0
	case map[string]any:
		return len(value) > 0
	default:
		return value != nil && value != false && value != 0.0 && value != ""
	}
}

// object returns the settings under a key, which are empty if it has no value.
func (s settings) object(key string) settings {
	values, ok := s.get(key).(map[string]any)
	if !ok && s.has(key) {
		s.expect(key, "an object")
	}
	return settings{report: s.report, path: s.path + key + ".", values: values}
}

// listOf returns the items under a key, or nil if it has no value.
func listOf[T any](s settings, key, wanted string) []T {
	values, ok := s.get(key).([]any)
	var items []T
	for _, value := range values {
		item, fits := value.(T)
		ok = ok && fits
		items = append(items, item)
	}
	if !ok && s.has(key) {
		s.expect(key, "a list of "+wanted)
		return nil
	}
	return items
}

// divide returns the size under one key over that under another, which must divide it.
func (s settings) divide(wholeKey, partsKey string) int64 {
	whole, parts := s.size(wholeKey), s.size(partsKey)
	if whole%parts == 0 {
		return whole / parts
	}
	below, above := int64(0), int64(0)
	for n := int64(1); n*n <= whole; n++ {
		for _, divisor := range []int64{n, whole / n} {
			switch {
			case whole%n != 0:
			case divisor < parts:
				below = max(below, divisor)
			case above == 0 || divisor < above:
				above = divisor
			}
		}
	}
	s.fail("%s and %s, which does not divide it; the nearest that work are %s %s, or %s %s",
		s.describe(wholeKey), s.describe(partsKey),
		partsKey, either(below, above), wholeKey, either(whole-whole%parts, whole-whole%parts+parts))
	return 1
}

// either returns "4 or 8", or just one of the sizes if the other is 0.
func either(a, b int64) string {
	if a == 0 || b == 0 {
		return fmt.Sprint(a + b)
	}
	return fmt.Sprintf("%d or %d", a, b)
}

// atMost returns the size under a key, which may not exceed a limit. what names that, as in "the 8 experts".
func (s settings) atMost(key string, limit int64, what string) int64 {
	n := s.size(key)
	if n > limit {
		s.fail("%s, which is more than the %d %s; the nearest that works is %[2]d", s.describe(key), limit, what)
	}
	return min(n, limit)
}
