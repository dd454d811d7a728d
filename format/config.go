package format

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/distattr/distattrd/format/internal/hf"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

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
	return filepath.Join(folder, "config.json"), has("config.json") && !has("[^.]*.safetensors")
}

// asUTF8 decodes text as its byte order mark says. Without one it stays as it is.
func asUTF8(text []byte) []byte {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), text) // What is malformed is replaced.
	return decoded
}

// A configBuilder has what a config's graph depends on besides the config.
type configBuilder struct {
	spec *distattrv1.Spec
	// folder holds the config, or is "" if that came without one.
	folder string
}

func (b configBuilder) run(work *budget.Meter, config hf.Object) (*program.Program, error) {
	model, compute, err := planfile.ReadModel(b.spec)
	if err != nil {
		return nil, err
	}
	modelOpt, err := b.readBeside(work, "hf_quant_config.json")
	if err != nil {
		return nil, err
	}
	return hf.Build(work, config, hf.Options{Model: model, Compute: compute, ModelOpt: modelOpt})
}

// readBeside returns nil if there is no such file.
func (b configBuilder) readBeside(work *budget.Meter, name string) (hf.Object, error) {
	if b.folder == "" {
		return nil, nil
	}
	f, err := os.Open(filepath.Join(b.folder, name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, hf.MaxBytes))
	if err != nil {
		return nil, err
	}
	object, err := hf.Parse(work, asUTF8(data))
	if err != nil {
		return nil, fmt.Errorf("the %s beside it is truncated or malformed: %w", name, err)
	}
	return object, nil
}
