package annotate

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/mesh"
)

// maxStages bounds a pipeline's length.
const maxStages = 1024

// meshIndex returns the index of a stated mesh, where none means the plan file's.
func (a *annotator) meshIndex(m mesh.Mesh) int32 {
	if a.isStageOrWhole(m) {
		return 0
	}
	known := len(a.table.Meshes)
	i := a.table.Mesh(m)
	if len(a.table.Meshes) > known {
		a.OwnMeshes = true
	}
	return max(i, 0)
}

// isStageOrWhole reports whether m has the axes of some of a pipeline's stages.
// The pipeline decides the stages itself, so such a mesh stands for the plan file's.
func (a *annotator) isStageOrWhole(m mesh.Mesh) bool {
	p := a.file.Pipeline
	if p == nil || m.NumAxes() != a.file.Mesh.NumAxes() {
		return false
	}
	axes := m.Axes()
	axes[p.Axis].Size = p.Stages
	return slices.Equal(axes, a.file.Mesh.Axes())
}

func (a *annotator) addStageMeshes() error {
	p := a.file.Pipeline
	switch {
	case p == nil:
		return nil
	case !a.completing:
		return errors.New("stages are assigned by completing the program; it cannot be stored as stated")
	case a.OwnMeshes:
		return errors.New("the program places tensors or ops on meshes of its own, so it cannot be staged again")
	case p.Stages > maxStages:
		return fmt.Errorf("it has %d stages; the limit is %d", p.Stages, maxStages)
	}
	for stage := range p.Stages {
		m, err := a.file.StageMesh(a.work, stage)
		if err != nil {
			return err
		}
		a.StageMeshes = append(a.StageMeshes, a.table.Mesh(m))
	}
	return nil
}
