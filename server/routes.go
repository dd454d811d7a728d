package server

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"path"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/internal/web"
	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
)

// service implements all the services. Its handlers decode, call the store or
// the planner, and leave errors for intercept to map.
type service struct {
	log      *slog.Logger
	access   *access
	store    *store.Store
	versions *versions
	answers  *cache[answerKey, []byte]
	metrics  *metrics
	jobs     *jobs

	reads, writes *lane
	// budgetScale multiplies every call's budget.
	budgetScale float64
	editors     turns
	interrupts  interrupts
	draining    atomic.Bool
}

func (s *service) routes(viewer http.Handler) http.Handler {
	mux := http.NewServeMux()
	connecthttp.Mount(mux, s.methods(),
		connecthttp.WithCodecs(codecs()...),
		// gzip costs more than sending all but the largest answers.
		connecthttp.WithCompressMinBytes(2*pieceBytes),
		connecthttp.WithConditionalOptions(func(spec connect.Spec) []connecthttp.Option {
			p := policies[spec.Procedure]
			return []connecthttp.Option{
				connecthttp.WithCompressors(s.laneOf(p.role).inflater), connecthttp.WithReadMaxBytes(p.maxBytes()),
			}
		}))
	errs := connecthttp.NewErrorWriter()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := s.ready(); err != nil {
			http.Error(w, "not ready; the log says why", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if _, err := s.access.admit(r.Header.Get("Authorization"), r.TLS, Read, "/metrics"); err != nil {
			_ = errs.Write(w, r, err)
			return
		}
		s.metrics.handler.ServeHTTP(w, r)
	})
	if viewer != nil {
		mux.Handle("/", viewer)
		mux.HandleFunc("GET "+web.PlanPath, func(w http.ResponseWriter, r *http.Request) {
			encoded, cause := s.viewerPlan(r)
			if cause != nil {
				err := toConnect(cause)
				s.log.Log(r.Context(), logLevel(err.Code()), "call failed",
					"method", web.PlanPath, "code", err.Code().String(), "error", cause)
				_ = errs.Write(w, r, err)
				return
			}
			w.Header().Set("Content-Type", "application/gzip")
			w.Header().Set("Cache-Control", "no-store")
			// If the caller has gone, there is nobody to tell.
			_ = callOf(r.Context()).answer(len(encoded), func() error {
				_, err := w.Write(encoded)
				return err
			})
		})
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		growStack()
		p := policies[r.URL.Path]
		if r.URL.Path == web.PlanPath {
			p = viewerPolicy
		}
		r, end := s.begin(w, r, p)
		defer end()
		if err := s.access.checkBrowser(r); err != nil {
			_ = errs.Write(w, r, err)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

// growStack gives a new goroutine the stack that a small call needs. Growing costs
// by the frame, and would otherwise happen at the call's deepest point.
//
//go:noinline
func growStack() {
	var frame [5 << 10]byte
	runtime.KeepAlive(&frame)
}

// intercept surrounds every call. It runs before the request is read, so a
// refusal costs no decoding.
func (s *service) intercept(next connect.ServerFunc) connect.ServerFunc {
	return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
		start, method := time.Now(), path.Base(spec.Procedure)
		var who string
		cause := guarded(func() (err error) {
			p, listed := policies[spec.Procedure]
			if !listed {
				method = "unknown"
				return connect.Errorf(connect.CodeUnimplemented, "no method %q", spec.Procedure)
			}
			if s.access.on() {
				call, _ := connect.CallInfoForServerContext(ctx)
				peer, _ := connecthttp.ServerInfoForContext(ctx)
				who, err = s.access.admit(call.RequestHeader().Get("Authorization"), peer.TLS(), p.role, method)
				if err != nil {
					return err
				}
				ctx = context.WithValue(ctx, callerKey{}, who)
			}
			return next(ctx, spec, callStream{stream, ctx, p.streamsIn})
		})
		took := time.Since(start)
		if cause == nil {
			s.metrics.observe(method, "ok", took)
			if policies[spec.Procedure].role == Write {
				s.log.Info("write", "method", method, "caller", who, "took", took)
			}
			return nil
		}
		err := toConnect(cause)
		s.metrics.observe(method, err.Code().String(), took)
		s.log.Log(ctx, logLevel(err.Code()), "call failed",
			"method", method, "caller", who, "code", err.Code().String(), "error", cause)
		return err
	}
}

func logLevel(code connect.Code) slog.Level {
	switch code {
	case connect.CodeInternal, connect.CodeDataLoss:
		return slog.LevelError
	case connect.CodeResourceExhausted, connect.CodeUnauthenticated, connect.CodePermissionDenied:
		return slog.LevelWarn
	}
	return slog.LevelDebug
}

func (s *service) ready() error {
	if s.draining.Load() {
		return connect.NewError(connect.CodeUnavailable, "the server is shutting down")
	}
	return s.store.Ready()
}

func (s *service) checkHealth(_ context.Context, _ connect.Spec, stream connect.ServerStream) error {
	var req grpc_health_v1.HealthCheckRequest
	if err := stream.Receive(&req); err != nil {
		return err
	}
	known := []string{
		"", rpc.ProgramServiceName, rpc.WeightsServiceName, rpc.StoreServiceName, rpc.RankServiceName,
		rpc.SearchServiceName,
	}
	if !slices.Contains(known, req.Service) {
		return connect.Errorf(connect.CodeNotFound, "no service %q; there is %s", req.Service, rpc.ProgramServiceName)
	}
	status := grpc_health_v1.HealthCheckResponse_SERVING
	if s.ready() != nil {
		status = grpc_health_v1.HealthCheckResponse_NOT_SERVING
	}
	return stream.Send(&grpc_health_v1.HealthCheckResponse{Status: status})
}
