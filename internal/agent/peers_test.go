package agent_test

import (
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/distattr/distattrd/client"
)

// A faultyListener passes what its connections write through spoil, while that is set.
type faultyListener struct {
	net.Listener
	spoil *atomic.Pointer[func(net.Conn, []byte) []byte]
}

type faultyConn struct {
	net.Conn
	faultyListener
}

func (l faultyListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return &faultyConn{conn, l}, err
}

func (c *faultyConn) Close() error { return c.Conn.Close() }

func (c *faultyConn) Write(data []byte) (int, error) {
	sent := data
	if spoil := c.spoil.Load(); spoil != nil {
		sent = (*spoil)(c.Conn, append([]byte{}, data...))
	}
	_, err := c.Conn.Write(sent)
	return len(data), err
}

func TestAFaultyPeerLeavesTheOldVersionWhole(t *testing.T) {
	for reason, spoil := range map[string]func(net.Conn, []byte) []byte{
		"do not match their checksum": func(_ net.Conn, data []byte) []byte {
			data[len(data)-5] ^= 1
			return data
		},
		"it has stalled": func(_ net.Conn, data []byte) []byte { return data[:len(data)-1] },
		"its answer broke off": func(conn net.Conn, data []byte) []byte {
			must(conn.Write(data[:len(data)-1]))
			must(0, conn.Close())
			return nil
		},
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "host")
			n.push("[tp, _]", 8)
			var fault atomic.Pointer[func(net.Conn, []byte) []byte]
			fault.Store(&spoil)
			lender := n.lending(n.member(1))
			lender.Peers = faultyListener{lender.Peers, &fault}
			n.startWith(lender)
			n.startWith(n.lending(n.member(0)))
			n.ready()
			w := n.attach(current)
			w.set("b", 5, 6)
			w.close()
			n.push("[_, tp]", 8)
			n.refused(reason)
			old := []*worker{n.attachRank(0, current), n.attach(current)}
			old[0].has("b", 10, 11)
			old[1].has("b", 5, 6)

			fault.Store(nil)
			n.attachRank(0, client.AttachOptions{Version: 2}).has("b", 10, 5)
		})
	}
}

func TestAPeerThatDiesInTheRound(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	reached := make(chan struct{}, 1)
	var fault atomic.Pointer[func(net.Conn, []byte) []byte]
	fault.Store(new(func(net.Conn, []byte) []byte {
		reached <- struct{}{}
		return nil
	}))
	lender := n.lending(n.member(1))
	lender.Peers = faultyListener{lender.Peers, &fault}
	stop := n.startWith(lender)
	n.startWith(n.lending(n.member(0)))
	n.ready()
	for rank := range 2 {
		w := n.attachRank(rank, current)
		w.set("b", 5, 6)
		w.close()
	}
	n.push("[_, tp]", 8)
	<-reached
	stop()
	n.refused("rank")
	w := n.attachRank(0, current)
	w.has("b", 5, 6)
	if w.Version != 1 {
		t.Errorf("it offers version %d", w.Version)
	}
}

func TestPeersOverTLS(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.push("[tp, _]", 8)
		var plain atomic.Bool
		var tap atomic.Pointer[func(net.Conn, []byte) []byte]
		tap.Store(new(func(_ net.Conn, data []byte) []byte {
			if strings.Contains(string(data), "HTTP/") {
				plain.Store(true)
			}
			return data
		}))
		for rank := range 2 {
			c := n.lending(n.member(rank))
			c.Peers, c.PeerTLS = faultyListener{c.Peers, &tap}, true
			n.startWith(c)
		}
		n.attach(current).set("b", 5, 6)
		n.ready()
		n.push("[_, tp]", 8)
		n.attachRank(0, client.AttachOptions{Version: 2}).has("b", 10, 5)
		if plain.Load() {
			n.Error("an answer went in the clear")
		}
	})
}

func TestPeerListenBeyondLoopbackNeedsTLS(t *testing.T) {
	n := newNode(t, "host")
	out, err := n.command("agent", "m", "--ranks", "0", "--device", "host", "--peer-listen", ":0").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "needs an https --server and a token or --cert, or else --insecure") {
		t.Errorf("%v: %s", err, out)
	}
}
