package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
)

func defineFourier(t table) {
	t.define("fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft", fourier(-1))
	t.define("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_hfft2 fft_ihfft2", fourier(-2, -1))
	t.define("fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_hfftn fft_ihfftn fft_fftshift fft_ifftshift", fourier())
	t.define("stft", ops.Slots("self", batched(1)))
	t.define("istft", ops.Slots("self", batched(2)))
}

// fourier returns the builder of a transform with the given default dims. With
// none, it is over as many of the last dims as the op has sizes for, or over all.
func fourier(defaults ...int64) ops.Builder {
	return func(c *ops.Call) {
		axes := attrAxes(c, "dim", defaults...)
		if len(axes) == 0 {
			axes = ops.Span(0, c.Rank(0))
		}
		if n := attrLength(c, "s"); n > 0 && c.Op.Attrs["dim"] == nil && len(defaults) == 0 {
			axes = slices.Clone(axes[len(axes)-n:])
		}
		along(c, axes...)
		c.LinearInDividend()
	}
}
