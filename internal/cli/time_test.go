package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

const smallLlama = `{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2,
"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 1024, "max_position_embeddings": 8192, "torch_dtype": "bfloat16"}`

const trainedInStages = `
mesh: pp=2,dp=2
cluster: {gpu: A100, gpus_per_node: 2, network: 100Gbit/s, contention: 0}
framework: {name: nanotron, kernel_time: 30us, overlap: {sends: true, gradients: false}}
dims: {seq: 2048}
global_batch: 16
pipeline: {axis: pp}
optimizer: adamw
shard: {"{input_ids,labels}": [dp, _]}
`

// offline runs a command on smallLlama that must succeed, and returns its standard output and its standard error.
func offline(t *testing.T, line, planFile string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	args := append(strings.Fields(line), saveServeFile(t, smallLlama), "--spec", saveServeFile(t, planFile))
	if status := Run(t.Context(), args, &out, &errs); status != 0 {
		t.Fatalf("distattrd %s: status %d: %s", line, status, errs.String())
	}
	return out.String(), errs.String()
}

func wantTexts(t *testing.T, out string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(strings.Join(strings.Fields(out), " "), text) {
			t.Errorf("no %q in:\n%s", text, out)
		}
	}
}

func summaryOf(t *testing.T, planFile string) *plan.Summary {
	t.Helper()
	var report pb.Report
	out, _ := offline(t, "plan --json", planFile)
	if err := protojson.Unmarshal([]byte(out), &report); err != nil {
		t.Fatal(err)
	}
	return report.Summary
}

func TestPlanSaysWhereTheTimeGoes(t *testing.T) {
	s := summaryOf(t, trainedInStages)
	p := s.Prediction
	out, _ := offline(t, "plan", trainedInStages)
	wantTexts(t, out,
		"predicted time: "+units.Seconds(s.StepSeconds)+" a step",
		fmt.Sprintf("for each GPU: %.0f", 16*2048/s.StepSeconds/4),
		fmt.Sprintf("utilisation: %.1f%%", 100*p.Utilisation),
		"exposed communication "+units.Seconds(p.CommunicationSeconds),
		"a prediction, for A100 GPUs and the framework nanotron",
		fmt.Sprintf("were %.0f%% off on average, and %.0f%% in the worst", 100*p.MeanError, 100*p.WorstError))

	// The three parts make up the step, and so do theirs with communication, which has none.
	for _, rows := range []string{
		"compute|exposed communication|idle",
		"matrix products|attention|the rest|exposed communication|waiting for the host|pipeline bubble",
	} {
		var sum float64
		found := regexp.MustCompile(`(?m)^ *(?:`+rows+`) +\S+s +([0-9.]+)%$`).FindAllStringSubmatch(out, -1)
		for _, row := range found {
			percent, _ := strconv.ParseFloat(row[1], 64)
			sum += percent
		}
		if len(found) != 1+strings.Count(rows, "|") || sum < 99.6 || sum > 100.4 {
			t.Errorf("the rows %s add up to %v%% in:\n%s", rows, sum, out)
		}
	}
}

func TestTheTimeOfAForwardPass(t *testing.T) {
	const forward = "mesh: dp=1\ndims: {batch: 2, seq: 128}\n"
	out, _ := offline(t, "plan", forward)
	wantTexts(t, out, "GFLOP; for its time, add a line such as cluster: {gpu: H100}")
	out, _ = offline(t, "plan", forward+"cluster: H200")
	wantTexts(t, out, "for H200 GPUs", "no measured run has checked")
	if strings.Contains(out, "bubble") || strings.Contains(out, "on average") {
		t.Errorf("a forward pass on one GPU has a bubble or a measured error:\n%s", out)
	}
}

func TestDecodingGivesTheTimeOfATokenAndTheLargestBatch(t *testing.T) {
	const planFile = "mesh: x=1\nmodel: {task: decode}\ncluster: {gpu: H100, memory: 2GB}\ndims: {batch: 2, seq: 1024}"
	s := summaryOf(t, planFile)
	token, batch := units.Seconds(s.Prediction.TokenSeconds), s.Prediction.GetLargestBatch()
	out, _ := offline(t, "plan", planFile)
	wantTexts(t, out, token+" for each token", fmt.Sprint("largest batch that fits: ", batch), "No measured run has checked")
	out, _ = offline(t, "sweep --devices 1", planFile)
	wantTexts(t, out, "EACH TOKEN", "LARGEST BATCH", token, fmt.Sprintf("%% %d This is a prediction", batch))

	var none strings.Builder
	s.Prediction.LargestBatch = new(int64(0))
	printTime(&none, s)
	wantTexts(t, none.String(), "largest batch that fits: 0")
}

func TestSweepRanksRepeatedWorkLastOnlyWithACluster(t *testing.T) {
	// Nothing is cut along spare, so its ranks all do the same work, and send nothing.
	const planFile = `
mesh: tp=2,spare=1
dims: {batch: 4, seq: 2048}
shard: {"*.{q,k,v,gate,up}_proj.weight": [tp, _], "*.{o,down}_proj.weight": [_, tp]}
`
	meshes := regexp.MustCompile(`(?m)^tp=\S+`)
	out, _ := offline(t, "sweep --devices 2", planFile)
	wantTexts(t, out, "COLLECTIVES RECEIVED", "ranked by communication alone")
	if got := fmt.Sprint(meshes.FindAllString(out, -1)); got != "[tp=1,spare=2 tp=2,spare=1]" {
		t.Errorf("with no cluster:\n%s", out)
	}
	out, _ = offline(t, "sweep --devices 2", planFile+"cluster: H100")
	wantTexts(t, out, "STEP TOKENS/S/GPU MFU", "This is a prediction")
	if got := fmt.Sprint(meshes.FindAllString(out, -1)); got != "[tp=2,spare=1 tp=1,spare=2]" {
		t.Errorf("with a cluster:\n%s", out)
	}
}

func TestALongStepIsExportedWithANote(t *testing.T) {
	trace, notes := offline(t, "export --format trace", "mesh: x=1\ncluster: H100\ndims: {batch: 1, seq: 8}\nmicrobatches: 1000000")
	wantTexts(t, notes, "of its 1000000 microbatches are shown", "Every pass is shown, but only")
	if !json.Valid([]byte(trace)) || len(trace) > 40e6 {
		t.Errorf("the trace has %d bytes, and starts %.200q", len(trace), trace)
	}
}

func TestAStoredVersionKeepsItsTime(t *testing.T) {
	s, config := startServe(t), saveServeFile(t, smallLlama)
	planned, _ := offline(t, "plan", trainedInStages)
	for _, line := range []string{"push m " + config + " --spec " + saveServeFile(t, trainedInStages), "get m"} {
		if got := s.expect(line, 0); got != "m version 1\n"+planned {
			t.Errorf("%s printed:\n%s\nand plan:\n%s", line, got, planned)
		}
	}
	want, _ := offline(t, "export --format trace", trainedInStages)
	path := saveServeFile(t, "")
	s.expect("export m@1 --format perfetto -o "+path, 0)
	if got, _ := os.ReadFile(path); string(got) != want || !strings.Contains(want, `"stage 1 (ranks 2-3)"`) {
		t.Errorf("the stored version's trace is\n%.500s\nand that made offline\n%.500s", got, want)
	}

	again := s.expect("get m --plan-file", 0, `"gpusPerNode":2`, `"kernelTime":"30us"`, `"globalBatch":"16"`)
	if got, _ := offline(t, "plan", again); got != planned {
		t.Errorf("the stored plan file gives:\n%s\nand the first:\n%s", got, planned)
	}
	s.expect("push m --spec "+saveServeFile(t, strings.Replace(again, "A100", "B200", 1)), 0, "for B200 GPUs")
	s.expect("diff m", 0, "predicted time of a step: from")
	s.expect(pushTiny, 0)
	s.expect("export tiny --format perfetto", 1, "no predicted time", "cluster: {gpu: H100}")
	if got := s.expect("diff m tiny", 0); strings.Contains(got, "predicted") {
		t.Errorf("only one plan has a time, but diff says:\n%s", got)
	}
}
