"""The ways in which ModelOpt, compressed-tensors and gpt-oss name and lay out experts.

Either each expert has its own tensors, `<prefix>.<id>.gate_proj.weight` and so on, or all are stacked. Any other
tensor under the prefix is refused, since it could change the result.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from muse_kernels.api.checkpoints.files import Checkpoint
from muse_kernels.api.expert_weights import E8M0, ExpertWeights, Fp4Weight, Mxfp4Weight, Nvfp4Weight, gate_rows_first
from muse_kernels.moe.problem import PLAIN_SWIGLU, ActivationKind, Swiglu, rows_per_channel

PROJECTION_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
ACTIVATION_SCALES = ("input_scale", "input_global_scale")  # of no use, since activations stay BF16
CACHE_SCALES = ("k_scale", "v_scale")  # which ModelOpt keeps with the projections of the keys and values
POST_NORM = "post_expert_norm.weight"
ORIGINAL_NAMES = "mlp1", "mlp2"
BEFORE_ORIGINAL_EXPERTS = "norm.scale", "gate.weight", "gate.bias"  # a norm and the router, under the same prefix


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
    (ORIGINAL_NAMES, Suffixes("_weight.blocks", "_weight.scales", None, "_bias")),  # gpt-oss's originals
)


class Projection(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    global_scales: torch.Tensor | None
    bias: torch.Tensor | None

    def weight(self) -> Fp4Weight:
        if self.global_scales is None:
            return Mxfp4Weight(self.codes, self.scales)
        return Nvfp4Weight(self.codes, self.scales, self.global_scales)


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
    checkpoint: Checkpoint, prefix: str, experts: range | None, is_gated: bool
) -> list[Projection]:
    all_names = PROJECTION_NAMES if is_gated else [names[1:] for names in PROJECTION_NAMES]
    layouts = list(itertools.product(all_names, (MODELOPT, COMPRESSED_TENSORS)))
    first = f"{prefix}.{experts[0] if experts else 0}"
    found = ((names, own) for names, own in layouts if f"{first}.{names[0]}{own.codes}" in checkpoint)
    names, suffixes = next(found, layouts[0])
    if not experts:
        ids = (name.removeprefix(f"{prefix}.").partition(".")[0] for name in checkpoint.names_under(prefix))
        experts = range(max((int(number) for number in ids if number.isdecimal()), default=0) + 1)
    stems = [[f"{prefix}.{expert}.{name}" for name in names] for expert in experts]
    return [_read_separate(checkpoint, [own[part] for own in stems], suffixes) for part in (slice(-1), slice(-1, None))]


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


def _with_gate_rows_first(gate_up: Projection) -> Projection:
    bias = None if gate_up.bias is None else gate_rows_first(gate_up.bias)
    return gate_up._replace(codes=gate_rows_first(gate_up.codes), scales=gate_rows_first(gate_up.scales), bias=bias)


def _read_post_norm(checkpoint: Checkpoint, prefix: str) -> torch.Tensor | None:
    """Muse Spark's implementations keep it either among the experts' tensors or beside them."""
    parent, dot, _ = prefix.rpartition(".")
    names = f"{prefix}.{POST_NORM}", f"{parent}{dot}{POST_NORM}"
    return next((checkpoint.header(name)[:] for name in names if name in checkpoint), None)


def _refuse_unread(
    checkpoint: Checkpoint, prefix: str, is_elsewhere: Callable[[str], bool], reader: str = "these experts"
) -> None:
    """`is_elsewhere` says of a name, less the prefix, whether it is known to be no part of these experts."""
    for name in checkpoint.names_under(prefix):
        is_harmless = name.endswith(ACTIVATION_SCALES) or is_elsewhere(name.removeprefix(f"{prefix}."))
        if name not in checkpoint.read_names and not is_harmless:
            raise ValueError(f"{checkpoint.path}: has {name}, which {reader} cannot apply")


def read_projection(checkpoint: Checkpoint, stem: str) -> Projection:
    """One dense matrix, as that of a single expert."""
    suffixes = COMPRESSED_TENSORS if stem + COMPRESSED_TENSORS.codes in checkpoint else MODELOPT
    projection = _read_separate(checkpoint, [[stem]], suffixes)
    _refuse_unread(checkpoint, stem, CACHE_SCALES.__contains__, "a plain linear layer")
    return projection


def _is_another_experts(experts: range | None, name: str) -> bool:
    number = name.partition(".")[0]
    return experts is not None and number.isdecimal() and int(number) not in experts


def _stacked_projections(
    checkpoint: Checkpoint, stems: list[str], suffixes: Suffixes, experts: range | None, is_gpt_oss: bool
) -> list[Projection]:
    gate_up, down = (_read_stacked(checkpoint, stem, suffixes, experts) for stem in stems)
    if gate_up.bias is not None and not is_gpt_oss:
        raise ValueError(
            f"{checkpoint.path}: has {stems[0]}{suffixes.bias} as gpt-oss does, whose gate and up rows alternate, "
            f"but no {checkpoint.config_path.name} that names the model as gpt_oss"
        )
    if gate_up.codes.shape[1:] == (2 * down.codes.shape[2], down.codes.shape[1]):
        raise ValueError(f"{checkpoint.path}: {stems[0]} has its blocks along its outputs, not along its inputs")
    return [_with_gate_rows_first(gate_up) if is_gpt_oss else gate_up, down]


def _configured_swiglu(checkpoint: Checkpoint, is_gpt_oss: bool, has_bias: bool) -> Swiglu:
    if has_bias and not (is_gpt_oss or checkpoint.config.sections):
        raise ValueError(
            f"{checkpoint.path}: has biases as gpt-oss does, but no {checkpoint.config_path.name} that names the "
            "activation; pass it as `swiglu`"
        )
    return checkpoint.config.swiglu(is_gpt_oss)


def read_experts(
    path: Path,
    prefix: str,
    experts: range | None,
    activation: ActivationKind | None,
    swiglu: Swiglu | None,
    post_norm: torch.Tensor | None,
) -> tuple[ExpertWeights, torch.Tensor | None]:
    """The weights, on the CPU, and the post-norm's. Of the last four arguments, None takes the checkpoint's."""
    with contextlib.ExitStack() as opened:
        checkpoint, prefix = Checkpoint(path, opened), prefix.rstrip(".")
        is_gpt_oss = checkpoint.config.names_gpt_oss
        is_elsewhere: Callable[[str], bool]
        activation = activation or ("swiglu" if swiglu or is_gpt_oss else checkpoint.config.activation())
        for names, suffixes in STACKED_LAYOUTS:
            stems = [f"{prefix}.{name}" for name in names]
            if stems[0] + suffixes.codes in checkpoint:
                is_gpt_oss |= suffixes.global_scales is None
                gate_up, down = _stacked_projections(checkpoint, stems, suffixes, experts, is_gpt_oss)
                is_elsewhere = (BEFORE_ORIGINAL_EXPERTS if names == ORIGINAL_NAMES else ()).__contains__
                break
        else:
            gate_up, down = _separate_projections(checkpoint, prefix, experts, rows_per_channel(activation) == 2)
            is_elsewhere = functools.partial(_is_another_experts, experts)
        stored_norm = _read_post_norm(checkpoint, prefix)
        _refuse_unread(checkpoint, prefix, is_elsewhere)
        if activation == "swiglu":
            swiglu = swiglu or _configured_swiglu(checkpoint, is_gpt_oss, has_bias=gate_up.bias is not None)
        if post_norm is None and stored_norm is not None:
            checkpoint.config.require_usual_post_norm()
            post_norm = stored_norm.float()
    return ExpertWeights(
        gate_up.weight(), down.weight(), gate_up.bias, down.bias, swiglu or PLAIN_SWIGLU, activation
    ), post_norm
