package cli

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/escape"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

const defaultServer = "http://127.0.0.1:7420"

// serverFlags say how to reach a server. A token is never a flag's value, since
// other users can read a process's arguments.
type serverFlags struct {
	servers, tokenFile string
	ca, cert, key      string
	// patience is how long a call is repeated while no server answers.
	patience time.Duration
}

// add adds the flags. A patience set beforehand becomes that flag's default.
func (f *serverFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.servers, "server", defaultServer, "the server's `URL`, or several with commas between")
	flags.StringVar(&f.tokenFile, "token-file", "", "a `file` with a bearer token, in place of DISTATTR_TOKEN")
	flags.StringVar(&f.ca, "ca", "", "a PEM `file` of the authorities that vouch for the server")
	flags.StringVar(&f.cert, "cert", "", "a PEM `file` with a client certificate")
	flags.StringVar(&f.key, "key", "", "a PEM `file` with that certificate's key")
	flags.DurationVar(&f.patience, "patience", cmp.Or(f.patience, 2*time.Second),
		"how long to keep trying while no server answers")
}

// dial returns a client, which the caller closes.
func (f *serverFlags) dial() (*client.Client, error) {
	token, err := readSecret(f.tokenFile, "DISTATTR_TOKEN")
	if err != nil {
		return nil, err
	}
	config, err := loadTLS(f.ca, f.cert, f.key)
	if err != nil {
		return nil, err
	}
	c, err := client.New(f.servers, client.Options{Token: token, TLS: config, Patience: max(f.patience, 1)})
	if err != nil {
		return nil, usageError("%v", err)
	}
	return c, nil
}

// encrypted reports whether the servers are reached over TLS.
func (f *serverFlags) encrypted() bool {
	return strings.Contains(strings.ToLower(f.servers), "https://") ||
		!strings.Contains(f.servers, "://") && f.ca+f.cert != ""
}

func (f *serverFlags) hasCredentials() bool {
	token, _ := readSecret(f.tokenFile, "DISTATTR_TOKEN") // dial has reported a failure.
	return token != "" || f.cert != ""
}

// attach adds the flags to cmd, and has it run with a client.
func (f *serverFlags) attach(cmd *cobra.Command, run func(c *client.Client, args []string) error) {
	f.add(cmd)
	cmd.GroupID = groupServer
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		c, err := f.dial()
		if err != nil {
			return err
		}
		defer c.Close()
		return f.describe(run(c, args))
	}
	if strings.Contains(cmd.Use, " NAME") {
		cmd.ValidArgsFunction = f.completeName
	}
}

// describe turns a failed call into a message for people.
func (f *serverFlags) describe(err error) error {
	e, ok := errors.AsType[*connect.Error](err)
	if _, hasStatus := errors.AsType[statusError](err); !ok || hasStatus {
		return err
	}
	switch {
	case e.IsRemote() && e.Message() != "":
		return errors.New(e.Message())
	case e.Code() == connect.CodeUnavailable && f.servers == defaultServer:
		//nolint:staticcheck // It is printed, not wrapped.
		return fmt.Errorf("%s\nStart one with `distattrd serve`, or name another with --server.", e.Message())
	case e.Code() == connect.CodeUnavailable:
		return errors.New(e.Message())
	}
	return fmt.Errorf("%s: %w", f.servers, e)
}

// completeName offers the stored programs for the first argument.
func (f *serverFlags) completeName(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	_ = flagsFromEnvironment(cmd, nil) // Completion has nowhere to report a failure.
	c, err := f.dial()
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(cmd.Context(), time.Second)
	defer cancel()
	heads, _ := c.List(ctx)
	var names []string
	for _, h := range heads {
		names = append(names, escape.Text(h.Name))
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

// readSecret returns a file's contents, or without a path an environment variable.
func readSecret(path, variable string) (string, error) {
	if path == "" {
		return os.Getenv(variable), nil
	}
	data, err := os.ReadFile(path)
	return strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff")), err
}

// loadTLS returns nil if given no files. The authorities become RootCAs.
func loadTLS(ca, cert, key string) (*tls.Config, error) {
	if ca+cert+key == "" {
		return nil, nil
	}
	if (cert == "") != (key == "") {
		return nil, usageError("a certificate and its key go together; only %s was given", cert+key)
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if cert != "" {
		pair, err := tls.LoadX509KeyPair(cert, key)
		if err != nil {
			return nil, fmt.Errorf("certificate %s with key %s: %w", cert, key, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	if ca != "" {
		data, err := os.ReadFile(ca)
		if err != nil {
			return nil, err
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(data) {
			return nil, fmt.Errorf("%s holds no certificate in PEM form", ca)
		}
	}
	return config, nil
}

// versionFlag is a version's number, or client.Active or client.Latest.
type versionFlag int64

func (v *versionFlag) Type() string { return "version" }

func (v *versionFlag) String() string {
	switch *v {
	case client.Active:
		return "active"
	case client.Latest:
		return "latest"
	}
	return strconv.FormatInt(int64(*v), 10)
}

func (v *versionFlag) Set(text string) error {
	n, err := strconv.ParseInt(text, 10, 64)
	switch {
	case text == "active":
		n = client.Active
	case text == "latest":
		n = client.Latest
	case err != nil || n < 1:
		return errors.New("want a number from 1, active or latest")
	}
	*v = versionFlag(n)
	return nil
}

// ifVersionFlag adds --if-version. The result gives nil unless it was set.
func ifVersionFlag(cmd *cobra.Command) func() *int64 {
	n := cmd.Flags().Uint32("if-version", 0, "fail unless this `version` is the latest; 0 means that there is none")
	return func() *int64 {
		if !cmd.Flags().Changed("if-version") {
			return nil
		}
		return new(int64(*n))
	}
}

func timeText(t *timestamppb.Timestamp) string {
	if t == nil {
		return "-"
	}
	return t.AsTime().Local().Format(time.DateTime)
}

// numberText writes a version, of which 0 is none.
func numberText(version int64) string {
	if version == 0 {
		return "-"
	}
	return strconv.FormatInt(version, 10)
}

func fitsText(s *distattrv1.Summary) string { return cmp.Or(s.GetFits(), "-") }
