package client_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/server"
)

// serve starts a server for an example.
func serve() (url string, stop func()) {
	dir, err := os.MkdirTemp("", "distattrd")
	check(err)
	s, err := server.Start(context.Background(), server.Config{Listen: "127.0.0.1:0", DataDir: dir})
	check(err)
	return s.URL(), func() {
		check(s.Shutdown(context.Background()))
		check(os.RemoveAll(dir))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	url, stop := serve()
	defer stop()
	ctx := context.Background()
	c, err := client.New(url, client.Options{})
	check(err)
	defer c.Close()

	spec, err := plan.ParseSpec([]byte(`{mesh: tp=4, tensors: {w: "float32[8,6]"}}`))
	check(err)
	_, err = c.Push(ctx, "demo", 0, nil, spec, nil)
	check(err)

	// Modify asks again if someone else writes first.
	res, err := c.Modify(ctx, "demo", nil, func(latest int64) ([]*plan.Edit, error) {
		w, err := c.Tensor(ctx, "demo", latest, "w")
		if err != nil || w.Shape[0]%4 != 0 {
			return nil, err
		}
		return []*plan.Edit{client.Shard("w", "[tp, _]")}, nil
	})
	check(err)

	view, _, err := c.Rank(ctx, "demo", res.Version, 3)
	check(err)
	fmt.Println("version", res.Version, "rank 3 holds", view.Tensors[0].LocalShape)

	_, err = c.Push(ctx, "demo", 1, nil, spec, nil)
	fmt.Println(err)
	// Output:
	// version 2 rank 3 holds [2 6]
	// program "demo": version 1 is not the latest (2); read it again and retry
}
