package distattr

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/distattr/distattrd/mesh"
)

// A scanner serves the parsers of every spelling. It keeps the first error and
// then acts as if the text had ended, so that parsers need not check each step.
type scanner struct {
	text string
	rest string
	mesh mesh.Mesh
	rank int // negative if unknown
	err  error
}

func (s *scanner) fail(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf(format, args...)
	}
	s.rest = ""
}

func (s *scanner) unexpected(wanted string) {
	found := "the end"
	if !s.done() {
		found = fmt.Sprintf("%.12q", s.rest)
	}
	s.fail("at column %d, expected %s but found %s", len(s.text)-len(s.rest)+1, wanted, found)
}

func (s *scanner) done() bool {
	s.rest = strings.TrimLeftFunc(s.rest, unicode.IsSpace)
	return s.rest == ""
}

func (s *scanner) sees(token string) bool { return !s.done() && strings.HasPrefix(s.rest, token) }

func (s *scanner) accept(token string) bool {
	ok := s.sees(token)
	if ok {
		s.rest = s.rest[len(token):]
	}
	return ok
}

func (s *scanner) expect(token string) {
	if !s.accept(token) {
		s.unexpected(strconv.Quote(token))
	}
}

// list reads items separated by commas up to the closing token.
func (s *scanner) list(closing string, item func()) {
	for s.err == nil && !s.accept(closing) {
		item()
		if !s.accept(",") && !s.sees(closing) {
			s.unexpected(`"," or ` + strconv.Quote(closing))
		}
	}
}

// open accepts a round or square bracket and returns its partner, or "".
func (s *scanner) open() string {
	switch {
	case s.accept("("):
		return ")"
	case s.accept("["):
		return "]"
	}
	return ""
}

func isWordRune(r rune) bool { return r == '_' || unicode.IsLetter(r) || unicode.IsDigit(r) }

// word reads a name, quoted or not.
func (s *scanner) word(wanted string) string {
	quote := ""
	if s.sees(`"`) || s.sees("'") {
		quote, s.rest = s.rest[:1], s.rest[1:]
	}
	after := strings.TrimLeftFunc(s.rest, isWordRune)
	word := s.rest[:len(s.rest)-len(after)]
	if word == "" {
		s.unexpected(wanted)
		return ""
	}
	s.rest = after
	if quote != "" {
		s.expect(quote)
	}
	return word
}

// acceptWord accepts any of the given words, but not a longer one.
func (s *scanner) acceptWord(words ...string) bool {
	for _, word := range words {
		if s.sees(word) {
			if next, _ := utf8.DecodeRuneInString(s.rest[len(word):]); !isWordRune(next) {
				return s.accept(word)
			}
		}
	}
	return false
}

func (s *scanner) seesNumber() bool {
	return !s.done() && (s.rest[0] == '-' || '0' <= s.rest[0] && s.rest[0] <= '9')
}

// number reads an integer of at least the given value.
func (s *scanner) number(what string, least int64) int64 {
	if !s.seesNumber() {
		s.unexpected(what)
		return least
	}
	after := strings.TrimLeft(s.rest[1:], "0123456789")
	digits := s.rest[:len(s.rest)-len(after)]
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || n < least || n > MaxElements {
		s.fail("%s is %.24s; it must be between %d and 2^55", what, digits, least)
		return least
	}
	s.rest = after
	return n
}

// axis reads an axis by name or index.
func (s *scanner) axis() int {
	if s.seesNumber() {
		return int(s.number("an axis index", 0))
	}
	name := s.word("an axis name")
	axis, err := s.mesh.Index(name)
	if err != nil {
		s.fail("%w", err)
	}
	return axis
}

// part returns a part in its shortest form.
func (s *scanner) part(axis, major, size int) Part {
	if major == 1 && axis < s.mesh.NumAxes() && size == s.mesh.Axis(axis).Size {
		return Part{Axis: axis}
	}
	return Part{axis, major, size}
}

func (s *scanner) reduce() Reduce {
	name := strings.ToLower(s.word("a reduction"))
	switch name {
	case "mean":
		return Avg
	case "prod":
		return Product
	}
	i := slices.Index(reduceNames, name)
	if i < 0 {
		s.fail("no reduction %q; use one of %s", name, strings.Join(reduceNames, ", "))
	}
	return Reduce(i)
}

// whole returns a replicated sharding, for spellings that do not list every dim.
func (s *scanner) whole() Sharding {
	if s.rank < 0 {
		s.fail("this spelling needs the tensor's number of dims, which is unknown; " +
			"write one entry per dim, as in [dp, _]")
		return Sharding{}
	}
	return Replicated(s.rank)
}
