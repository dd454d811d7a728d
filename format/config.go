package format

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/distattr/distattrd/format/internal/hf"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

const configName = "config.json"

// configIn returns the config.json of a folder that holds one, and no safetensors.
func configIn(folder string) (string, bool) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return "", false
	}
	has := func(pattern string) bool {
		return slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
			matches, _ := filepath.Match(pattern, e.Name()) // The patterns are well formed.
			return matches
		})
	}
	return filepath.Join(folder, configName), has(configName) && !has("[^.]*.safetensors")
}

// offerConfig adds to the error of a folder's checkpoint, which may be half fetched, that its config would do.
func offerConfig(folder string, err error) error {
	config := filepath.Join(folder, configName)
	if _, missing := os.Stat(config); err == nil || missing != nil {
		return err
	}
	return fmt.Errorf("%w; to plan without the weights, name %s", err, config)
}

// A configBuilder has what a config's graph depends on besides the config.
type configBuilder struct {
	spec *distattrv1.Spec
	// path is the config's, or "" if that came from no file.
	path string
}

func (b configBuilder) run(work *budget.Meter, config hf.Object) (*program.Program, error) {
	model, compute, err := planfile.ReadModel(b.spec)
	if err != nil {
		return nil, err
	}
	if filepath.Base(b.path) == configName {
		if err := addQuantisersFiles(work, config, filepath.Dir(b.path)); err != nil {
			return nil, err
		}
	}
	return hf.Build(work, config, hf.Options{Model: model, Compute: compute})
}

// addQuantisersFiles puts each that a folder has into its config, under the file's name.
func addQuantisersFiles(work *budget.Meter, config hf.Object, folder string) error {
	for _, name := range hf.QuantisersFiles {
		object, err := readObject(work, filepath.Join(folder, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return fmt.Errorf("the %s beside it cannot be read: %w", name, err)
		}
		config[name] = map[string]any(object)
	}
	return nil
}

func readObject(work *budget.Meter, path string) (hf.Object, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(asUTF8(f), hf.MaxBytes))
	if err != nil {
		return nil, err
	}
	return hf.Parse(work, data)
}
