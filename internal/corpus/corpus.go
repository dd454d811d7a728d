// Package corpus gives tests the reference models and cases, which are too
// large or not ours to keep in the repository.
package corpus

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
)

// Path returns a path under the corpus's data folder, and skips the test if
// DISTATTR_CORPUS is unset.
func Path(t testing.TB, elem ...string) string {
	t.Helper()
	root := os.Getenv("DISTATTR_CORPUS")
	if root == "" {
		t.Skip("set DISTATTR_CORPUS to the corpus folder to run this")
	}
	return filepath.Join(append([]string{root, "data"}, elem...)...)
}

// Read decodes every JSON value in a corpus file.
func Read[T any](t testing.TB, elem ...string) []T {
	t.Helper()
	data, err := os.ReadFile(Path(t, elem...))
	if err != nil {
		t.Fatal(err)
	}
	var all []T
	for dec := json.NewDecoder(bytes.NewReader(data)); dec.More(); {
		var v T
		if err := dec.Decode(&v); err != nil {
			t.Fatal(err)
		}
		all = append(all, v)
	}
	return all
}
