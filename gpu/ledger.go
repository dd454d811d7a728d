package gpu

import (
	"fmt"
	"math"
	"slices"
	"sync"
)

// An Account is a device's ordinal, or one of two groups.
type Account int

const (
	// HostGroup counts pinned buffers and the memory of simulated devices.
	HostGroup Account = -1
	// DeviceGroup counts the memory of all GPUs together.
	DeviceGroup Account = -2
)

func (a Account) String() string {
	switch a {
	case HostGroup:
		return "host memory"
	case DeviceGroup:
		return "all devices"
	}
	return fmt.Sprintf("device %d", int(a))
}

// Usage is the state of an account, in bytes. A Limit of 0 means none.
type Usage struct{ Used, Peak, Limit int64 }

// A Ledger counts memory against limits. The managers of one process share one.
type Ledger struct {
	mu       sync.Mutex
	accounts []Usage // indexed from DeviceGroup
}

// NewLedger returns a ledger for the ordinals 0 to devices-1, with no limits.
func NewLedger(devices int) *Ledger {
	return &Ledger{accounts: make([]Usage, max(devices, 0)+2)}
}

func (l *Ledger) find(a Account) (*Usage, error) {
	if devices := len(l.accounts) - 2; a < DeviceGroup || int(a) >= devices {
		return nil, invalid("unknown %v: the ledger has %d devices", a, devices)
	}
	return &l.accounts[a-DeviceGroup], nil
}

// SetLimit limits an account; 0 or less removes the limit. A limit below the
// current use evicts nothing, and later requests fail.
func (l *Ledger) SetLimit(a Account, limit int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	u, err := l.find(a)
	if err != nil {
		return err
	}
	u.Limit = max(limit, 0)
	return nil
}

// Usage reports on an account.
func (l *Ledger) Usage(a Account) (Usage, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	u, err := l.find(a)
	if err != nil {
		return Usage{}, err
	}
	return *u, nil
}

// A Charge is bytes counted in a ledger.
type Charge struct {
	ledger   *Ledger
	accounts []Account
	size     int64 // what is still counted; guarded by ledger.mu
}

// Reserve counts size bytes in all the accounts or, with a [LimitError], in
// none. Managers call it themselves; it is exported for memory that a program
// gets elsewhere.
func (l *Ledger) Reserve(size int64, accounts ...Account) (*Charge, error) {
	if err := checkSize("charge", size, 0); err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, a := range accounts {
		u, err := l.find(a)
		switch {
		case err != nil:
			return nil, err
		case slices.Contains(accounts[:i], a):
			return nil, invalid("%v is charged twice", a)
		case size > math.MaxInt64-u.Used:
			return nil, invalid("%v: %d more bytes overflow the count of %d", a, size, u.Used)
		case u.Limit > 0 && u.Used+size > u.Limit:
			return nil, &LimitError{What: a.String(), Limit: u.Limit, Used: u.Used, Request: size}
		}
	}
	c := &Charge{ledger: l, accounts: slices.Clone(accounts)}
	c.add(size)
	return c, nil
}

// Release takes the charge out of the ledger. Releasing again does nothing, so
// counts never go negative.
func (c *Charge) Release() {
	c.ledger.mu.Lock()
	defer c.ledger.mu.Unlock()
	c.add(-c.size)
}

func (c *Charge) add(n int64) {
	c.size += n
	for _, a := range c.accounts {
		u := &c.ledger.accounts[a-DeviceGroup]
		u.Used += n
		u.Peak = max(u.Peak, u.Used)
	}
}

// split moves n of c's bytes to a charge of their own.
func (c *Charge) split(n int64) *Charge {
	c.ledger.mu.Lock()
	defer c.ledger.mu.Unlock()
	c.size -= n
	return &Charge{ledger: c.ledger, accounts: c.accounts, size: n}
}
