package cost

import "math"

// A Kernel is the work of one launch on a GPU.
type Kernel struct {
	// FLOPs are those of matrix products, on elements of so many Bits.
	FLOPs float64
	Bits  int
	// Bytes are read from memory, or written to it.
	Bytes float64
	// AttentionSpeed is the framework's if the kernel is a fused attention, and otherwise 0.
	AttentionSpeed float64
}

// KernelSeconds returns a kernel's time: its latency, and the longer of its arithmetic and its traffic.
func (c *Cluster) KernelSeconds(k Kernel) float64 {
	efficiency := c.ProductEfficiency
	if k.AttentionSpeed > 0 {
		efficiency = min(c.AttentionEfficiency*k.AttentionSpeed, efficiency)
	}
	// Power grows with the cube of the clock, since the voltage has to rise with that.
	clock := math.Cbrt(min(c.Power/c.RatedPower, 1))
	arithmetic := k.FLOPs / (c.FLOPs * speedOf(k.Bits) * clock * efficiency)
	arithmetic += min(arithmetic, c.ProductRamp)
	return c.KernelLatency + max(arithmetic, c.TrafficSeconds(k.Bytes))
}

// TrafficSeconds returns the time that reading or writing so many bytes takes.
func (c *Cluster) TrafficSeconds(bytes float64) float64 {
	return bytes / (c.MemoryRate * c.MemoryEfficiency)
}

// speedOf returns the peak for elements of some width, over that for 16 bits. Those of 32 are multiplied as TF32.
func speedOf(bits int) float64 {
	switch {
	case bits > 32:
		return 1.0 / 16
	case bits > 16:
		return 0.5
	case bits > 0 && bits <= 8:
		return 2
	}
	return 1
}
