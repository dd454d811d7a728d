package web_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func TestRanksHaveTheirOwnCoordinates(t *testing.T) {
	url, _ := writeReport(t, "m", trainedLlama(t, 4, "mesh: dp=2,pp=2,tp=2\nglobal_batch: 4"))
	b := newTab(t)
	b.do(chromedp.Navigate(url + "#tensor=model.layers.3.mlp.up_proj.weight&rank=0"))
	b.painted()
	b.do(chromedp.Focus(chromedp.CSS("#mesh")))
	for rank := range 8 {
		holds := map[int]string{0: "none", 1: "["}[rank/2%2]
		b.sees(".held", fmt.Sprintf("Rank %d (dp=%d pp=%d tp=%d) holds %s", rank, rank/4, rank/2%2, rank%2, holds))
		b.press(kb.ArrowRight)
	}
}

func TestCoordinatesInAMeshThatIsArrangedOtherwise(t *testing.T) {
	prog := &program.Program{}
	prog.AddVar("w", program.Parameter, program.Float32, 8).DistAttr = &distattr.TensorAttr{
		Mesh: mesh.MustParse("dp=4,tp=2"), Sharding: distattr.Replicated(1), Annotated: distattr.FieldMesh,
	}
	p, err := plan.New(t.Context(), prog, &plan.Spec{Mesh: "dp=2,tp=4"})
	check(t, err)
	url, _ := writeReport(t, "m", p)
	b := newTab(t)
	b.do(chromedp.Navigate(url + "#rank=6"))
	b.sees(".held", "Rank 6 (dp=1 tp=2; dp=3 tp=0 in the tensor's mesh) holds")
}

func TestActivationsAreFoundByModule(t *testing.T) {
	p := trainedLlama(t, 12, "mesh: pp=1,dp=1,tp=2\nglobal_batch: 1")
	b := newTab(t)
	b.open("m", p)
	for _, module := range []string{"model.layers.5.mlp", "model.layers.1", "model.layers.11.self_attn.q_proj"} {
		written := 0
		for i := range p.Summary().Ops {
			op, err := p.Op(fmt.Sprint("+", i))
			check(t, err)
			if strings.HasPrefix(op.Scope+".", module+".") {
				written += len(op.Outputs)
			}
		}
		b.text(fmt.Sprintf(`location.hash = "q=%s. activation"`, module))
		b.is(`parseInt(document.querySelector(".finder > .note").textContent)`, fmt.Sprint(written))
		b.sees(".detail .note", " in "+module)
		b.is(`[...document.querySelectorAll(".row")].some((row) => row.textContent.includes("…"))`, "false")
	}
}
