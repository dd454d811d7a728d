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
        return whole[np.ix_(*self.indexes(whole.shape, rank))] if self.is_cut and whole.ndim else whole

    def scatter(self, whole, rng):
        """Each rank's local tensor of a partial value."""
        terms = random_terms(whole, self.reduce, self.mesh.number(self.partial, self.mesh.ranks[0])[1], rng)
        return [self.shard(terms[self.mesh.number(self.partial, rank)[0]], rank) for rank in self.mesh.ranks]

    def check(self, local, whole, tolerance):
        """Asserts that tensors, given by their ranks' positions, are once reduced their shards of the whole."""
        groups = {}
        for position, tensor in local.items():
            rank = self.mesh.ranks[position]
            others = dict(rank)
            for part in self.partial:
                name, *factors = part.split(":")
                below = self.mesh.sizes[name] // math.prod(map(int, factors)) if factors else 1
                others[name] -= self.mesh.digit(part, rank)[0] * below
            groups.setdefault(tuple(others.values()), (rank, []))[1].append(tensor)
        for rank, terms in groups.values():
            if self.partial:
                assert len(terms) == self.mesh.number(self.partial, rank)[1] and len({term.shape for term in terms}) == 1
                terms = [COMBINE[self.reduce]([widen(term) for term in terms])]
            assert_close(terms[0], self.shard(whole, rank), tolerance, f"at {rank}")


def widen(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def assert_close(got, want, tolerance, where):
    if isinstance(want, list):
        for got_item, item in zip(got, want, strict=True):
            assert_close(got_item, item, tolerance, where)
        return
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, f"{where} the shape is {got.shape}, not {want.shape}"
    if want.dtype.kind in "OUS":
        assert (got == want).all(), where
        return
    got, want = widen(got), widen(want)
    assert np.allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True), f"{where} it is off by {np.abs(got - want).max()}"


def random_terms(whole, reduce, count, rng):
    """Terms that reduce to exactly the whole, so that a later rounding or comparison is not upset."""
    usable = np.where(np.isfinite(whole), whole, 0)
    if reduce in ("sum", "avg"):
        terms = [whole if reduce == "avg" or k == 0 else np.zeros_like(whole) for k in range(count)]
        shift = usable * rng.integers(-1, 2, whole.shape)
        terms[0] = terms[0] + shift
        terms[-1] = terms[-1] - shift
    else:
        loser = {"max": whole - np.abs(usable) - 1, "min": whole + np.abs(usable) + 1, "product": 1}[reduce]
        winner = rng.integers(0, count, whole.shape)
        terms = [np.where(winner == k, whole, loser) for k in range(count)]
    return [np.asarray(term).astype(whole.dtype) for term in terms]


def random_cuts(axes, rng):
    options = ["", "", "", "(balanced)", "(blocks=2)", "(unit=2)"]
    return "/".join(axis + rng.choice(options) for axis in axes) or "_"


def random_dim(size, axes, rng):
    if not axes or size < 2 or rng.random() < 0.8:
        return random_cuts(axes, rng)
    edge = rng.integers(1, size)
    segments = [random_cuts(axes, rng), random_cuts(axes[: rng.integers(len(axes) + 1)], rng)]
    first, second = rng.permutation(segments)
    return f"{edge}@{first} + {size - edge}@{second}"


def random_sharding(shape, mesh, rng, partial=False):
    """Any of the notation's kinds of cut, even or not, by axes or their parts."""
    parts = []
    for axis, size in mesh.sizes.items():
        parts += [f"{axis}:2", f"{axis}:2:{size // 2}"] if size in (4, 6) and rng.random() < 0.6 else [axis]
    dims, unreduced = [[] for _ in shape], []
    for part in rng.permutation(parts):
        if partial and rng.random() < 0.25:
            unreduced.append(part)
        elif shape and rng.random() < 0.8:
            dims[rng.integers(len(shape))].append(part)
    text = "[" + ", ".join(random_dim(size, axes, rng) for size, axes in zip(shape, dims, strict=True)) + "]"
    reduce = rng.choice(["", "", "", "", "=avg", "=max", "=min", "=product"])
    return text + (f" partial({' '.join(part + reduce for part in unreduced)})" if unreduced else "")
