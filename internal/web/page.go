// Package web is the viewer: one page that draws a plan. The page either
// carries its plan, as a report, or fetches plans from the server that sent it.
package web

import (
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"fmt"
	"html"
	"net/http"
	"strings"
)

// PlanPath is where the served page asks for the result of Encode, with the
// query parameters name and version. With part=timeline it asks for that of
// EncodeTimeline, and with part=program and a rank for that of EncodeProgram.
// It is no part of the API.
const PlanPath = "/viewer/plan"

//go:embed assets
var assets embed.FS

// join concatenates assets. A browser hashes a script after dropping carriage
// returns, which a checkout may have added.
func join(names ...string) string {
	var all strings.Builder
	for _, name := range names {
		data, err := assets.ReadFile("assets/" + name)
		if err != nil {
			panic(err)
		}
		all.Write(data)
	}
	return strings.ReplaceAll(all.String(), "\r", "")
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

// A part is some gzipped JSON that a report carries, under a name such as "plan" or "program-3".
type part struct {
	name    string
	encoded []byte
}

// page returns the document and its content security policy. With no parts, it fetches them from its
// server. They go in as base64, so no name in them can end the element that holds it.
func page(title string, parts []part) (document []byte, policy string) {
	style := join("style.css")
	script := join("units.js", "dom.js", "address.js", "theme.js", "api.js", "loader.js", "mesh.js", "tiles.js",
		"tensors.js", "memory.js", "collectives.js", "tracks.js", "program.js", "time.js", "search.js",
		"plan.js", "report.js", "versions.js", "agents.js", "stored.js", "live.js", "main.js")
	policy = fmt.Sprintf("default-src 'none'; script-src %s; style-src %s; img-src data:; base-uri 'none'; "+
		"form-action 'none'; require-trusted-types-for 'script'",
		digest(script), digest(style))
	if len(parts) == 0 {
		policy += "; connect-src 'self'"
	}
	var carried strings.Builder
	for _, p := range parts {
		fmt.Fprintf(&carried, `<script id="part-%s" type="application/gzip">%s</script>`+"\n",
			p.name, base64.StdEncoding.EncodeToString(p.encoded))
	}
	return fmt.Appendf(nil, `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="%s">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>%s</title>
<style>%s</style>
<body>
<noscript>The viewer needs JavaScript.</noscript>
%s<script type="module">%s</script>
</html>
`, policy, html.EscapeString(title), style, carried.String(), script), policy
}

// Handler serves, at "/" only, a page that holds no data.
func Handler() http.Handler {
	document, policy := page("distattrd", nil)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path != "/":
			http.NotFound(w, r)
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			w.Header().Set("Allow", "GET, HEAD")
			http.Error(w, "the viewer answers only GET", http.StatusMethodNotAllowed)
		default:
			w.Header().Set("Content-Type", "text/html; charset=utf-8")
			w.Header().Set("Content-Security-Policy", policy+"; frame-ancestors 'none'")
			w.Header().Set("X-Content-Type-Options", "nosniff")
			w.Header().Set("Cache-Control", "no-cache")
			_, _ = w.Write(document)
		}
	})
}
