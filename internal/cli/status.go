package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/mesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newStatusCommand) }

func newStatusCommand() *cobra.Command {
	var version versionFlag
	cmd := &cobra.Command{
		Use:   "status NAME",
		Short: "Show which ranks the agents have ready, and with which weights",
		Example: `  distattrd status llama
  distattrd status llama --wait --timeout 5m`,
		Args: cobra.ExactArgs(1),
	}
	cmd.Flags().Var(&version, "version", "a number, active or latest")
	wait := cmd.Flags().Bool("wait", false, "show progress until every rank is ready")
	timeout := cmd.Flags().Duration("timeout", 0, "with --wait, fail after this long; 0 never does")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		ctx := cmd.Context()
		var expired <-chan time.Time
		if *timeout > 0 {
			expired = time.After(*timeout)
		}
		var last string
		for pause := 100 * time.Millisecond; ; pause = min(2*pause, time.Second) {
			s, err := c.Service().GetStatus(ctx, &distattrv1.GetStatusRequest{Name: args[0], Version: int64(version)})
			if err != nil {
				return err
			}
			if !*wait || s.Ready == s.Ranks {
				return show(cmd, s, func(w io.Writer) { printStatus(w, s) })
			}
			if line := progressText(s); line != last {
				last = line
				if err := show(cmd, s, func(w io.Writer) { printf(w, "%s", line) }); err != nil {
					return err
				}
			}
			select {
			case <-time.After(pause):
			case <-expired:
				return fmt.Errorf("after %v: %s", *timeout, last)
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	})
	return cmd
}

func progressText(s *distattrv1.GetStatusResponse) string {
	text := fmt.Sprintf("%s version %d: %d of %d ranks ready", s.Name, s.Version, s.Ready, s.Ranks)
	if s.Missing != "" {
		text += "; missing " + shorten(s.Missing, 200)
	}
	for _, a := range s.Agents {
		if a.Live && a.Report.GetState() == "failed" {
			return fmt.Sprintf("%s; the agent on %s failed: %s", text, a.Host, shorten(a.Report.Detail, 200))
		}
	}
	return text
}

func printStatus(w io.Writer, s *distattrv1.GetStatusResponse) {
	printf(w, "%s", progressText(s))
	if len(s.Agents) == 0 {
		return
	}
	var rows [][]any
	for _, a := range s.Agents {
		var devices []string
		var bytes int64
		for _, r := range a.Report.GetRanks() {
			bytes += r.Bytes
			if !slices.Contains(devices, r.Device) {
				devices = append(devices, r.Device)
			}
		}
		state := cmp.Or(a.Report.GetState(), "starting")
		if !a.Live {
			state = "gone, was " + state
		}
		rows = append(rows, []any{
			ranksText(a.Ranks),
			shorten(a.Host, 40),
			state,
			numberText(a.Report.GetVersion()),
			shorten(strings.Join(devices, ","), 40),
			units.Bytes(bytes),
			cmp.Or(a.Report.GetWeights().GetId(), "-"),
			timeText(a.Time),
			shorten(a.Report.GetDetail(), detailWidth),
		})
	}
	fmt.Fprintln(w)
	columns := []string{"ranks", "host", "state", ">version", "devices", ">memory", "weights", "since", "detail"}
	printTable(w, columns, rows)
	notes := statusNotes(s.Agents)
	if len(notes) > 0 {
		fmt.Fprintln(w)
	}
	for _, note := range notes {
		printf(w, "%s", note)
	}
}

const detailWidth = 120

// statusNotes returns what the table has no room for. A note that several agents share is given once.
func statusNotes(agents []*distattrv1.Agent) []string {
	var notes []string
	ranks := map[string][]int32{}
	for _, a := range agents {
		for _, note := range agentNotes(a) {
			if ranks[note] == nil {
				notes = append(notes, note)
			}
			ranks[note] = append(ranks[note], a.Ranks...)
		}
	}
	for i, note := range notes {
		notes[i] = fmt.Sprintf("Ranks %s: %s", ranksText(ranks[note]), note)
	}
	return notes
}

func agentNotes(a *distattrv1.Agent) (notes []string) {
	r := a.Report
	if !a.Live || r == nil {
		return nil
	}
	if r.Weights != nil {
		notes = append(notes, weightsText(r.Weights))
	}
	if r.UnfilledCount > 0 {
		notes = append(notes, "nothing has filled "+unfilledText(r))
	}
	if len(r.TornRanks) > 0 {
		notes = append(notes, "an update was begun and never finished on ranks "+ranksText(r.TornRanks))
	}
	if shorten(r.Detail, detailWidth) != r.Detail {
		notes = append(notes, r.Detail)
	}
	return notes
}

func weightsText(state *distattrv1.WeightsState) string {
	text := fmt.Sprintf("weights %s, from checkpoint %s", state.Id, state.Checkpoint)
	if state.Checkpoint == "" {
		text = fmt.Sprintf("weights %s, from no checkpoint", state.Id)
	}
	if state.Touched {
		text += ", which workers may have written to"
	}
	return text
}

func unfilledText(r *distattrv1.AgentReport) string {
	shown := r.Unfilled[:min(len(r.Unfilled), 4)]
	text := strings.Join(shown, ", ")
	if more := int(r.UnfilledCount) - len(shown); more > 0 {
		text += fmt.Sprintf(" and %d more", more)
	}
	return text
}

func ranksText(ids []int32) string {
	var ranks []int
	for _, id := range ids {
		ranks = append(ranks, int(id))
	}
	return shorten(mesh.FormatIDs(ranks), 30)
}
