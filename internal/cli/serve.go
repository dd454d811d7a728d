package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

func init() { register(newServeCommand) }

// serveFlags are those that must be read or parsed to fill in config.
type serveFlags struct {
	config                                  server.Config
	cert, key, clientCA, accessFile         string
	etcdCA, etcdCert, etcdKey, passwordFile string
	quota, cache, logLevel                  string
	drain                                   time.Duration
}

func newServeCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:     "serve",
		GroupID: groupServer,
		Short:   "Run the server, on an embedded etcd or a cluster",
		Long: `Run the server. It starts an etcd of its own unless --etcd names a cluster, which any
number of servers can share. Beyond loopback it needs TLS and an access file, or --insecure.
A browser pointed at it shows the viewer.

Each line of an access file is "ROLE NAME TOKEN", or "ROLE NAME" for a client certificate with
that common name. The roles are read, agent and write. A name may have several lines, all with one role.

Any flag can be set in the environment: DISTATTR_DATA_DIR for --data-dir, and so on.`,
		Example: `  distattrd serve --data-dir /tmp/distattr
  distattrd serve --listen :7420 --etcd etcd1:2379,etcd2:2379,etcd3:2379 \
    --tls-cert server.pem --tls-key server.key --access-file access.txt`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.resolve(cmd); err != nil {
				return err
			}
			s, err := server.Start(cmd.Context(), f.config)
			if err != nil {
				return err
			}
			serving := &distattrv1.Serving{Url: s.URL(), DataDir: f.config.DataDir, Etcdctl: s.Etcdctl()}
			err = show(cmd, serving, func(w io.Writer) {
				printf(w, "serving on %s", s.URL())
				if f.config.DataDir != "" {
					printf(w, "data in %s", f.config.DataDir)
				}
				if s.Etcdctl() != "" {
					printf(w, "inspect it with: %s", s.Etcdctl())
				}
			})
			if err == nil {
				select {
				case <-cmd.Context().Done():
					f.config.Log.Info("shutting down", "drain", f.drain)
				case err = <-s.Failed():
				}
			}
			ctx, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), f.drain)
			defer cancel()
			if s.Shutdown(ctx) != nil {
				f.config.Log.Warn("cut off the calls that had not finished")
			}
			return err
		},
	}
	flags, c := cmd.Flags(), &f.config
	flags.SortFlags = false
	flags.StringVar(&c.Listen, "listen", "127.0.0.1:7420", "the `address` to serve on")
	flags.StringVar(&c.DataDir, "data-dir", "", "the embedded etcd's `folder` (default ~/.local/share/distattrd)")
	flags.StringVar(&c.EtcdListen, "etcd-listen", "127.0.0.1:7379",
		"the embedded etcd's `address` for etcdctl; empty, or with an access file, a socket in the data folder")
	flags.StringVar(&f.quota, "etcd-quota", "2GiB", "the most that the embedded etcd stores, as a `size`")
	flags.StringSliceVar(&c.Etcd, "etcd", nil, "a cluster's `endpoints`, in place of the embedded etcd")
	flags.StringVar(&f.etcdCA, "etcd-ca", "", "a PEM `file` of the authorities that vouch for the cluster")
	flags.StringVar(&f.etcdCert, "etcd-cert", "", "a PEM `file` with a client certificate for the cluster")
	flags.StringVar(&f.etcdKey, "etcd-key", "", "a PEM `file` with that certificate's key")
	flags.StringVar(&c.EtcdUser, "etcd-user", "", "the `user` for etcd's own authentication")
	flags.StringVar(&f.passwordFile, "etcd-password-file", "",
		"a `file` with that user's password, in place of DISTATTR_ETCD_PASSWORD")
	flags.StringVar(&c.Root, "root", "/distattr/", "the `prefix` of every key")
	flags.StringVar(&f.cert, "tls-cert", "", "a PEM `file` with the server's certificate")
	flags.StringVar(&f.key, "tls-key", "", "a PEM `file` with that certificate's key")
	flags.StringVar(&f.clientCA, "client-ca", "", "a PEM `file` of the authorities that vouch for clients")
	flags.StringVar(&f.accessFile, "access-file", "", "a `file` of those who may call, which turns access control on")
	flags.BoolVar(&c.Insecure, "insecure", false, "allow listening beyond loopback without TLS or access control")
	flags.StringSliceVar(&c.AllowHosts, "allow-host", nil, "further `names` by which a loopback listener may be called")
	flags.StringVar(&f.cache, "cache", "1GiB", "the memory for cached versions, as a `size`")
	flags.IntVar(&c.MaxWatchers, "max-watchers", 100_000, "the most watches and long polls")
	flags.IntVar(&c.MaxPlanning, "max-planning", 64,
		"the most reads that plan, running or waiting, and the most such writes")
	flags.Float64Var(&c.Budget, "budget", 1, "how many `times` the usual work and memory a call may take")
	flags.DurationVar(&f.drain, "drain", 30*time.Second, "how long a shutdown waits for calls to finish")
	flags.StringVar(&f.logLevel, "log-level", "info",
		"the `level` of the log: debug, info, warn or error; --json makes it JSON")
	cmd.MarkFlagsMutuallyExclusive("etcd", "data-dir")
	cmd.MarkFlagsMutuallyExclusive("etcd", "etcd-quota")
	return cmd
}

func (f *serveFlags) resolve(cmd *cobra.Command) (err error) {
	c := &f.config
	c.Viewer = server.Viewer()
	var level slog.Level
	if level.UnmarshalText([]byte(f.logLevel)) != nil {
		return usageError("--log-level %q: want debug, info, warn or error", f.logLevel)
	}
	c.Log = newLogger(cmd, level)
	c.EtcdQuota, err = units.ParseBytes(f.quota)
	if err != nil {
		return usageError("--etcd-quota: %v", err)
	}
	c.CacheBytes, err = units.ParseBytes(f.cache)
	if err != nil {
		return usageError("--cache: %v", err)
	}
	if f.clientCA != "" && (f.cert == "" || f.accessFile == "") {
		return usageError("--client-ca needs --tls-cert and --tls-key, " +
			"and an --access-file that gives the certificates their roles")
	}
	c.TLS, err = loadTLS(f.clientCA, f.cert, f.key)
	if err != nil {
		return err
	} else if c.TLS != nil {
		c.TLS.ClientCAs, c.TLS.RootCAs = c.TLS.RootCAs, nil
	}
	c.EtcdTLS, err = loadTLS(f.etcdCA, f.etcdCert, f.etcdKey)
	if err != nil {
		return err
	}
	c.EtcdPassword, err = readSecret(f.passwordFile, "DISTATTR_ETCD_PASSWORD")
	if err != nil {
		return err
	}
	if f.accessFile != "" {
		c.Principals, err = readAccessFile(f.accessFile)
		if err != nil {
			return err
		}
	}
	if !cmd.Flags().Changed("etcd-listen") && len(c.Etcd)+len(c.Principals) > 0 {
		c.EtcdListen = ""
	}
	if c.DataDir == "" && len(c.Etcd) == 0 {
		base := os.Getenv("XDG_DATA_HOME")
		if base == "" {
			home, err := os.UserHomeDir()
			if err != nil {
				return usageError("give --data-dir: %v", err)
			}
			base = filepath.Join(home, ".local", "share")
		}
		c.DataDir = filepath.Join(base, "distattrd")
	}
	return nil
}

// readAccessFile never quotes the file, whose words may be tokens.
func readAccessFile(path string) (principals []server.Principal, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	roles := []server.Role{server.Read, server.Agent, server.Write}
	type grant struct {
		role server.Role
		line int
	}
	granted := map[string]grant{}
	for i, line := range strings.Split(strings.TrimPrefix(string(data), "\ufeff"), "\n") {
		words := strings.Fields(line)
		if comment := slices.IndexFunc(words, func(w string) bool { return w[0] == '#' }); comment >= 0 {
			words = words[:comment]
		}
		if len(words) == 0 {
			continue
		}
		role := slices.IndexFunc(roles, func(r server.Role) bool { return r.String() == words[0] })
		if role < 0 || len(words) < 2 || len(words) > 3 {
			return nil, fmt.Errorf(`%s, line %d: want "ROLE NAME TOKEN" or "ROLE NAME", `+
				`where ROLE is read, agent or write`, path, i+1)
		}
		earlier, known := granted[words[1]]
		if known && earlier.role != roles[role] {
			return nil, fmt.Errorf("%s: line %d gives a name the role %v, "+
				"and line %d gives the same name the role %v; a name can have only one",
				path, earlier.line, earlier.role, i+1, roles[role])
		} else if !known {
			granted[words[1]] = grant{roles[role], i + 1}
		}
		principals = append(principals, server.Principal{
			Role:  roles[role],
			Name:  words[1],
			Token: optionalArg(words, 2),
		})
	}
	if len(principals) == 0 {
		return nil, errors.New(path + " names nobody, so nobody could call the server")
	}
	return principals, nil
}
