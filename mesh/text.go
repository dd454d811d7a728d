package mesh

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// reserved holds the words that mean something else in a sharding.
var reserved = []string{"_", "auto", "None", "null", "R"}

func checkName(name string) error {
	if slices.Contains(reserved, name) {
		return fmt.Errorf("%q cannot name an axis: shardings use the words %s", name, strings.Join(reserved, ", "))
	}
	valid := name != ""
	for i, r := range name {
		valid = valid && (r == '_' || unicode.IsLetter(r) || i > 0 && unicode.IsDigit(r))
	}
	if !valid {
		return fmt.Errorf("%q cannot name an axis: use letters, digits and _, and no digit first", name)
	}
	return nil
}

// Parse reads a mesh as String writes it: "dp=2,tp=8", optionally followed by
// "@" and process ids, as in "tp=4@8-11". It also reads Shardy's
// `sdy.mesh @mesh = <["dp"=2, "tp"=8]>`.
func Parse(text string) (Mesh, error) {
	body, idText, _ := strings.Cut(text, "@")
	if _, inner, ok := strings.Cut(text, "<["); ok {
		body, idText, _ = strings.Cut(inner, "]")
		_, idText, _ = strings.Cut(strings.TrimRight(idText, "> "), "device_ids=")
	}
	var axes []Axis
	for part := range strings.SplitSeq(strings.Trim(body, " \t\r\n{}[]"), ",") {
		name, sizeText, _ := strings.Cut(strings.Replace(part, ":", "=", 1), "=")
		size, err := strconv.Atoi(strings.TrimSpace(sizeText))
		if err != nil {
			return Mesh{}, fmt.Errorf("mesh %q: %q is not NAME=SIZE with a size of 1..%d, as in dp=2,tp=8",
				text, part, MaxSize)
		}
		axes = append(axes, Axis{strings.Trim(name, " \t\"'"), size})
	}
	return withIDs(axes, idText)
}

// WithIDs returns the mesh that has m's axes, and process ids as ParseIDs reads
// them. Empty text means 0..n-1.
func (m Mesh) WithIDs(text string) (Mesh, error) { return withIDs(m.axes, text) }

func withIDs(axes []Axis, text string) (Mesh, error) {
	runs, err := parseRuns(text)
	if err != nil {
		return Mesh{}, err
	}
	m, err := New(axes, nil)
	if err != nil {
		return Mesh{}, err
	}
	return m.withRuns(runs)
}

// MustParse is Parse for text that is known to be valid. It panics on an error.
func MustParse(text string) Mesh {
	m, err := Parse(text)
	if err != nil {
		panic(err)
	}
	return m
}

// ParseIDs reads a list of process ids and inclusive ranges, such as
// "3,1,8-11", keeping their order. Empty text gives no ids.
func ParseIDs(text string) ([]int, error) {
	runs, err := parseRuns(text)
	return idsOf(runs), err
}

func parseRuns(text string) ([]run, error) {
	body := strings.Trim(text, " \t\r\n[]")
	if body == "" {
		return nil, nil
	}
	var runs []run
	for part := range strings.SplitSeq(body, ",") {
		low, high, isRange := strings.Cut(part, "-")
		if !isRange {
			high = low
		}
		first, err1 := strconv.ParseInt(strings.TrimSpace(low), 10, 32)
		last, err2 := strconv.ParseInt(strings.TrimSpace(high), 10, 32)
		if err1 != nil || err2 != nil || last < first {
			return nil, fmt.Errorf("process ids: %q is neither an id nor a rising range, as in 0-7,12", part)
		}
		if int64(countIDs(runs))+last-first >= MaxSize {
			return nil, fmt.Errorf("process ids: %q goes past the limit of %d processes", part, MaxSize)
		}
		runs = appendRun(runs, int(first), int(last-first)+1)
	}
	return runs, nil
}

// FormatIDs writes ids as ParseIDs reads them, with runs as ranges.
func FormatIDs(ids []int) string { return formatRuns(runsOf(ids)) }

func formatRuns(runs []run) string {
	var text []byte
	for i, r := range runs {
		if i > 0 {
			text = append(text, ',')
		}
		text = strconv.AppendInt(text, int64(r.id), 10)
		if r.count > 1 {
			text = strconv.AppendInt(append(text, '-'), int64(r.id+r.count-1), 10)
		}
	}
	return string(text)
}

// AxesText returns the axes alone, as in "dp=2,tp=8".
func (m Mesh) AxesText() string {
	parts := make([]string, len(m.axes))
	for i, a := range m.axes {
		parts[i] = a.Name + "=" + strconv.Itoa(a.Size)
	}
	return strings.Join(parts, ",")
}

// IDsText returns the process ids alone, as in "0-15".
func (m Mesh) IDsText() string { return formatRuns(m.appendIDs(nil, 0, m.Size())) }

// String returns the axes, followed by "@" and the ids unless they are 0..n-1.
// The zero Mesh is "none".
func (m Mesh) String() string {
	switch {
	case m.IsZero():
		return "none"
	case m.consecutive() && m.first == 0:
		return m.AxesText()
	}
	return m.AxesText() + "@" + m.IDsText()
}

// Proto returns m as a message, which is nil for the zero Mesh.
func (m Mesh) Proto() *distattrv1.Mesh {
	if m.IsZero() {
		return nil
	}
	msg := &distattrv1.Mesh{Axes: m.AxesText()}
	if !m.consecutive() || m.first != 0 {
		msg.ProcessIds = make([]int32, m.Size())
		for i := range msg.ProcessIds {
			msg.ProcessIds[i] = int32(m.ID(i))
		}
	}
	return msg
}

// FromProto checks and converts a message. Nil gives the zero Mesh.
func FromProto(msg *distattrv1.Mesh) (Mesh, error) {
	if msg == nil {
		return Mesh{}, nil
	}
	m, err := Parse(msg.Axes)
	if err != nil || len(msg.ProcessIds) == 0 {
		return m, err
	}
	if strings.Contains(msg.Axes, "@") {
		return Mesh{}, fmt.Errorf("mesh %q: process ids are given both after @ and in processIds; keep one", msg.Axes)
	}
	ids := make([]int, len(msg.ProcessIds))
	for i, id := range msg.ProcessIds {
		ids[i] = int(id)
	}
	return New(m.axes, ids)
}
