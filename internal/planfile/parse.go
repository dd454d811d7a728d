package planfile

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/suggest"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Parse reads a plan file in YAML or JSON, or the JSON of a Spec message. It
// checks the file's form, and leaves the values to [Check].
func Parse(work *budget.Meter, data []byte) (*distattrv1.Spec, error) {
	defer work.Scratch()()
	root, err := loadYAML(work, data)
	if err != nil {
		return nil, err
	}
	r := &specReader{spec: &distattrv1.Spec{Lines: map[string]int32{}}}
	r.fields(root, "the plan file", r.topLevel())
	return r.spec, r.err
}

// A specReader keeps its first error.
type specReader struct {
	spec *distattrv1.Spec
	key  string // the top-level key being read
	err  error
}

var withoutBrackets = strings.NewReplacer("[", "", "]", "", " ", "")

// readers holds, by key, what reads its value.
type readers map[string]func(*yaml.Node)

func (r *specReader) topLevel() readers {
	s := r.spec
	all := readers{
		"mesh":         func(n *yaml.Node) { s.Mesh = r.mesh(n) },
		"process_ids":  func(n *yaml.Node) { s.ProcessIds = withoutBrackets.Replace(r.flow(n)) },
		"memory":       r.intoText(&s.Memory),
		"reserve":      r.intoText(&s.Reserve),
		"bucket":       r.intoText(&s.Bucket),
		"strict":       func(n *yaml.Node) { s.Strict = r.boolean(n) },
		"reuse_inputs": func(n *yaml.Node) { s.ReuseInputs = new(r.boolean(n)) },
		"imbalance":    func(n *yaml.Node) { s.Imbalance = new(r.number(n)) },
		"fsdp":         func(n *yaml.Node) { s.Fsdp = r.axes(n) },
		"microbatches": func(n *yaml.Node) { s.Microbatches = new(r.int32(n)) },
		"recompute":    r.patterns(&s.Recompute),
		"frozen":       r.patterns(&s.Frozen),
		"precision":    r.precision,
		"model":        r.model,
		"pipeline":     r.pipeline,
		"cluster":      r.cluster,
		"framework":    r.framework,
		"global_batch": func(n *yaml.Node) { s.GlobalBatch = new(r.int64(n)) },
		"optimizer":    r.optimizer,
		"lines":        func(*yaml.Node) {},
		"dims": entries(r, &s.Dims, func(name string, n *yaml.Node) *distattrv1.DimValue {
			return &distattrv1.DimValue{Name: name, Value: r.int64(n)}
		}),
		"shapes": entries(r, &s.Shapes, func(name string, n *yaml.Node) *distattrv1.InputShape {
			return &distattrv1.InputShape{Name: name, Shape: items(r, n, r.int64)}
		}),
		"shard": entries(r, &s.Shard, func(match string, n *yaml.Node) *distattrv1.ShardPattern {
			if isNull(n) {
				r.fail(n, "pattern %q has no sharding; a bare #sdy… is a YAML comment, so put it in quotes", match)
			}
			return &distattrv1.ShardPattern{Match: match, Sharding: r.flow(n)}
		}),
		"tensors": entries(r, &s.Tensors, func(name string, n *yaml.Node) *distattrv1.DeclaredTensor {
			return &distattrv1.DeclaredTensor{Name: name, Type: r.text(n)}
		}),
		"rules": entries(r, &s.Rules, func(op string, n *yaml.Node) *distattrv1.OpRule {
			return &distattrv1.OpRule{OpType: op, Rule: r.text(n)}
		}),
		"bandwidth": entries(r, &s.Bandwidth, func(axis string, n *yaml.Node) *distattrv1.Bandwidth {
			return &distattrv1.Bandwidth{Axis: axis, Rate: r.text(n)}
		}),
		"sources": entries(r, &s.Sources, r.source),
		"overrides": entries(r, &s.Overrides, func(name string, n *yaml.Node) *distattrv1.Edit {
			return &distattrv1.Edit{Tensor: name, TensorAttr: &distattrv1.TensorAttr{Sharding: r.flow(n)}}
		}),
	}
	for key, read := range all {
		all[key] = func(n *yaml.Node) {
			r.key = key
			s.Lines[key] = int32(n.Line)
			read(n)
		}
	}
	return all
}

func (r *specReader) fail(n *yaml.Node, format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf("line %d: %s", n.Line, fmt.Sprintf(format, args...))
	}
}

// checkSpaces refuses a key, or what should have been a mapping, that a special space has spoilt.
func (r *specReader) checkSpaces(n *yaml.Node) {
	if n.Style != 0 {
		return
	}
	if err := checkSpaces(n.Value); err != nil {
		r.fail(n, "%v", err)
	}
}

// checkQuotes refuses a key or a value that is in curly quotes.
func (r *specReader) checkQuotes(n *yaml.Node) {
	if n.Style != 0 {
		return
	}
	if err := checkQuotes(n.Value); err != nil {
		r.fail(n, "%v", err)
	}
}

// pairs visits a mapping in order, and refuses a repeated key.
func (r *specReader) pairs(n *yaml.Node, what string, visit func(key, value *yaml.Node)) {
	r.checkSpaces(n)
	if n.Kind != yaml.MappingNode {
		r.fail(n, "%s must be a mapping of KEY: VALUE lines", what)
	}
	seen := map[string]int{}
	for content := n.Content; len(content) >= 2 && r.err == nil; content = content[2:] {
		key := content[0]
		if key.Kind != yaml.ScalarNode {
			r.fail(key, "a key of %s is not text; put a pattern that starts with { or [ in quotes", what)
		}
		r.checkSpaces(key)
		r.checkQuotes(key)
		r.checkQuotes(content[1])
		if line, ok := seen[key.Value]; ok {
			r.fail(key, "%q is already set on line %d", key.Value, line)
		}
		seen[key.Value] = key.Line
		visit(key, content[1])
	}
}

// fields reads a mapping whose keys are known, in snake_case or camelCase.
func (r *specReader) fields(n *yaml.Node, what string, known readers) {
	r.pairs(n, what, func(key, value *yaml.Node) {
		for name, read := range known {
			if key.Value == name || key.Value == camel(name) {
				if !isNull(value) {
					read(value)
				}
				return
			}
		}
		names := slices.DeleteFunc(slices.Sorted(maps.Keys(known)), func(name string) bool { return name == "lines" })
		hint := suggest.Hint(key.Value, names)
		r.fail(key, "%s has no key %q%s; its keys are %s", what, key.Value, hint, strings.Join(names, ", "))
	})
}

func camel(name string) string {
	head, tail, ok := strings.Cut(name, "_")
	if !ok {
		return name
	}
	return head + strings.ToUpper(tail[:1]) + camel(tail[1:])
}

// entries reads a section as a mapping, or as a list of messages.
func entries[T any, M interface {
	*T
	proto.Message
}](r *specReader, into *[]M, read func(string, *yaml.Node) M) func(*yaml.Node) {
	add := func(at *yaml.Node, entry M) {
		r.spec.Lines[r.key+"/"+strconv.Itoa(len(*into))] = int32(at.Line)
		*into = append(*into, entry)
	}
	return func(n *yaml.Node) {
		if n.Kind != yaml.SequenceNode {
			r.pairs(n, r.key, func(key, value *yaml.Node) { add(key, read(key.Value, value)) })
			return
		}
		for _, item := range n.Content {
			r.checkMessage(item)
			if r.err != nil {
				return
			}
			var value any
			var data []byte
			entry := M(new(T))
			err := item.Decode(&value)
			if err == nil {
				data, err = json.Marshal(value)
			}
			if err == nil {
				err = protojson.Unmarshal(data, entry)
			}
			if err != nil {
				r.fail(item, "%s takes KEY: VALUE lines, or a list of messages: %v", r.key, err)
			}
			add(item, entry)
		}
	}
}

// maxMessageKeys is more than any message has fields.
const maxMessageKeys = 64

// checkMessage refuses the mappings that are slow to decode: the decoder
// compares every key with every other, and keeps an error for each equal pair.
func (r *specReader) checkMessage(n *yaml.Node) {
	if n.Kind != yaml.MappingNode {
		for _, item := range n.Content {
			r.checkMessage(item)
		}
		return
	}
	if len(n.Content) > 2*maxMessageKeys {
		r.fail(n, "%s takes KEY: VALUE lines, or a list of messages, and no message has %d keys",
			r.key, len(n.Content)/2)
	}
	r.pairs(n, r.key, func(_, value *yaml.Node) { r.checkMessage(value) })
}

// items reads a list, or one value as a list of one.
func items[T any](r *specReader, n *yaml.Node, read func(*yaml.Node) T) []T {
	if n.Kind != yaml.SequenceNode {
		return []T{read(n)}
	}
	var list []T
	for _, item := range n.Content {
		r.checkQuotes(item)
		list = append(list, read(item))
	}
	return list
}

func (r *specReader) text(n *yaml.Node) string {
	if n.Kind != yaml.ScalarNode {
		r.fail(n, "%s: expected text here, not a list or mapping; try quotes", r.key)
	}
	return n.Value
}

func (r *specReader) integer(n *yaml.Node, bits int) int64 {
	v, err := strconv.ParseInt(strings.ReplaceAll(r.text(n), "_", ""), 10, bits)
	if err != nil {
		r.fail(n, "%s: %q is no whole number of %d bits", r.key, n.Value, bits)
	}
	return v
}

func (r *specReader) int32(n *yaml.Node) int32 { return int32(r.integer(n, 32)) }

func (r *specReader) int64(n *yaml.Node) int64 { return r.integer(n, 64) }

func (r *specReader) number(n *yaml.Node) float64 {
	v, err := strconv.ParseFloat(r.text(n), 64)
	if err != nil {
		r.fail(n, "%s: %q is no number", r.key, n.Value)
	}
	return v
}

func (r *specReader) boolean(n *yaml.Node) bool {
	switch strings.ToLower(r.text(n)) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off":
	default:
		r.fail(n, "%s: %q is neither true nor false", r.key, n.Value)
	}
	return false
}

// flow returns the text of a value that YAML took for a list or mapping.
func (r *specReader) flow(n *yaml.Node) string {
	var parts []string
	for _, c := range n.Content {
		switch {
		case !isNull(c):
			parts = append(parts, r.flow(c))
		case n.Kind == yaml.SequenceNode:
			parts = append(parts, "_")
		}
	}
	switch n.Kind {
	case yaml.SequenceNode:
		return "[" + strings.Join(parts, ", ") + "]"
	case yaml.MappingNode:
		return "{" + strings.Join(parts, ", ") + "}"
	}
	return n.Value
}

func (r *specReader) axes(n *yaml.Node) []string {
	text := strings.Join(items(r, n, r.text), ",")
	return strings.FieldsFunc(text, func(c rune) bool { return c == ',' || c == ' ' })
}

func (r *specReader) mesh(n *yaml.Node) string {
	return strings.Join(items(r, n, func(n *yaml.Node) string {
		if n.Kind != yaml.MappingNode {
			return r.text(n)
		}
		var axes []string
		r.pairs(n, "mesh", func(key, value *yaml.Node) {
			if isNull(value) {
				axes = append(axes, key.Value)
			} else {
				axes = append(axes, key.Value+"="+r.text(value))
			}
		})
		return strings.Join(axes, ",")
	}), ",")
}

func (r *specReader) pipeline(n *yaml.Node) {
	p := &distattrv1.Pipeline{}
	r.spec.Pipeline = p
	if n.Kind == yaml.ScalarNode {
		p.Axis = n.Value
		return
	}
	r.fields(n, "pipeline", readers{
		"axis":         func(n *yaml.Node) { p.Axis = r.text(n) },
		"split_before": func(n *yaml.Node) { p.SplitBefore = items(r, n, r.text) },
		"microbatches": func(n *yaml.Node) { p.Microbatches = r.int32(n) },
		"chunks":       func(n *yaml.Node) { p.Chunks = new(r.int32(n)) },
		"balance":      r.intoText(&p.Balance),
		"schedule":     func(n *yaml.Node) { p.Schedule = r.text(n) },
	})
}

func (r *specReader) optimizer(n *yaml.Node) {
	o := &distattrv1.Optimizer{}
	r.spec.Optimizer = o
	if n.Kind == yaml.ScalarNode {
		o.Kind = n.Value
		return
	}
	r.fields(n, "optimizer", readers{
		"kind":  func(n *yaml.Node) { o.Kind = r.text(n) },
		"shard": func(n *yaml.Node) { o.Shard = r.axes(n) },
		"stage": func(n *yaml.Node) { o.Stage = new(r.int32(n)) },
	})
}

func (r *specReader) precision(n *yaml.Node) {
	p := &distattrv1.Precision{}
	r.spec.Precision = p
	if n.Kind == yaml.ScalarNode {
		p.Compute = n.Value
		return
	}
	r.fields(n, "precision", readers{
		"compute": func(n *yaml.Node) { p.Compute = r.text(n) },
		"reduce":  func(n *yaml.Node) { p.Reduce = r.text(n) },
	})
}

// patterns reads one pattern or a list of them, and notes the line of each.
func (r *specReader) patterns(into *[]string) func(*yaml.Node) {
	return func(n *yaml.Node) {
		count := 0
		*into = items(r, n, func(item *yaml.Node) string {
			r.spec.Lines[r.key+"/"+strconv.Itoa(count)] = int32(item.Line)
			count++
			return r.text(item)
		})
	}
}

func (r *specReader) source(match string, n *yaml.Node) *distattrv1.Source {
	s := &distattrv1.Source{Match: match}
	if n.Kind == yaml.ScalarNode {
		s.Ignore = n.Value == "ignore"
		if !s.Ignore {
			s.Rename = n.Value
		}
		if isNull(n) {
			r.fail(n, "sources: %q has no source; give a name, a mapping or ignore", match)
		}
		return s
	}
	r.fields(n, "a source", readers{
		"interleave": func(n *yaml.Node) { s.Interleave = items(r, n, r.text) },
		"pad":        func(n *yaml.Node) { s.Pad = r.boolean(n) },
		"rename":     func(n *yaml.Node) { s.Rename = r.text(n) },
		"concat":     func(n *yaml.Node) { s.Concat = items(r, n, r.text) },
		"stack":      func(n *yaml.Node) { s.Stack = items(r, n, r.text) },
		"dim":        func(n *yaml.Node) { s.Dim = r.int32(n) },
		"cast":       func(n *yaml.Node) { s.Cast = r.boolean(n) },
		"ignore":     func(n *yaml.Node) { s.Ignore = r.boolean(n) },
		"transpose": func(n *yaml.Node) {
			if n.Kind == yaml.SequenceNode {
				s.Transpose = items(r, n, r.int32)
			} else if r.boolean(n) {
				s.Transpose = []int32{1, 0}
			}
		},
	})
	return s
}
