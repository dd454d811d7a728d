// Package brief shortens what is too long for a message: errors that quote their input, and lists of ranks.
package brief

import "strings"

// kept is how many bytes of each end of a long message stay.
const kept = 4096

type shortened struct {
	text  string
	cause error
}

func (e shortened) Error() string { return e.text }
func (e shortened) Unwrap() error { return e.cause }

// Error returns err, without the middle of its message if that is long. It is for
// errors that are wrapped at each level of nested input, since each wrap keeps a copy.
func Error(err error) error {
	text := err.Error()
	if len(text) <= 4*kept {
		return err
	}
	return shortened{strings.ToValidUTF8(text[:kept]+"…"+text[len(text)-kept:], ""), err}
}

// IDs shortens a list such as "0-3,8,10", or a mesh that ends in one, to at most so many bytes and an ellipsis.
// It keeps whole entries only, since the start of a number reads as another rank.
func IDs(list string, most int) string {
	if len(list) <= most {
		return list
	}
	return list[:strings.LastIndexAny(list[:most], ",@")+1] + "…"
}
