"""Reads NVFP4 experts from safetensors, as NVIDIA's ModelOpt exports them.

Either each expert has its own tensors, `<prefix>.<id>.gate_proj.weight` and so on, or all are stacked in
`<prefix>.gate_up_proj` and `<prefix>.down_proj`. Activations stay BF16 here, so the input scales are not read.
"""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import torch

from muse_kernels.api.prepared import open_safetensors

PROJECTION_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
PARTS = "weight", "weight_scale", "weight_scale_2"

Parts = list[torch.Tensor]  # the codes, the block scales and the global scales


class _Checkpoint:
    def __init__(self, path: Path, opened: contextlib.ExitStack) -> None:
        self.path = path
        if not (shards := sorted(path.glob("*.safetensors")) if path.is_dir() else [path]):
            raise FileNotFoundError(f"{path}: has no .safetensors file")
        files = [opened.enter_context(open_safetensors(shard, "cpu")) for shard in shards]
        self.files: dict[str, Any] = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def _file_of(self, name: str) -> Any:
        if name not in self.files:
            raise ValueError(f"{self.path}: has no tensor {name}")
        return self.files[name]

    def stacked(self, name: str, experts: range | None) -> torch.Tensor:
        whole = self._file_of(name).get_slice(name)
        if experts and experts.stop > (count := whole.get_shape()[0]):
            raise ValueError(f"{self.path}: {name} has {count} experts, too few for {experts}")
        return whole[experts.start : experts.stop] if experts else whole[:]

    def stack(self, names: list[str]) -> torch.Tensor:
        tensors = [self._file_of(name).get_tensor(name) for name in names]
        tensors = [tensor.reshape(()) if tensor.shape == (1,) else tensor for tensor in tensors]
        for name, tensor in zip(names, tensors, strict=True):
            if (tensor.shape, tensor.dtype) != (tensors[0].shape, tensors[0].dtype):
                raise ValueError(f"{self.path}: {name} differs from {names[0]} in its shape or dtype")
        return torch.stack(tensors)


def _read_separate(checkpoint: _Checkpoint, prefix: str, experts: range | None) -> list[Parts]:
    found = (
        names
        for names in PROJECTION_NAMES
        if f"{prefix}.{experts[0] if experts else 0}.{names[0]}.weight" in checkpoint.files
    )
    gate, up, down = next(found, PROJECTION_NAMES[0])
    experts = experts or range(
        next(n for n in itertools.count(1) if f"{prefix}.{n}.{gate}.weight" not in checkpoint.files)
    )

    def read(part: str, *projections: str) -> torch.Tensor:
        return checkpoint.stack([f"{prefix}.{expert}.{name}.{part}" for expert in experts for name in projections])

    codes, scales, global_scales = (read(part, gate, up).unflatten(0, (-1, 2)) for part in PARTS)
    return [[codes.flatten(1, 2), scales.flatten(1, 2), global_scales], [read(part, down) for part in PARTS]]


def read_experts(path: Path, prefix: str, experts: range | None) -> list[Parts]:
    """The gate and up projections together, and the down projection. Of all experts, unless a range is given."""
    with contextlib.ExitStack() as opened:
        checkpoint, prefix = _Checkpoint(path, opened), prefix.rstrip(".")
        if f"{prefix}.gate_up_proj" not in checkpoint.files:
            return _read_separate(checkpoint, prefix, experts)
        return [
            [checkpoint.stacked(f"{prefix}.{name}{part}", experts) for part in ("", "_weight_scale", "_weight_scale_2")]
            for name in ("gate_up_proj", "down_proj")
        ]
