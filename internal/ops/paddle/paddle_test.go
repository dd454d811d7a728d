package paddle_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/ops/optest"
	"github.com/distattr/distattrd/internal/ops/paddle"
)

func TestCases(t *testing.T) { optest.Run(t) }

func TestEveryOpTypeHasACase(t *testing.T) { optest.CheckCoverage(t, paddle.Dialect) }
