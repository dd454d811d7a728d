package agent

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/host"
	"github.com/distattr/distattrd/internal/attach"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

const (
	// hostCapacity leaves host devices bounded only by Config.MemoryLimit.
	hostCapacity = 1 << 42
	maxOrdinal   = 1 << 16
)

// A backend is the CUDA driver and its GPUs, or host memory if driver is nil.
type backend struct {
	driver *cuda.Driver
	gpus   int
}

func openBackend(c *Config) (backend, error) {
	if c.Device == "host" {
		return backend{}, nil
	}
	driver, err := cuda.Load(c.Driver)
	var infos []gpu.Info
	if err == nil {
		infos, err = driver.Devices()
	}
	if err != nil && c.Device == "auto" {
		c.Log.Warn("using host memory, since there is no usable GPU", slog.Any("cause", err))
		return backend{}, nil
	} else if err != nil {
		return backend{}, fmt.Errorf("%w\n`distattrd doctor` says more; --device host works with no GPU", err)
	}
	return backend{driver, len(infos)}, nil
}

// ordinals returns the device of each of n ranks.
func (b backend) ordinals(chosen []int, n int) ([]int, error) {
	if chosen == nil {
		if b.driver != nil && n > b.gpus {
			return nil, fmt.Errorf("%d ranks need as many GPUs, but %d are visible; "+
				"to share them, repeat ordinals in --devices", n, b.gpus)
		}
		for i := range n {
			chosen = append(chosen, i)
		}
	}
	if len(chosen) < n {
		return nil, fmt.Errorf("--devices names %d devices for %d ranks; give one for each", len(chosen), n)
	}
	for _, ordinal := range chosen {
		if b.driver != nil && ordinal >= b.gpus {
			return nil, fmt.Errorf("--devices names GPU %d, but the visible ones are 0 to %d", ordinal, b.gpus-1)
		} else if ordinal < 0 || ordinal >= maxOrdinal {
			return nil, fmt.Errorf("device %d is not between 0 and %d", ordinal, maxOrdinal-1)
		}
	}
	return chosen[:n], nil
}

func (b backend) open(ordinal int) (gpu.Device, error) {
	if b.driver == nil {
		return host.Open(ordinal, hostCapacity)
	}
	return b.driver.Open(ordinal)
}

// managers opens the devices under one ledger. The caller closes those returned, even after an error.
func (b backend) managers(ordinals []int, limit int64) (map[int]*gpu.Manager, error) {
	ledger, managers := gpu.NewLedger(slices.Max(ordinals)+1), map[int]*gpu.Manager{}
	for _, ordinal := range ordinals {
		if managers[ordinal] != nil {
			continue
		}
		dev, err := b.open(ordinal)
		if err != nil {
			return managers, fmt.Errorf("device %d: %w", ordinal, err)
		}
		m, err := gpu.NewManager(dev, ledger)
		if err != nil {
			return managers, errors.Join(err, dev.Close())
		}
		managers[ordinal] = m
		if err := ledger.SetLimit(gpu.Account(ordinal), limit); err != nil {
			return managers, err
		}
	}
	return managers, nil
}

func deviceName(m *gpu.Manager) string {
	if info := m.Device().Info(); !info.Host {
		return fmt.Sprintf("cuda:%d", info.Ordinal)
	}
	return "host"
}

// Diagnose tries each device the way an agent and its worker would use it.
func Diagnose(driver, socketDir string) *pb.Diagnosis {
	text := func(err error) string {
		if err == nil {
			return ""
		}
		return string(bytes.ToValidUTF8([]byte(err.Error()), []byte("?")))
	}
	d := &pb.Diagnosis{HostProblem: text(backend{}.exercise(0)), SocketDir: attach.Dir(socketDir)}
	d.SocketProblem = text(attach.MakeDir(d.SocketDir))
	loaded, err := cuda.Load(driver)
	var infos []gpu.Info
	if err == nil {
		d.CudaVersion = loaded.Version()
		infos, err = loaded.Devices()
	}
	d.CudaProblem = text(err)
	for _, info := range infos {
		d.Devices = append(d.Devices, &pb.Diagnosis_Device{
			Ordinal:     int32(info.Ordinal),
			Name:        info.Name,
			Uuid:        info.UUID,
			MemoryBytes: info.Memory,
			Rdma:        info.RDMA,
			Problem:     text(backend{driver: loaded}.exercise(info.Ordinal)),
		})
	}
	return d
}

// exercise writes to a region, and reads that back through an import of it.
func (b backend) exercise(ordinal int) (err error) {
	managers, err := b.managers([]int{ordinal}, 0)
	defer func() { err = errors.Join(err, closeManagers(managers)) }()
	if err != nil {
		return err
	}
	m, want := managers[ordinal], []byte("distattrd")
	region, err := m.NewRegion(int64(len(want)))
	if err != nil {
		return err
	}
	share, err := region.Export()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, share.Close()) }()
	imported, err := m.Import(share.Pieces)
	if err != nil {
		return err
	}
	got := make([]byte, len(want))
	err = errors.Join(m.Write(region.Addr(), want), m.Read(got, imported.Addr()))
	if err == nil && !bytes.Equal(got, want) {
		err = errors.New("what was written to shared memory did not read back")
	}
	return err
}

func closeManagers(managers map[int]*gpu.Manager) (err error) {
	for _, m := range managers {
		err = errors.Join(err, closeManager(m))
	}
	return err
}

func closeManager(m *gpu.Manager) error {
	if m == nil {
		return nil
	}
	return errors.Join(m.Close(), m.Device().Close())
}
