package aten_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/ops/aten"
	"github.com/distattr/distattrd/internal/ops/optest"
	"github.com/distattr/distattrd/program"
)

func TestCases(t *testing.T) { optest.Run(t, program.ATen) }

func TestEveryOpTypeHasACase(t *testing.T) { optest.CheckCoverage(t, aten.Dialect) }
