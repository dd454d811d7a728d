package web_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/server"
)

const readToken, writeToken = "read-0123456789abcdef", "write-0123456789abcdef"

// serve starts a server with access control, and returns a client that may write.
func serve(t *testing.T) (string, *client.Client) {
	s, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", DataDir: t.TempDir(), Viewer: server.Viewer(),
		Principals: []server.Principal{
			{Name: "reader", Role: server.Read, Token: readToken}, {Name: "writer", Role: server.Write, Token: writeToken},
		}})
	check(t, err)
	t.Cleanup(func() { _ = s.Shutdown(context.Background()) })
	c, err := client.New(s.URL(), client.Options{Token: writeToken})
	check(t, err)
	t.Cleanup(c.Close)
	return s.URL(), c
}

func TestRoutes(t *testing.T) {
	url, c := serve(t)
	_, err := c.Push(t.Context(), "m", 0, nil, planOf(t, "", kindsOfLayout).Spec(), nil)
	check(t, err)
	for _, test := range []struct {
		method, path, token string
		status              int
	}{
		{"GET", "/", "", 200},
		{"POST", "/", "", 405},
		{"GET", "/other", "", 404},
		{"GET", web.PlanPath + "?name=m", readToken, 200},
		{"GET", web.PlanPath + "?name=m", "", 401},
		{"GET", web.PlanPath + "?name=m", "unknown", 401},
		{"GET", web.PlanPath + "?name=m&version=2", readToken, 404},
		{"GET", web.PlanPath + "?name=m&version=x", readToken, 400},
		{"GET", web.PlanPath + "?name=m&part=timeline", "", 401},
		{"GET", web.PlanPath + "?name=m&part=timeline", readToken, 400},
		{"GET", web.PlanPath + "?name=m&part=program&rank=7", readToken, 200},
		{"GET", web.PlanPath + "?name=m&part=program&rank=7", "", 401},
		{"GET", web.PlanPath + "?name=m&part=program&rank=8", readToken, 404},
		{"GET", web.PlanPath + "?name=m&part=program", readToken, 400},
		{"GET", web.PlanPath + "?name=m&part=other", readToken, 400},
		{"GET", web.PlanPath, readToken, 400},
	} {
		req, err := http.NewRequestWithContext(t.Context(), test.method, url+test.path, nil)
		check(t, err)
		if test.token != "" {
			req.Header.Set("Authorization", "Bearer "+test.token)
		}
		res, err := http.DefaultClient.Do(req)
		check(t, err)
		res.Body.Close()
		if res.StatusCode != test.status {
			t.Errorf("%+v: got status %d", test, res.StatusCode)
		}
		policy := res.Header.Get("Content-Security-Policy")
		if test.path == "/" && test.status == 200 && !strings.HasPrefix(policy, "default-src 'none'") {
			t.Errorf("the page's policy is %q", policy)
		}
	}
}

func TestLive(t *testing.T) {
	url, c := serve(t)
	b, ctx := newTab(t), t.Context()
	b.do(chromedp.Navigate(url))
	b.sees("h2", "needs a token")
	b.press("wrong" + kb.Enter)
	b.sees(".bad", "does not know that token")
	b.press(readToken + kb.Enter)
	b.sees("main", "Nothing is stored yet")

	p := planOf(t, "../../testdata/tiny-llama.onnx.gz", readFile(t, "../../testdata/tiny-llama.yaml"))
	_, err := c.Push(ctx, "tiny", 0, p.Graph().Program(), p.Spec(), nil)
	check(t, err)
	b.sees("td a", "tiny")
	b.do(chromedp.Click(chromedp.CSS("td a")))
	b.painted()
	b.search("lm_head.weight")
	b.sees(".facts", "[tp, _]")

	// The page follows the active version, and stays at its tensor.
	_, err = c.Update(ctx, "tiny", 1, []*plan.Edit{client.Shard("lm_head.weight", "[_, tp]")}, nil)
	check(t, err)
	b.sees(".facts", "[_, tp]")
	b.press(kb.ArrowDown + "5")
	b.sees("tr", "2 active", "lm_head.weightresharded")
	b.shoot("versions")

	b.press("6")
	b.sees(".ready", "0 of 4 ranks")
	claim, err := c.Claim(ctx, "tiny", []int{0, 1}, time.Minute)
	check(t, err)
	check(t, claim.Report(ctx, client.Report{
		Version: 2, State: "ready", Ranks: []client.RankReport{{Rank: 0, Bytes: 1024}, {Rank: 1, Bytes: 1024}},
	}))
	b.sees(".ready", "2 of 4 ranks", "Missing: 2-3")
	b.shoot("agents")

	// A program with no attributes, and so no mesh, can be shown too.
	_, err = c.Put(ctx, "bare", 0, p.Graph().Program(), nil, nil)
	check(t, err)
	b.text(`location.hash = "name=bare&tab=agents&tensor=lm_head.weight"`)
	b.sees(".ready", "version 1")
	b.press("2")
	b.sees("main", "Not worked out")
	b.press("1")
	b.sees(".detail h2", "lm_head.weight")

	check(t, c.Delete(ctx, "bare", false))
	b.sees("main", `There is no program "bare"`)
}
