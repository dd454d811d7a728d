package paddle_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/ops/optest"
	"github.com/distattr/distattrd/internal/ops/paddle"
	"github.com/distattr/distattrd/program"
)

func TestCases(t *testing.T) { optest.Run(t, program.Paddle) }

func TestEveryOpTypeHasACase(t *testing.T) { optest.CheckCoverage(t, paddle.Dialect) }
