package server

import (
	"context"
	"errors"
	"net/http/httptest"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"

	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
)

// Procedures lists every method that the server has, for the test of roles.
func (s *Server) Procedures() (all []connect.Spec) {
	for spec := range s.service.methods().Specs() {
		all = append(all, spec)
	}
	return all
}

func TestPanicFailsOneCall(t *testing.T) {
	s, err := Start(t.Context(), Config{Listen: "127.0.0.1:0", DataDir: t.TempDir(), MaxPlanning: 1})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Shutdown(t.Context()) //nolint:errcheck // Nothing is in flight.
	svc := s.service
	call := svc.intercept(func(ctx context.Context, _ connect.Spec, _ connect.ServerStream) error {
		_, err := onCore(ctx, func() (int, error) { panic("secret") })
		return err
	})
	// More panics than there are cores or places, each of which must be given back.
	for range cap(svc.writes.cores) + 1 {
		r, end := svc.begin(httptest.NewRecorder(), httptest.NewRequest("POST", "/", nil), policies[rpc.ProgramServicePutProgramProcedure])
		if err := callOf(r.Context()).startPlanning(); err != nil {
			t.Fatal(err)
		}
		err := call(r.Context(), connect.Spec{Procedure: rpc.ProgramServicePutProgramProcedure}, nil)
		end()
		if connect.CodeOf(err) != connect.CodeInternal || strings.Contains(err.Error(), "secret") {
			t.Fatal(err)
		}
	}
}

func TestCacheKeepsNoFailure(t *testing.T) {
	c := newCache[string, int](10)
	if _, err := c.get(t.Context(), "k", func(context.Context) (int, int64, error) { panic("load") }); err == nil {
		t.Fatal("a panic in a load is no error")
	}

	// The first caller's giving up must not fail the load for the second.
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	proceed := make(chan struct{})
	if _, err := c.get(gone, "k", func(ctx context.Context) (int, int64, error) {
		<-proceed
		return 7, 1, ctx.Err()
	}); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	close(proceed)
	if v, err := c.get(t.Context(), "k", nil); v != 7 || err != nil {
		t.Fatal(v, err)
	}
}
