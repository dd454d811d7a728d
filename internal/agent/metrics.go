package agent

import (
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/distattr/distattrd/gpu"
)

func metric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("distattr_agent_"+name, help, labels, nil)
}

var (
	stateMetric   = metric("state", "1 for the state of the last report, and 0 for the others.", "state")
	wantedMetric  = metric("wanted_version", "The version to hold, or 0 for none.")
	heldMetric    = metric("version", "The version that is whole in memory, or 0 for none.")
	workersMetric = metric("workers", "Open attachments, to any version.")
	copiedMetric  = metric("copied_bytes_total",
		"Bytes that new versions have taken from running ones, this agent's or another's.")
	sentMetric  = metric("sent_bytes_total", "Bytes of weights sent to other agents.")
	usedMetric  = metric("memory_bytes", "Memory held, over all versions.", "device")
	peakMetric  = metric("memory_peak_bytes", "The most memory held so far.", "device")
	limitMetric = metric("memory_limit_bytes", "The limit on memory held, or 0 for none.", "device")
)

// serveMetrics answers on Metrics until stop is called. The devices must be open.
func (a *agent) serveMetrics() (stop func()) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(a.collect), collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	s := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	go func() {
		if err := s.Serve(a.Metrics); !errors.Is(err, http.ErrServerClosed) {
			a.Log.Warn("cannot serve metrics", "cause", err)
		}
	}()
	return func() { _ = s.Close() }
}

func (a *agent) collect(out chan<- prometheus.Metric) {
	gauge := func(d *prometheus.Desc, value int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(value), labels...)
	}
	var held, workers int64
	a.mu.Lock()
	now, wanted := a.status.state, a.catalog.wanted.Version
	if a.current != nil {
		held = a.current.Version
	}
	for _, h := range a.holdings() {
		workers += int64(h.workers)
	}
	a.mu.Unlock()

	for _, state := range []string{stateLoading, stateWaiting, stateReady, stateFailed} {
		var is int64
		if state == now {
			is = 1
		}
		gauge(stateMetric, is, state)
	}
	gauge(wantedMetric, wanted)
	gauge(heldMetric, held)
	gauge(workersMetric, workers)
	out <- prometheus.MustNewConstMetric(copiedMetric, prometheus.CounterValue, float64(a.copiedBytes.Load()))
	out <- prometheus.MustNewConstMetric(sentMetric, prometheus.CounterValue, float64(a.lender.Sent.Load()))
	for ordinal, m := range a.managers {
		if u, err := m.Ledger().Usage(gpu.Account(ordinal)); err == nil {
			gauge(usedMetric, u.Used, strconv.Itoa(ordinal))
			gauge(peakMetric, u.Peak, strconv.Itoa(ordinal))
			gauge(limitMetric, u.Limit, strconv.Itoa(ordinal))
		}
	}
}
