// Package layers works out a model's layers, and their order, from the names of
// its tensors. A checkpoint has nothing else to go by: its files are sorted by name.
package layers

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

// A Layer is a numbered block such as "model.layers.3", or a module outside
// those, such as "lm_head". Its tensors belong on one stage of a pipeline.
type Layer struct {
	Name string
	// Tensors holds indexes into the names, ascending.
	Tensors []int
	// stack is what precedes the number of a numbered block.
	stack    string
	numbered bool
}

var (
	number = regexp.MustCompile(`^(.*?(?:^|[./]))\d+(?:[./]|$)`)
	// leaf is a tensor's name within its module. bitsandbytes adds words after "weight".
	leaf = regexp.MustCompile(`[./](?:weight\..*|[^./]*)$`)
)

// Of groups the names into layers, in the order in which they first appear.
func Of(names []string) []Layer {
	var layers []Layer
	index := map[string]int{}
	for i, name := range names {
		l := Layer{Name: leaf.ReplaceAllString(name, "")}
		if match := number.FindStringSubmatch(name); match != nil {
			l = Layer{Name: strings.TrimRight(match[0], "./"), stack: match[1], numbered: true}
		}
		if _, seen := index[l.Name]; !seen {
			index[l.Name] = len(layers)
			layers = append(layers, l)
		}
		found := &layers[index[l.Name]]
		found.Tensors = append(found.Tensors, i)
	}
	return layers
}

// The places of a layer within its tower.
const (
	input = iota
	body
	finalNorm
	output
	unknown
)

// The towers of a model that has several, in order of execution. Embeddings
// that an encoder and a decoder share come before both, and a head after.
const (
	shared = iota
	encoder
	projector
	main
)

var (
	encoderWords   = words("encoder|vision|visual|audio")
	projectorWords = words("projector|connector|merger")
	outputWords    = words("head|output|embed_out|classifier|score|pooler|cls|fc")
	inputWords     = words("embed|embd|embedder|embeddings?|wte|wpe|shared|rotary|rope|stem")
	// These have a word of another place in them.
	firstNames = words("cls_token|pre_layer_?norm|pre_layrnorm|pre_norm|norm_pre|ln_pre|input_norm")
	lastNorms  = words("output_norm|fc_norm|ln_out")
	// It follows the embedding in some models, and the last block in others.
	eitherEnd = words("embedding_norm")
	normWords = words("norm|layernorm|ln_f")
)

func words(choices string) *regexp.Regexp {
	return regexp.MustCompile(`(?i)(^|[._/])(` + choices + `)($|[._/])`)
}

func (l Layer) place() int {
	switch {
	case l.numbered:
		return body
	case firstNames.MatchString(l.Name):
		return input
	case lastNorms.MatchString(l.Name):
		return finalNorm
	case eitherEnd.MatchString(l.Name):
		return unknown
	case outputWords.MatchString(l.Name) || projectorWords.MatchString(l.Name):
		return output
	case inputWords.MatchString(l.Name):
		return input
	case normWords.MatchString(l.Name):
		return finalNorm
	}
	return unknown
}

func (l Layer) tower() int {
	switch {
	case projectorWords.MatchString(l.Name):
		return projector
	case encoderWords.MatchString(l.Name):
		return encoder
	case l.place() == input && !strings.Contains(l.Name, "decoder") && !strings.Contains(l.Name, "language"):
		return shared
	}
	return main
}

// Sort puts layers in the model's order. The blocks of a stack keep the order
// that they have. It returns the names of those whose place is a guess: they
// come last, or are a second stack of blocks in one tower.
func Sort(layers []Layer) (guessed []string) {
	type ranked struct {
		Layer
		tower, place int
	}
	all := make([]ranked, len(layers))
	for i, l := range layers {
		all[i] = ranked{l, l.tower(), l.place()}
	}
	slices.SortStableFunc(all, func(a, b ranked) int { return cmp.Or(a.tower-b.tower, a.place-b.place) })
	firstStack := map[int]string{}
	for i, l := range all {
		layers[i] = l.Layer
		if _, seen := firstStack[l.tower]; l.numbered && !seen {
			firstStack[l.tower] = l.stack
		}
		if l.place == unknown || l.numbered && l.stack != firstStack[l.tower] {
			guessed = append(guessed, l.Name)
		}
	}
	return guessed
}

// LacksHead reports whether there are a token embedding and numbered blocks but
// no output layer, as in the checkpoint of a model whose head is tied.
func LacksHead(layers []Layer) bool {
	has := func(place int) bool {
		return slices.ContainsFunc(layers, func(l Layer) bool {
			return l.place() == place && (place != output || l.tower() == main)
		})
	}
	return has(input) && has(body) && !has(output)
}
