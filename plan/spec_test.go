package plan_test

import (
	"bytes"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
)

func TestPlanFilesAsPeopleSaveThem(t *testing.T) {
	const usual = "mesh: dp=2,tp=2\nprocess_ids: 4-7\nmemory: 80GiB\nshard:\n  input_ids: [dp, _]\n  \"*.{q,k,v}_proj.weight\": [tp, _]\n"
	model := tinyLlama()
	// outcome leaves out the plan file itself, which is kept as it was written.
	outcome := func(text string) []byte {
		p := complete(t, model, text)
		return append(must(protojson.Marshal(p.Summary())), must(protojson.Marshal(must(p.Rank(7))))...)
	}
	swap := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(usual) }
	want := outcome(usual)
	for _, text := range []string{
		swap("\n", "\r\n"), "\ufeff" + usual, "---\n# a comment\n" + usual + "...\n", usual + "fsdp:\n",
		swap("80GiB", "80 GiB"), swap("80GiB", "85899345920"), swap("80GiB", "'80gib'"), swap("80GiB", "80Gi"),
		swap("dp=2,tp=2", "{dp: 2, tp: 2}"), swap("dp=2,tp=2", "\n  dp: 2\n  tp: 2"),
		swap("dp=2,tp=2", "[dp=2, tp=2]"), swap("dp=2,tp=2", `"dp = 2, tp = 2"`),
		swap("4-7", "[4, 5, 6, 7]"), swap("4-7", "4,5,6-7"), swap("process_ids", "processIds"),
		swap(", _]", ", null]"), swap(", _]", ", None]"), swap(", _]", ", ~]"),
		swap("[dp, _]", `["dp", "_"]`), swap("[dp, _]", `"[dp, _]"`),
		swap("[dp, _]", "\n    - dp\n    - _"), swap("[dp, _]", "[0, -1]"),
		swap("[dp, _]", "[Shard(0), Replicate()]"), swap("[dp, _]", "P('dp')"),
		swap("[tp, _]", "&rows [tp, _]\n  '*.q_proj.weight': *rows"), swap("dp=2,tp=2", "dp=2,tp=2 #\u00a0"),
		swap("[dp, _]", `[{"dp"}, {}]`), swap("q,k,v", "q, k, v"),
		`{"mesh": "dp=2,tp=2", "process_ids": "4-7", "memory": "80GiB",` + "\n\t" + `"shard": {"input_ids": ` +
			`["dp", null], "*.{q,k,v}_proj.weight": "[tp, _]"}}`,
		string(must(protojson.Marshal(complete(t, model, usual).Spec()))),
	} {
		if !bytes.Equal(outcome(text), want) {
			t.Errorf("another plan from:\n%s", text)
		}
	}
}

func TestPlanFilesRefused(t *testing.T) {
	model := tinyLlama()
	for text, want := range map[string][]string{
		"":                                                                  {"needs one"},
		"memory: 1GiB":                                                      {"mesh is missing"},
		"- mesh":                                                            {"must be a mapping"},
		"mesh: tp=2\n---\nmesh: tp=4":                                       {"2 YAML documents"},
		"mesh: tp=2\nshards: {}":                                            {"line 2", `no key "shards" (nearest: "shard"`},
		"mesh: tp=2\nmesh: tp=4":                                            {"line 2", "already set on line 1"},
		"mesh: tp=2\nmemory: 80G":                                           {"line 2", "GiB"},
		"mesh: tp=2\nmemory: 1e30":                                          {"line 2", "overflows"},
		"mesh: tp=2\nprocess_ids: [1, 1]":                                   {"line 2", "distinct"},
		"mesh: tp=2\nshard:\n  *.weight: [tp]":                              {"need quotes"},
		"mesh: tp=2\nshard:\n  x: #sdy.sharding<>":                          {"line 3", "YAML comment"},
		"mesh: tp=2\nshard:\n  '*.qproj.weight': [tp]":                      {"line 3", "matches no tensor", "q_proj.weight"},
		"mesh: tp=2\nshard:\n  '{a': [tp]":                                  {"line 3", "unbalanced"},
		"mesh: tp=2\nshard:\n  '*.weight': [tp, _]":                         {"line 3", "layernorm.weight", "the tensor has 1"},
		"mesh: tp=2\nshard:\n  input_ids: [dp, _]":                          {"line 3", `"input_ids"`, `no axis "dp" in mesh tp=2`},
		"mesh: tp=2\nshard:\n  input_ids: [tp, tp]":                         {"line 3", "used twice"},
		"mesh: tp=2\nfsdp: [dp]":                                            {"line 2", `no axis "dp"`},
		"mesh: tp=2\noptimizer: {knd: adam}":                                {"line 2", `nearest: "kind"`},
		"mesh: tp=2\noptimizer: lion":                                       {"line 2", "use adam"},
		"mesh: tp=2\nimbalance: 0.5":                                        {"line 2", "from 1"},
		"mesh: tp=2\nimbalance: nan":                                        {"line 2", "from 1"},
		"mesh: tp=2\nimbalance: high":                                       {"line 2", "no number"},
		"mesh: tp=2\nbandwidth: {tp: fast}":                                 {"line 2", "450GB/s"},
		"mesh: tp=2\ntensors: {a: 'bfloat61[2]'}":                           {"line 2", `"bfloat16"`},
		"mesh: tp=2\ntensors: {logits: 'int8[2]'}":                          {"already a tensor"},
		"mesh: tp=2\nshard:\n\tinput_ids: [tp, _]":                          {"line 3", "indented with a tab"},
		"mesh: tp=2\nshard:\n  a: [tp]\n\tinput_ids: [tp, _]":               {"line 4", "indented with a tab"},
		"mesh: tp=2\nshard:\n\u00a0\u00a0input_ids: [tp, _]":                {"line 3", "no-break", "U+00A0"},
		"mesh: tp=2\nshard:\n\u00a0\u00a0\"*.{q,k}_proj.weight\": [tp, _]":  {"line 3", "no-break"},
		"mesh: tp=2\nshard:\n  a: [tp]\n \u00a0input_ids: [tp, _]":          {"line 4", "no-break"},
		"mesh: tp=2\nshard:\n\u3000input_ids: [tp, _]":                      {"line 3", "U+3000"},
		"mesh:\u00a0tp=2":                                                   {"line 1", "no-break"},
		"mesh:\u00a0tp=2\nmemory:\u00a080GiB\nshard:\n  input_ids: [tp, _]": {"line 1", "no-break"},
		"mesh: tp=2\nmemory:\u00a080GiB\nshard:\n  input_ids: [tp, _]":      {"line 2", "no-break"},
		"```yaml\nmesh: tp=2\n```\n":                                        {"line 1", "Markdown fence"},
		"mesh: tp=2\n```\n":                                                 {"line 2", "Markdown fence"},
		"~~~yaml\r\nmesh: tp=2\r\n~~~\r\n":                                  {"line 1", "Markdown fence"},
		"mesh: " + strings.Repeat("[", 65):                                  {"deeper than the limit of 64"},
		"mesh: tp=2\n\u00a0\nmemory: 80GiB":                                 {"line 2", "no-break"},
		"mesh: tp=2 # note:\u00a0a\nshard:\n  *.w: [tp]":                    {"line 3", "need quotes"},
		"# a plan\n{\n\t\"mesh\": \"tp=2\"\n\t\"strict\": true\n}":          {"did not find expected"},
		"mesh: “tp=2”":                                                      {"line 1", "curly quote"},
		"mesh: tp=2\ntensors:\n  ‘cache’: int8[4]":                          {"line 3", "curly quote"},
		"mesh: tp=2\nfsdp: [“tp”]":                                          {"line 2", "curly quote"},
		"shard: [{match: {a, a}}]":                                          {"line 1", `"a" is already set`},
		"shard: [{" + strings.Repeat("a,", 65) + "}]":                       {"line 1", "no message has 65 keys"},
		"mesh: tp=2\nshard: &a {x: *a}":                                     {"contains itself"},
		"mesh: tp=2\ntensors: {a: 'int8[4294967296,4294967296]'}":           {"line 2", "overflows"},
	} {
		refused(t, model, text, want...)
	}
}

func TestBandwidthGivesSeconds(t *testing.T) {
	g := newGraph().input("x", 1000).op("y = Hardmax x")
	for _, rate := range []string{"2kB/s", "16 kbit/s", "16kbps"} {
		expect(t, complete(t, g.Program, "{mesh: x=2, shard: {x: [x]}, bandwidth: {x: "+rate+"}}").Summary().CommSeconds, 1)
	}
}
