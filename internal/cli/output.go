package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/jedib0t/go-pretty/v6/table"
	"github.com/jedib0t/go-pretty/v6/text"
	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/escape"
)

func wantsJSON(cmd *cobra.Command) bool {
	on, _ := cmd.Flags().GetBool("json")
	return on
}

// newLogger returns a logger to standard error, which writes JSON under --json and text otherwise.
func newLogger(cmd *cobra.Command, level slog.Level) *slog.Logger {
	opts := &slog.HandlerOptions{Level: level}
	if wantsJSON(cmd) {
		return slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), opts))
	}
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), opts))
}

// printJSON writes a message on one line, zero values included.
func printJSON(w io.Writer, msg proto.Message) error {
	return writeJSON(w, protojson.MarshalOptions{EmitDefaultValues: true}, msg)
}

func writeJSON(w io.Writer, options protojson.MarshalOptions, msg proto.Message) error {
	data, err := options.Marshal(msg)
	if err != nil {
		return err
	}
	// protojson varies its spaces on purpose; equal plans should print alike.
	var line bytes.Buffer
	if err := json.Compact(&line, data); err != nil {
		return err
	}
	line.WriteByte('\n')
	_, err = line.WriteTo(w)
	return err
}

// show prints msg under --json, and otherwise calls human.
func show(cmd *cobra.Command, msg proto.Message, human func(w io.Writer)) error {
	if wantsJSON(cmd) {
		return printJSON(cmd.OutOrStdout(), msg)
	}
	human(cmd.OutOrStdout())
	return nil
}

// printf writes one line, passed through escape.Text.
func printf(w io.Writer, format string, args ...any) {
	fmt.Fprintln(w, escape.Text(fmt.Sprintf(format, args...)))
}

// printTable writes aligned columns, each cell passed through escape.Text. A heading
// that starts with ">" has its column aligned right.
func printTable(w io.Writer, headings []string, rows [][]any) {
	t := table.NewWriter()
	style := table.StyleDefault
	style.Options, style.Box.PaddingLeft, style.Box.PaddingRight = table.OptionsNoBordersAndSeparators, "", "  "
	t.SetStyle(style)
	t.SuppressTrailingSpaces()
	var header table.Row
	var columns []table.ColumnConfig
	for i, heading := range headings {
		column := table.ColumnConfig{Number: i + 1, Align: text.AlignLeft}
		if heading, right := strings.CutPrefix(heading, ">"); right {
			column.Align, column.AlignHeader, header = text.AlignRight, text.AlignRight, append(header, heading)
		} else {
			header = append(header, heading)
		}
		columns = append(columns, column)
	}
	t.AppendHeader(header)
	t.SetColumnConfigs(columns)
	for _, row := range rows {
		cells := make(table.Row, len(row))
		for i, cell := range row {
			cells[i] = escape.Text(fmt.Sprint(cell))
		}
		t.AppendRow(cells)
	}
	fmt.Fprintln(w, t.Render())
}

// progress shows what is being done, and for how long, once that is over half
// a second and standard error is a terminal. Call the result when it is done.
func progress(cmd *cobra.Command, what string) (done func()) {
	return changingProgress(cmd, func() string { return what })
}

// changingProgress is progress for a text that changes. It calls what from another goroutine.
func changingProgress(cmd *cobra.Command, what func() string) (done func()) {
	f, ok := cmd.ErrOrStderr().(*os.File)
	if !ok || !term.IsTerminal(int(f.Fd())) {
		return func() {}
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		start, tick := time.Now(), time.NewTicker(500*time.Millisecond)
		defer tick.Stop()
		for {
			select {
			case <-tick.C:
				fmt.Fprintf(f, "\r\x1b[K%s… %.1fs", escape.Text(what()), time.Since(start).Seconds())
			case <-stop:
				fmt.Fprint(f, "\r\x1b[K")
				return
			}
		}
	}()
	return func() {
		close(stop)
		<-stopped
	}
}

// shapeText writes a shape as [2,3].
func shapeText(shape []int64) string { return strings.ReplaceAll(fmt.Sprint(shape), " ", ",") }
