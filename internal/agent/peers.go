package agent

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"net/http"
	"time"

	"github.com/distattr/distattrd/internal/peer"
)

// servePeers answers other agents until stop is called.
func (a *agent) servePeers() (stop func(), err error) {
	a.lender.Stall = a.TTL
	listener := a.Peers
	if a.PeerTLS {
		var config *tls.Config
		config, a.certificate, err = peer.NewIdentity()
		if err != nil {
			return nil, err
		}
		listener = tls.NewListener(listener, config)
	}
	s := &http.Server{
		Handler: a.lender.Handler(), ReadTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
		ErrorLog: slog.NewLogLogger(a.Log.Handler(), slog.LevelDebug),
	}
	go func() {
		if err := s.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			a.Log.Warn("cannot serve other agents", "cause", err)
		}
	}()
	return func() { _ = s.Close() }, nil
}
