package server_test

import (
	"fmt"
	"path"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/listing"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

func TestGetRankProgram(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), start(t, server.Config{})
	c := dial(t, s.URL())
	model, spec := tinyLlama()
	must(c.Push(ctx, "llama", 0, model, spec, nil))
	offline := must(plan.New(ctx, model, spec))
	for _, backward := range []bool{false, true} {
		want := must(offline.LowerContext(ctx, 3, plan.LowerOptions{Backward: backward}))
		req := &pb.GetRankProgramRequest{Name: "llama", Rank: 3, Backward: backward}
		wantEqual(t, &pb.GetRankProgramResponse{Version: 1, Program: want}, must(c.RankService().GetRankProgram(ctx, req)))
		req.Listing = true
		got := must(c.RankService().GetRankProgram(ctx, req))
		wantEqual(t, &pb.GetRankProgramResponse{Version: 1, Listing: listing.Text(nil, want)}, got)
		wantEqual(t, backward, strings.Contains(got.Listing, "\nbackward\n"))
	}

	for _, bad := range []struct{ fields, code, text string }{
		{`"rank": 4`, "not_found", "0-3"},
		{`"rank": -1, "listing": true`, "not_found", "0-3"},
		{`"version": 2`, "not_found", "the latest is 1"},
		{`"inputGradients": ["input_id"]`, "not_found", `"input_ids"`},
		{`"inputGradients": ["lm_head.weight"]`, "invalid_argument", "is no input"},
	} {
		_, body := fetch(s.URL()+routeOf("GetRankProgram"), fmt.Sprintf(`{"name": "llama", %s}`, bad.fields))
		wantAnswer(t, body, bad.code, bad.text)
	}
}

func TestVersionsOfTheReleaseLower(t *testing.T) {
	for _, dir := range []string{earlyFixture, releaseFixture} {
		t.Run(path.Base(dir), func(t *testing.T) {
			t.Parallel()
			ctx, c := t.Context(), dial(t, start(t, server.Config{Root: loadFixture(t, dir)}).URL())
			completed := 0
			for _, head := range must(c.Service().ListPrograms(ctx, &pb.ListProgramsRequest{})).Programs {
				for _, v := range must(c.Service().ListVersions(ctx, &pb.ListVersionsRequest{Name: head.Name})).Versions {
					stored, _, err := c.Plan(ctx, head.Name, v.Version)
					must(0, err)
					if stored.Completed() {
						completed++
					}
					for _, rank := range stored.Ranks() {
						req := &pb.GetRankProgramRequest{Name: head.Name, Version: v.Version, Rank: int32(rank)}
						checkStoredRankProgram(t, c, stored, req)
					}
				}
			}
			if completed == 0 {
				t.Error("the fixture has no completed version")
			}
		})
	}
}

// checkStoredRankProgram compares a rank's program with the figures that were stored with its plan.
func checkStoredRankProgram(t *testing.T, c *client.Client, stored *plan.Plan, req *pb.GetRankProgramRequest) {
	t.Helper()
	got, err := c.RankService().GetRankProgram(t.Context(), req)
	if !stored.Completed() {
		wantCode(t, err, connect.CodeInvalidArgument, "stored as stated")
		return
	}
	must(0, err)
	wantEqual(t, must(stored.Lower(int(req.Rank))), got.Program)
	// The fixtures' cuts are even, so all ranks receive alike. The summary of a pipeline adds up its stages.
	if stored.Spec().Pipeline == nil {
		wantEqual(t, stored.Summary().RecvBytes, got.Program.RecvBytes)
	}
	req.Backward = true
	wantEqual(t, true, must(c.RankService().GetRankProgram(t.Context(), req)).Program.Backward)
}
