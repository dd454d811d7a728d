package cli

import (
	"cmp"
	"errors"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/agent"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newDoctorCommand) }

func newDoctorCommand() *cobra.Command {
	var driver, socketDir string
	var requireGPU bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "List the devices that an agent could use, or say why there are none",
		Long: `List the devices that an agent could use, or say why there are none.

Each device is tried: a page is allocated, shared, written and read back.`,
		GroupID: groupDevice,
		Example: `  distattrd doctor
  distattrd doctor --require-gpu --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			d := agent.Diagnose(driver, socketDir)
			err := show(cmd, d, func(w io.Writer) { printDiagnosis(w, d) })
			broken := slices.ContainsFunc(d.Devices, func(d *distattrv1.Diagnosis_Device) bool {
				return d.Problem != ""
			})
			if requireGPU && (broken || len(d.Devices) == 0) {
				return errors.New(cmp.Or(d.CudaProblem, "not every GPU is usable"))
			}
			return err
		},
	}
	nodeFlags(cmd, &driver, &socketDir)
	cmd.Flags().BoolVar(&requireGPU, "require-gpu", false, "fail unless there are GPUs and all of them work")
	return cmd
}

func printDiagnosis(w io.Writer, d *distattrv1.Diagnosis) {
	if d.CudaProblem != "" {
		printf(w, "CUDA: no GPUs: %s", d.CudaProblem)
	} else {
		printf(w, "CUDA: the driver supports %s", d.CudaVersion)
		var rows [][]any
		for _, dev := range d.Devices {
			rows = append(rows, []any{
				dev.Ordinal, dev.Name, units.Bytes(dev.MemoryBytes), dev.Rdma, dev.Uuid, cmp.Or(dev.Problem, "works"),
			})
		}
		printTable(w, []string{">gpu", "name", ">memory", "rdma", "uuid", "state"}, rows)
	}
	printf(w, "Host memory (--device host): %s", cmp.Or(d.HostProblem, "works"))
	printf(w, "Sockets: %s", cmp.Or(d.SocketProblem, d.SocketDir))
}
