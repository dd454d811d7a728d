// Package client calls a distattrd server.
//
// A Client takes the addresses of servers that share one store. When one fails
// it moves to the next and repeats the call; every write carries a request id,
// so it is applied once. Watches resume where they broke off.
//
// Writes are conditional unless told otherwise: each names the version that the
// writer last saw, and fails with [ErrConflict] if there is a newer one.
// [Client.Modify] wraps the usual loop of reading, editing and retrying.
package client

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"

	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
)

// Options configures New. The zero value suits a server on loopback.
type Options struct {
	// Token is a bearer token.
	Token string
	// TLS is for https addresses. Default: the system's roots, no certificate.
	TLS *tls.Config
	// Patience is how long a call is repeated after it first finds a server
	// unavailable. Every address is tried at least once. Default: 30 seconds.
	Patience time.Duration
}

// A Client is safe for concurrent use.
type Client struct {
	http     *http.Transport
	failover *failover
	service  rpc.ProgramServiceClient
	weights  rpc.WeightsServiceClient
	store    rpc.StoreServiceClient
	rank     rpc.RankServiceClient
	search   rpc.SearchServiceClient
}

// The server keeps single answers far below this.
const maxAnswerBytes = 1 << 30

// New returns a client of the servers at the given addresses, separated by
// commas: "http://127.0.0.1:7420", or just a host and port. It connects when
// first used, to one chosen at random.
func New(servers string, opts Options) (*Client, error) {
	token := strings.TrimSpace(opts.Token)
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("the token has a space, a line break or a character outside ASCII")
	}
	c := &Client{
		http: &http.Transport{
			Protocols:           new(http.Protocols),
			DialContext:         (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
			TLSClientConfig:     opts.TLS.Clone(),
			TLSHandshakeTimeout: 10 * time.Second,
			DisableCompression:  true,
			IdleConnTimeout:     time.Minute,
			// Pings tell a frozen server from one that is busy with a long call.
			HTTP2: &http.HTTP2Config{SendPingTimeout: 3 * time.Second, PingTimeout: 5 * time.Second},
		},
		failover: &failover{patience: cmp.Or(opts.Patience, 30*time.Second)},
	}
	c.http.Protocols.SetHTTP2(true)
	c.http.Protocols.SetUnencryptedHTTP2(true)
	for address := range strings.SplitSeq(servers, ",") {
		address = strings.TrimRight(strings.TrimSpace(address), "/")
		if !strings.Contains(address, "://") && opts.TLS != nil {
			address = "https://" + address
		} else if !strings.Contains(address, "://") {
			address = "http://" + address
		}
		u, err := url.Parse(address)
		if err == nil && u.User != nil {
			return nil, fmt.Errorf("server address %q: give a token in place of a user and password", u.Redacted())
		}
		if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" || u.RawQuery != "" {
			return nil, fmt.Errorf("server address %q: want http://HOST:PORT or https://HOST:PORT, "+
				"or several with commas between", servers)
		}
		c.failover.addresses = append(c.failover.addresses, address)
		c.failover.transports = append(c.failover.transports,
			connecthttp.NewTransport(bearer{c.http, token}, address, connecthttp.WithReadMaxBytes(maxAnswerBytes)))
	}
	c.failover.turn.Store(uint64(rand.Uint32()))
	c.service = rpc.NewProgramServiceClient(connect.NewClient(c.failover))
	c.weights = rpc.NewWeightsServiceClient(connect.NewClient(c.failover))
	c.store = rpc.NewStoreServiceClient(connect.NewClient(c.failover))
	c.rank = rpc.NewRankServiceClient(connect.NewClient(c.failover))
	c.search = rpc.NewSearchServiceClient(connect.NewClient(c.failover))
	return c, nil
}

// bearer sends requests with a token. It follows no redirect, which could take
// the token elsewhere.
type bearer struct {
	transport *http.Transport
	token     string
}

func (b bearer) Do(req *http.Request) (*http.Response, error) {
	if b.token != "" {
		req.Header.Set("Authorization", "Bearer "+b.token)
	}
	return b.transport.RoundTrip(req)
}

// Service returns the generated client, for the calls that have no method
// here. Its unary calls fail over and get request ids like any other; a stream
// that fails is not opened again, but the next goes to another server.
func (c *Client) Service() rpc.ProgramServiceClient { return c.service }

// WeightsService is Service for the calls that act on the agents' weights.
func (c *Client) WeightsService() rpc.WeightsServiceClient { return c.weights }

// StoreService is Service for the calls that check the store.
func (c *Client) StoreService() rpc.StoreServiceClient { return c.store }

// RankService is Service for the calls that return what a rank runs.
func (c *Client) RankService() rpc.RankServiceClient { return c.rank }

// SearchService is Service for the calls that find a plan.
func (c *Client) SearchService() rpc.SearchServiceClient { return c.search }

// Close closes the connections that no call is using.
func (c *Client) Close() { c.http.CloseIdleConnections() }
