"""The sharding notation, element by element. It shares nothing with the product."""

import itertools
import math
import re

import numpy as np

COMBINE = {
    "sum": lambda terms: sum(terms[1:], terms[0]),
    "avg": lambda terms: sum(terms[1:], terms[0]) / len(terms),
    "max": np.maximum.reduce,
    "min": np.minimum.reduce,
    "product": np.multiply.reduce,
    "any": np.logical_or.reduce,
    "all": np.logical_and.reduce,
}


class Mesh:
    def __init__(self, text):
        self.sizes = {name: int(size) for name, size in (axis.split("=") for axis in text.split(","))}
        self.ranks = [dict(zip(self.sizes, c, strict=True)) for c in itertools.product(*map(range, self.sizes.values()))]

    def digit(self, part, rank):
        """The coordinate and the size of an axis or a part of one."""
        name, *factors = part.split(":")
        major, size = [1, *map(int, factors)][-2:] if factors else (1, self.sizes[name])
        return rank[name] // (self.sizes[name] // major // size) % size, size

    def number(self, parts, rank):
        index, count = 0, 1
        for part in parts:
            coordinate, size = self.digit(part, rank)
            index, count = index * size + coordinate, count * size
        return index, count


def chunks(items, size):
    return [items[i : i + size] for i in range(0, len(items), max(size, 1))]


def cut(items, text, mesh, rank):
    axes, _, rest = text.partition("(")
    options = dict((option + "=").split("=")[:2] for option in rest.rstrip(")").split())
    index, count = mesh.number(axes.split("*"), rank)
    held = []
    for block in chunks(items, math.ceil(len(items) / int(options.get("blocks", 1)))):
        units = chunks(block, int(options.get("unit", 1)))
        if "sizes" in options:
            units, shares = chunks(block, 1), [int(size) for size in options["sizes"].split("+")]
        elif "balanced" in options:
            shares = [len(range(i, len(units), count)) for i in range(count)]
        else:
            shares = [math.ceil(len(units) / count)] * count
        start = sum(shares[:index])
        held += itertools.chain(*units[start : start + shares[index]])
    return held


class Sharding:
    def __init__(self, text, mesh):
        dims, _, partial = text.partition(" partial(")
        self.text, self.mesh = text, mesh
        self.dims = [dim for dim in dims.strip("[]").split(", ") if dim]
        parts = [(part + "=sum").split("=")[:2] for part in partial.rstrip(")").split()]
        self.partial = [part for part, _ in parts]
        self.reduce = parts[0][1] if parts else None
        self.is_cut = bool(parts) or any(dim != "_" for dim in self.dims)

    def indexes(self, shape, rank):
        """The indexes that a rank holds along each dim."""
        result = []
        for size, dim in zip(shape, self.dims, strict=True):
            held, start = [], 0
            for segment in re.split(r" \+ ", dim if "@" in dim else f"{size}@{dim}"):
                length, cuts = segment.split("@")
                items = list(range(start, start + int(length)))
                for text in cuts.split("/") if cuts != "_" else []:
                    items = cut(items, text, self.mesh, rank)
                held, start = held + items, start + int(length)
            result.append(np.array(held, dtype=np.int64))
        return result

    def shard(self, whole, rank):
        return whole[np.ix_(*self.indexes(whole.shape, rank))] if whole.ndim and self.is_cut else whole

    def scatter(self, whole, rng):
        """Each rank's local tensor. The terms of a partial value are random."""
        if not self.is_cut:
            return [whole] * len(self.mesh.ranks)
        count = self.mesh.number(self.partial, self.mesh.ranks[0])[1]
        terms = [whole]
        if count > 1:
            noise = [rng.integers(0, 3, whole.shape).astype(whole.dtype) for _ in range(count - 1)]
            if self.reduce in ("sum", "avg"):
                terms = [whole * (count if self.reduce == "avg" else 1) - sum(noise), *noise]
            else:
                terms = [whole] + [np.ones_like(whole) if self.reduce == "product" else whole] * (count - 1)
        terms = [np.asarray(term).astype(whole.dtype) for term in terms]
        return [self.shard(terms[self.mesh.number(self.partial, rank)[0]], rank) for rank in self.mesh.ranks]

    def check(self, local, whole, tolerance):
        """Asserts that the ranks' tensors, once reduced, are their shards of the whole."""
        groups = {}
        for rank, tensor in zip(self.mesh.ranks, local, strict=True):
            others = dict(rank)
            for part in self.partial:
                name, *factors = part.split(":")
                below = self.mesh.sizes[name] // math.prod(map(int, factors)) if factors else 1
                others[name] -= self.mesh.digit(part, rank)[0] * below
            groups.setdefault(tuple(others.values()), (rank, []))[1].append(tensor)
        for rank, terms in groups.values():
            want = self.shard(whole, rank)
            assert all(term.shape == want.shape for term in terms), f"local shapes {[t.shape for t in terms]}, not {want.shape}"
            if want.dtype.kind in "OUS":
                assert (terms[0] == want).all()
                continue
            got = COMBINE[self.reduce]([term.astype(np.float64) for term in terms]) if self.partial else terms[0]
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=tolerance, atol=tolerance)


def entries(op, side, mesh):
    """The sharding of each of a completed op's inputs or outputs; None for an omitted one."""
    names = [name for slot in op.get(side, []) for name in slot.get("vars", [])]
    stated = {(e["name"], e.get("operand")): e["attr"]["sharding"] for e in op["distAttr"].get(side, [])}
    return [Sharding(stated.get((name, k), stated.get((name, None))), mesh) if name else None for k, name in enumerate(names)]


def random_sharding(shape, mesh, rng, partial=False):
    """Any of the notation's kinds of cut, even or not."""
    dims, unreduced = [[] for _ in shape], []
    for axis in rng.permutation(list(mesh.sizes)):
        if partial and rng.random() < 0.25:
            unreduced.append(axis)
        elif shape and rng.random() < 0.8:
            option = rng.choice(["", "", "", "(balanced)", "(blocks=2)", "(unit=2)"])
            dims[rng.integers(len(shape))].append(axis + option)
    text = "[" + ", ".join("/".join(cuts) or "_" for cuts in dims) + "]"
    return text + (f" partial({' '.join(unreduced)})" if unreduced else "")
