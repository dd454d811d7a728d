// Command distattrd plans, stores and serves how a model is spread over devices.
package main

import (
	"os"

	"github.com/distattr/distattrd/internal/cli"
)

func main() { os.Exit(cli.Main()) }
