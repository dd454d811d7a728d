// Package symbols finds a block's variables by name while its ops are walked.
package symbols

// A Table numbers names in the order added. Ops mostly use variables in the
// order declared, so it looks near the last ones found before it turns to its
// map, which for a large graph does not fit the processor's cache.
//
// Even Find is not safe for concurrent use.
type Table struct {
	// Index has the number of each name.
	Index map[string]int32
	names []string
	// at is the centre of the search, and far the last number found outside it.
	at, far int32
}

// New returns a table with room for n names.
func New(n int) *Table {
	return &Table{Index: make(map[string]int32, n), names: make([]string, 0, n)}
}

// Add reports whether the name is new. If it is not, the table is spoilt.
func (t *Table) Add(name string) bool {
	t.Index[name] = int32(len(t.names))
	t.names = append(t.names, name)
	return len(t.Index) == len(t.names)
}

// Find returns a name's number, or -1.
func (t *Table) Find(name string) int32 {
	for i := min(t.at+2, int32(len(t.names))-1); i >= max(t.at-5, 0); i-- {
		if t.names[i] == name {
			t.at = max(t.at, i)
			return i
		}
	}
	i, ok := t.Index[name]
	if !ok {
		return -1
	}
	if i == t.far+1 {
		t.at = i
	}
	t.far = i
	return i
}
