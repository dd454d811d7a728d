package server_test

import (
	"fmt"
	"strings"
)

const allToAll = `{"shape":[2048,2048],"mesh":"x=2048","from":"[x,_]","to":"[_,x]","transfers":true}`

// hostilePlanFiles are short, and stand for far more.
func hostilePlanFiles() []string {
	aliases := func(first string, levels int, level func(alias string) string) string {
		text := "mesh: x=2\nlines:\n- &a0 " + first + "\n"
		for i := 1; i <= levels; i++ {
			text += fmt.Sprintf("- &a%d %s\n", i, level(fmt.Sprint("*a", i-1)))
		}
		return text + fmt.Sprintf("shard: {t: *a%d}\n", levels)
	}
	nested := func(depth int) func(string) string {
		return func(alias string) string { return strings.Repeat("[", depth) + alias + strings.Repeat("]", depth) }
	}
	tenfold := func(alias string) string { return "[" + strings.Repeat(alias+",", 9) + alias + "]" }
	const tensor = "mesh: x=2\ntensors: {t: 'int8[8]'}\n"
	return []string{
		aliases("x", 330, nested(9000)),
		aliases("x", 330, nested(50)),
		aliases(strings.Repeat("x", 2000), 6, tenfold),
		aliases("x", 9, tenfold),
		tensor + "shard:\n" + joined(14, "", func(i int) string {
			return fmt.Sprintf("- {match: '{t,%d{0..4000}%s}', sharding: '[x]'}\n", i, strings.Repeat("{a}", 1300))
		}),
		tensor + "sources: {t: {concat: ['{0..4000}.x']}, '*.x': {concat: ['*.{0..250}" + strings.Repeat("y", 4000) + "']}}",
		"mesh: x=4194304@1-4194303,0\ntensors: {t: 'int8[8]'}",
		"mesh: x=2048,y=2048\ntensors: {t: 'int8[200000]'}\nshard: {t: '[" + strings.Repeat("101@x*y+", 1000) + "99000@y*x]'}",
	}
}
