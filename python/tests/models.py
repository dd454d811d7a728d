"""Tiny models in float64, each with a batch for any step. A model takes a batch, and returns its loss."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

BATCH, LENGTH, VOCABULARY = 8, 8, 50


class Loss(nn.Module):
    """Has a model of transformers' under the name `lm`."""

    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, input_ids, labels):
        logits = self.lm(input_ids=input_ids).logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(step):
    """Some labels are ignored, and not as many in each row, so that a mean of the shards' means would be wrong."""
    generator = torch.Generator().manual_seed(step)
    ids, labels = torch.randint(VOCABULARY, (2, BATCH, LENGTH), generator=generator)
    ignored = torch.rand(BATCH, LENGTH, generator=generator) < torch.linspace(0, 0.8, BATCH)[:, None]
    return ids, labels.masked_fill(ignored, -100)


def llama(layers=2, tied=True, hidden=32, key_heads=2, attention="sdpa"):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=hidden, intermediate_size=44, num_hidden_layers=layers, num_attention_heads=4,
        num_key_value_heads=key_heads, max_position_embeddings=LENGTH, tie_word_embeddings=tied, use_cache=False, initializer_range=0.2,
        pad_token_id=3, attn_implementation=attention,
    )  # fmt: skip
    return Loss(transformers.LlamaForCausalLM(config))


def gpt2(layers=2, dropout=0.0):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=layers, n_head=4, n_positions=LENGTH, use_cache=False, initializer_range=0.2,
        resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return Loss(transformers.GPT2LMHeadModel(config))


def bert(layers=2):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, hidden_size=32, intermediate_size=44, num_hidden_layers=layers, num_attention_heads=4,
        max_position_embeddings=LENGTH, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.2,
    )  # fmt: skip
    return Loss(transformers.BertForMaskedLM(config))


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.block = nn.Sequential(
            nn.Conv2d(8, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12), nn.ReLU(inplace=True), nn.Conv2d(12, 8, 1), nn.BatchNorm2d(8)
        )
        self.grouped = nn.Conv2d(8, 8, 3, groups=4)
        self.head = nn.Linear(8, 5)

    def forward(self, images, labels):
        x = F.max_pool2d(self.stem(images), 2)
        y = self.block(x)
        y += x
        return F.cross_entropy(self.head(self.grouped(y.relu_()).mean((2, 3))), labels)


def images(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(BATCH, 3, 8, 8, generator=generator, dtype=torch.float64), torch.randint(5, (BATCH,), generator=generator)


class Odd(nn.Module):
    """Has what the others lack: a fused weight, an adapter, extremes, a product, and writes through views."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 12, padding_idx=7)
        self.fused = nn.Linear(12, 20)
        self.down, self.up = nn.Linear(12, 3, bias=False), nn.Linear(3, 12, bias=False)
        self.scale = nn.Parameter(torch.rand(12) + 0.5)
        self.unused = nn.Parameter(torch.ones(3))
        self.head = nn.Linear(12, VOCABULARY)
        self.register_buffer("seen", torch.zeros(12))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        with torch.no_grad():
            self.seen.add_(x.mean((0, 1)))
            shift = x.abs().mean(-1, keepdim=True)
        q, k, v = self.fused(x + shift).split([12, 4, 4], -1)
        mixed = (q.unflatten(-1, (3, 4)) * (k * v).unsqueeze(2)).flatten(2) + self.up(self.down(x))
        halves = torch.zeros_like(mixed)
        halves[..., :5] = mixed[..., 7:].tanh()
        halves[..., 5:] = x[..., :7]
        extremes = mixed.amax(-1, keepdim=True) - mixed.amin(1, keepdim=True) + (1 + 0.1 * x.sin()).prod(-1, keepdim=True)
        y = (
            (halves + extremes) * self.scale
            + mixed.mean(1, keepdim=True)
            + torch.sinc(x).as_strided(x.shape, (LENGTH * 12, 12, 1))
            + x.detach()[:, torch.tensor([7, 0, 1, 2, 3, 4, 5, -2])]
        )
        return F.cross_entropy(self.head(y).transpose(1, 2), labels, label_smoothing=0.1)


MODELS = {"llama": (llama, tokens), "gpt2": (gpt2, tokens), "bert": (bert, tokens), "cnn": (Cnn, images), "odd": (Odd, tokens)}


def make(name, **settings):
    """Returns the same model on every rank, and its batches."""
    torch.manual_seed(0)
    build, batches = MODELS[name]
    return build(**settings).double(), batches
