"""Resharding through the entries that pad, interleave, and take apart what the source's plan joined."""

import itertools
import random

import pytest
import torch
from tensors import counting, shard_of

import distattr
from distattr._boxes import Box, gaps


def move(client, name, rank, wholes, want):
    """Reshards into new tensors and into used ones, in one round and in many."""
    state = {n: shard_of(wholes[n], view) for n, view in client.rank(name + "-from", rank).tensors.items()}
    want = {n: shard_of(want[n], view) for n, view in client.rank(name + "-to", rank).tensors.items()}
    for out, cap in (None, 1 << 20), ({n: torch.full_like(t, 99) for n, t in want.items()}, 64):
        torch.testing.assert_close(distattr.reshard(state, name + "-from", name + "-to", out, max_scratch=cap), want, rtol=0, atol=0)


def pad_and_split(rank):
    client = distattr.Client()
    pad = torch.nn.functional.pad
    embed, gate, up = counting(3, 4) + 1, counting(2, 3) + 20, counting(2, 3) + 40
    want = {
        "embed": pad(embed, (0, 0, 0, 5)),
        "wide": pad(embed, (0, 2)),
        "mixed": pad(torch.stack([gate, up], 1).view(4, 3), (0, 0, 0, 2)),
    }
    move(client, "pad", rank, {"embed": embed, "gate": gate, "up": up}, want)
    stack = counting(4, 3, 6)
    move(client, "split", rank, {"stack": stack}, {f"e{i}": stack[:, i].T for i in range(3)})


def test_pads_and_splits_between_ranks(client, spawn):
    def push(name, shapes, shard, sources):
        tensors = {n: f"parameter float32{shape}" for n, shape in shapes.items()}
        client.push(name, plan={"mesh": "x=2", "tensors": tensors, "shard": shard, "sources": sources})

    push("pad-from", {"embed": [3, 4], "gate": [2, 3], "up": [2, 3]}, {"*": "[_, x]"}, {})
    sources = {
        "embed": {"pad": True},
        "wide": {"rename": "embed", "pad": True, "dim": 1},
        "mixed": {"interleave": ["gate", "up"], "pad": True},
    }
    # Rank 1's shard of embed is all padding.
    push("pad-to", {"embed": [8, 4], "wide": [3, 6], "mixed": [6, 3]}, {"*": "[x, _]"}, sources)
    push("split-from", {"stack": [4, 3, 6]}, {"*": "[_, x, _]"}, {"stack": {"stack": ["e{0..2}"], "dim": 1, "transpose": True}})
    push("split-to", {f"e{i}": [6, 4] for i in range(3)}, {"*": "[x, _]"}, {})
    spawn(2, pad_and_split)


def test_pads_in_place(client):
    client.push("short", plan={"mesh": "x=1", "tensors": {"w": "float32[2,2]"}})
    client.push("long", plan={"mesh": "x=1", "tensors": {"w": "float32[3,2]"}, "sources": {"w": {"pad": True}}})
    w = counting(3, 2) + 1
    distattr.reshard({"w": w[:2]}, "short", "long", {"w": w})
    assert w.tolist() == [[1, 2], [3, 4], [0, 0]]


def test_refuses_to_split_a_stack_of_float4_pairs(client):
    sources = {"w": {"stack": ["a", "b"], "dim": 1}}
    client.push("pairs", plan={"mesh": "x=1", "tensors": {"w": "float4_e2m1[4,2]"}, "sources": sources})
    client.push("singles", plan={"mesh": "x=1", "tensors": dict.fromkeys("ab", "float4_e2m1[4]")})
    with pytest.raises(distattr.LayoutError, match="paired along the last dim"):
        distattr.reshard({"w": torch.ones(4, 1, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, "pairs", "singles")


def test_gaps_and_boxes_cover_each_element_once():
    rng = random.Random(1)
    for _ in range(200):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(0, 3))]
        edges = [sorted({0, size, *rng.choices(range(size), k=2)}) for size in shape]
        cells = itertools.product(*map(itertools.pairwise, edges))
        boxes = {Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in cells if rng.random() < 0.6}
        count = torch.zeros(shape)
        for box in [*boxes, *gaps(shape, boxes)]:
            count[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))] += 1
        assert (count == 1).all(), (shape, boxes)
