package planfile

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// keyOrder is the order in which keys are written: the machine, the job, then the layout.
// A key that is not listed comes first.
var keyOrder = []protoreflect.Name{
	"mesh", "process_ids", "cluster", "framework", "memory", "reserve", "bandwidth",
	"model", "dims", "shapes", "global_batch", "microbatches", "precision", "optimizer", "frozen",
	"imbalance", "bucket", "reuse_inputs", "strict", "tensors", "sources", "rules", "overrides",
	"pipeline", "fsdp", "recompute", "shard",
}

// maxLine is the longest line on which a list or mapping is written whole.
const maxLine = 120

// Format writes a plan file in short YAML, without its lines. [Parse] gives the same Spec back, but
// that it drops the spaces and brackets of process_ids, and parts a list's axes at commas and spaces.
func Format(spec *distattrv1.Spec) string {
	fields := setFields(spec.ProtoReflect())
	slices.SortStableFunc(fields, func(a, b protoreflect.FieldDescriptor) int {
		return slices.Index(keyOrder, a.Name()) - slices.Index(keyOrder, b.Name())
	})
	var text strings.Builder
	for _, field := range fields {
		if field.Name() != "lines" {
			text.WriteString(formatKey(spec, field))
		}
	}
	if text.Len() == 0 {
		return "{}\n"
	}
	return text.String()
}

// formatKey writes one key in its short form if that reads back the same, and else as the message has it.
func formatKey(spec *distattrv1.Spec, field protoreflect.FieldDescriptor) string {
	key, value := string(field.Name()), spec.ProtoReflect().Get(field)
	if short := shortForm(spec, key); short != nil {
		want := &distattrv1.Spec{}
		want.ProtoReflect().Set(field, value)
		if text := dumpKey(key, short); readsAs(text, want) {
			return text
		}
	}
	return dumpKey(key, fieldNode(field, value))
}

func readsAs(text string, want *distattrv1.Spec) bool {
	got, err := Parse(nil, []byte(text))
	if err != nil {
		return false
	}
	got.Lines = nil
	return proto.Equal(got, want)
}

// shortForm returns a key's value as a person would write it, or nil if it has no other form. It may leave things out.
func shortForm(spec *distattrv1.Spec, key string) *yaml.Node {
	switch key {
	case "cluster":
		return textNode(spec.Cluster.Gpu)
	case "framework":
		return textNode(spec.Framework.Name)
	case "model":
		return textNode(spec.Model.Task)
	case "optimizer":
		return textNode(spec.Optimizer.Kind)
	case "dims":
		return mappingOf(spec.Dims, yaml.FlowStyle, func(d *distattrv1.DimValue) (string, *yaml.Node) {
			return d.Name, plainNode(d.Value)
		})
	case "shapes":
		return mappingOf(spec.Shapes, yaml.FlowStyle, func(s *distattrv1.InputShape) (string, *yaml.Node) {
			return s.Name, listOf(s.Shape, plainNode)
		})
	case "bandwidth":
		return mappingOf(spec.Bandwidth, yaml.FlowStyle, func(b *distattrv1.Bandwidth) (string, *yaml.Node) {
			return b.Axis, textNode(b.Rate)
		})
	case "tensors":
		return mappingOf(spec.Tensors, 0, func(t *distattrv1.DeclaredTensor) (string, *yaml.Node) {
			return t.Name, textNode(t.Type)
		})
	case "rules":
		return mappingOf(spec.Rules, 0, func(r *distattrv1.OpRule) (string, *yaml.Node) {
			return r.OpType, textNode(r.Rule)
		})
	case "sources":
		return mappingOf(spec.Sources, 0, func(s *distattrv1.Source) (string, *yaml.Node) {
			return s.Match, sourceNode(s)
		})
	case "overrides":
		return mappingOf(spec.Overrides, 0, func(e *distattrv1.Edit) (string, *yaml.Node) {
			return e.Tensor, shardingNode(e.TensorAttr.GetSharding())
		})
	case "shard":
		return mappingOf(spec.Shard, 0, func(p *distattrv1.ShardPattern) (string, *yaml.Node) {
			return p.Match, shardingNode(p.Sharding)
		})
	}
	return nil
}

func sourceNode(s *distattrv1.Source) *yaml.Node {
	rest := proto.CloneOf(s)
	rest.Match = ""
	switch {
	case proto.Equal(rest, &distattrv1.Source{Ignore: true}):
		return textNode("ignore")
	case s.Rename != "" && s.Rename != "ignore" && proto.Equal(rest, &distattrv1.Source{Rename: s.Rename}):
		return textNode(s.Rename)
	}
	return messageNode(rest.ProtoReflect())
}

// shardingNode writes [dp, _] as a list, which needs no quotes.
func shardingNode(text string) *yaml.Node {
	inner, opens := strings.CutPrefix(text, "[")
	inner, closes := strings.CutSuffix(inner, "]")
	var dims []string
	if inner != "" {
		dims = strings.Split(inner, ", ")
	}
	if opens && closes && !slices.ContainsFunc(dims, func(dim string) bool { return !isPlain(dim, yaml.FlowStyle) }) {
		return listOf(dims, textNode)
	}
	return textNode(text)
}

// setFields returns a message's fields that have values, in the order of their declaration.
func setFields(m protoreflect.Message) (set []protoreflect.FieldDescriptor) {
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		if m.Has(fields.Get(i)) {
			set = append(set, fields.Get(i))
		}
	}
	return set
}

func messageNode(m protoreflect.Message) *yaml.Node {
	return mappingOf(setFields(m), yaml.FlowStyle, func(field protoreflect.FieldDescriptor) (string, *yaml.Node) {
		return string(field.Name()), fieldNode(field, m.Get(field))
	})
}

// fieldNode writes a field that is no map. The only map under a Spec is lines.
func fieldNode(field protoreflect.FieldDescriptor, value protoreflect.Value) *yaml.Node {
	if !field.IsList() {
		return valueNode(value)
	}
	items := make([]protoreflect.Value, value.List().Len())
	for i := range items {
		items[i] = value.List().Get(i)
	}
	return listOf(items, valueNode)
}

func valueNode(value protoreflect.Value) *yaml.Node {
	switch v := value.Interface().(type) {
	case protoreflect.Message:
		return messageNode(v)
	case string:
		return textNode(v)
	case []byte:
		return textNode(base64.StdEncoding.EncodeToString(v))
	}
	return plainNode(value.Interface())
}

func plainNode[T any](value T) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint(value)}
}

// textNode leaves it to addQuotes whether the text needs them.
func textNode(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
}

func listOf[T any](items []T, node func(T) *yaml.Node) *yaml.Node {
	list := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
	for _, item := range items {
		list.Content = append(list.Content, node(item))
	}
	return list
}

func mappingOf[T any](items []T, style yaml.Style, entry func(T) (string, *yaml.Node)) *yaml.Node {
	mapping := &yaml.Node{Kind: yaml.MappingNode, Style: style}
	for _, item := range items {
		key, value := entry(item)
		mapping.Content = append(mapping.Content, textNode(key), value)
	}
	return mapping
}

// dumpKey writes a key and its value: on one line, or if that is too long with a line for each item.
func dumpKey(key string, value *yaml.Node) string {
	root := &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{textNode(key), value}}
	addQuotes(root, 0)
	text := dump(root)
	if len(text) <= maxLine+1 || value.Style != yaml.FlowStyle {
		return text
	}
	value.Style = 0
	return dump(root)
}

// addQuotes gives double quotes to all text under n that needs quotes. within is FlowStyle inside brackets or braces.
func addQuotes(n *yaml.Node, within yaml.Style) {
	if n.Tag == "!!str" && !isPlain(n.Value, within) {
		n.Style = yaml.DoubleQuotedStyle
	}
	for _, child := range n.Content {
		addQuotes(child, within|n.Style&yaml.FlowStyle)
	}
}

// isPlain reports whether text can go without quotes in a list or mapping of some style.
func isPlain(text string, style yaml.Style) bool {
	if checkQuotes(text) != nil || checkSpaces(text) != nil || text == "<<" {
		return false
	}
	// Some patterns could go without, but they read better alike, and stay valid if they are edited.
	if strings.ContainsAny(text, "*{") {
		return false
	}
	dumped := dump(&yaml.Node{Kind: yaml.SequenceNode, Style: style, Content: []*yaml.Node{textNode(text)}})
	return dumped == "["+text+"]\n" || dumped == "- "+text+"\n"
}

func dump(n *yaml.Node) string {
	data, err := yaml.Dump(n, yaml.WithV3Defaults(), yaml.WithIndent(2), yaml.WithLineWidth(-1))
	if err != nil {
		panic(err) // the nodes are well formed, and memory takes any write
	}
	return string(data)
}
