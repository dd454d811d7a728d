"""A fault on any rank raises on all, with its cause, and the ranks go on."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_parallelize_loop import MLP, PIPELINE, Mlp, rows
from torch import nn

import distattr


class Unexportable(Mlp):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Batchless(Mlp):
    def forward(self, x):
        return super().forward(x).sum(0)


class Unset(Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(4, device="meta"), persistent=False)


def on_rank_2(odd, usual):
    return odd if dist.get_rank() == 2 else usual


def without_the_command():
    with mock.patch.dict(os.environ, on_rank_2({"DISTATTRD": "/nowhere"}, {})):
        distattr.parallelize(Mlp(), rows(), MLP)


MAKING = {
    "does not export with torch.export": lambda: distattr.parallelize(Unexportable(), rows(), MLP),
    "rank 2: the model does not export": lambda: distattr.parallelize(on_rank_2(Unexportable(), Mlp()), rows(), MLP),
    r"mesh tp=2 has 2 rank\(s\), but the process group has 4": lambda: distattr.parallelize(Mlp(), rows(), {"mesh": "tp=2"}),
    r"mesh tp=8 has 8 rank\(s\), but the process group has 4": lambda: distattr.parallelize(Mlp(), rows(), {"mesh": "tp=8"}),
    "ranks 0 and 2 were given different plans: they differ in shard": lambda: distattr.parallelize(
        Mlp(), rows(), on_rank_2({"mesh": "dp=2,tp=2"}, MLP)
    ),
    "ranks 0 and 2 were given different models, or examples": lambda: distattr.parallelize(Mlp(), rows(count=on_rank_2(4, 8)), MLP),
    'line 2: .*no axis "pt"': lambda: distattr.parallelize(Mlp(), rows(), "mesh: tp=4\nshard: {up.weight: [pt, _]}"),
    "the plan file cannot be read": lambda: distattr.parallelize(Mlp(), rows(), "missing.yaml"),
    '"never-stored"': lambda: distattr.parallelize(Mlp(), rows(), "never-stored"),
    "a plan is a dict": lambda: distattr.parallelize(Mlp(), rows(), 4),
    "do not suit the model's forward": lambda: distattr.parallelize(Mlp(), (rows(), rows()), MLP),
    "2 microbatches, which do not divide the first dim of 'x', of size 7": lambda: distattr.parallelize(Mlp(), rows(count=7), PIPELINE),
    "a global_batch of 16, but the first dim of 'x' is 8": lambda: distattr.parallelize(Mlp(), rows(count=8), {**MLP, "global_batch": 16}),
    "those cannot be joined": lambda: distattr.parallelize(Batchless(), rows(), PIPELINE),
    "the buffer 'table' is on the meta device": lambda: distattr.parallelize(Unset(), rows(), MLP),
    "which tensors are on the meta device": lambda: distattr.parallelize(Mlp().to(on_rank_2("meta", "cpu")), rows(), MLP),
    "is lazy or sharded already": lambda: distattr.parallelize(nn.LazyLinear(4), rows(), MLP),
    "rank 2: DISTATTRD is '/nowhere'": without_the_command,
}


def making(message):
    with pytest.raises(distattr.Error, match=message):
        MAKING[message]()


@pytest.mark.parametrize("message", MAKING)
def test_what_cannot_be_made(ranks, message):
    ranks(making, message)


def naming_what_the_export_lacks():
    for match, sharding, is_advised in [
        ("view_9", "[_, _]", True),
        ("{index_{2,5},view_{15..20}}", "[_, _]", True),
        ("linear_1", "[_, _, _, tp]", True),
        ("up_1.weight", "[_, _]", False),
    ]:
        with pytest.raises(distattr.InvalidArgument, match="shard: pattern") as raised:
            distattr.parallelize(Mlp(), rows(), {"mesh": "tp=4", "shard": {match: sharding}})
        assert ("take the numbered names out of shard" in str(raised.value)) == is_advised, raised.value


def test_a_plan_for_another_graph_is_told_what_to_do(ranks):
    ranks(naming_what_the_export_lacks)


class Scaled(Mlp):
    def forward(self, x, gain=1):
        return super().forward(x) * gain


def calling():
    model = Scaled()
    parallel = distattr.parallelize(model, (rows(), 2), MLP)
    for message, call in {
        r"^the input 'x' has shape \[6, 6\] of torch.float64, but the module was made for \[8, 6\]": lambda: parallel(rows(count=6), 2),
        r"^rank 2: the input 'x' has shape \[6, 6\]": lambda: parallel(rows(count=on_rank_2(6, 8)), 2),
        "of torch.float32, but": lambda: parallel(rows().float(), 2),
        "must be a tensor, not NoneType": lambda: parallel(None, 2),
        "'gain' was 2 in the example": lambda: parallel(rows(), 3),
        r"made for the arguments \['x', 'gain'\], but is given \['x'\]": lambda: parallel(rows()),
        "the ranks differ in train or eval mode": lambda: parallel.train(on_rank_2(False, True))(rows(), 2),
        "convert the model before parallelize": parallel.float,
    }.items():
        with pytest.raises(distattr.InvalidArgument, match=message):
            call()
    torch.testing.assert_close(parallel.train().to("cpu")(rows(), 2), model(rows(), 2))


def test_a_wrong_call_leaves_the_module_usable(ranks):
    ranks(calling)


def test_no_process_group():
    with pytest.raises(distattr.InvalidArgument, match="init_process_group"):
        distattr.parallelize(Mlp(), rows(), MLP)


def plan_files(folder):
    text = "mesh: tp=4\r\nshard:\r\n  up.weight: [tp, _]\r\n"
    path = folder / f"plan {dist.get_rank()}.txt"
    path.write_text(text, encoding="utf-8-sig")
    return [distattr.parallelize(Mlp(), rows(), plan).ranges("up.weight")[0] for plan in (text, path, str(path))]


def test_each_way_to_give_a_plan_file(ranks, tmp_path):
    assert ranks(plan_files, tmp_path) == [[(held,)] * 3 for held in [(0, 3), (3, 6), (6, 9), (9, 10)]]
