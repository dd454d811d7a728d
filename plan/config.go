package plan

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

const defaultBucket = 25 << 20

// A config is a plan file with its values parsed and checked.
type config struct {
	*Spec
	mesh                    mesh.Mesh
	memory, reserve, bucket int64
	dims                    map[string]int64
	declared                []*program.Var
	rates                   []float64 // bytes per second on each axis; nil if none is given
	stageAxis               int       // -1 without a pipeline
}

// at wraps an error with the place of a key, or of one of its entries.
func at(spec *Spec, key string, entry int, err error) error {
	if err == nil {
		return nil
	}
	line, where := spec.Lines[key], key
	if entry >= 0 {
		if line = spec.Lines[key+"/"+strconv.Itoa(entry)]; line == 0 {
			where = fmt.Sprintf("%s[%d]", key, entry)
		}
	}
	if line > 0 {
		return fmt.Errorf("plan file line %d: %s: %w", line, where, err)
	}
	return fmt.Errorf("plan file: %s: %w", where, err)
}

// newConfig checks spec. fallback is the mesh to use if it names none.
func newConfig(work *budget.Meter, spec *Spec, fallback mesh.Mesh) (*config, error) {
	c := &config{Spec: spec, bucket: defaultBucket, dims: map[string]int64{}, stageAxis: -1}
	if err := c.readMesh(fallback); err != nil {
		return nil, err
	}
	for _, size := range []struct {
		key, text string
		into      *int64
	}{{"memory", spec.Memory, &c.memory}, {"reserve", spec.Reserve, &c.reserve}, {"bucket", spec.Bucket, &c.bucket}} {
		if size.text == "" {
			continue
		}
		var err error
		if *size.into, err = units.ParseBytes(size.text); err != nil {
			return nil, at(spec, size.key, -1, err)
		}
	}
	if spec.Memory != "" && c.memory == 0 {
		return nil, at(spec, "memory", -1, errors.New("a device needs more than 0 bytes; leave the key out if its size is unknown"))
	}
	for i, d := range spec.Dims {
		if _, repeated := c.dims[d.GetName()]; repeated || d.GetValue() < 0 || d.GetValue() > distattr.MaxElements {
			return nil, at(spec, "dims", i, fmt.Errorf("%q needs one value, between 0 and 2^55", d.GetName()))
		}
		c.dims[d.GetName()] = d.GetValue()
	}
	for i, t := range spec.Tensors {
		work.Spend(budget.Program, 2000+500*len(t.GetType()))
		v, err := c.declare(t)
		if err != nil {
			return nil, at(spec, "tensors", i, fmt.Errorf("%q: %w", t.GetName(), err))
		}
		c.declared = append(c.declared, v)
	}
	for _, read := range []func() error{c.readPipeline, c.readFSDP, c.readOptimizer, c.readBandwidth} {
		if err := read(); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (c *config) readMesh(fallback mesh.Mesh) (err error) {
	c.mesh = fallback
	if c.Mesh != "" {
		if c.mesh, err = mesh.Parse(c.Mesh); err != nil {
			return at(c.Spec, "mesh", -1, err)
		}
	}
	if c.mesh.IsZero() {
		return errors.New("plan file: mesh is missing; add a line such as mesh: dp=2,tp=8")
	}
	if strings.Trim(c.ProcessIds, " \t\r\n[]") != "" {
		c.mesh, err = c.mesh.WithIDs(c.ProcessIds)
	}
	return at(c.Spec, "process_ids", -1, err)
}

var tensorType = regexp.MustCompile(`^\s*(?:(parameter|buffer|state)\s+)?([\w.]+)\s*\[(.*)\]\s*$`)

func (c *config) declare(t *DeclaredTensor) (*program.Var, error) {
	m := tensorType.FindStringSubmatch(t.GetType())
	if m == nil || t.GetName() == "" {
		return nil, fmt.Errorf("a tensor needs a name and a type such as bfloat16[32,128], not %q", t.GetType())
	}
	dtype, err := program.ParseDType(m[2])
	if err != nil {
		return nil, err
	}
	v := &program.Var{Name: t.Name, DType: dtype, Role: program.Role(m[1])}
	for size := range strings.SplitSeq(m[3], ",") {
		if strings.TrimSpace(m[3]) == "" {
			break
		}
		n, ok := dimexpr.Eval(strings.TrimSpace(size), c.dims)
		if !ok {
			return nil, fmt.Errorf("size %q is neither a number from 0 to 2^55 nor made of names under dims", size)
		}
		v.Shape = append(v.Shape, n)
	}
	_, err = distattr.Elements(v.Shape)
	return v, err
}

func (c *config) readPipeline() (err error) {
	p := c.Pipeline
	if p == nil {
		return nil
	}
	if c.stageAxis, err = c.mesh.Index(p.Axis); err != nil {
		return at(c.Spec, "pipeline", -1, err)
	}
	if n := c.stages(); len(p.SplitBefore) > 0 && len(p.SplitBefore) != n-1 {
		err = fmt.Errorf("split_before has %d patterns, but %d stages need %d", len(p.SplitBefore), n, n-1)
	}
	if p.Microbatches < 0 {
		err = fmt.Errorf("microbatches is %d; it must be at least 1", p.Microbatches)
	}
	return at(c.Spec, "pipeline", -1, err)
}

func (c *config) stages() int {
	if c.stageAxis < 0 {
		return 1
	}
	return c.mesh.Axis(c.stageAxis).Size
}

// axes resolves a list of distinct axes that can cut a tensor.
func (c *config) axes(names []string) ([]int, error) {
	var axes []int
	for _, name := range names {
		axis, err := c.mesh.Index(name)
		if err != nil {
			return nil, err
		}
		if axis == c.stageAxis || slices.Contains(axes, axis) {
			return nil, fmt.Errorf("axis %q is named twice, or is the pipeline's", name)
		}
		axes = append(axes, axis)
	}
	return axes, nil
}

func (c *config) readFSDP() error {
	_, err := c.axes(c.Fsdp)
	return at(c.Spec, "fsdp", -1, err)
}

// fsdpOn returns a bit for each axis of m that has the name of an fsdp axis.
func (c *config) fsdpOn(m mesh.Mesh) (axes uint32) {
	for axis := range m.NumAxes() {
		if slices.Contains(c.Fsdp, m.Axis(axis).Name) {
			axes |= 1 << axis
		}
	}
	return axes
}

// ratesOn returns the rates of m's axes, which are found by name, or nil if none is given.
func (c *config) ratesOn(m mesh.Mesh) []float64 {
	if c.rates == nil {
		return nil
	}
	rates := slices.Repeat([]float64{slices.Min(c.rates)}, max(m.NumAxes(), len(c.rates)))
	for axis := range m.NumAxes() {
		if own, err := c.mesh.Index(m.Axis(axis).Name); err == nil {
			rates[axis] = c.rates[own]
		}
	}
	return rates
}

// optimizerMoments names the float32 tensors that each optimiser keeps per parameter.
var optimizerMoments = map[string][]string{
	"adam": {"exp_avg", "exp_avg_sq"}, "adamw": {"exp_avg", "exp_avg_sq"}, "sgd": {"momentum"},
}

func (c *config) readOptimizer() (err error) {
	if c.Optimizer == nil {
		return nil
	}
	if _, err = c.axes(c.Optimizer.Shard); optimizerMoments[strings.ToLower(c.Optimizer.Kind)] == nil {
		err = fmt.Errorf("no kind %q; use adam, adamw or sgd (with momentum)", c.Optimizer.Kind)
	}
	return at(c.Spec, "optimizer", -1, err)
}

func (c *config) readBandwidth() error {
	if len(c.Bandwidth) == 0 {
		return nil
	}
	c.rates = make([]float64, c.mesh.NumAxes())
	var slowest float64
	for i, b := range c.Bandwidth {
		axis, err := c.mesh.Index(b.GetAxis())
		if err == nil {
			c.rates[axis], err = units.ParseRate(b.GetRate())
		}
		if err != nil {
			return at(c.Spec, "bandwidth", i, err)
		}
		if i == 0 || c.rates[axis] < slowest {
			slowest = c.rates[axis]
		}
	}
	for axis, rate := range c.rates {
		if rate == 0 {
			c.rates[axis] = slowest
		}
	}
	return nil
}
