package metered

import (
	"io"

	"github.com/distattr/distattrd/internal/budget"
)

// These are about what a decoder takes for an item of a list, and a member of an
// object. An item as short as 0 gets a whole struct, in a slice that grows.
const itemBytes, memberBytes = 512, 32

// JSON returns a reader that charges for keeping and decoding the JSON that passes through it.
func JSON(work *budget.Meter, in io.Reader) io.Reader {
	if work == nil {
		return in
	}
	return &jsonReader{Reader: in, work: work}
}

type jsonReader struct {
	io.Reader
	work *budget.Meter
	// open holds the brackets and braces that have yet to be closed.
	open            []byte
	quoted, escaped bool
	// textBytes counts the bytes of the string that is being read.
	textBytes int
}

func (r *jsonReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	items, members, long := r.count(p[:n])
	r.work.Hold(budget.Request, n+itemBytes*items+memberBytes*members+longTextBytes*long)
	r.work.Spend(budget.Request, 20*n+300*(items+members))
	return n, err
}

// count returns the list items and object members in data; an empty list or object counts as
// holding one. long is the bytes by which strings exceed LongText.
func (r *jsonReader) count(data []byte) (items, members, long int) {
	for _, c := range data {
		switch {
		case r.escaped:
			r.escaped = false
		case c == '"':
			r.quoted, r.textBytes = !r.quoted, 0
		case r.quoted:
			r.escaped = c == '\\'
			r.textBytes++
			if r.textBytes > LongText {
				long++
			}
		case c == '[':
			r.open = append(r.open, c)
			items++
		case c == '{':
			r.open = append(r.open, c)
			members++
		case len(r.open) == 0:
		case c == ']' || c == '}':
			r.open = r.open[:len(r.open)-1]
		case c == ',' && r.open[len(r.open)-1] == '[':
			items++
		case c == ',':
			members++
		}
	}
	return items, members, long
}
