package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"

	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

const pieceBytes = 1 << 20

// WriteOptions adjusts a write. Nil is the same as the zero value.
type WriteOptions struct {
	// Message and Author go into the history. With access control on, the
	// server records the caller's name as the author.
	Message, Author string
	// Inactive stores the version without making it the active one.
	Inactive bool
	// Force stores a plan even if it does not fit.
	Force bool
	// Replace lets Put and Push drop the edits that the latest version has.
	Replace bool
	// RequestID lets the caller itself repeat a write safely, as after a crash.
	// Default: a new one for each call.
	RequestID string
	// IfCommit, if set, must be the ID of the latest version's [Commit]. Unlike a
	// number, that cannot pass to another version through a delete and a restore.
	IfCommit string
}

// A Result describes the version that a write stored.
type Result struct {
	Version  int64
	Summary  *plan.Summary
	Warnings []string
}

func condition(ifVersion int64) *int64 {
	if ifVersion == Any {
		return nil
	}
	return &ifVersion
}

// Put stores a program as stated: checked, with nothing filled in. ifVersion
// must be the latest version, 0 for a new program, or Any. A nil program stands
// for the stored one, and spec may be nil if the program has its own meshes.
func (c *Client) Put(
	ctx context.Context, name string, ifVersion int64, p *program.Program, spec *plan.Spec, opts *WriteOptions,
) (Result, error) {
	return c.upload(ctx, name, ifVersion, p, spec, opts, false)
}

// Push is Put, but has the server complete the program first.
func (c *Client) Push(
	ctx context.Context, name string, ifVersion int64, p *program.Program, spec *plan.Spec, opts *WriteOptions,
) (Result, error) {
	return c.upload(ctx, name, ifVersion, p, spec, opts, true)
}

func (c *Client) upload(
	ctx context.Context,
	name string,
	ifVersion int64,
	p *program.Program,
	spec *plan.Spec,
	opts *WriteOptions,
	complete bool,
) (Result, error) {
	opts = cmp.Or(opts, &WriteOptions{})
	messages := []*pb.UploadProgramRequest{{Request: &pb.PutProgramRequest{
		Name:      name,
		Spec:      spec,
		Complete:  complete,
		IfVersion: condition(ifVersion),
		RequestId: cmp.Or(opts.RequestID, rand.Text()),
		Message:   opts.Message,
		Author:    opts.Author,
		Inactive:  opts.Inactive,
		Force:     opts.Force,
		Replace:   opts.Replace,
		IfCommit:  opts.IfCommit,
	}}}
	if p != nil {
		if err := p.Verify(); err != nil {
			return Result{}, err
		}
		packed, err := p.MarshalBinary()
		if err != nil {
			return Result{}, err
		}
		for piece := range slices.Chunk(packed, pieceBytes) {
			messages = append(messages, &pb.UploadProgramRequest{Packed: piece})
		}
	}
	var res *pb.UploadProgramResponse
	err := c.failover.retry(ctx, func() error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := c.service.UploadProgram(ctx)
		if err != nil {
			return err
		}
		for _, msg := range messages {
			if err := stream.Send(msg); ended(err) {
				break // The server has answered already.
			} else if err != nil {
				return err
			}
		}
		res, err = stream.CloseAndReceive()
		return err
	})
	return Result{res.GetVersion(), res.GetSummary(), res.GetWarnings()}, wrap(err)
}

// Update applies edits to the latest version, all or none, and stores the
// result as the next. ifVersion must be the latest version, or Any.
func (c *Client) Update(
	ctx context.Context, name string, ifVersion int64, edits []*plan.Edit, opts *WriteOptions,
) (Result, error) {
	opts = cmp.Or(opts, &WriteOptions{})
	res, err := c.service.UpdateAttrs(ctx, &pb.UpdateAttrsRequest{
		Name: name, Edits: edits, IfVersion: condition(ifVersion), RequestId: opts.RequestID,
		Message: opts.Message, Author: opts.Author, Inactive: opts.Inactive, Force: opts.Force, IfCommit: opts.IfCommit,
	})
	return Result{res.GetVersion(), res.GetSummary(), res.GetWarnings()}, wrap(err)
}

// Modify asks decide for edits to the latest version, and applies them if that
// very commit is still the latest. If not, it asks again, unless opts.IfCommit
// is set. With no edits, nothing is stored and the result has just the version
// that decide saw.
func (c *Client) Modify(
	ctx context.Context, name string, opts *WriteOptions, decide func(latest int64) ([]*plan.Edit, error),
) (Result, error) {
	opts = cmp.Or(opts, &WriteOptions{})
	for {
		read, err := c.service.GetHead(ctx, &pb.GetHeadRequest{Name: name})
		if err != nil {
			return Result{}, wrap(err)
		}
		latest := read.Head.GetLatest()
		edits, err := decide(latest)
		if err != nil || len(edits) == 0 {
			return Result{Version: latest}, err
		}
		onRead := *opts
		onRead.IfCommit = cmp.Or(opts.IfCommit, read.LatestCommit)
		res, err := c.Update(ctx, name, latest, edits, &onRead)
		if !errors.Is(err, ErrConflict) || opts.IfCommit != "" {
			return res, err
		}
	}
}

// Shard returns the edit that gives a tensor a sharding, in any accepted
// spelling, on the plan's first mesh.
func Shard(tensor, sharding string) *plan.Edit {
	return &plan.Edit{Tensor: tensor, TensorAttr: &pb.TensorAttr{Sharding: sharding}}
}
