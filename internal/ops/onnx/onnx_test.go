package onnx_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/ops/onnx"
	"github.com/distattr/distattrd/internal/ops/optest"
)

func TestCases(t *testing.T) { optest.Run(t) }

func TestEveryOpTypeHasACase(t *testing.T) { optest.CheckCoverage(t, onnx.Dialect) }
