package weights

import (
	"bytes"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/gpu/host"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/weights/weightstest"
)

// BenchmarkLoad fills one bfloat16 weight of 4096 by 14336 in host memory. It
// also counts the copies that the same load asks of a GPU's driver.
func BenchmarkLoad(b *testing.B) {
	const n, k = 4096, 14336
	data := bytes.Repeat([]byte{0x21, 0x3c}, n*k)
	tensor := func(name, dtype string, width int64, shape ...int64) weightstest.Tensor {
		return weightstest.Tensor{Name: name, DType: dtype, Shape: shape, Data: data[:width*digit.Product(shape)]}
	}
	c := must(Open(checkpointOf(b, tensor("plain", "BF16", 2, n, k), tensor("turned", "BF16", 2, k, n),
		tensor("top", "BF16", 2, n/2, k), tensor("left", "BF16", 2, n, k/2),
		tensor("fp8", "F8_E4M3", 1, n, k), tensor("fp8_scale_inv", "F32", 4, n/128, k/128),
		tensor("qweight", "I32", 4, k, n/8), tensor("qzeros", "I32", 4, k/128, n/8), tensor("scales", "F16", 2, k/128, n))))
	defer c.Close()
	for _, kind := range [][2]string{
		{"plain", "plain"}, {"transposed", "{rename: turned, transpose: true}"},
		{"interleaved-rows", "{interleave: [top, top]}"}, {"interleaved-columns", "{interleave: [left, left], dim: 1}"},
		{"fp8", "{rename: fp8, cast: true}"}, {"awq", "{rename: weight, cast: true}"},
	} {
		b.Run(kind[0], func(b *testing.B) {
			p := stated(b, nil, `{mesh: x=1, tensors: {w: "bf16[4096,14336]"}, sources: {w: `+kind[1]+"}}")
			standIn := gputest.NewStandIn(b, gputest.Options{})
			driver := must(gpu.NewManager(standIn.Open(b, 0), nil))
			must(0, c.Load(b.Context(), must(targetsOf(b, driver, c, p, []int{0})), &Progress{}))
			must(0, driver.Close())
			dev := must(host.Open(0, 1<<30))
			defer dev.Close()
			m := must(gpu.NewManager(dev, nil))
			defer m.Close()
			targets := must(targetsOf(b, m, c, p, []int{0}))
			b.SetBytes(2 * n * k)
			for b.Loop() {
				must(0, c.Load(b.Context(), targets, &Progress{}))
			}
			b.ReportMetric(float64(standIn.CallsTo("cuMemcpyHtoDAsync_v2")+standIn.CallsTo("cuMemcpy2DAsync_v2")), "copies")
		})
	}
}
