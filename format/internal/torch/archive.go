package torch

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
)

// Storage maps a weight's name to a key for the archive's elements that hold it. Tied weights have
// equal values. The value is "" if the archive has no elements for the weight, as after an export
// on the meta device.
type Storage map[string]string

// OpenArchive returns the graph's JSON in a .pt2 archive, and where its weights are stored. limit
// bounds the bytes of the list of weights.
func OpenArchive(work *budget.Meter, file io.ReaderAt, size, limit int64) (io.ReadCloser, Storage, error) {
	archive, err := zip.NewReader(file, size)
	if err != nil {
		return nil, nil, fmt.Errorf("the archive is truncated or damaged: %w", err)
	}
	storage, err := readStorage(work, archive, limit)
	if err != nil {
		return nil, nil, fmt.Errorf("the archive's model_weights_config.json is damaged: %w", err)
	}
	for _, f := range archive.File {
		ok, _ := path.Match("*/models/model.json", f.Name)
		if ok || path.Base(f.Name) == "serialized_exported_program.json" {
			graph, err := f.Open()
			return graph, storage, err
		}
	}
	return nil, nil, errors.New("the archive has no models/model.json; " +
		"torch.save and TorchScript write pickles, which are not read: use torch.export.save")
}

func readStorage(work *budget.Meter, archive *zip.Reader, limit int64) (Storage, error) {
	var list *zip.File
	filled := map[string]bool{}
	for _, f := range archive.File {
		if ok, _ := path.Match("*/data/weights/model_weights_config.json", f.Name); ok {
			list = f
		}
		filled[f.Name] = f.UncompressedSize64 > 0
	}
	if list == nil {
		return nil, nil
	}
	in, err := list.Open()
	if err != nil {
		return nil, err
	}
	defer in.Close()
	var weights struct {
		Config map[string]struct {
			Path string `json:"path_name"`
			// Views of one storage have the same path, so their dtype, sizes, strides and offset tell them apart.
			View struct {
				DType, Sizes, Strides json.RawMessage
				Offset                json.RawMessage `json:"storage_offset"`
			} `json:"tensor_meta"`
		}
	}
	if err := json.NewDecoder(metered.JSON(work, io.LimitReader(in, limit))).Decode(&weights); err != nil {
		return nil, err
	}
	storage := Storage{}
	for name, w := range weights.Config {
		work.Spend(budget.Request, 1000+20*len(list.Name))
		storage[name] = ""
		if filled[path.Join(path.Dir(list.Name), w.Path)] {
			storage[name] = fmt.Sprintf("%q %s", w.Path, w.View)
		}
	}
	return storage, nil
}
