"""The ways in which ModelOpt, compressed-tensors and gpt-oss name and lay out experts.

Either each expert has its own tensors, `<prefix>.<id>.gate_proj.weight` and so on, or all are stacked. A projection's
tensor that is not read here is refused, since it could change the result.
"""

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

import torch

from muse_kernels.api.checkpoints.files import Checkpoint
from muse_kernels.api.fp4_weights import E8M0, ExpertWeights, Fp4Weight, Mxfp4Weight, Nvfp4Weight
from muse_kernels.moe.problem import PLAIN_SWIGLU, Swiglu

PROJECTION_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
ACTIVATION_SCALES = ("input_scale", "input_global_scale")  # of no use, since activations stay BF16
GPT_OSS_SWIGLU = Swiglu(alpha=1.702, limit=7.0, up_offset=1.0)
SILU_NAMES = ("silu", "swish", "swiglu")


class Suffixes(NamedTuple):
    """After a projection's name."""

    codes: str
    scales: str
    global_scales: str | None  # None where there is only MXFP4
    bias: str


MODELOPT = Suffixes(".weight", ".weight_scale", ".weight_scale_2", ".bias")
COMPRESSED_TENSORS = Suffixes(".weight_packed", ".weight_scale", ".weight_global_scale", ".bias")
STACKED_LAYOUTS = (
    (("gate_up_proj", "down_proj"), Suffixes("", "_weight_scale", "_weight_scale_2", "_bias")),  # ModelOpt
    (("gate_up_proj", "down_proj"), Suffixes("_blocks", "_scales", None, "_bias")),  # gpt-oss for Transformers
    (("mlp1", "mlp2"), Suffixes("_weight.blocks", "_weight.scales", None, "_bias")),  # gpt-oss's originals
)


class Projection(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    global_scales: torch.Tensor | None
    bias: torch.Tensor | None

    def weight(self, device: torch.device) -> Fp4Weight:
        codes, scales = self.codes.to(device), self.scales.to(device)
        if self.global_scales is None:
            return Mxfp4Weight(codes, scales)
        return Nvfp4Weight(codes, scales, self.global_scales.to(device))


def _is_mxfp4(scales: torch.Tensor) -> bool:
    return scales.dtype in (torch.uint8, E8M0)


def _require_fp4(checkpoint: Checkpoint, stem: str, suffixes: Suffixes, dimensions: int) -> None:
    codes = checkpoint.header(stem + suffixes.codes)
    is_packed = codes.get_dtype() == "U8" and len(codes.get_shape()) == dimensions + suffixes.codes.endswith("blocks")
    if not (is_packed and len(checkpoint.header(stem + suffixes.scales).get_shape()) == dimensions):
        raise ValueError(f"{checkpoint.path}: {stem} is neither NVFP4 nor MXFP4")


def _read_separate(checkpoint: Checkpoint, stems: list[list[str]], suffixes: Suffixes) -> Projection:
    """`stems` has each expert's names of the projections that are joined."""

    def read(suffix: str | None) -> torch.Tensor:
        return checkpoint.stack([f"{stem}{suffix}" for own in stems for stem in own]).unflatten(0, (len(stems), -1))

    _require_fp4(checkpoint, stems[0][0], suffixes, dimensions=2)
    codes, scales, global_scales = read(suffixes.codes), read(suffixes.scales), None
    if not _is_mxfp4(scales):
        global_scales = read(suffixes.global_scales).squeeze(1)
        global_scales = 1 / global_scales if suffixes == COMPRESSED_TENSORS else global_scales
    bias = read(suffixes.bias).flatten(1) if stems[0][0] + suffixes.bias in checkpoint else None
    return Projection(codes.flatten(1, 2), scales.flatten(1, 2), global_scales, bias)


def _separate_projections(
    checkpoint: Checkpoint, prefix: str, experts: range | None
) -> tuple[list[Projection], list[str]]:
    layouts = list(itertools.product(PROJECTION_NAMES, (MODELOPT, COMPRESSED_TENSORS)))
    first = f"{prefix}.{experts[0] if experts else 0}"
    found = ((names, own) for names, own in layouts if f"{first}.{names[0]}{own.codes}" in checkpoint)
    names, suffixes = next(found, layouts[0])
    if not experts:
        ids = (name.removeprefix(f"{prefix}.").partition(".")[0] for name in checkpoint.names_under(prefix))
        experts = range(max((int(number) for number in ids if number.isdecimal()), default=0) + 1)
    stems = [[f"{prefix}.{expert}.{name}" for name in names] for expert in experts]
    projections = [
        _read_separate(checkpoint, [own[part] for own in stems], suffixes) for part in (slice(2), slice(2, 3))
    ]
    return projections, [f"{stem}." for own in stems for stem in own]


def _read_stacked(checkpoint: Checkpoint, stem: str, suffixes: Suffixes, experts: range | None) -> Projection:
    _require_fp4(checkpoint, stem, suffixes, dimensions=3)
    experts = experts or range(checkpoint.header(stem + suffixes.codes).get_shape()[0])
    codes = checkpoint.stacked(stem + suffixes.codes, experts).flatten(2)
    scales, global_scales = checkpoint.stacked(stem + suffixes.scales, experts), None
    if codes.shape[2] == scales.shape[2]:  # `[experts, k, n]`, as Llama 4 and gpt-oss have it in Transformers
        codes, scales = codes.mT, scales.mT
    if suffixes.global_scales and not _is_mxfp4(scales):
        global_scales = checkpoint.stacked(stem + suffixes.global_scales, experts)
    bias = checkpoint.stacked(stem + suffixes.bias, experts) if stem + suffixes.bias in checkpoint else None
    return Projection(codes, scales, global_scales, bias)


def _gate_rows_first(gate_up: Projection) -> Projection:
    """From gpt-oss's order, in which the gate's and the up projection's alternate."""

    def sort(rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)

    bias = None if gate_up.bias is None else sort(gate_up.bias)
    return gate_up._replace(codes=sort(gate_up.codes), scales=sort(gate_up.scales), bias=bias)


def _configured_swiglu(checkpoint: Checkpoint, is_gpt_oss: bool) -> Swiglu:
    config = checkpoint.config
    if is_gpt_oss:
        alpha, limit, up_offset = GPT_OSS_SWIGLU
        return Swiglu(config.get("swiglu_alpha", alpha), config.get("swiglu_limit", limit), up_offset)
    for key, value in config.items():
        if (key in ("hidden_act", "hidden_activation") and value not in SILU_NAMES) or ("swiglu" in key and value):
            raise ValueError(f"{checkpoint.config_path}: has {key}={value!r}; if that is a SwiGLU, pass it as `swiglu`")
    return PLAIN_SWIGLU


def _refuse_unread(checkpoint: Checkpoint, prefix: str, stems: tuple[str, ...]) -> None:
    for name in checkpoint.names_under(prefix):
        if name not in checkpoint.read_names and name.startswith(stems) and not name.endswith(ACTIVATION_SCALES):
            raise ValueError(f"{checkpoint.path}: has {name}, which these experts cannot apply")


def _stacked_projections(
    checkpoint: Checkpoint, stems: list[str], suffixes: Suffixes, experts: range | None, is_gpt_oss: bool
) -> list[Projection]:
    gate_up, down = (_read_stacked(checkpoint, stem, suffixes, experts) for stem in stems)
    if gate_up.bias is not None and not (is_gpt_oss or checkpoint.config):
        raise ValueError(
            f"{checkpoint.path}: has {stems[0]}{suffixes.bias} as gpt-oss does, whose gate and up rows alternate, "
            f"but no {checkpoint.config_path.name} that names the model"
        )
    if gate_up.codes.shape[1:] == (2 * down.codes.shape[2], down.codes.shape[1]):
        raise ValueError(f"{checkpoint.path}: {stems[0]} has its blocks along its outputs, not along its inputs")
    return [_gate_rows_first(gate_up) if is_gpt_oss else gate_up, down]


def read_experts(
    path: Path, prefix: str, experts: range | None, swiglu: Swiglu | None, device: torch.device
) -> ExpertWeights:
    """All experts, unless a range is given."""
    with contextlib.ExitStack() as opened:
        checkpoint, prefix = Checkpoint(path, opened), prefix.rstrip(".")
        is_gpt_oss = checkpoint.config.get("model_type") == "gpt_oss"
        for names, suffixes in STACKED_LAYOUTS:
            stems = [f"{prefix}.{name}" for name in names]
            if stems[0] + suffixes.codes in checkpoint:
                is_gpt_oss |= suffixes.global_scales is None
                gate_up, down = _stacked_projections(checkpoint, stems, suffixes, experts, is_gpt_oss)
                break
        else:
            (gate_up, down), stems = _separate_projections(checkpoint, prefix, experts)
        _refuse_unread(checkpoint, prefix, tuple(stems))
        swiglu = swiglu or _configured_swiglu(checkpoint, is_gpt_oss)
    gate_up_bias, down_bias = (None if own.bias is None else own.bias.to(device) for own in (gate_up, down))
    return ExpertWeights(gate_up.weight(device), down.weight(device), gate_up_bias, down_bias, swiglu)
