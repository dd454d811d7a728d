package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	maxAgentRanks  = 16384
	maxReportBytes = 512 << 10
)

// An Agent is one process's claim on some ranks of a program, with its report.
type Agent struct {
	// ID is unique to the process.
	ID    string  `json:"id"`
	Host  string  `json:"host,omitempty"`
	Ranks []int64 `json:"ranks"`
	// Holds lists the versions that must not be pruned while the agent lives.
	Holds []int64 `json:"holds,omitempty"`
	// Report is JSON, or empty.
	Report json.RawMessage `json:"report,omitempty"`
	// Time is when the report last changed.
	Time time.Time `json:"time"`
	// Live is false once the claim has been released or has expired.
	Live bool `json:"-"`
}

func checkAgent(name, id string) error {
	return firstError(CheckName(name), checkWord("agent id", id))
}

// Claim gives the agent its ranks until it releases them or fails to report for
// ttl. It claims all or none, and repeating it is harmless. The program need not exist.
func (s *Store) Claim(ctx context.Context, name string, a Agent, ttl time.Duration) error {
	if err := checkAgent(name, a.ID); err != nil {
		return err
	}
	a.Ranks = slices.Compact(slices.Sorted(slices.Values(a.Ranks)))
	if len(a.Ranks) == 0 || a.Ranks[0] < 0 {
		return errorf(ErrInvalid, "agent %q: a claim needs at least one rank, and none below 0", a.ID)
	}
	if len(a.Ranks) > maxAgentRanks || len(a.Host) > maxNoteBytes {
		return errorf(ErrTooLarge, "agent %q: the limits are %d ranks and %d bytes of host name",
			a.ID, maxAgentRanks, maxNoteBytes)
	}
	key := s.keys.live(name) + a.ID
	perRank := weigh(s.keys.rank(name, 0), len(a.owner()))
	if err := s.reserve(ctx, name, weigh(key, len(encode(a)))+perRank*int64(len(a.Ranks))); err != nil {
		return err
	}
	lease, err := s.grant(ctx, ttl)
	if err != nil {
		return err
	}
	a.Time = now()
	res, err := s.do(ctx, clientv3.OpTxn([]clientv3.Cmp{absent(key)},
		[]clientv3.Op{clientv3.OpPut(key, encode(a), clientv3.WithLease(lease))},
		[]clientv3.Op{clientv3.OpGet(key)}))
	if err != nil {
		s.abandon(ctx, lease)
		return err
	}
	if txn := res.Txn(); !txn.Succeeded {
		// An earlier try got this far. Carry on under its lease.
		kv := txn.Responses[0].GetResponseRange().Kvs[0]
		if earlier := clientv3.LeaseID(kv.Lease); earlier != lease {
			s.abandon(ctx, lease)
			lease = earlier
		}
		var old Agent
		if json.Unmarshal(kv.Value, &old) != nil || !slices.Equal(old.Ranks, a.Ranks) {
			return errorf(ErrInvalid, "agent %q has already claimed other ranks of %q; release them first", a.ID, name)
		}
	}
	for batch := range slices.Chunk(a.Ranks, txnOps) {
		if err := s.claimBatch(ctx, name, a, batch, lease); err != nil {
			s.abandon(ctx, lease)
			return err
		}
	}
	return nil
}

type rankOwner struct {
	Agent string `json:"agent"`
	Host  string `json:"host,omitempty"`
}

// owner returns the value of each of the agent's rank keys.
func (a Agent) owner() string { return encode(rankOwner{a.ID, fmt.Sprintf("%.253s", a.Host)}) }

// existing returns the head of a program that exists. Damage does not count
// against it, since its agents still run.
func (s *Store) existing(ctx context.Context, name string) (Head, error) {
	h, err := s.Peek(ctx, name)
	if err != nil || h.exists() {
		return h, err
	}
	return h, h.live()
}

// claimBatch has one key for each rank, so agents that start together compete
// only if they really overlap.
func (s *Store) claimBatch(ctx context.Context, name string, a Agent, ranks []int64, lease clientv3.LeaseID) error {
	var cmps []clientv3.Cmp
	var puts, gets []clientv3.Op
	owner := a.owner()
	for _, r := range ranks {
		key := s.keys.rank(name, r)
		cmps = append(cmps, absent(key))
		puts = append(puts, clientv3.OpPut(key, owner, clientv3.WithLease(lease)))
		gets = append(gets, clientv3.OpGet(key))
	}
	res, err := s.do(ctx, clientv3.OpTxn(cmps, puts, gets))
	if err != nil || res.Txn().Succeeded {
		return err
	}
	for i, r := range res.Txn().Responses {
		for _, kv := range r.GetResponseRange().Kvs {
			if clientv3.LeaseID(kv.Lease) == lease {
				continue
			}
			var other rankOwner
			_ = json.Unmarshal(kv.Value, &other) // The rank is taken, whoever has it.
			e := errorf(ErrExists, "program %q: rank %d is claimed by agent %q on host %q; "+
				"if that agent has died, its claim expires within seconds",
				name, ranks[i], other.Agent, other.Host)
			e.Rank, e.Agent = ranks[i], other.Agent
			return e
		}
	}
	return nil
}

// Report renews the agent's claim, and records the report if it has changed.
// ErrNotFound means that the claim has expired, or that there is no program to
// record it for. The claim is renewed even then.
func (s *Store) Report(ctx context.Context, name, id string, holds []int64, report []byte) (changed bool, err error) {
	if err := checkAgent(name, id); err != nil {
		return false, err
	}
	if len(report) > maxReportBytes || len(holds) > 1024 {
		return false, errorf(ErrTooLarge, "agent %q: the limits are %d bytes of report and 1024 versions held",
			id, maxReportBytes)
	}
	if len(report) > 0 && !json.Valid(report) {
		return false, errorf(ErrInvalid, "agent %q: the report is not JSON", id)
	}
	lost := errorf(ErrNotFound, "agent %q has no claim on program %q, or it has expired; claim the ranks again",
		id, name)
	kv, _, err := s.getKey(ctx, s.keys.live(name)+id)
	if err != nil {
		return false, err
	}
	a, readable := decodeAgent(kv)
	if !readable {
		return false, lost
	}
	first := a.Holds == nil && a.Report == nil
	a.Holds, a.Report = holds, report
	changed = encode(a) != string(kv.Value)
	err = s.renew(ctx, clientv3.LeaseID(kv.Lease))
	// Most reports only renew a claim. For those, the head cached by the watch is proof enough that
	// the program exists.
	if err == nil && s.Sight(name).Latest == 0 {
		_, err = s.existing(ctx, name)
	}
	if err == nil && changed {
		err = s.storeReport(ctx, name, a, kv, first)
	}
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return false, lost
	}
	return changed && err == nil, err
}

// storeReport replaces the agent's record, and its lasting copy. That is keyed by
// the first rank, so that an agent's successor replaces it.
func (s *Store) storeReport(ctx context.Context, name string, a Agent, old *mvccpb.KeyValue, first bool) error {
	a.Time = now()
	text, lasting := encode(a), fmt.Sprintf("%s%010d", s.keys.reports(name), a.Ranks[0])
	growth := 2 * int64(len(text)-len(old.Value))
	if first {
		growth += weigh(lasting, len(old.Value))
	}
	if err := s.reserve(ctx, name, growth); err != nil {
		return err
	}
	for {
		h, err := s.existing(ctx, name)
		if err != nil {
			return err
		}
		ok, err := s.txn(ctx, []clientv3.Cmp{modifiedAt(s.keys.head(name), h.Revision)},
			clientv3.OpPut(string(old.Key), text, clientv3.WithLease(clientv3.LeaseID(old.Lease))),
			clientv3.OpPut(lasting, text))
		if ok || err != nil {
			return err
		}
	}
}

// Release ends the agent's claim, if it has one. Its last report stays.
func (s *Store) Release(ctx context.Context, name, id string) error {
	if err := checkAgent(name, id); err != nil {
		return err
	}
	kv, _, err := s.getKey(ctx, s.keys.live(name)+id)
	if kv == nil {
		return err
	}
	return s.retry(ctx, func(ctx context.Context) error {
		_, err := s.etcd.Revoke(ctx, clientv3.LeaseID(kv.Lease))
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return nil
		}
		return err
	})
}

// Agents returns the live agents, and the last reports of dead ones that no
// live agent has replaced, by first rank. It leaves out unreadable records.
func (s *Store) Agents(ctx context.Context, name string) ([]Agent, error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	live, err := s.scanAgents(ctx, s.keys.live(name), 0)
	if err != nil {
		return nil, err
	}
	agents := live.agents
	claimed := map[int64]bool{}
	for i, a := range agents {
		agents[i].Live = true
		for _, r := range a.Ranks {
			claimed[r] = true
		}
	}
	reports, err := s.scanAgents(ctx, s.keys.reports(name), live.read)
	for _, a := range reports.agents {
		if slices.ContainsFunc(a.Ranks, func(r int64) bool { return !claimed[r] }) {
			agents = append(agents, a)
		}
	}
	slices.SortStableFunc(agents, func(a, b Agent) int { return cmp.Compare(a.Ranks[0], b.Ranks[0]) })
	return agents, err
}

// agentRecords is what one folder of claims or reports held at revision read.
type agentRecords struct {
	agents []Agent
	// unreadable has the keys of the other records.
	unreadable []string
	read       int64
}

func decodeAgent(kv *mvccpb.KeyValue) (a Agent, readable bool) {
	readable = kv != nil && json.Unmarshal(kv.Value, &a) == nil && len(a.Ranks) > 0
	return a, readable
}

func (s *Store) scanAgents(ctx context.Context, prefix string, rev int64) (agentRecords, error) {
	var found agentRecords
	read, err := s.scan(ctx, prefix, rev, func(kv *mvccpb.KeyValue) error {
		if a, readable := decodeAgent(kv); readable {
			found.agents = append(found.agents, a)
		} else {
			found.unreadable = append(found.unreadable, string(kv.Key))
		}
		return nil
	})
	found.read = read
	return found, err
}

// dropUnreadableAgents deletes such claims. An agent that still runs makes its own again.
func (s *Store) dropUnreadableAgents(ctx context.Context, name string) error {
	live, err := s.scanAgents(ctx, s.keys.live(name), 0)
	if err != nil {
		return err
	}
	var victims []span
	for _, key := range live.unreadable {
		victims = append(victims, span{key: key})
	}
	return s.dropUntouched(ctx, victims, live.read)
}
