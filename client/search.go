package client

import (
	"context"
	"fmt"
	"math"

	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// Search finds the fastest plan of a stored program's graph that keeps what spec states, and stores nothing.
// It is [plan.Graph.Search] on the server, except that it reports no progress, and returns nothing if ctx ends.
// [Client.SearchService] also takes a program or a model file that is not stored.
func (c *Client) Search(
	ctx context.Context, name string, version int64, spec *plan.Spec, options plan.SearchOptions,
) (*plan.SearchResult, error) {
	if min(options.Devices, options.Top) < 0 || max(options.Devices, options.Top) > math.MaxInt32 {
		return nil, fmt.Errorf("a search cannot have %d devices and a top of %d", options.Devices, options.Top)
	}
	res, err := c.search.Search(ctx, &pb.SearchRequest{
		Name: name, Version: version, Spec: spec,
		Devices: int32(options.Devices), Aim: string(options.Aim), Top: int32(options.Top),
	})
	return res.GetResult(), wrap(err)
}
