package cli_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/distattr/distattrd/internal/cli"
	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/program"
	"github.com/distattr/distattrd/server"
)

// mlpArguments writes a model and a plan file that trains it, and returns the arguments that name them.
func mlpArguments(t *testing.T, model *program.Program) string {
	t.Helper()
	dir := t.TempDir()
	text, err := protojson.Marshal(model.Proto())
	if err != nil {
		t.Fatal(err)
	}
	const planFile = `{mesh: "dp=2,tp=2", optimizer: sgd, shard: {x: [dp, _], up: [_, tp], down: [tp, _]}}`
	for name, data := range map[string][]byte{"mlp.json": text, "plan.yaml": []byte(planFile)} {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return filepath.Join(dir, "mlp.json") + " --spec " + filepath.Join(dir, "plan.yaml")
}

func runLine(t *testing.T, line string) (status int, output string) {
	var out strings.Builder
	status = cli.Run(t.Context(), strings.Fields(line), &out, &out)
	return status, out.String()
}

func TestTheListingOfAnMLP(t *testing.T) {
	want, err := os.ReadFile("testdata/mlp.listing")
	if err != nil {
		t.Fatal(err)
	}
	status, got := runLine(t, "lower "+mlpArguments(t, plantest.MLP())+" --rank 3 --input-gradient x")
	if diff := cmp.Diff(string(want), got); status != 0 || diff != "" {
		t.Errorf("status %d, and -want +got:\n%s", status, diff)
	}
}

func TestLowerAndReportsOfTraining(t *testing.T) {
	s, err := server.Start(t.Context(), server.Config{Listen: "127.0.0.1:0", DataDir: filepath.Join(t.TempDir(), "data")})
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := s.Shutdown(t.Context()); err != nil {
			t.Error(err)
		}
	}()
	t.Setenv("DISTATTR_SERVER", s.URL())
	odd := plantest.MLP()
	odd.Var("h").Name = "h\x1b[2J\nforged"
	odd.Ops[0].Outputs[0].Vars[0] = "h\x1b[2J\nforged"
	odd.Ops[1].Inputs[0].Vars[0] = "h\x1b[2J\nforged"
	expand := strings.NewReplacer("MLP", mlpArguments(t, plantest.MLP()), "ODD", mlpArguments(t, odd))
	for _, c := range []struct {
		line   string
		status int
		want   string
	}{
		{"lower MLP", 2, "give --rank; the ranks of mesh dp=2,tp=2 are 0-3"},
		{"lower MLP --rank 4", 1, "rank 4 not found"},
		{"lower MLP --rank -1", 1, "rank -1 not found"},
		{"lower MLP --rank first", 2, `"first"`},
		{"lower MLP --rank 0 --input-gradient up", 1, `"up" is no input`},
		// y has 256 bytes on a rank, and each of the two gradients 1024.
		{"lower MLP --rank 0 --json", 0, `"recvBytes":"2304"`},
		{"lower ODD --rank 0", 0, `Relu(h\x1b[2J\nforged)`},
		{"push mlp MLP", 0, ""},
		{"lower mlp@1 --rank 2", 0, "rank 2 of mesh dp=2,tp=2"},
		{"push stated MLP --as-stated", 0, ""},
		{"lower stated --rank 0", 1, "stored as stated"},
		{"plan MLP --mesh dp=1,tp=1", 0, "peak at the backward pass of MatMul #2; largest then: down.grad 2 KiB, h 1 KiB, a.grad 1 KiB"},
		{"explain MLP --collective 1", 0, "all_reduce of down.grad over dp"},
	} {
		status, out := runLine(t, expand.Replace(c.line))
		if status != c.status || !strings.Contains(out, c.want) || strings.Contains(out, "\x1b") || strings.Contains(out, "\nforged") {
			t.Errorf("%s: status %d, want %d and %q in:\n%s", c.line, status, c.status, c.want, out)
		}
	}
}
