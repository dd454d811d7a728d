// Package cli holds the commands of distattrd, one to a file.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/distattr/distattrd/internal/escape"
)

// The exit statuses.
const (
	exitFailed     = 1
	exitUsage      = 2
	exitDoesNotFit = 3
)

// The groups of the help page.
const (
	groupOffline = "offline"
	groupServer  = "server"
	groupDevice  = "device"
)

// version is set by the linker.
var version string

// commands holds a constructor for each command. Each file adds its own with register.
var commands []func() *cobra.Command

func register(constructors ...func() *cobra.Command) { commands = append(commands, constructors...) }

// A statusError ends the process with a status other than exitFailed.
type statusError struct {
	status int
	error
}

func (e statusError) Unwrap() error { return e.error }

// usageError is a mistake in the command line itself.
func usageError(format string, args ...any) error {
	return statusError{exitUsage, fmt.Errorf(format, args...)}
}

// Main runs the process's command line, and returns its exit status. The first
// interrupt cancels the command, and a second kills the process.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)
	return Run(ctx, os.Args[1:], os.Stdout, os.Stderr)
}

// Run runs one command line, and returns its exit status.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := newRoot()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	// Whatever fails before a command's own code starts is wrong usage.
	started := false
	for _, cmd := range root.Commands() {
		if run := cmd.RunE; run != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				started = true
				return run(cmd, args)
			}
		}
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	status := statusError{status: exitFailed}
	if !errors.As(err, &status) && !started {
		status.status = exitUsage
	}
	lines := strings.Split(strings.TrimSpace(err.Error()), "\n")
	for i, line := range lines {
		lines[i] = escape.Text(strings.ReplaceAll(line, "\t", "  "))
	}
	fmt.Fprintln(stderr, "distattrd:", strings.Join(lines, "\n  "))
	if status.status == exitUsage {
		fmt.Fprintf(stderr, "See %s --help.\n", cmd.CommandPath())
	}
	return status.status
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "distattrd",
		Short: "Find the fastest way to spread a model over GPUs, and store and serve that plan",
		Example: `  distattrd search config.json --spec job.yaml --devices 64 --output plan.yaml
  distattrd plan model.onnx --spec plan.yaml --rank 0
  distattrd serve &
  distattrd push llama model.onnx --spec plan.yaml`,
		Version:           buildVersion(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: flagsFromEnvironment,
	}
	root.PersistentFlags().Bool("json", false, "print protobuf JSON")
	root.AddGroup(
		&cobra.Group{ID: groupOffline, Title: "Planning:"},
		&cobra.Group{ID: groupServer, Title: "With a server:"},
		&cobra.Group{ID: groupDevice, Title: "On a node:"},
	)
	for _, constructor := range commands {
		root.AddCommand(constructor())
	}
	return root
}

// flagsFromEnvironment gives --some-flag, unless it is set, the value of DISTATTR_SOME_FLAG.
func flagsFromEnvironment(cmd *cobra.Command, _ []string) (err error) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		name := "DISTATTR_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := os.Getenv(name); value != "" && !f.Changed && cmd.Flags().Set(f.Name, value) != nil {
			err = usageError("%s is no valid value for --%s", name, f.Name)
		}
	})
	return err
}

func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
