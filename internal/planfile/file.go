// Package planfile reads a plan file's text into the API's Spec message, and
// checks a Spec into a File of plain values, which is what passes take.
package planfile

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

const (
	defaultBucket = 25 << 20
	maxImbalance  = 1 << 20
)

// A File is a plan file with its values parsed and checked, as far as that can
// be done without the program. Lists keep the order of their entries, which
// [File.At] takes.
type File struct {
	// Mesh is the file's own if NamesMesh, and otherwise the program's.
	Mesh      mesh.Mesh
	NamesMesh bool
	// Memory is a device's bytes, or 0 if unknown, and Reserve those of them that the plan must leave free.
	Memory, Reserve int64
	// Bucket caps the bytes of collectives that are fused into one call.
	Bucket int64
	// Strict turns findings into an error.
	Strict bool
	// ReuseInputs lets an element-wise op write over an input.
	ReuseInputs bool
	// Imbalance is how many times its even share of routed tokens the busiest rank is taken to get. It is at least 1.
	Imbalance float64

	Dims    map[string]int64
	Shapes  []Shape
	Rules   []Rule
	Tensors []*program.Var
	Shard   []Pattern
	Edits   []Edit
	// FSDP names the axes over which a weight is gathered for each use.
	FSDP []string
	// Microbatches is how many a step has: at least 1.
	Microbatches int
	// Recompute holds patterns of modules, and Frozen of parameters.
	Recompute, Frozen []string
	Precision         Precision
	Model             Model
	// Pipeline and Optimizer are nil if the file has none.
	Pipeline  *Pipeline
	Optimizer *Optimizer
	// GlobalBatch is the sequences of a step, or 0 if the file does not say.
	GlobalBatch int64
	// Cluster is nil if the file has none. Framework is a default unless NamesFramework.
	Cluster        *cost.Cluster
	Framework      cost.Framework
	NamesFramework bool
	Prices         cost.Model
	// Warnings are about what was read, but is unlikely to be what was meant.
	Warnings []string

	spec *distattrv1.Spec
}

// A Shape is the shape of one input.
type Shape struct {
	Name  string
	Sizes []int64
}

// A Rule is the text of a sharding rule for an op type.
type Rule struct{ OpType, Text string }

// A Pattern gives the text of a sharding to the tensors whose names match.
type Pattern struct{ Match, Sharding string }

// Whole is the entry to give [File.At] for a key as a whole.
const Whole = -1

// At wraps an error with the line of a key, or of one of its entries. It returns nil for nil.
func (f *File) At(key string, entry int, err error) error { return at(f.spec, key, entry, err) }

func at(spec *distattrv1.Spec, key string, entry int, err error) error {
	if err == nil {
		return nil
	}
	line, where := spec.Lines[key], key
	if entry != Whole {
		line = spec.Lines[key+"/"+strconv.Itoa(entry)]
		if line == 0 {
			where = fmt.Sprintf("%s[%d]", key, entry)
		}
	}
	if line > 0 {
		return fmt.Errorf("plan file line %d: %s: %w", line, where, err)
	}
	return fmt.Errorf("plan file: %s: %w", where, err)
}

// Check reads a spec, which must not be changed afterwards. fallback is the mesh to use if it names none.
func Check(work *budget.Meter, spec *distattrv1.Spec, fallback mesh.Mesh) (*File, error) {
	f := &File{
		Mesh:        fallback,
		NamesMesh:   spec.Mesh != "",
		Bucket:      defaultBucket,
		Strict:      spec.Strict,
		ReuseInputs: spec.ReuseInputs == nil || *spec.ReuseInputs,
		Dims:        map[string]int64{},
		FSDP:        spec.Fsdp,
		Recompute:   spec.Recompute,
		Frozen:      spec.Frozen,
		spec:        spec,
	}
	f.copyLists()
	readPipeline := func() error { return f.readPipeline(work) }
	readTensors := func() error { return f.readTensors(work) }
	for _, read := range []func() error{
		f.readMesh, f.readSizes, f.readDims, readPipeline, f.readMicrobatches, f.readGlobalBatch, readTensors,
		f.checkFSDP, f.readOptimizer, f.readModel, f.readCluster, f.readFramework, f.readBandwidth,
		f.readImbalance, f.readPrecision,
	} {
		if err := read(); err != nil {
			return nil, err
		}
	}
	return f, nil
}

// copyLists takes the entries that only a pass can check, since it has the program.
func (f *File) copyLists() {
	for _, s := range f.spec.Shapes {
		f.Shapes = append(f.Shapes, Shape{s.GetName(), s.GetShape()})
	}
	for _, r := range f.spec.Rules {
		f.Rules = append(f.Rules, Rule{r.GetOpType(), r.GetRule()})
	}
	for _, p := range f.spec.Shard {
		f.Shard = append(f.Shard, Pattern{p.GetMatch(), p.GetSharding()})
	}
	for _, e := range f.spec.Overrides {
		f.Edits = append(f.Edits, NewEdit(e))
	}
}

func (f *File) readMesh() (err error) {
	if f.NamesMesh {
		f.Mesh, err = mesh.Parse(f.spec.Mesh)
		if err != nil {
			return f.At("mesh", Whole, err)
		}
	}
	if f.Mesh.IsZero() {
		return errors.New("plan file: mesh is missing; add a line such as mesh: dp=2,tp=8")
	}
	if strings.Trim(f.spec.ProcessIds, " \t\r\n[]") != "" {
		f.Mesh, err = f.Mesh.WithIDs(f.spec.ProcessIds)
	}
	return f.At("process_ids", Whole, err)
}

func (f *File) readSizes() error {
	for _, size := range []struct {
		key, text string
		into      *int64
	}{
		{"memory", f.spec.Memory, &f.Memory},
		{"reserve", f.spec.Reserve, &f.Reserve},
		{"bucket", f.spec.Bucket, &f.Bucket},
	} {
		if size.text == "" {
			continue
		}
		bytes, err := units.ParseBytes(size.text)
		if err != nil {
			return f.At(size.key, Whole, err)
		}
		*size.into = bytes
	}
	if f.spec.Memory != "" && f.Memory == 0 {
		err := errors.New("a device needs more than 0 bytes; leave the key out if its size is unknown")
		return f.At("memory", Whole, err)
	}
	return nil
}

func (f *File) readImbalance() error {
	f.Imbalance = 1
	if f.spec.Imbalance == nil {
		return nil
	}
	f.Imbalance = *f.spec.Imbalance
	if f.Imbalance >= 1 && f.Imbalance <= maxImbalance {
		return nil
	}
	err := fmt.Errorf("it is %v; give a number from 1, which is even routing, to %d", f.Imbalance, maxImbalance)
	return f.At("imbalance", Whole, err)
}

func (f *File) readDims() error {
	for i, d := range f.spec.Dims {
		_, repeated := f.Dims[d.GetName()]
		if repeated || d.GetValue() < 0 || d.GetValue() > distattr.MaxElements {
			return f.At("dims", i, fmt.Errorf("%q needs one value, between 0 and 2^55", d.GetName()))
		}
		f.Dims[d.GetName()] = d.GetValue()
	}
	return nil
}

func (f *File) readTensors(work *budget.Meter) error {
	for i, t := range f.spec.Tensors {
		work.Spend(budget.Program, 2000+500*len(t.GetType()))
		v, err := f.readTensor(t)
		if err != nil {
			return f.At("tensors", i, fmt.Errorf("%q: %w", t.GetName(), err))
		}
		f.Tensors = append(f.Tensors, v)
	}
	return nil
}

// tensorType matches "state bfloat16[batch, 128]", in which the role may be left out.
var tensorType = regexp.MustCompile(`^\s*(?:(parameter|buffer|state)\s+)?([\w.]+)\s*\[(.*)\]\s*$`)

func (f *File) readTensor(t *distattrv1.DeclaredTensor) (*program.Var, error) {
	m := tensorType.FindStringSubmatch(t.GetType())
	if m == nil || t.GetName() == "" {
		return nil, fmt.Errorf("a tensor needs a name and a type such as bfloat16[32,128], not %q", t.GetType())
	}
	role, dtypeName, sizes := m[1], m[2], m[3]
	dtype, err := program.ParseDType(dtypeName)
	if err != nil {
		return nil, err
	}
	v := &program.Var{Name: t.Name, DType: dtype, Role: program.Role(role)}
	if strings.TrimSpace(sizes) == "" {
		return v, nil
	}
	for size := range strings.SplitSeq(sizes, ",") {
		n, ok := dimexpr.Eval(strings.TrimSpace(size), f.Dims)
		if !ok {
			return nil, fmt.Errorf("size %q is neither a number from 0 to 2^55 nor made of names under dims", size)
		}
		v.Shape = append(v.Shape, n)
	}
	_, err = distattr.Elements(v.Shape)
	return v, err
}

// checkAxes refuses a list that is not of distinct axes which can cut a tensor.
func (f *File) checkAxes(names []string) error {
	var axes []int
	for _, name := range names {
		axis, err := f.Mesh.Index(name)
		if err != nil {
			return err
		}
		if f.Pipeline != nil && axis == f.Pipeline.Axis || slices.Contains(axes, axis) {
			return fmt.Errorf("axis %q is named twice, or is the pipeline's", name)
		}
		axes = append(axes, axis)
	}
	return nil
}

func (f *File) checkFSDP() error { return f.At("fsdp", Whole, f.checkAxes(f.FSDP)) }

// FSDPOn returns a bit for each axis of m that has the name of an FSDP axis.
func (f *File) FSDPOn(m mesh.Mesh) (axes uint32) {
	for axis := range m.NumAxes() {
		if slices.Contains(f.FSDP, m.Axis(axis).Name) {
			axes |= 1 << axis
		}
	}
	return axes
}

// TypingKey returns a text that is equal for files with the same dims, shapes, rules
// and precision, which are all that a program's types and op rules depend on.
func (f *File) TypingKey() string {
	var key strings.Builder
	key.WriteString(string(f.Precision.Compute))
	for _, name := range slices.Sorted(maps.Keys(f.Dims)) {
		fmt.Fprintf(&key, "d%q%d", name, f.Dims[name])
	}
	for _, s := range f.Shapes {
		fmt.Fprintf(&key, "s%q%d", s.Name, s.Sizes)
	}
	for _, r := range f.Rules {
		fmt.Fprintf(&key, "r%q%q", r.OpType, r.Text)
	}
	return key.String()
}

// SourceRules parses the entries of sources.
func (f *File) SourceRules(work *budget.Meter) (sources.Rules, error) {
	return SourceRules(work, f.spec)
}

// SourceRules is [File.SourceRules] for the spec of a finished plan.
func SourceRules(work *budget.Meter, spec *distattrv1.Spec) (sources.Rules, error) {
	var rules sources.Rules
	for i, s := range spec.Sources {
		r, err := sources.ParseRule(work, s)
		if err != nil {
			return nil, at(spec, "sources", i, err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

// Imbalanced returns what the busiest rank has of routed tokens, given its bytes if they were spread evenly.
func (f *File) Imbalanced(bytes int64) int64 {
	if f.Imbalance == 1 {
		return bytes
	}
	return int64(min(float64(bytes)*f.Imbalance, 1<<60))
}
