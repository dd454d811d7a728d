"""Routed experts, in the ways in which they are written."""

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401 - it defines grouped_mm_fallback
from torch import nn

TOKENS, WIDTH, INNER, EXPERTS, CHOSEN = 12, 8, 8, 6, 2


def grouped(rows, weights, ends):
    if rows.dtype == torch.bfloat16:
        return torch._grouped_mm(rows, weights, ends)
    return torch.ops.transformers.grouped_mm_fallback(rows, weights, ends)


class Experts(nn.Module):
    """`way` is a method. `spoil` changes the sorted rows, or the experts of the rows."""

    def __init__(self, way, spoil=lambda rows, order: rows):
        super().__init__()
        self.way, self.spoil, self.router = way, spoil, nn.Linear(WIDTH, EXPERTS)
        self.up, self.down = nn.Parameter(torch.zeros(EXPERTS, 2 * INNER, WIDTH)), nn.Parameter(torch.zeros(EXPERTS, INNER, WIDTH))
        self.up_bias, self.down_bias = nn.Parameter(torch.zeros(EXPERTS, 2 * INNER)), nn.Parameter(torch.zeros(EXPERTS, WIDTH))

    def forward(self, x):
        tokens = x.view(TOKENS, WIDTH)
        scores, chosen = self.router(tokens).softmax(1).topk(CHOSEN)
        return x + self.way(self, tokens, chosen, scores.view(-1, 1)).view(x.shape)

    def gate(self, rows):
        first, second = rows.chunk(2, -1)
        return F.silu(first) * second * torch.full(first.shape, 0.5, dtype=rows.dtype)

    def sorted(self, tokens, chosen, scores):
        ids, order = chosen.view(-1).sort()
        ends = torch.histc(ids.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        rows = self.spoil(tokens[order // CHOSEN], order)
        rows = grouped(rows, self.up.transpose(1, 2), ends).add_(self.up_bias[ids.clamp(max=EXPERTS - 1)])
        rows = grouped(self.gate(rows), self.down, ends) + self.down_bias[ids]
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(len(order))
        return (rows * scores[order])[inverse].view(TOKENS, CHOSEN, WIDTH).sum(1)

    def scattered(self, tokens, chosen, scores):
        """Counts before it sorts, keeps the counts, and adds the rows into their tokens."""
        counts = torch.histc(chosen.view(-1).float(), EXPERTS, 0, EXPERTS)
        order = chosen.view(-1).argsort(stable=True)
        ends, owners = counts.cumsum(0).int(), (order // CHOSEN).view(-1, 1).expand(-1, WIDTH)
        rows = grouped(self.gate(grouped(tokens.gather(0, owners), self.up.transpose(1, 2), ends)), self.down, ends)
        return tokens.scatter_add(0, owners, rows * scores.index_select(0, order)) / (counts.amax() + counts.bool().float().sum())

    def sorted_twice(self, tokens, chosen, scores):
        """Repeats the tokens, and finds the way back by a second sort. Its last expert gets no rows, and some rows have none."""
        ids = chosen.view(-1)
        ids, order = (ids + (ids == EXPERTS - 1)).sort()
        ends = torch.histc(ids.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        rows = grouped(tokens.repeat_interleave(CHOSEN, 0)[order], self.up.transpose(1, 2), ends)
        rows = grouped(self.gate(rows), self.down, ends).masked_fill((ids >= EXPERTS)[:, None], 0)
        rows = rows + self.down_bias[ids.clamp(max=EXPERTS - 1)]
        return (rows[order.argsort()] * scores).view(TOKENS, CHOSEN, WIDTH).sum(1)

    def batched(self, tokens, chosen, scores):
        ids = chosen.view(-1) - EXPERTS  # they count from the last
        rows = torch.bmm(self.up[ids], tokens.repeat_interleave(CHOSEN, 0).unsqueeze(2)).squeeze(2) + self.up_bias[ids]
        rows = torch.bmm(self.gate(torch.ops.aten.slice(rows, 0, 0, len(rows))).unsqueeze(1), self.down[ids]).squeeze(1)
        return (rows * scores).view(TOKENS, CHOSEN, WIDTH).sum(1)

    def related(self, tokens, chosen, scores):
        """Has each row meet all the others."""
        rows = torch.bmm(tokens.repeat_interleave(CHOSEN, 0).unsqueeze(1), self.down[chosen.view(-1)]).squeeze(1)
        return (rows[:, None] * rows[None]).sum(1).view(TOKENS, CHOSEN, WIDTH).sum(1)

    def dense(self, tokens, chosen, scores):
        weights = tokens.new_zeros(TOKENS, EXPERTS).scatter(1, chosen, scores.view(TOKENS, CHOSEN))
        rows = (tokens.repeat(EXPERTS, 1) * weights.t().reshape(-1, 1)).view(EXPERTS, TOKENS, WIDTH)
        return torch.bmm(self.gate(torch.bmm(rows, self.up.transpose(1, 2))), self.down).sum(0)


class Loss(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.experts = nn.Linear(WIDTH, WIDTH), Experts(way)

    def forward(self, x):
        return self.experts(self.first(x)).square().sum() + self.experts.up_bias.sum() + self.experts.down_bias.sum()
