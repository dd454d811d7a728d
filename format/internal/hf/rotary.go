package hf

import (
	"cmp"
	"math"
	"slices"
	"strings"
)

// A rotary is one table of rotary positions. As in an export, its frequencies are left for the framework to fill in.
type rotary struct {
	// prefix tells a model's tables apart.
	prefix string
	// pairs is how many pairs of a head's elements turn.
	pairs int64
	// factor multiplies the cosines and sines.
	factor float64
	// interleaved says that a pair is two neighbours, and not an element from each half.
	interleaved bool
}

var rotaryTypes = []string{"default", "linear", "dynamic", "llama3", "yarn", "longrope"}

func (r reader) setRotary(table *rotary) {
	for i := range r.layers {
		r.layers[i].rotary = table
	}
}

// rotarySettings returns rope_scaling, which is the older spelling, or else rope_parameters.
func (r reader) rotarySettings() settings {
	if r.isSet("rope_scaling") {
		return r.object("rope_scaling")
	}
	if !r.states("rope_parameters") {
		return settings{report: r.report, defaults: r.defaults}.object("rope_parameters")
	}
	return r.object("rope_parameters")
}

func rotaryType(s settings) string {
	return cmp.Or(s.text(s.spelling("rope_type", "type")), "default")
}

// readWholeRotary is for a family that turns all of a head, whose width comes from a key.
func (r reader) readWholeRotary(s settings, width int64, widthKey string) *rotary {
	for _, from := range []settings{s, r.settings} {
		if from.number("partial_rotary_factor", 1) != 1 {
			from.refuse("partial_rotary_factor", "turning part of a head in this family")
		}
	}
	if width%2 != 0 {
		r.fail("%s comes to %d, but rotary positions turn pairs of elements; the nearest that work are %s",
			widthKey, width, either(width-1, width+1))
	}
	return &rotary{pairs: width / 2, factor: r.rotaryFactor(s, rotaryType(s))}
}

// readPartialRotary is for a family that turns the share of a head which a key gives.
// synonyms maps the older names of rotary types, in that family, to today's.
func (r reader) readPartialRotary(shareKey string, synonyms map[string]string) *rotary {
	s, from := r.rotarySettings(), r.settings
	if s.has("partial_rotary_factor") {
		from, shareKey = s, "partial_rotary_factor"
	}
	share := from.number(shareKey, 1)
	// An odd number of elements is rounded up to whole pairs.
	pairs := (int64(float64(r.attention.width)*min(share, 2)) + 1) / 2
	if 2*pairs > r.attention.width {
		r.fail("%s, which turns %d elements of heads that have %d", from.describe(shareKey), 2*pairs, r.attention.width)
	}
	kind := cmp.Or(synonyms[rotaryType(s)], rotaryType(s))
	if kind == "longrope" {
		for _, key := range []string{"short_factor", "long_factor"} {
			if n := len(listOf[float64](s, key, "numbers")); int64(n) != pairs {
				r.fail("%s%s has %d numbers, but a head has %d pairs of elements that turn", s.path, key, n, pairs)
			}
		}
	}
	if pairs == 0 {
		return nil
	}
	return &rotary{pairs: pairs, factor: r.rotaryFactor(s, kind)}
}

// readRotaryByLayerType gives the layers with a window one table, and the others another.
func (r reader) readRotaryByLayerType() {
	byType := r.object("rope_parameters")
	full := byType.object(fullLayer)
	if r.isSet("rope_scaling") {
		full = r.object("rope_scaling")
	}
	global := r.readWholeRotary(full, r.attention.width, "head_dim")
	local := r.readWholeRotary(byType.object(slidingLayer), r.attention.width, "head_dim")
	global.prefix, local.prefix = fullLayer+"_", slidingLayer+"_"
	for i, l := range r.layers {
		r.layers[i].rotary = global
		if l.window > 0 {
			r.layers[i].rotary = local
		}
	}
}

// readLatentRotary also sets the scale of the scores, which in DeepSeek grows with the context.
func (r reader) readLatentRotary() {
	s := r.rotarySettings()
	table := r.readWholeRotary(s, r.attention.rotated, "qk_rope_head_dim")
	table.interleaved = r.nullableFlag("rope_interleave")
	r.setRotary(table)
	growth := 1.0
	if rotaryType(s) != "default" {
		growth = yarnGrowth(s.positive("factor"), s.number("mscale_all_dim", 0))
	}
	r.setScale(growth * growth / math.Sqrt(float64(r.attention.width)))
}

// rotaryFactor returns what the cosines and sines are multiplied by. The other settings change only the frequencies.
func (r reader) rotaryFactor(s settings, kind string) float64 {
	if !slices.Contains(rotaryTypes, kind) {
		s.refuse(s.spelling("rope_type", "type"), "a type other than "+strings.Join(rotaryTypes, ", "))
	}
	if kind != "yarn" && kind != "longrope" {
		return 1
	}
	if s.has("attention_factor") {
		return s.positive("attention_factor")
	}
	const originalKey = "original_max_position_embeddings"
	longest := r.positive("max_position_embeddings")
	original := max(r.number(originalKey, s.number(originalKey, longest)), 2)
	stretch := s.number("factor", longest/original)
	if kind == "longrope" {
		return math.Sqrt(1 + math.Log(max(stretch, 1))/math.Log(original))
	}
	if s.isSet("mscale") && s.isSet("mscale_all_dim") {
		return yarnGrowth(stretch, s.positive("mscale")) / yarnGrowth(stretch, s.positive("mscale_all_dim"))
	}
	return yarnGrowth(stretch, 1)
}

// yarnGrowth is YaRN's correction to the size of queries and keys, in a context that is stretched so many times.
func yarnGrowth(stretch, weight float64) float64 { return 1 + 0.1*weight*math.Log(max(stretch, 1)) }
