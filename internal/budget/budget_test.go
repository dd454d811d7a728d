package budget_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/budget"
)

const mib = 1 << 20

func begin(t *testing.T, pool *budget.Pool) (context.Context, *budget.Budget) {
	return budget.New(t.Context(), pool, func() budget.Limits { return budget.Limits{Steps: 1e9, Bytes: 8 * mib} })
}

func hold(ctx context.Context, bytes int) error {
	return budget.Run(ctx, func(work *budget.Meter) { work.Hold(budget.Ranks, bytes) })
}

func TestRefusalNamesTheLargestCauseAndLasts(t *testing.T) {
	ctx, _ := begin(t, budget.NewPool("calls", 100*mib, 0))
	err := budget.Run(ctx, func(work *budget.Meter) {
		work.Spend(budget.Patterns, 9e8)
		work.Spend(budget.Packing, 2e8)
		t.Error("the charge returned")
	})
	if !budget.Exceeded(err) || !strings.Contains(err.Error(), "1000 million steps (--budget), mostly by expanding and matching patterns") {
		t.Error(err)
	}
	if again := budget.Run(ctx, func(*budget.Meter) {}); !errors.Is(again, err) {
		t.Errorf("afterwards: %v", again)
	}
	if err := hold(budget.Without(ctx), 100*mib); err != nil {
		t.Errorf("without it: %v", err)
	}
}

func TestOverflowedChargeIsRefused(t *testing.T) {
	ctx, _ := begin(t, budget.NewPool("calls", 100*mib, 0))
	if err := hold(ctx, math.MinInt+5); !budget.Exceeded(err) {
		t.Error(err)
	}
}

func TestScopesAndPoolsGiveMemoryBack(t *testing.T) {
	pool := budget.NewPool("calls", 8*mib, mib)
	ctx, first := begin(t, pool)
	for range 3 {
		scoped, release := budget.Scope(ctx)
		if err := hold(scoped, 7*mib); err != nil {
			t.Fatal(err)
		}
		release()
	}
	if err := hold(ctx, 8*mib); err != nil {
		t.Fatal(err)
	}
	crowded, second := begin(t, pool)
	if e, ok := errors.AsType[*budget.Error](hold(crowded, 3*mib)); !ok || !e.Busy {
		t.Errorf("beside another: %v", e)
	}
	small, _ := begin(t, pool)
	if err := hold(small, mib); err != nil {
		t.Errorf("a small one: %v", err)
	}
	first.Close()
	second.Close()
	alone, _ := begin(t, pool)
	if err := hold(alone, 8*mib); err != nil {
		t.Errorf("alone: %v", err)
	}
}

func TestCancellationStopsWithinAMillionSteps(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	after := 0
	err := budget.Run(ctx, func(work *budget.Meter) {
		for cancel(); after < 2e6; after += 100 {
			work.Spend(budget.Program, 100)
		}
	})
	if !errors.Is(err, context.Canceled) || after > 1e6 {
		t.Errorf("%v after %d steps", err, after)
	}
}

func TestOtherPanicsPassThrough(t *testing.T) {
	defer func() {
		if p := recover(); p != "bug" {
			t.Errorf("recovered %v", p)
		}
	}()
	_ = budget.Run(t.Context(), func(*budget.Meter) { panic("bug") })
}
