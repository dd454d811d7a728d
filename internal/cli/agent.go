package cli

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/agent"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/mesh"
)

func init() { register(newAgentCommand) }

type agentFlags struct {
	agent.Config
	ranks, devices, memoryLimit, regions, metrics string
	peers                                         string
	insecure                                      bool
	version                                       versionFlag
}

func newAgentCommand() *cobra.Command {
	var f agentFlags
	cmd := &cobra.Command{
		Use:   "agent NAME",
		Short: "Keep some ranks in device memory, and hand them to workers",
		Long: `Keep some ranks in device memory, and hand them to workers.

The first rank goes on the first device, and so on. Devices are numbered among
those that CUDA_VISIBLE_DEVICES leaves visible.`,
		Example: `  distattrd agent llama --node-rank 0 --weights /models/llama
  distattrd agent llama --node-rank 1 --weights /models/llama --peer-listen :7421 --save-dir /saves
  distattrd agent llama --ranks 4-5 --devices 2,3 --memory-limit 40GiB
  distattrd agent llama --ranks 0 --device host --once`,
		Args: cobra.ExactArgs(1),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.ranks, "ranks", "", "the process `ids` to hold, such as 0-7")
	flags.IntVar(&f.NodeRank, "node-rank", 0, "hold this `node`'s ranks, counting nodes from 0")
	flags.IntVar(&f.RanksPerNode, "ranks-per-node", 0,
		"with --node-rank, the `number` of ranks on each node (default: one for each device)")
	flags.StringVar(&f.Device, "device", "cuda", "the `kind` of memory: cuda, host, or auto for host where CUDA fails")
	flags.StringVar(&f.devices, "devices", "",
		"each rank's device, as `ordinals` that may repeat (default 0, 1, 2 and so on)")
	flags.StringVar(&f.Weights, "weights", "", "the `path` of a safetensors file, index or folder, or of a save")
	flags.StringVar(&f.SaveDir, "save-dir", "", "the `folder` that the save command writes under")
	flags.StringVar(&f.peers, "peer-listen", "",
		"the `address` at which other agents can read this one's weights for a new version")
	flags.BoolVar(&f.insecure, "insecure", false,
		"allow --peer-listen beyond loopback though the server has no TLS or access control")
	flags.StringVar(&f.memoryLimit, "memory-limit", "", "the `size` that each device may hold, such as 40GiB")
	flags.StringVar(&f.regions, "regions", "variable",
		"`which` regions to allocate: variable, or all to add the graph's")
	flags.Var(&f.version, "version", "a number to stay on, or active or latest to follow")
	flags.BoolVar(&f.Once, "once", false, "place the version, report, free it and exit")
	flags.DurationVar(&f.TTL, "ttl", 10*time.Second, "how long the claim on the ranks outlives a dead agent")
	flags.StringVar(&f.metrics, "metrics-listen", "",
		"the `address` to serve Prometheus metrics on, to anyone who can reach it (default: none)")
	nodeFlags(cmd, &f.Driver, &f.SocketDir)
	cmd.MarkFlagsOneRequired("ranks", "node-rank")
	cmd.MarkFlagsMutuallyExclusive("ranks", "node-rank")
	cmd.MarkFlagsMutuallyExclusive("ranks", "ranks-per-node")
	server := &serverFlags{patience: 10 * time.Second}
	server.attach(cmd, func(c *client.Client, args []string) error {
		if err := f.parse(cmd); err != nil {
			return err
		}
		f.Client, f.Name, f.Log = c, args[0], newLogger(cmd, slog.LevelInfo)
		if f.metrics != "" {
			l, err := net.Listen("tcp", f.metrics)
			if err != nil {
				return fmt.Errorf("--metrics-listen: %w", err)
			}
			defer l.Close()
			f.Metrics = l
		}
		if f.peers != "" {
			if err := f.listenForPeers(server); err != nil {
				return err
			}
			defer f.Peers.Close()
		}
		var last client.Report
		f.Events = func(r client.Report) {
			last = r
			switch {
			case !f.Once:
				// Workers are served even if nobody reads this.
				_ = show(cmd, r.Proto(), func(w io.Writer) { printAgentReport(w, r) })
			case r.State == "loading" && r.Detail != "":
				printAgentReport(cmd.ErrOrStderr(), r)
			}
		}
		if err := agent.Run(cmd.Context(), f.Config); err != nil || !f.Once {
			return err
		}
		return show(cmd, last.Proto(), func(w io.Writer) { printAgentReport(w, last) })
	})
	cmd.GroupID = groupDevice
	return cmd
}

// listenForPeers guards the weights as the server guards the plans. Peers get
// their secrets and each other's certificates through it.
func (f *agentFlags) listenForPeers(server *serverFlags) error {
	host, _, err := net.SplitHostPort(f.peers)
	if err != nil {
		return usageError("--peer-listen: %v", err)
	}
	f.PeerTLS = server.encrypted()
	ip, _ := netip.ParseAddr(host) // A name gives the zero address.
	loopback := host == "localhost" || ip.IsLoopback()
	if !loopback && !f.insecure && (!f.PeerTLS || !server.hasCredentials()) {
		return usageError("--peer-listen %s reaches beyond this machine, "+
			"so it needs an https --server and a token or --cert, or else --insecure", f.peers)
	}
	if host == "" || ip.IsUnspecified() {
		host, err = os.Hostname()
	}
	if err == nil {
		f.Peers, err = net.Listen("tcp", f.peers)
	}
	if err != nil {
		return fmt.Errorf("--peer-listen: %w", err)
	}
	f.PeerAddress = net.JoinHostPort(host, strconv.Itoa(f.Peers.Addr().(*net.TCPAddr).Port))
	return nil
}

// nodeFlags adds the flags that agent and doctor share.
func nodeFlags(cmd *cobra.Command, driver, socketDir *string) {
	cmd.Flags().StringVar(driver, "cuda-driver", "", "the `path` of a library to load in place of libcuda.so.1")
	cmd.Flags().StringVar(socketDir, "socket-dir", "",
		"the `folder` of the workers' sockets (default /tmp/distattr-UID)")
}

func (f *agentFlags) parse(cmd *cobra.Command) (err error) {
	f.Ranks, err = mesh.ParseIDs(f.ranks)
	if err != nil {
		return usageError("--ranks: %v", err)
	}
	f.Devices, err = mesh.ParseIDs(f.devices)
	if err != nil {
		return usageError("--devices: %v", err)
	}
	f.MemoryLimit, err = units.ParseBytes(cmp.Or(f.memoryLimit, "0"))
	if err != nil {
		return usageError("--memory-limit: %v", err)
	}
	f.GraphRegion, f.Version = f.regions == "all", int64(f.version)
	switch {
	case cmd.Flags().Changed("ranks") && len(f.Ranks) == 0:
		return usageError("--ranks is empty; give process ids such as 0-7")
	case f.memoryLimit != "" && f.MemoryLimit == 0:
		return usageError("--memory-limit must be above 0; leave it out for no limit")
	case f.NodeRank < 0 || f.RanksPerNode < 0:
		return usageError("--node-rank and --ranks-per-node cannot be negative")
	case !slices.Contains([]string{"cuda", "host", "auto"}, f.Device):
		return usageError("--device is %q; use cuda, host or auto", f.Device)
	}
	if f.Device == "host" && f.Ranks == nil {
		if _, err := f.NodeSize(0); err != nil {
			return usageError("%v", err)
		}
	}
	switch {
	case !f.GraphRegion && f.regions != "variable":
		return usageError("--regions is %q; use variable or all", f.regions)
	case f.TTL < 2*time.Second || f.TTL > time.Hour:
		return usageError("--ttl is %v; use 2s to 1h", f.TTL)
	}
	return nil
}

func printAgentReport(w io.Writer, r client.Report) {
	printf(w, "Version %s %s", numberText(r.Version), strings.TrimSuffix(r.State+": "+r.Detail, ": "))
	if r.State != "ready" {
		return
	}
	var rows [][]any
	for _, rank := range r.Ranks {
		rows = append(rows, []any{rank.Rank, rank.Device, units.Bytes(rank.Bytes)})
	}
	printTable(w, []string{">rank", "device", ">memory"}, rows)
	if r.UnfilledCount > 0 {
		printf(w, "Nothing has filled %s", unfilledText(r.Proto()))
	}
}
