package cuda_test

import (
	"errors"
	"fmt"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
)

// This lists the machine's GPUs, or says why there are none.
func Example() {
	driver, err := cuda.Load("")
	if err != nil {
		fmt.Println(err)
		return
	}
	devices, err := driver.Devices()
	if err != nil {
		fmt.Println(err)
		return
	}
	for _, d := range devices {
		fmt.Println(d.Ordinal, d.Name, d.UUID, d.Memory, d.VirtualMemory && d.FileDescriptors)
	}
}

func ExampleLoad() {
	_, err := cuda.Load("/no/such/libcuda.so.1")
	fmt.Println(errors.Is(err, gpu.ErrUnavailable))
	// Output: true
}
