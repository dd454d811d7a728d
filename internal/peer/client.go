package peer

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"
)

// A Client reads one other agent's memory during one round.
type Client struct {
	url, secret string
	stall       time.Duration
	transport   *http.Transport
}

// NewClient returns a client of the agent at an address. certificate is the
// digest of that agent's, or empty if it has no TLS. A read fails once nothing
// has arrived for stall.
func NewClient(address string, certificate []byte, secret string, stall time.Duration) *Client {
	c := &Client{
		secret:    secret,
		stall:     stall,
		transport: &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 8},
	}
	target := url.URL{Scheme: "http", Host: address, Path: path}
	if len(certificate) > 0 {
		target.Scheme = "https"
		c.transport.TLSClientConfig = &tls.Config{
			MinVersion: tls.VersionTLS13,
			// The server vouches for this one certificate, so there is no chain to verify.
			InsecureSkipVerify: true,
			VerifyConnection: func(state tls.ConnectionState) error {
				if shown := sha256.Sum256(state.PeerCertificates[0].Raw); !bytes.Equal(shown[:], certificate) {
					return errors.New("its certificate is not the one that it gave the server")
				}
				return nil
			},
		}
	}
	c.url = target.String()
	return c
}

// Close closes the connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Read asks for up to MaxBlocks blocks, and calls take for each in turn. take
// must call fill once, which reads the block and checks it.
func (c *Client) Read(
	ctx context.Context, blocks []Block, take func(i int, fill func(packed []byte) error) error,
) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(c.stall, func() {
		cancel(fmt.Errorf("it has stalled: nothing arrived for %v", c.stall))
	})
	defer watchdog.Stop()
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()
	body, err := c.ask(ctx, blocks)
	if err != nil {
		return err
	}
	defer body.Close()
	for i, b := range blocks {
		err := take(i, func(packed []byte) error {
			watchdog.Reset(c.stall)
			return readBlock(body, b, packed)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) ask(ctx context.Context, blocks []Block) (io.ReadCloser, error) {
	list, err := json.Marshal(blocks)
	if err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url, bytes.NewReader(list))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+c.secret)
	// The transport follows no redirect, which could take the secret elsewhere.
	res, err := c.transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if res.StatusCode != http.StatusOK {
		defer res.Body.Close()
		reason, _ := io.ReadAll(io.LimitReader(res.Body, 200)) // The status alone will do.
		return nil, fmt.Errorf("it answered %s: %s", res.Status, bytes.TrimSpace(reason))
	}
	return res.Body, nil
}

func readBlock(body io.Reader, b Block, packed []byte) error {
	var sum [checksumBytes]byte
	for _, part := range [][]byte{packed, sum[:]} {
		if _, err := io.ReadFull(body, part); err != nil {
			return fmt.Errorf("its answer broke off: %w", err)
		}
	}
	if !bytes.Equal(sum[:], checksum(b, packed)) {
		return fmt.Errorf("the bytes that it sent of rank %d do not match their checksum", b.Rank)
	}
	return nil
}
