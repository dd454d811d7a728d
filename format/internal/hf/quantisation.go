package hf

import (
	"maps"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/planfile"
)

// This file finds a config's quantisation, and reads the keys that several methods share.

// A quantisation says which weights are stored in which scheme.
type quantisation struct {
	// The first group that takes a module decides.
	groups []group
	exempt *modulePatterns
	// head says that the output projection is like any other.
	head bool
	// onlyExperts says that none but routed experts are quantised.
	onlyExperts bool
	// cacheScales has those of an 8-bit cache's keys and values, or is nil.
	cacheScales []scalar
}

// A group has a scheme for its targets. nil targets are all modules.
type group struct {
	targets *modulePatterns
	scheme  *scheme
}

// QuantisersFiles are those in which ModelOpt, AutoGPTQ and AutoAWQ leave their settings, beside a config that may
// not mention them. [Build] looks for each in the config, under its name.
var QuantisersFiles = []string{"hf_quant_config.json", "quantize_config.json", "quant_config.json"}

// findQuantisation looks in the text model's config, in the one around it, and in the quantisers' own files.
func (r reader) findQuantisation(outer settings) (_ settings, found bool) {
	if r.isSet("quantization_config") {
		return r.object("quantization_config"), true
	}
	for _, key := range []string{"quantization_config", "compression_config"} {
		if outer.isSet(key) {
			return outer.object(key), true
		}
	}
	if _, isMLX := outer.get("quantization").(map[string]any); isMLX {
		return outer.object("quantization"), true
	}
	for _, name := range QuantisersFiles {
		s := outer.object(name)
		s.path = name + ": "
		// ONNX exporters write files of these names too, which are not about this model's weights.
		if methodOf(s) != "" || s.has("bits") {
			return s, true
		}
	}
	return settings{}, false
}

// methodOf returns quant_method. For older tools, which write none, it goes by a key that only one method has.
func methodOf(s settings) string {
	switch {
	case s.isSet("load_in_4bit") || s.isSet("load_in_8bit"):
		return "bitsandbytes"
	case s.has("quant_method"):
		return strings.ToLower(s.text("quant_method"))
	case s.has("quant_algo") || s.has("quantization"):
		return "modelopt"
	case s.has("desc_act"):
		return "gptq"
	case s.has("w_bit"):
		return "awq"
	}
	return ""
}

func (r reader) readQuantisation(outer settings) {
	s, found := r.findQuantisation(outer)
	if !found {
		return
	}
	if !r.options.Quantised {
		if r.options.Task == planfile.TaskTrain {
			r.note("its weights are quantised, but are trained unquantised; model: {quantised: true} would freeze them")
		}
		return
	}
	read := methods[methodOf(s)]
	if read == nil {
		s.refuseScheme("quant_method", "a method other than "+strings.Join(slices.Sorted(maps.Keys(methods)), ", "))
		return
	}
	if r.transposed {
		s.refuseScheme("quant_method", "quantising weights that are stored as [in, out]")
	}
	r.quantisation = &quantisation{}
	r.settings = s
	read(r, r.quantisation)
}

func (s settings) refuseScheme(key, feature string) {
	s.fail("%s, but %s is not modelled; %s", s.describe(key), feature, planUnquantised)
}

const planUnquantised = "to plan the unquantised model, add model: {quantised: false} to the plan file"

// only refuses a key that has a value, and none of the given ones.
func (s settings) only(key string, values ...string) {
	if s.has(key) && !slices.Contains(values, strings.ToLower(s.text(key))) {
		s.refuseScheme(key, "any but "+strings.Join(values, " or "))
	}
}

// bits returns a width, which must be among some.
func (s settings) bits(key string, widths ...int64) int64 {
	n := s.size(key)
	if !slices.Contains(widths, n) {
		s.refuseScheme(key, "that width")
		return widths[0]
	}
	return n
}

// block returns the outputs and inputs that share a scale.
func (s settings) block(key string) (outputs, inputs int64) {
	sizes := listOf[float64](s, key, "two sizes")
	if len(sizes) != 2 {
		s.expect(key, "a list of two sizes")
		return 1, 1
	}
	pair := settings{report: s.report, path: s.path + key, values: Object{"[0]": sizes[0], "[1]": sizes[1]}}
	return pair.size("[0]"), pair.size("[1]")
}

// groupSize returns how many inputs share a scale, or all.
func (s settings) groupSize() int64 {
	key := s.spelling("q_group_size", "group_size")
	if s.get(key) == -1.0 {
		return all
	}
	return s.sizeOr(key, 128)
}

// use gives one scheme to every module that is not listed under exemptKeys.
func (r reader) use(q *quantisation, s *scheme, exemptKeys ...string) {
	q.groups, q.exempt = []group{{scheme: s}}, r.readPatterns(exemptKeys...)
}
