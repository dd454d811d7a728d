package server

import (
	"cmp"
	"net/http"
	"strconv"

	"github.com/distattr/distattrd/internal/web"
)

var viewerPolicy = policy{role: Read, plans: true}

// viewerPlan returns a version, or its timeline, as the viewer's page reads it. The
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
	part := query.Get("part")
	if part != "" && part != "timeline" {
		return nil, invalidf("no part %.40q; the only one is timeline", part)
	}
	if err := callOf(r.Context()).startPlanning(); err != nil {
		return nil, err
	}
	err = guarded(func() error {
		v, err := s.versions.get(r.Context(), query.Get("name"), number)
		if err != nil {
			return err
		}
		encoded, err = onCore(r.Context(), func() ([]byte, error) {
			if part == "" {
				return web.Encode(r.Context(), v.plan)
			}
			timeline, err := web.EncodeTimeline(r.Context(), v.plan)
			return timeline, refused(err)
		})
		return err
	})
	return encoded, err
}
