// Package brief shortens errors that quote very long input.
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
