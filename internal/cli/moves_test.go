package cli_test

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/cli"
	"github.com/distattr/distattrd/server"
)

func TestReshardDiffAndAgentCommands(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("agents need Linux")
	}
	dir := t.TempDir()
	s, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", DataDir: filepath.Join(dir, "data")})
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := s.Shutdown(t.Context()); err != nil {
			t.Error(err)
		}
	}()
	t.Setenv("DISTATTR_SERVER", s.URL())
	t.Setenv("DISTATTR_SOCKET_DIR", dir)
	t.Setenv("DISTATTR_CUDA_DRIVER", filepath.Join(dir, "absent.so"))
	for name, sharding := range map[string]string{"rows": "[tp, _]", "columns": "[_, tp]"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte("mesh: tp=2\nshard: {lm_head.weight: "+sharding+"}"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	expand := strings.NewReplacer("DIR", dir, "MODEL", "../../testdata/tiny-llama.safetensors",
		"CUBE", "--shape 16,16,16 --mesh x=4,y=2 --from [y,_,x] --to [_,x*y,_]")
	for _, c := range []struct {
		line   string
		status int
		want   string
	}{
		{"reshard CUBE", 0, "all_to_all"},
		{"reshard CUBE --transfers --json", 0, `"recvBytes":"1792"`},
		{"reshard CUBE --max-peak 1KiB", 1, "distattrd:"},
		{"reshard CUBE --rank 1", 2, "needs --transfers"},
		{"reshard --shape 8 --mesh x=2 --from [x] --to-mesh y=1@5 --to [_] --transfers --rank 1", 0, "[4,8)"},
		{"reshard --shape 8 --mesh x=2 --from [x] --to [z]", 1, `--to: `},
		{"diff MODEL --from-spec DIR/rows --to-spec DIR/columns", 0, "Between ranks 32 KiB must move"},
		{"push m MODEL --spec DIR/rows", 0, ""},
		{"diff m", 1, "none before it"},
		{"push m --spec DIR/columns", 0, ""},
		{"diff m", 0, "resharded"},
		{"diff m 2 1 --json", 0, `"movedBytes":"32768"`},
		{"diff m@1 m@latest --transfers --rank 1", 0, "[128,256) [0,32)"},
		{"diff m@x m", 2, `the version in "m@x"`},
		{"agent m --ranks 1 --device host --weights MODEL --once --json", 0, `"ranks":[{"rank":1,"device":"host","bytes":"`},
		{"agent m --ranks 0-1 --device auto --once", 0, "using host memory"},
		{"agent m --ranks 0 --once", 1, "cannot load"},
		{"agent m --ranks 0 --device host --weights DIR/rows", 1, "not safetensors"},
		{"status m", 0, "not safetensors"},
		{"agent absent --ranks 0 --device host --once", 1, `"absent"`},
		{"agent m --ranks 0 --regions some", 2, "use variable or all"},
		{"agent m", 2, "node-rank"},
		{"doctor", 0, "(--device host): works"},
		{"doctor --require-gpu", 1, "cannot load"},
	} {
		var out strings.Builder
		if status := cli.Run(t.Context(), strings.Fields(expand.Replace(c.line)), &out, &out); status != c.status ||
			!strings.Contains(out.String(), c.want) {
			t.Errorf("%s: status %d, want %d and %q in:\n%s", c.line, status, c.status, c.want, &out)
		}
	}
}
