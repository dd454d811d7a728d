package cli

import (
	"context"
	"os"
	"path/filepath"

	"github.com/distattr/distattrd/internal/web"
)

// titleOf names a page by its model and its plan file, either of which may be "".
func titleOf(model, planFile string) string {
	if model == "" {
		return filepath.Base(planFile)
	}
	model = absolute(model)
	title := filepath.Base(model)
	// Every config has this name, so its folder says which model it is.
	if title == "config.json" {
		title = filepath.Base(filepath.Dir(model)) + "/" + title
	}
	if planFile == "" {
		return title
	}
	return title + " with " + filepath.Base(planFile)
}

func writeReport(ctx context.Context, path string, report web.Report) error {
	page, err := report.Page(ctx)
	if err != nil {
		return err
	}
	return os.WriteFile(path, page, 0o666)
}
