"""The checkpoints that `write_checkpoints.py` had other tools write."""

import tarfile
import tempfile
from pathlib import Path

import torch

from kernelproof.plugin.checks import compare
from muse_kernels import Nvfp4Experts
from support.odd_shapes import assert_holds

UNUSABLE = "modelopt_mxfp4_gpt_oss"


def unpack(folder, name="checkpoints"):
    with tarfile.open(Path(__file__).parents[1] / "data" / f"{name}.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    return Path(folder)


def answers(device):
    with tempfile.TemporaryDirectory() as root:
        folders = [folder for folder in unpack(root).iterdir() if folder.name != UNUSABLE]
        assert len(folders) == 8
        for folder in folders:
            print(folder.name)
            prefix, x, y = torch.load(folder / "expected.pt", device).values()
            experts = Nvfp4Experts.from_checkpoint(folder, prefix, experts=range(1, 3), device=device)
            ids = torch.tensor([[1, 0], [2, 0], [0, 2], [2, 1]], device=device)
            expected = sum((ids == expert).any(1, keepdim=True) * y[expert] for expert in (1, 2))
            assert_holds(compare("output", experts(x, ids, torch.ones_like(ids).float()), expected.bfloat16(), 0.006))


def slices(device):
    """Of MXFP4 with biases and alternating rows, and of NVFP4 with a tensor for each expert."""
    with tempfile.TemporaryDirectory() as root:
        unpack(root)
        for name, cut in (("mxfp4_gpt_oss", 32), ("compressed_nvfp4_qwen3", 80)):
            prefix, x, y = torch.load(Path(root, name, "expected.pt"), device).values()
            ids, total = torch.ones(len(x), 1, dtype=torch.int64, device=device), 0
            for inner in (range(cut), range(cut, 96)):
                rank = Nvfp4Experts.from_checkpoint(Path(root, name), prefix, inner=inner, device=device)
                total += rank(x, ids, ids.float()).float()
            assert_holds(compare("output", total.bfloat16(), y[1].bfloat16(), 0.006))
