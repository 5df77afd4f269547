"""The checkpoints that `write_int4_checkpoints.py` had other tools write."""

import tempfile

import torch

from kernelproof.plugin.checks import compare
from muse_kernels import load_experts
from support import checkpoints
from support.odd_shapes import assert_holds

HIDDEN, INNER, EXPERTS = 128, 64, 3


def unpack(folder):
    return checkpoints.unpack(folder, "int4_checkpoints")


def assert_answers(call, folder, device="cpu"):
    """`call(x, ids, route_weights)` must give what Transformers did before quantization. An id of -1 adds nothing."""
    _, x, y = torch.load(folder / "expected.pt", device).values()
    ids = torch.tensor([[1], [2], [-1], [1]], dtype=torch.int32, device=device)
    expected = torch.stack([y[1, 0], y[2, 1], 0 * y[0, 2], y[1, 3]])
    assert_holds(compare("output", call(x, ids, torch.ones_like(ids).float()), expected.to(x.dtype), 0.006))


def answers(device):
    with tempfile.TemporaryDirectory() as root:
        folders = list(unpack(root).iterdir())
        assert len(folders) == 8
        for folder in folders:
            print(folder.name)
            prefix, x, _ = torch.load(folder / "expected.pt").values()
            experts = load_experts(folder, prefix, experts=range(1, 3), dtype=x.dtype, device=device)
            assert_answers(experts, folder, device)


def slices(device):
    """Each rank has half of a group of the down projection."""
    with tempfile.TemporaryDirectory() as root:
        folder = unpack(root) / "compressed_asymmetric"
        prefix, halves = torch.load(folder / "expected.pt")["prefix"], (range(32), range(32, INNER))
        first, second = (load_experts(folder, prefix, inner=inner, device=device) for inner in halves)
        assert_answers(lambda *inputs: first(*inputs) + second(*inputs), folder, device)
