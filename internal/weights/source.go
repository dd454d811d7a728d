package weights

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// SourcesKey marks, in a file's metadata, a checkpoint that was written from a
// plan's memory. Its value is the protobuf JSON of a Spec that holds only that
// plan's sources, which the tensors have been through already.
const SourcesKey = "distattr.sources"

// readSavedSources sets c.saved. All the files must agree on it.
func (c *Checkpoint) readSavedSources() error {
	paths := slices.Sorted(maps.Keys(c.files))
	for i, path := range paths {
		f := c.files[path]
		metadata, err := safetensors.ReadMetadata(io.NewSectionReader(f, 0, f.opened.Size()))
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		var saved *plan.Spec
		if text, ok := metadata[SourcesKey]; ok {
			saved = &plan.Spec{}
			if err := protojson.Unmarshal([]byte(text), saved); err != nil {
				return fmt.Errorf("%s: its metadata %q is malformed: %w", path, SourcesKey, err)
			}
		}
		if i > 0 && !proto.Equal(saved, c.saved) {
			return fmt.Errorf("%s and %s were not written from one plan: their metadata %q differs",
				paths[0], path, SourcesKey)
		}
		c.saved = saved
	}
	return nil
}

// asPlan returns the checkpoint as a plan from which p can be filled.
func (c *Checkpoint) asPlan(ctx context.Context, p *plan.Plan, scaled map[string]*quant.Values) (*plan.Plan, error) {
	// Give the checkpoint a process id that the plan does not use. Otherwise the plan's rank with
	// that id would be listed as a sender too.
	ranks, spare := p.Ranks(), 0
	for spare < len(ranks) && ranks[spare] == spare {
		spare++
	}
	spec := &plan.Spec{Mesh: "file=1", ProcessIds: strconv.Itoa(spare)}
	prog := c.quantised.Program()
	if err := c.addSingleScales(prog); err != nil {
		return nil, err
	}
	addScaled(prog, scaled)
	if c.saved != nil {
		c.restoreAliases(prog, p)
		var err error
		spec.Sources, err = reachedSources(ctx, c.saved.Sources, prog)
		if err != nil {
			return nil, fmt.Errorf("the checkpoint's metadata %q: %w", SourcesKey, err)
		}
	}
	graph, err := plan.Prepare(prog)
	if err != nil {
		return nil, err
	}
	return graph.AsStated(ctx, spec)
}

// restoreAliases gives a saved tensor the other names that p has for it. A file
// keeps one name, and the entry that made the tensor may have matched another.
func (c *Checkpoint) restoreAliases(prog *program.Program, p *plan.Plan) {
	aliases := map[string][]string{}
	for _, t := range p.Tensors() {
		for _, alias := range t.Aliases {
			if _, taken := c.tensors[alias]; !taken {
				aliases[t.Name] = append(aliases[t.Name], alias)
			}
		}
	}
	for _, v := range prog.Vars {
		v.Aliases = aliases[v.Name]
	}
}

// namesOf returns the names, dtypes and entries of the tensors that p loads by name.
func namesOf(p *plan.Plan) (*sources.Model, error) {
	rules, err := parseRules(p.Spec().Sources)
	if err != nil {
		return nil, err
	}
	var tensors []sources.Tensor
	for _, t := range p.Tensors() {
		if slices.Contains([]program.Role{program.Parameter, program.Buffer, program.State}, program.Role(t.Role)) {
			tensors = append(tensors, sources.Tensor{
				Names: append([]string{t.Name}, t.Aliases...),
				DType: program.DType(t.Dtype),
			})
		}
	}
	return sources.NewModel(nil, tensors, rules)
}

func parseRules(entries []*plan.Source) (rules sources.Rules, err error) {
	for _, entry := range entries {
		rule, err := sources.ParseRule(nil, entry)
		if err != nil {
			return nil, err
		}
		rules = append(rules, rule)
	}
	return rules, nil
}

// reachedSources drops the entries for tensors that were not saved, which planning would refuse.
func reachedSources(ctx context.Context, entries []*plan.Source, prog *program.Program) ([]*plan.Source, error) {
	rules, err := parseRules(entries)
	if err != nil {
		return nil, err
	}
	var names [][]string
	for _, v := range prog.Vars {
		names = append(names, append([]string{v.Name}, v.Aliases...))
	}
	reached, err := rules.Reached(ctx, names)
	if err != nil {
		return nil, err
	}
	var kept []*plan.Source
	for i, entry := range entries {
		if reached[i] {
			kept = append(kept, entry)
		}
	}
	return kept, nil
}

// lists returns what a rank of p reads. A saved copy of a plan's memory also
// supplies what only workers write, such as a tensor that both plans ignore.
func (c *Checkpoint) lists(ctx context.Context, p, source *plan.Plan, rank int) ([]*plan.TensorTransfers, error) {
	if c.saved == nil {
		return p.LoadFrom(ctx, source, rank)
	}
	lists, rest, err := p.CarryFrom(ctx, source, rank)
	for _, name := range slices.Sorted(maps.Keys(rest)) {
		if rest[name] != nil {
			return nil, rest[name]
		}
	}
	return lists, err
}
