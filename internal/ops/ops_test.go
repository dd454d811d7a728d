package ops_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/ops/optest"
)

func TestCustomRules(t *testing.T) { optest.Run(t) }
