package server_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"

	"github.com/distattr/distattrd/server"
)

func Example() {
	dir, err := os.MkdirTemp("", "distattrd")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	ctx := context.Background()
	s, err := server.Start(ctx, server.Config{Listen: "127.0.0.1:0", DataDir: dir})
	if err != nil {
		log.Fatal(err)
	}
	res, err := http.Get(s.URL() + "/readyz")
	if err != nil {
		log.Fatal(err)
	}
	res.Body.Close()
	fmt.Println(res.Status, s.Shutdown(ctx))
	// Output: 200 OK <nil>
}
