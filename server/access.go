package server

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"

	"connectrpc.com/connect/v2"
)

// A Role says what a caller may do. Each includes those before it.
type Role int

// The roles.
const (
	anyone Role = iota
	// Read may call whatever changes nothing.
	Read
	// Agent may also claim ranks and report on them.
	Agent
	// Write may also change programs.
	Write
)

var roleNames = [...]string{anyone: "none", Read: "read", Agent: "agent", Write: "write"}

// String returns the role's name in lower case.
func (r Role) String() string {
	if r < 0 || int(r) >= len(roleNames) {
		return fmt.Sprintf("Role(%d)", int(r))
	}
	return roleNames[r]
}

// A Principal is someone who may call the server.
type Principal struct {
	// Name is recorded as the author of what the principal writes. Principals
	// may share one, as while a token is replaced, but must then have one role.
	Name string
	Role Role
	// Token is a bearer token of at least 16 characters. If it is empty, the
	// principal is whoever shows a verified client certificate whose common
	// name is Name, or any such certificate if Name is "*".
	Token string
}

const minTokenLength = 16

type access struct {
	// Tokens are looked up by digest, so the time taken says nothing about them.
	tokens map[[sha256.Size]byte]Principal
	certs  map[string]Principal
	hosts  []string
}

func (a *access) on() bool { return len(a.tokens)+len(a.certs) > 0 }

func newAccess(c *Config) (*access, error) {
	a := &access{tokens: map[[sha256.Size]byte]Principal{}, certs: map[string]Principal{}, hosts: []string{"localhost"}}
	if own, err := os.Hostname(); err == nil {
		a.hosts = append(a.hosts, strings.ToLower(own))
	}
	for _, h := range c.AllowHosts {
		a.hosts = append(a.hosts, hostOf(h))
	}
	if err := checkOneRoleEach(c.Principals); err != nil {
		return nil, err
	}
	for i, p := range c.Principals {
		digest := sha256.Sum256([]byte(p.Token))
		_, reused := a.tokens[digest]
		// A misplaced token could be in any field, so none is quoted.
		switch {
		case p.Name == "" || p.Role < Read || p.Role > Write:
			return nil, fmt.Errorf("principal %d needs a name, and the role read, agent or write", i+1)
		case p.Token == "" && (c.TLS == nil || c.TLS.ClientCAs == nil):
			return nil, fmt.Errorf("principal %d has no token, and without a client CA (--client-ca) "+
				"no certificate can stand for one", i+1)
		case p.Token == "":
			a.certs[p.Name] = p
		case len(p.Token) < minTokenLength:
			return nil, fmt.Errorf("principal %d: a token needs at least %d characters; "+
				"`openssl rand -hex 24` makes one", i+1, minTokenLength)
		case reused:
			return nil, fmt.Errorf("principal %d has the token of an earlier one", i+1)
		default:
			p.Token = ""
			a.tokens[digest] = p
		}
	}

	if !c.Insecure && !isLoopback(hostOf(c.Listen)) && (c.TLS == nil || !a.on()) {
		return nil, fmt.Errorf("listening on %s reaches beyond this machine, "+
			"so it needs TLS (--tls-cert, --tls-key) and tokens or client certificates (--access-file), "+
			"or else --insecure", c.Listen)
	}
	switch {
	case c.EtcdListen == "":
	case len(c.Etcd) > 0:
		return nil, errors.New("--etcd-listen is for the embedded etcd, which --etcd replaces; give one of them")
	case a.on():
		return nil, errors.New("--etcd-listen would let callers go round access control; " +
			"without it etcdctl connects through a socket in the data folder")
	case !c.Insecure && !isLoopback(hostOf(c.EtcdListen)):
		return nil, fmt.Errorf("the embedded etcd has no access control, so listening on %s needs --insecure",
			c.EtcdListen)
	}
	return a, nil
}

func checkOneRoleEach(principals []Principal) error {
	first := map[string]int{}
	for i, p := range principals {
		earlier, known := first[p.Name]
		if !known {
			first[p.Name] = i
		} else if role := principals[earlier].Role; role != p.Role && p.Name != "" {
			return fmt.Errorf("principals %d and %d have the same name, with the roles %v and %v; "+
				"a name can have only one", earlier+1, i+1, role, p.Role)
		}
	}
	return nil
}

func hostOf(address string) string {
	if host, _, err := net.SplitHostPort(address); err == nil {
		address = host
	}
	return strings.ToLower(strings.Trim(address, "[]"))
}

func isLoopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && ip.IsLoopback()
}

// admit returns the caller's name if it has the role needed for what.
func (a *access) admit(authorization string, state *tls.ConnectionState, need Role, what string) (string, error) {
	if !a.on() || need == anyone {
		return "", nil
	}
	var p Principal
	var known bool
	if authorization != "" {
		scheme, token, _ := strings.Cut(authorization, " ")
		p, known = a.tokens[sha256.Sum256([]byte(strings.TrimSpace(token)))]
		if !known || !strings.EqualFold(scheme, "Bearer") {
			return "", connect.NewError(connect.CodeUnauthenticated, "the server does not know that bearer token")
		}
	} else if state != nil && len(state.VerifiedChains) > 0 {
		name := state.VerifiedChains[0][0].Subject.CommonName
		p, known = a.certs[name]
		if !known {
			p, known = a.certs["*"]
		}
		p.Name = name
		if !known {
			return "", connect.Errorf(connect.CodeUnauthenticated,
				"the certificate's common name %q has no role on this server", name)
		}
	} else {
		return "", connect.NewError(connect.CodeUnauthenticated,
			"this server needs a bearer token (the Authorization header, or DISTATTR_TOKEN) or a client certificate")
	}
	if p.Role < need {
		return "", connect.Errorf(connect.CodePermissionDenied, "%s needs the %v role, and %q has %v",
			what, need, p.Name, p.Role)
	}
	return p.Name, nil
}

type callerKey struct{}

// caller returns the authenticated name, or "" with access control off.
func caller(ctx context.Context) string {
	name, _ := ctx.Value(callerKey{}).(string)
	return name
}

// checkBrowser refuses a request that a page from another site made a user's
// browser send.
func (a *access) checkBrowser(r *http.Request) error {
	// A page can have its own name resolve to 127.0.0.1, which makes us its
	// origin. It cannot change the Host header, nor pass TLS.
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	host := hostOf(r.Host)
	if r.TLS == nil && local != nil && local.IP.IsLoopback() && !slices.Contains(a.hosts, host) {
		if _, err := netip.ParseAddr(host); err != nil {
			return connect.Errorf(connect.CodePermissionDenied,
				"Host %q is not a name of this machine; behind a proxy, serve with --allow-host", r.Host)
		}
	}
	if origin := r.Header.Get("Origin"); origin != "" {
		if u, err := url.Parse(origin); err != nil || !strings.EqualFold(u.Host, r.Host) {
			return connect.Errorf(connect.CodePermissionDenied, "a page from %q may not call this server", origin)
		}
	}
	// An image or a link sends no Origin. Only the viewer may be linked to.
	if site := r.Header.Get("Sec-Fetch-Site"); site == "cross-site" || site == "same-site" {
		if r.URL.Path != "/" || r.Header.Get("Sec-Fetch-Dest") != "document" {
			return connect.NewError(connect.CodePermissionDenied, "a page from another site may not call this server")
		}
	}
	return nil
}
