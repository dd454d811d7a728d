package layers

import (
	"slices"
	"strings"
	"testing"
)

// Each model's layers are given in their order of execution.
func TestSortFindsTheModelsOrder(t *testing.T) {
	for model, c := range map[string]struct{ layers, guessed string }{
		"llama":    {layers: "model.embed_tokens model.layers.0 model.layers.1 model.norm lm_head"},
		"gpt2":     {layers: "wpe wte h.0 h.1 ln_f"},
		"gpt_neox": {layers: "gpt_neox.embed_in gpt_neox.layers.0 gpt_neox.final_layer_norm embed_out"},
		"bloom":    {layers: "word_embeddings word_embeddings_layernorm h.0 ln_f"},
		"titan":    {layers: "tok_embeddings layers.0 norm output"},
		"bert": {
			layers: "bert.embeddings.LayerNorm bert.embeddings.word_embeddings bert.encoder.layer.0 bert.pooler.dense cls.predictions",
		},
		"t5": {layers: "shared encoder.block.0 encoder.final_layer_norm decoder.block.0 decoder.final_layer_norm lm_head"},
		"gemma3": {layers: "vision_tower.vision_model.embeddings.patch_embedding vision_tower.vision_model.encoder.layers.0 " +
			"vision_tower.vision_model.post_layernorm multi_modal_projector.mm_soft_emb_norm " +
			"language_model.model.embed_tokens language_model.model.layers.0 language_model.model.norm"},
		"timm": {layers: "cls_token patch_embed.proj pos_embed blocks.0 fc_norm head"},
		"gguf": {layers: "token_embd blk.0 output_norm output"},
		"lfm2": {layers: "model.embed_tokens model.layers.0 model.embedding_norm", guessed: "model.embedding_norm"},
		"unet": {layers: "down.0 up.0 middle", guessed: "up.0 middle"},
	} {
		var names, got []string
		for layer := range strings.FieldsSeq(c.layers) {
			names = append(names, layer+".weight", layer+".bias", layer+".weight.absmax")
		}
		slices.Sort(names)
		found := Of(names)
		guessed := Sort(found)
		for _, l := range found {
			got = append(got, l.Name)
		}
		if strings.Join(got, " ") != c.layers || strings.Join(guessed, " ") != c.guessed {
			t.Errorf("%s: got %v, and guesses for %v", model, got, guessed)
		}
	}
}

func TestAVisionTowersHeadIsNotTheModels(t *testing.T) {
	names := []string{"vision_tower.head.probe", "language_model.embed_tokens.weight", "language_model.layers.0.weight"}
	if !LacksHead(Of(names)) || LacksHead(Of(append(names, "lm_head.weight"))) {
		t.Error("the language model's head is not what counts")
	}
}
