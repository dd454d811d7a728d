package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/saved"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newMergeCommand) }

func newMergeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "merge SAVE FILE",
		Short: "Make a save an ordinary safetensors checkpoint",
		Long: `Make a save an ordinary safetensors checkpoint.

SAVE is a folder that the save command made. FILE gets each tensor whole, under
the plan's name for it. This needs no server.`,
		Example: `  distattrd merge /saves/step-1000 model.safetensors --weights-only`,
		Args:    cobra.ExactArgs(2),
		GroupID: groupDevice,
	}
	weightsOnly := cmd.Flags().Bool("weights-only", false,
		"keep only parameters and buffers, without optimiser state, caches and constants")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		save, err := saved.Open(args[0])
		if err != nil {
			return err
		}
		defer save.Close()
		tensors, err := save.Merge(cmd.Context(), args[1], func(t *distattrv1.TensorInfo) bool {
			return !*weightsOnly || t.Role == string(program.Parameter) || t.Role == string(program.Buffer)
		})
		if err != nil {
			return err
		}
		res := &distattrv1.Merged{File: args[1], Tensors: int32(len(tensors))}
		for _, t := range tensors {
			res.Bytes += t.Size
		}
		return show(cmd, res, func(w io.Writer) {
			printf(w, "Wrote %d tensors (%s) to %s", res.Tensors, units.Bytes(res.Bytes), res.File)
		})
	}
	return cmd
}
