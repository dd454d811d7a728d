// Planner is a small automatic planner. It asks a server how a stored program
// would do under each way of dividing its devices between dp and tp, and stores
// the one that fits with the least communication.
//
//	distattrd push llama examples/llama/llama-3-8b.onnx.gz --spec examples/llama/plan.yaml
//	go run ./examples/planner llama
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: planner NAME")
	}
	address := cmp.Or(os.Getenv("DISTATTR_SERVER"), "127.0.0.1:7420")
	c, err := client.New(address, client.Options{Token: os.Getenv("DISTATTR_TOKEN")})
	if err == nil {
		err = improve(context.Background(), c, os.Args[1], os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func improve(ctx context.Context, c *client.Client, name string, out io.Writer) error {
	current, version, err := c.Plan(ctx, name, client.Latest)
	if err != nil {
		return err
	}
	var specs []*plan.Spec
	for devices, tp := current.Mesh().Size(), 1; tp <= devices; tp++ {
		if devices%tp == 0 {
			spec := proto.CloneOf(current.Spec())
			spec.Mesh = fmt.Sprintf("dp=%d,tp=%d", devices/tp, tp)
			specs = append(specs, spec)
		}
	}

	// current.Graph().Evaluate would do the same in this process.
	candidates, err := c.Evaluate(ctx, name, version, specs...)
	if err != nil {
		return err
	}
	var best *plan.Candidate
	for _, candidate := range candidates {
		if candidate.Rejected != "" {
			fmt.Fprintf(out, "%-12s rejected: %q\n", candidate.Spec.Mesh, candidate.Rejected)
			continue
		}
		fmt.Fprintf(out, "%-12s peak %d bytes, receives %d bytes\n",
			candidate.Spec.Mesh, candidate.Summary.PeakBytes, candidate.Summary.RecvBytes)
		if best == nil || candidate.Summary.RecvBytes < best.Summary.RecvBytes {
			best = candidate
		}
	}
	if best == nil {
		return errors.New("no candidate fits")
	}

	// The write names the version that was read, so it fails with
	// client.ErrConflict rather than overwrite someone else's.
	res, err := c.Push(ctx, name, version, nil, best.Spec, &client.WriteOptions{
		Author:  "planner",
		Message: "least communication",
	})
	if err == nil {
		fmt.Fprintf(out, "stored %s as version %d\n", best.Spec.Mesh, res.Version)
	}
	return err
}
