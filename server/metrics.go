package server

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// metrics has a registry of its own, since etcd fills the default one.
type metrics struct {
	handler http.Handler
	calls   *prometheus.CounterVec
	seconds *prometheus.HistogramVec
	loads   prometheus.Counter
}

func newMetrics(s *service) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	with := promauto.With(registry)
	gauge := func(name, help string, value func() int64) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	gauge("distattr_watchers", "Open watches and long polls.", func() int64 {
		return s.reads.watchers.inside.Load() + s.writes.watchers.inside.Load()
	})
	gauge("distattr_planning", "Calls that plan, running or waiting.", func() int64 {
		return s.reads.planning.inside.Load() + s.writes.planning.inside.Load()
	})
	gauge("distattr_cache_bytes", "Estimated memory of the cached versions.", func() int64 { return s.versions.size() })
	gauge("distattr_ready", "1 if etcd answers and the server is not shutting down.", func() int64 {
		if s.ready() != nil {
			return 0
		}
		return 1
	})
	return &metrics{
		handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}),
		calls: with.NewCounterVec(prometheus.CounterOpts{
			Name: "distattr_calls_total", Help: "Finished calls, by method and Connect code.",
		}, []string{"method", "code"}),
		seconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "distattr_call_seconds",
			Help:    "How long calls took, by method.",
			Buckets: prometheus.ExponentialBuckets(1e-4, 4, 10),
		}, []string{"method"}),
		loads: with.NewCounter(prometheus.CounterOpts{
			Name: "distattr_version_loads_total",
			Help: "Versions read from etcd.",
		}),
	}
}

func (m *metrics) observe(method, code string, took time.Duration) {
	m.calls.WithLabelValues(method, code).Inc()
	m.seconds.WithLabelValues(method).Observe(took.Seconds())
}
