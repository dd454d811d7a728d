package cli

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// specFlags are the flags that give a plan file, and change it.
type specFlags struct {
	path, mesh string
	strict     bool
}

func (f *specFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.path, "spec", "", "the plan `file`, in YAML or JSON")
	cmd.Flags().StringVar(&f.mesh, "mesh", "", "a `mesh` such as dp=2,tp=8, in place of the plan file's")
	cmd.Flags().BoolVar(&f.strict, "strict", false, "fail on what the strict check finds")
	_ = cmd.MarkFlagFilename("spec", "yaml", "yml", "json") // fails only for a flag that does not exist
}

// read returns the plan file, which is empty if there is no --spec.
func (f *specFlags) read() (*plan.Spec, error) {
	spec := &plan.Spec{}
	if f.path != "" {
		var err error
		spec, err = plan.ReadSpec(f.path)
		if err != nil {
			return nil, err
		}
	}
	if f.mesh != "" {
		spec.Mesh = f.mesh
		delete(spec.Lines, "mesh")
	}
	spec.Strict = spec.Strict || f.strict
	return spec, nil
}

// readModel reads the program at path, which for a config depends on the plan file. An empty path gives nil.
func readModel(cmd *cobra.Command, path string, spec *plan.Spec) (*program.Program, error) {
	if path == "" {
		return nil, nil
	}
	defer progress(cmd, "reading "+path)()
	return format.ReadFileFor(path, spec)
}

// prepare reads a plan file and a model, of which there must be at least one.
func (f *specFlags) prepare(cmd *cobra.Command, model string) (*plan.Graph, *plan.Spec, error) {
	if f.path == "" && model == "" {
		return nil, nil, usageError("give a MODEL, a plan file with --spec, or both")
	}
	spec, err := f.read()
	if err != nil {
		return nil, nil, err
	}
	prog, err := readModel(cmd, model, spec)
	if err != nil {
		return nil, nil, err
	}
	g, err := plan.Prepare(prog)
	return g, spec, err
}

// plan plans a model offline.
func (f *specFlags) plan(cmd *cobra.Command, model string) (*plan.Plan, error) {
	g, spec, err := f.prepare(cmd, model)
	if err != nil {
		return nil, err
	}
	defer progress(cmd, "planning")()
	return g.Plan(cmd.Context(), spec)
}

// optionalArg returns argument i, or "".
func optionalArg(args []string, i int) string {
	if i < len(args) {
		return args[i]
	}
	return ""
}

// parseShape reads "10,8", "10x8" or "[10, 8]". Empty text is a scalar.
func parseShape(text string) ([]int64, error) {
	body := strings.TrimSuffix(strings.Trim(text, "[]() "), ",")
	if body == "" {
		return nil, nil
	}
	var shape []int64
	for size := range strings.SplitSeq(strings.ReplaceAll(body, "x", ","), ",") {
		n, err := strconv.ParseInt(strings.TrimSpace(size), 10, 64)
		if err != nil {
			return nil, fmt.Errorf("--shape %q: %q is not a size that fits 64 bits; write sizes as in 10,8", text, size)
		}
		shape = append(shape, n)
	}
	return shape, nil
}

func parseMesh(axes, processIDs string) (mesh.Mesh, error) {
	m, err := mesh.Parse(axes)
	if err != nil || processIDs == "" {
		return m, err
	}
	ids, err := mesh.ParseIDs(processIDs)
	if err != nil {
		return m, err
	}
	return mesh.New(m.Axes(), ids)
}

func require(cmd *cobra.Command, flags ...string) {
	for _, name := range flags {
		_ = cmd.MarkFlagRequired(name) // fails only for a flag that does not exist
	}
}
