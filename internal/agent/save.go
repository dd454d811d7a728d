package agent

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"

	"github.com/distattr/distattrd/internal/saved"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A saving is this agent's task in a round that writes the running weights to disk.
type saving struct {
	*agent
	held  *holding
	index *shard.Index
	draft *saved.Draft
}

func (s *saving) survey(ctx context.Context, r *pb.Round, vote *pb.Vote) (err error) {
	s.held = s.holder(r)
	switch {
	case s.SaveDir == "":
		return errors.New("it has no --save-dir")
	case s.held == nil || s.held.ID != r.Commit:
		return errStale
	}
	// Hashing the round's secret gives an id that is unique and the same for all agents, and does
	// not reveal the secret.
	id := sha256.Sum256([]byte("save " + r.Secret))
	s.draft, err = saved.NewDraft(s.SaveDir, r.Label, hex.EncodeToString(id[:16]))
	if err != nil {
		return err
	}
	if err := s.freeze(ctx, r, s.held.memory); err != nil {
		return err
	}
	s.index = shard.NewIndex(s.held.plan)
	return s.surveyUnfilled(s.held.memory, s.index, vote)
}

func (s *saving) copy(ctx context.Context, r *pb.Round, _ *pb.Vote) error {
	c, err := s.takeCensus(ctx, r)
	if err == nil {
		err = c.checkVotes(r)
	}
	if err != nil {
		return err
	}
	running, _ := c.running(r, s.index, s.id)
	blank := func(name string) bool {
		// A parameter that is all zeros is still saved once workers have attached: they may have
		// meant it to be zero, and a checkpoint must have every parameter.
		meant := r.To.Touched && s.index.Tensor(name).Role == string(program.Parameter)
		return running.Blank(name) && !meant
	}
	manifest := saved.Manifest{Program: s.Name, Version: r.Version, Commit: r.Commit, Weights: r.From.Id}
	manifest.Tensors, err = saved.Choose(s.index, rankSet(c.holders), blank, running.Filled)
	if err != nil {
		return err
	}
	return s.draft.Write(ctx, manifest, s.index, s.held.memory.readable())
}

func (s *saving) commit(*pb.WeightsState) error { return s.draft.Publish() }

func (s *saving) conclude(e ending) error {
	s.noteFailure("save", e)
	// Keep the files if other agents may have published theirs, since the save is incomplete without these.
	if s.draft == nil || e.undecided || e.committed {
		return nil
	}
	if err := s.draft.Discard(); err != nil {
		s.Log.Warn("cannot remove an unfinished save", "cause", err)
	}
	return nil
}
