package cli

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// checkOutput refuses, before any search, a path that cannot be written or that would replace the model.
func checkOutput(path, model string) error {
	if path == "" {
		return nil
	}
	if target, err := os.Stat(path); err == nil && !target.Mode().IsRegular() {
		return fmt.Errorf("--output %s is not a plain file, and the plan file would replace it", path)
	}
	if isModel(path, model) {
		return fmt.Errorf("--output %s is the model, and the plan file would replace it", path)
	}
	return checkFolder("--output", path)
}

// checkReportPath is checkOutput for --html, which must not replace a plan file either.
func checkReportPath(path, model string, planFiles ...string) error {
	if path == "" {
		return nil
	}
	if isModel(path, model) {
		return fmt.Errorf("--html %s is the model, and the page would replace it", path)
	}
	for _, planFile := range planFiles {
		if sameFile(path, planFile) {
			return fmt.Errorf("--html %s is a plan file, and the page would replace it", path)
		}
	}
	return checkFolder("--html", path)
}

func checkFolder(flag, path string) error {
	if folder, err := os.Stat(filepath.Dir(path)); err != nil || !folder.IsDir() {
		return fmt.Errorf("%s %s: there is no folder %s", flag, path, filepath.Dir(path))
	}
	return nil
}

// isModel reports whether path is the model's file, or the config in its folder.
func isModel(path, model string) bool {
	return model != "" && (sameFile(path, model) || sameFile(path, filepath.Join(model, "config.json")))
}

// sameFile also takes paths that do not exist yet.
func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	if errA == nil && errB == nil {
		return os.SameFile(first, second)
	}
	return absolute(a) == absolute(b)
}

func absolute(path string) string {
	if whole, err := filepath.Abs(path); err == nil {
		return whole
	}
	return path
}

// replaceFile writes all of data or nothing. A file that exists keeps its permissions, and a link its target.
func replaceFile(path string, data []byte) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	hidden := filepath.Join(filepath.Dir(path), ".distattrd-"+rand.Text())
	f, err := os.OpenFile(hidden, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	defer os.Remove(hidden)
	if old, err := os.Stat(path); err == nil {
		_ = f.Chmod(old.Mode().Perm()) // Some file systems have no permissions.
	}
	_, err = f.Write(data)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return os.Rename(hidden, path)
}
