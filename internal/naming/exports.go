package naming

import (
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// A plan that is found for training a config's model is then given to parallelize, which plans PyTorch's export
// of that model. The export numbers its activations otherwise, so such a plan must name them by their modules.

// hasPrivateName reports whether a variable's own name would mean nothing, or another tensor, in an export.
func hasPrivateName(g *flat.Graph, v int32) bool {
	source := g.Vars[v]
	return standsForExport(g) && source.Role == program.Activation && source.Name != "embedding"
}

// isPrivateModule reports whether an export lacks a module. Only a config's graph sets the core of attention apart.
func isPrivateModule(g *flat.Graph, path string) bool {
	return standsForExport(g) && strings.HasSuffix(path, ".core")
}

func standsForExport(g *flat.Graph) bool {
	return g.Program.Build != nil && g.Program.Build.Task == planfile.TaskTrain
}

// Private marks the variables for which Patterns writes nothing, since they have such a name and
// are no module's input or output. It is nil for a graph that stands for no export.
func Private(work *budget.Meter, g *flat.Graph) map[int32]bool {
	if !standsForExport(g) {
		return nil
	}
	ports, private := newModuleIndex(work, g).ports, map[int32]bool{}
	for i := range g.Vars {
		if v := int32(i); hasPrivateName(g, v) && len(ports[v]) == 0 {
			private[v] = true
		}
	}
	return private
}
