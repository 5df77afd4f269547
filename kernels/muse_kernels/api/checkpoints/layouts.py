"""The ways in which ModelOpt, compressed-tensors, AWQ, GPTQ and gpt-oss name and lay out experts.

Either each expert has its own tensors, `<prefix>.<id>.gate_proj.weight` and so on, or all are stacked. Any other
tensor under the prefix is refused, since it could change the result.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from muse_kernels.api.checkpoints.files import Checkpoint
from muse_kernels.api.checkpoints.int4 import QWEIGHT, has_integer_codes, read_int4
from muse_kernels.api.expert_weights import (
    E8M0,
    ExpertWeights,
    Fp4Weight,
    Mxfp4Weight,
    Nvfp4Weight,
    Weight,
    gate_rows_first,
)
from muse_kernels.api.int4_weights import Int4Weight
from muse_kernels.moe.problem import PLAIN_SWIGLU, ActivationKind, Swiglu, rows_per_channel

PROJECTION_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
ACTIVATION_SCALES = ("input_scale", "input_global_scale")  # of no use, since activations keep 16 bits
CACHE_SCALES = ("k_scale", "v_scale")  # which ModelOpt keeps with the projections of the keys and values
# The name of one of the experts' tensors in any layout. Its group is the prefix.
EXPERT_TENSOR = re.compile(r"(.*)\.(?:\d+\.(?:down_proj|w2)\.|down_proj_|mlp2_weight).*")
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
    weight: Weight
    bias: torch.Tensor | None


def _fp4_weight(codes: torch.Tensor, scales: torch.Tensor, global_scales: torch.Tensor | None) -> Fp4Weight:
    return Mxfp4Weight(codes, scales) if global_scales is None else Nvfp4Weight(codes, scales, global_scales)


def _is_mxfp4(scales: torch.Tensor) -> bool:
    return scales.dtype in (torch.uint8, E8M0)


def _require_fp4(checkpoint: Checkpoint, stem: str, suffixes: Suffixes, dimensions: int) -> None:
    codes = checkpoint.header(stem + suffixes.codes)
    is_packed = codes.get_dtype() == "U8" and len(codes.get_shape()) == dimensions + suffixes.codes.endswith("blocks")
    if not (is_packed and len(checkpoint.header(stem + suffixes.scales).get_shape()) == dimensions):
        raise ValueError(f"{checkpoint.path}: {stem} is not NVFP4, MXFP4 or INT4")


def _read_separate(checkpoint: Checkpoint, stems: list[list[str]]) -> Projection:
    """`stems` has each expert's names of the projections that are joined."""
    first, all_stems = stems[0][0], [stem for of_one_expert in stems for stem in of_one_expert]

    def read(suffix: str | None) -> torch.Tensor:
        return checkpoint.stack([f"{stem}{suffix}" for stem in all_stems])

    def joined(stacked: torch.Tensor) -> torch.Tensor:
        return stacked.unflatten(0, (len(stems), -1)).flatten(1, 2)

    suffixes = COMPRESSED_TENSORS if first + COMPRESSED_TENSORS.codes in checkpoint else MODELOPT
    bias = joined(read(suffixes.bias)) if first + suffixes.bias in checkpoint else None
    if has_integer_codes(checkpoint, first):
        codes, scales, zero_points = read_int4(checkpoint, all_stems)
        zero_points = None if zero_points is None else joined(zero_points)
        return Projection(Int4Weight(joined(codes), joined(scales), zero_points), bias)
    _require_fp4(checkpoint, first, suffixes, dimensions=2)
    codes, scales, global_scales = read(suffixes.codes), read(suffixes.scales), None
    if not _is_mxfp4(scales):
        global_scales = read(suffixes.global_scales).unflatten(0, (len(stems), -1)).squeeze(1)
        global_scales = 1 / global_scales if suffixes == COMPRESSED_TENSORS else global_scales
    return Projection(_fp4_weight(joined(codes), joined(scales), global_scales), bias)


def _separate_ids(checkpoint: Checkpoint, prefix: str, experts: range | None) -> range:
    """Returns those experts, or all of them. A checkpoint that lacks its last ones must not pass for a smaller one."""
    ids = (name.removeprefix(f"{prefix}.").partition(".")[0] for name in checkpoint.names_under(prefix))
    if not (count := max((int(number) + 1 for number in ids if number.isdecimal()), default=0)):
        other = next(filter(None, map(EXPERT_TENSOR.fullmatch, checkpoint.shards)), None)
        hint = f"; it has some under {other[1]!r}" if other else ", nor under any other"
        raise ValueError(f"{checkpoint.path}: has no 4-bit experts under the prefix {prefix!r}{hint}")
    if experts and experts.stop > count:
        raise ValueError(f"{checkpoint.path}: {prefix} has {count} experts, too few for {experts}")
    if not experts and count < (due := checkpoint.config.least_experts()):
        raise ValueError(
            f"{checkpoint.path}: {prefix} has {count} experts, but {checkpoint.config_path.name} says {due}; "
            f"to load only those, pass experts=range({count})"
        )
    return experts or range(count)


def _separate_projections(
    checkpoint: Checkpoint, prefix: str, experts: range | None, is_gated: bool
) -> list[Projection]:
    all_names = PROJECTION_NAMES if is_gated else [names[1:] for names in PROJECTION_NAMES]
    first, codes = f"{prefix}.{experts[0] if experts else 0}", (MODELOPT.codes, COMPRESSED_TENSORS.codes, QWEIGHT)
    found = (names for names in all_names for suffix in codes if f"{first}.{names[0]}{suffix}" in checkpoint)
    names = next(found, all_names[0])
    stems = [[f"{prefix}.{expert}.{name}" for name in names] for expert in _separate_ids(checkpoint, prefix, experts)]
    first_stems, down_stems = [of_expert[:-1] for of_expert in stems], [of_expert[-1:] for of_expert in stems]
    return [_read_separate(checkpoint, first_stems), _read_separate(checkpoint, down_stems)]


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
    return Projection(_fp4_weight(codes, scales, global_scales), bias)


def _with_gate_rows_first(gate_up: Projection) -> Projection:
    bias = None if gate_up.bias is None else gate_rows_first(gate_up.bias)
    codes, scales = map(gate_rows_first, (gate_up.weight.codes, gate_up.weight.scales))
    return Projection(gate_up.weight._replace(codes=codes, scales=scales), bias)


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
    projection = _read_separate(checkpoint, [[stem]])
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
    _, hidden, half_inner = down.weight.codes.shape
    if gate_up.weight.codes.shape[1:] == (2 * half_inner, hidden):
        raise ValueError(f"{checkpoint.path}: {stems[0]} has its blocks along its outputs, not along its inputs")
    return [_with_gate_rows_first(gate_up) if is_gpt_oss else gate_up, down]


def _configured_swiglu(checkpoint: Checkpoint, is_gpt_oss: bool, has_bias: bool) -> Swiglu:
    if has_bias and not (is_gpt_oss or checkpoint.config.sections):
        raise ValueError(
            f"{checkpoint.path}: has biases as gpt-oss does, but no {checkpoint.config_path.name} that names the "
            "activation; pass it as `swiglu`"
        )
    return checkpoint.config.swiglu(is_gpt_oss)


def has_integer_experts(path: Path, prefix: str, experts: range | None) -> bool:
    """It looks only at the first of those experts, and reads none of its values."""
    with contextlib.ExitStack() as opened:
        checkpoint, first = Checkpoint(path, opened), f"{prefix.rstrip('.')}.{experts[0] if experts else 0}"
        return any(has_integer_codes(checkpoint, f"{first}.{names[-1]}") for names in PROJECTION_NAMES)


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
        gate_up.weight, down.weight, gate_up.bias, down.bias, swiglu or PLAIN_SWIGLU, activation
    ), post_norm
