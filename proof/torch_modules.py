"""Small modules that between them use the ATen ops which lowering has to change."""

import torch
import torch.nn.functional as F
from torch import nn


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8).eval(), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1, groups=4),
            nn.GroupNorm(2, 8), nn.Hardswish(), nn.AvgPool2d(2), nn.Upsample(scale_factor=2), nn.ZeroPad2d(1), nn.AdaptiveAvgPool2d(2),
            nn.Flatten(), nn.Linear(32, 6),
        )  # fmt: skip

    def forward(self, x, labels):
        return F.cross_entropy(self.features(x), labels, reduction="sum")


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv, self.out = nn.Embedding(8, 16), nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, ids, target):
        x = self.embed(ids)
        q, k, v = (t.unflatten(-1, (4, 4)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + F.gelu(self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)))
        ramp = torch.arange(8.0).unsqueeze(1) / 64  # it breaks the ties between equal tokens
        x = torch.stack([x[:, 0], (x + ramp).amax(1), torch.einsum("bsd,bsd->bd", x, x.tril().flip(1).softmax(-1))], 1)
        return F.mse_loss(x, target)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 16, bias=False)

    def forward(self, x):
        y = self.qkv(x)
        return (y[:, :8].unflatten(1, (4, 2)) * (y[:, 8:12] + y[:, 12:]).unsqueeze(2)).sum()


class Statistics(nn.Module):
    """Batch norms in training, and losses that are means over weighted and ignored labels."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Linear(4, 4)
        self.plain = nn.BatchNorm1d(4, affine=False, track_running_stats=False)
        self.register_buffer("class_variance", torch.ones(4))

    def forward(self, x, labels, pixel_labels):
        image = self.norm(self.conv(x))
        scores = self.plain(self.out(image.relu().amax((2, 3))))
        loss = F.cross_entropy(scores, labels, self.class_variance, ignore_index=1)
        return loss + F.nll_loss(image, pixel_labels) + F.cross_entropy(scores, scores.detach().softmax(1))


class Gradients(nn.Module):
    """Calls the gradient ops that a joint export would take apart."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x, dy, labels):
        aten = torch.ops.aten
        x = self.first(x)
        y, mean, invstd = aten.native_batch_norm(x, self.scale, self.scale, None, None, True, 0.1, 1e-5)
        norm = aten.native_batch_norm_backward(dy, x, self.scale, None, None, mean, invstd, True, 1e-5, [True] * 3)
        scores = self.second(y.sum(2))
        loss, weight = aten.nll_loss_forward(scores, labels, None, 1, 2)
        return (
            *norm,
            aten.nll_loss_backward(loss, scores, labels, None, 1, 2, weight),
            aten.slice_backward(dy, [5, 7, 4], 1, 2, 6, 1),
            aten.select_backward(dy, [5, 3, 4, 4], 1, 2),
            aten.embedding_dense_backward(scores, labels, 6, 1, False),
            aten.upsample_nearest2d_backward(dy.view(5, 4, 2, 2), [2, 2], [5, 4, 1, 1]),
        )


class Shapes(nn.Module):
    """Ops whose arguments hold sizes, or whose meaning changes when a dim has one element."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x):
        y = self.first(x)
        a, b, c = y.split([1, 2, 3], -1)
        parts = [a.squeeze().unsqueeze(-1).expand(-1, -1, 2), b.squeeze(0).squeeze((0, 1)), c[:, :, 1:].repeat(1, 1, 1), y[..., ::3]]
        z = torch.cat(parts, -1)[..., 1:-1] + y.new_ones(2, 3, 6) + torch.full((3, 6), 2.0) + torch.ones_like(y)
        z = self.second(z.double().type_as(x)).view(6, 2, 2).repeat_interleave(2, 0, output_size=12)
        z = torch.stack(z.unbind(1), 0).roll(1, 2).cumsum(1)
        return F.pad(z, (1, 0)).mean(0).prod(1).sum() + y.amin((0, 2)).sum() + (y > 0).any(1).sum() + (y > -0.3).all(0).sum()


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 6, padding_idx=2), nn.Linear(6, 6)

    def forward(self, ids, rows):
        x = self.out(self.embed(ids))
        picked = [x[rows], x[:, rows - 4], x[rows[:, None], :, ids[0]], x[:, ids[:, :1], rows], x.index_select(2, rows)]
        picked += [x.gather(2, ids[..., None]), x.index_add(0, rows, x[rows]), x.scatter_add(1, ids[..., None].expand(4, 5, 6), x)]
        return sum(t.sin().sum() for t in picked)


class Writes(nn.Module):
    """Writes in place into tensors that have no other view, and so may be cut."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.register_buffer("total", torch.zeros(4, 6))

    def forward(self, x, state, rows):
        y = self.first(x)
        before = y.softmax(0)
        y.relu_()
        after = y.softmax(0)
        y.cumsum_(1)
        z = self.second(before + after)
        z += y
        state.cumsum_(0)
        state.index_add_(0, rows, z[:3])
        self.total.add_(state @ self.second.weight)
        last = (z * 2).view(2, 12).t().cumsum_(0)
        return z.cumsum(1) + y, self.total.softmax(0), last


class ViewWrites(nn.Module):
    """Writes through views of a tensor and of a buffer, which other ops read cut before and after."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.register_buffer("cache", torch.zeros(4, 6))

    def forward(self, x):
        y = self.first(x)
        before = y * x
        row = y[1]
        y[:, 2:5].mul_(x[:, :3])
        y.view(2, 12).t().add_(1)
        y.flatten()[3:9].cumsum_(0)
        y.detach().chunk(2, 1)[1].neg_()
        y[0] = x[3]
        y.add_(x)
        z = self.second(y * x + row)
        self.cache[1:3] = before[2:]
        return z + self.cache * x


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        y = self.first(x)
        with torch.no_grad():
            scale = y.softmax(0) @ y.t()
        z = self.second(y)
        for predicate in (z.sum() > 0, z.sum() <= 0):
            z = torch.cond(predicate, lambda y, z: self.third(y).softmax(1) + z, lambda y, z: (z * y).cumsum(0), (y, z))
        return (scale @ z).sum()


class Noise(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, training=True), torch.rand_like(x), torch.randn(4, 48)


def floats(*shape):
    return torch.zeros(shape)


def labels(*shape):
    return torch.zeros(shape, dtype=torch.long)


INPUTS = {
    Vision: (floats(6, 4, 8, 8), labels(6)),
    Text: (labels(6, 8), floats(6, 3, 16)),
    Fused: (floats(6, 8),),
    Statistics: (floats(5, 3, 4, 2), labels(5), labels(5, 4, 2)),
    Gradients: (floats(5, 4, 4), floats(5, 4, 4), labels(5)),
    Shapes: (floats(2, 3, 6),),
    Lookups: (labels(4, 5), labels(3)),
    Writes: (floats(4, 6), floats(4, 6), labels(3)),
    ViewWrites: (floats(4, 6),),
    Branches: (floats(4, 6),),
    Noise: (floats(4, 48),),
}
