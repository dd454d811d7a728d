package cli

import (
	"cmp"
	"errors"
	"os/user"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectproto"
	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newPushCommand) }

func newPushCommand() *cobra.Command {
	var spec specFlags
	var opts client.WriteOptions
	var asStated bool
	cmd := &cobra.Command{
		Use:   "push NAME [MODEL] --spec FILE",
		Short: "Plan a model and store it as the next version",
		Long: `Plan a model on the server, store the plan as the program's next version, and make it active.
Without MODEL, the stored graph is planned again, or if there is none the plan file's own tensors.
A plan that does not fit is not stored, unless forced, and the exit status is 3.`,
		Example: `  distattrd push llama examples/llama/llama-3-8b.onnx.gz --spec examples/llama/plan.yaml
  distattrd push llama --spec tp4.yaml --if-version 1 --inactive -m "try tp=4"`,
		Args: cobra.RangeArgs(1, 2),
	}
	spec.add(cmd)
	ifVersion := ifVersionFlag(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&opts.Message, "message", "m", "", "a `note` for the history")
	flags.BoolVar(&opts.Inactive, "inactive", false, "leave the active version as it is")
	flags.BoolVar(&opts.Force, "force", false, "store the plan even if it does not fit")
	flags.BoolVar(&opts.Replace, "replace", false, "drop the edits made through the API")
	flags.BoolVar(&asStated, "as-stated", false, "check the stated attributes and fill in nothing")
	flags.StringVar(&opts.RequestID, "request-id", "", "an `id` that makes repeating this push harmless")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		if spec.path == "" && len(args) == 1 {
			return usageError("give a MODEL, a plan file with --spec, or both")
		}
		file, err := spec.read()
		if err != nil {
			return err
		}
		prog, err := readModel(cmd, optionalArg(args, 1), file)
		if err != nil {
			return err
		}
		if me, err := user.Current(); err == nil {
			opts.Author = me.Username
		}
		write, expect := c.Push, int64(client.Any)
		if asStated {
			write = c.Put
		}
		if n := ifVersion(); n != nil {
			expect = *n
		}
		done := progress(cmd, "planning and storing")
		res, err := write(cmd.Context(), args[0], expect, prog, file, &opts)
		done()
		if report := refusedReport(err); report != nil {
			return errors.Join(showReport(cmd, report), statusError{exitDoesNotFit, err})
		} else if err != nil {
			return err
		}
		return showReport(cmd, &distattrv1.Report{
			Name:     args[0],
			Version:  res.Version,
			Summary:  cmp.Or(res.Summary, &plan.Summary{}),
			Warnings: res.Warnings,
		})
	})
	return cmd
}

// refusedReport returns the plan that the server would not store because it
// does not fit, or nil.
func refusedReport(err error) *distattrv1.Report {
	if e, ok := errors.AsType[*connect.Error](err); ok {
		for _, detail := range e.Details() {
			msg, _ := connectproto.UnmarshalErrorDetail(detail)
			if report, ok := msg.(*distattrv1.Report); ok {
				return report
			}
		}
	}
	return nil
}
