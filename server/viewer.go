package server

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"strconv"

	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
)

// Viewer returns the page that distattrd serve shows to a browser, for Config.Viewer.
// It holds no data, and asks for a token if the server needs one.
func Viewer() http.Handler { return web.Handler() }

var viewerPolicy = policy{role: Read, plans: true}

// viewerPlan returns a version, or a further part of it, as the viewer's page reads it. The
// form changes with the page, so it is kept out of the schema.
func (s *service) viewerPlan(r *http.Request) (encoded []byte, err error) {
	if _, err := s.access.admit(r.Header.Get("Authorization"), r.TLS, Read, "the viewer"); err != nil {
		return nil, err
	}
	query := r.URL.Query()
	number, err := strconv.ParseInt(cmp.Or(query.Get("version"), "0"), 10, 64)
	if err != nil {
		return nil, invalidf("version %.40q is not a number", query.Get("version"))
	}
	encode, err := viewerPart(query)
	if err != nil {
		return nil, err
	}
	if err := callOf(r.Context()).startPlanning(); err != nil {
		return nil, err
	}
	err = guarded(func() error {
		v, err := s.versions.get(r.Context(), query.Get("name"), number)
		if err != nil {
			return err
		}
		encoded, err = onCore(r.Context(), func() ([]byte, error) { return encode(r.Context(), v.plan) })
		return err
	})
	return encoded, err
}

// viewerPart returns the function that makes the part which a query asks for.
func viewerPart(query url.Values) (func(context.Context, *plan.Plan) ([]byte, error), error) {
	switch part := query.Get("part"); part {
	case "":
		return web.Encode, nil
	case "timeline":
		return func(ctx context.Context, p *plan.Plan) ([]byte, error) {
			encoded, err := web.EncodeTimeline(ctx, p)
			return encoded, refused(err)
		}, nil
	case "program":
		rank, err := strconv.Atoi(query.Get("rank"))
		if err != nil {
			return nil, invalidf("rank %.40q is not a number", query.Get("rank"))
		}
		return func(ctx context.Context, p *plan.Plan) ([]byte, error) {
			encoded, err := web.EncodeProgram(ctx, p, rank)
			return encoded, refused(err)
		}, nil
	default:
		return nil, invalidf("no part %.40q; there are timeline and program", part)
	}
}
