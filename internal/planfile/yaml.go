package planfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
	"go.yaml.in/yaml/v4/plugin/loaderlimits"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
)

// The limits on a plan file. docs/limits.md states them.
const (
	maxSpecBytes = 16 << 20
	// maxSpecDepth counts lists and mappings within each other, through aliases too.
	maxSpecDepth = 64
	// Aliases may add maxAliasGrowth times the file's size, up to maxAliasBytes.
	// A value counts as its text and nodeBytes more.
	maxAliasGrowth = 64
	maxAliasBytes  = 64 << 20
	nodeBytes      = 16
)

var errTooDeep = fmt.Errorf("its lists and mappings nest deeper than the limit of %d", maxSpecDepth)

// loadYAML returns the one document of a plan file, with each alias replaced by
// what it stands for. Walking the result takes no more than the limits allow.
func loadYAML(work *budget.Meter, data []byte) (*yaml.Node, error) {
	if len(data) > maxSpecBytes {
		return nil, fmt.Errorf("the plan file is over the limit of %d MiB", maxSpecBytes>>20)
	}
	tooDeep := false
	limits := loaderlimits.New(loaderlimits.DepthFunc(func(depth int, _ *yaml.DepthContext) error {
		if depth > maxSpecDepth {
			tooDeep = true
			return errTooDeep
		}
		return nil
	}))
	chargeYAML(work, data)
	loader, err := yaml.NewLoader(bytes.NewReader(data), yaml.WithV3Defaults(), yaml.WithPlugin(limits))
	if err != nil {
		return nil, err
	}
	var roots []*yaml.Node
	for {
		var doc yaml.Node
		err := loader.Load(&doc)
		if errors.Is(err, io.EOF) {
			break
		}
		if tooDeep {
			return nil, err
		}
		if err != nil {
			return nil, syntaxError(string(data), err)
		}
		if len(doc.Content) == 1 && !isNull(doc.Content[0]) {
			roots = append(roots, doc.Content[0])
		}
	}
	if len(roots) != 1 {
		return nil, fmt.Errorf("the plan file has %d YAML documents; "+
			"it needs one, with at least a line such as mesh: dp=2,tp=8", len(roots))
	}
	x := expander{work: work, anchors: map[*yaml.Node]extent{}, limit: min(maxAliasGrowth*len(data), maxAliasBytes)}
	if _, err := x.expand(roots[0], 0); err != nil {
		return nil, err
	}
	work.Hold(budget.Request, 6*x.added)
	work.Spend(budget.Request, 50*x.added)
	return roots[0], nil
}

// chargeYAML pays for parsing a file. No node, comment or directive comes without
// one of the marks, and a real file has few of them for its size.
func chargeYAML(work *budget.Meter, data []byte) {
	marks := 0
	for _, mark := range []byte(",:-?[{#%\n") {
		marks += bytes.Count(data, []byte{mark})
	}
	work.Hold(budget.Request, 8*len(data)+400*marks)
	work.Spend(budget.Request, 50_000+150*len(data)+1000*marks)
	// Each directive is compared with every other, and with every tag.
	work.Spend(budget.Request, 10*bytes.Count(data, []byte("%"))*bytes.Count(data, []byte("!")))
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

// An extent is a node's size and depth with its aliases written out.
type extent struct{ bytes, depth int }

// An expander follows aliases, in time that depends only on the file's size.
type expander struct {
	work *budget.Meter
	// anchors holds the nodes that an alias may name: those that have ended.
	anchors      map[*yaml.Node]extent
	added, limit int
}

func (x *expander) expand(n *yaml.Node, depth int) (extent, error) {
	metered.Text(x.work, n.Value)
	total := extent{bytes: nodeBytes + len(n.Value)}
	for i, child := range n.Content {
		var inner extent
		var err error
		if child.Kind == yaml.AliasNode {
			inner, err = x.follow(child)
			n.Content[i] = child.Alias
		} else {
			inner, err = x.expand(child, depth+1)
		}
		if err != nil {
			return extent{}, err
		}
		if depth+inner.depth >= maxSpecDepth {
			return extent{}, fmt.Errorf("line %d: %w", child.Line, errTooDeep)
		}
		total = extent{total.bytes + inner.bytes, max(total.depth, inner.depth+1)}
	}
	if n.Anchor != "" {
		x.anchors[n] = total
	}
	return total, nil
}

func (x *expander) follow(alias *yaml.Node) (extent, error) {
	target, ended := x.anchors[alias.Alias]
	if !ended {
		return extent{}, fmt.Errorf("line %d: alias *%s contains itself", alias.Line, alias.Value)
	}
	x.added += target.bytes
	if x.added > x.limit {
		return extent{}, fmt.Errorf("line %d: with *%s, aliases add more than the limit of %d bytes, "+
			"which is %d times the file's size and at most %d MiB",
			alias.Line, alias.Value, x.limit, maxAliasGrowth, maxAliasBytes>>20)
	}
	return target, nil
}

// syntaxError adds the likely cause to the parser's error.
func syntaxError(text string, err error) error {
	last := strings.Count(text, "\n")
	if e, ok := errors.AsType[*yaml.LoadError](err); ok {
		last = e.Mark.Line
	}
	if slip := findSlip(text, last); slip != nil {
		return slip
	}
	return fmt.Errorf("%w (a pattern that starts with * or {, "+
		"and a sharding with text after its brackets, need quotes)", err)
}

// findSlip looks, up to a line, for what editors and pasting put in a plan file.
func findSlip(text string, last int) error {
	lines := strings.Split(strings.TrimPrefix(text, "\ufeff"), "\n")
	// JSON, like any YAML in braces, may be indented with tabs.
	var started, braced bool
	for i, line := range lines[:min(last, len(lines))] {
		rest := strings.TrimLeftFunc(line, unicode.IsSpace)
		if strings.HasPrefix(rest, "```") || strings.HasPrefix(rest, "~~~") {
			return fmt.Errorf("line %d: %s is a Markdown fence, not YAML; "+
				"remove it and the one that closes it", i+1, rest[:3])
		}
		indent := line[:len(line)-len(rest)]
		if err := checkSpaces(indent + quotedOrComment.ReplaceAllString(rest, "''")); err != nil {
			return fmt.Errorf("line %d: %w", i+1, err)
		}
		if rest == "" || rest[0] == '#' {
			continue
		}
		braced = braced || !started && rest[0] == '{'
		started = true
		if strings.Contains(indent, "\t") && !braced {
			return fmt.Errorf("line %d: it is indented with a tab, which YAML does not allow; indent with spaces", i+1)
		}
	}
	return nil
}

// quotedOrComment matches the parts of a line that may hold any character.
var quotedOrComment = regexp.MustCompile(`"[^"]*"|'[^']*'|(^|\s)#.*`)

// oddlySpaced matches a space other than the plain one where YAML needs that: in an indent, or after a colon.
var oddlySpaced = regexp.MustCompile(`(^\s*|:)[^\PZ ]`)

// checkSpaces refuses unquoted text with something that looks like a space, but is text to YAML.
func checkSpaces(text string) error {
	for _, r := range oddlySpaced.FindString(text) {
		if r > unicode.MaxASCII {
			return fmt.Errorf("it has a no-break or other special space (%U), which YAML takes for text; "+
				"replace those by plain spaces", r)
		}
	}
	return nil
}

// checkQuotes refuses unquoted text that starts with what looks like a quote, but is text to YAML.
func checkQuotes(text string) error {
	if first, _ := utf8.DecodeRuneInString(text); strings.ContainsRune("“”„‘’", first) {
		return fmt.Errorf("it has a curly quote (%c), which YAML takes for text; "+
			"replace those by plain quotes", first)
	}
	return nil
}
