package client

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Claim is an agent's hold on some ranks of a program. It lasts for as long
// as the agent keeps reporting.
type Claim struct {
	client  *Client
	request *pb.ClaimRanksRequest
}

// A Report is what an agent says of itself.
type Report struct {
	// Version is the one that the agent has, or is working on.
	Version int64
	// State is "loading", "waiting", "ready" or "failed".
	State string
	// Detail says what it waits for, or why it failed.
	Detail string
	// Held lists other versions that it still needs. Like Version, they are
	// not pruned.
	Held  []int64
	Ranks []RankReport
	// Commit is the ID of Version's commit.
	Commit string
	// Weights is the state of the weights that the ranks hold, or nil.
	Weights *pb.WeightsState
	// Unfilled names the first few tensors that nothing has filled, of UnfilledCount.
	Unfilled      []string
	UnfilledCount int
	// Torn lists the ranks on which an update was begun and never finished.
	Torn []int
	// Member is what distattrd's own agents exchange in order to change versions together. Others leave it nil.
	Member *pb.Member
}

// A RankReport says which device a rank's memory is on, and how large it is.
type RankReport struct {
	Rank   int
	Device string
	Bytes  int64
}

// Proto returns r as a message.
func (r Report) Proto() *pb.AgentReport {
	msg := &pb.AgentReport{
		Version:       r.Version,
		Commit:        r.Commit,
		State:         r.State,
		Detail:        strings.ToValidUTF8(r.Detail, "?"),
		HeldVersions:  r.Held,
		Weights:       r.Weights,
		Unfilled:      r.Unfilled,
		UnfilledCount: int32(r.UnfilledCount),
		Member:        r.Member,
	}
	for _, rank := range r.Torn {
		msg.TornRanks = append(msg.TornRanks, int32(rank))
	}
	for _, rank := range r.Ranks {
		msg.Ranks = append(msg.Ranks, &pb.AgentReport_Rank{
			Rank:   int32(rank.Rank),
			Device: rank.Device,
			Bytes:  rank.Bytes,
		})
	}
	return msg
}

// Claim takes all of the ranks, or fails with ErrClaimed and takes none. The
// program need not exist yet. The claim expires ttl after the last report; 0
// means 10 seconds, and the least is 2.
func (c *Client) Claim(ctx context.Context, name string, ranks []int, ttl time.Duration) (*Claim, error) {
	host, _ := os.Hostname() // It is only a label.
	req := &pb.ClaimRanksRequest{
		Name: name, Agent: fmt.Sprintf("%d-%s", os.Getpid(), strings.ToLower(rand.Text()[:10])),
		Host: host, TtlSeconds: int32((ttl + time.Second - 1) / time.Second),
	}
	for _, r := range ranks {
		if r != int(int32(r)) {
			return nil, fmt.Errorf("rank %d is out of range", r)
		}
		req.Ranks = append(req.Ranks, int32(r))
	}
	if _, err := c.service.ClaimRanks(ctx, req); err != nil {
		return nil, wrap(err)
	}
	return &Claim{c, req}, nil
}

// ID returns the name by which the server's status knows the agent.
func (c *Claim) ID() string { return c.request.Agent }

// Report records r and renews the claim. Call it on every change, and at least
// every third of the ttl. If the claim has expired, during an outage perhaps,
// Report makes it again; ErrClaimed then means that another agent came first,
// and ErrNotFound that the claim is renewed, but there is no program to report on.
func (c *Claim) Report(ctx context.Context, r Report) error {
	req := &pb.ReportRequest{Name: c.request.Name, Agent: c.request.Agent, Report: r.Proto()}
	_, err := c.client.service.Report(ctx, req)
	err = wrap(err)
	if !errors.Is(err, ErrNotFound) {
		return err
	}
	_, err = c.client.service.ClaimRanks(ctx, c.request)
	if err == nil {
		_, err = c.client.service.Report(ctx, req)
	}
	return wrap(err)
}

// Release frees the ranks at once. The last report stays on record.
func (c *Claim) Release(ctx context.Context) error {
	_, err := c.client.service.ReleaseRanks(ctx, &pb.ReleaseRanksRequest{Name: c.request.Name, Agent: c.request.Agent})
	return wrap(err)
}

// A Status says how far the agents have got with a version.
type Status struct {
	Version int64
	// Ranks counts the version's ranks. Missing lists those that no live agent
	// reports as ready at that version.
	Ranks   int
	Missing []int
}

// Status returns the state of the agents with respect to a version.
func (c *Client) Status(ctx context.Context, name string, version int64) (Status, error) {
	res, err := c.service.GetStatus(ctx, &pb.GetStatusRequest{Name: name, Version: version})
	if err != nil {
		return Status{}, wrap(err)
	}
	missing, err := mesh.ParseIDs(res.Missing)
	return Status{res.Version, int(res.Ranks), missing}, err
}

// Reload has all of a program's agents load their checkpoint again, and returns
// the state that they then hold. If one cannot, all keep what they had.
func (c *Client) Reload(ctx context.Context, name string) (*pb.WeightsState, error) {
	res, err := c.weights.Reload(ctx, &pb.ReloadRequest{Name: name})
	return res.GetWeights(), wrap(err)
}

// Save has a program's agents write their weights to the folder label under
// their --save-dir, and returns the state that was saved.
func (c *Client) Save(ctx context.Context, name, label string) (*pb.WeightsState, error) {
	res, err := c.weights.Save(ctx, &pb.SaveRequest{Name: name, Label: label})
	return res.GetWeights(), wrap(err)
}
