"""A checkpoint's INT4 matrices: compressed-tensors' `pack-quantized`, AWQ's `gemm`, and GPTQ's `gptq` and `gptq_v2`."""

import re
from collections.abc import Callable

import torch

from muse_kernels.api.checkpoints.files import CONFIG, QUANTIZE_CONFIGS, Checkpoint
from muse_kernels.api.int4_packings import from_awq, from_compressed_tensors, from_gptq, from_gptq_v1
from muse_kernels.api.int4_weights import Int4Weight
from muse_kernels.moe.problem import SYMMETRIC_ZERO

WORD_BITS, CODE_BITS = 32, 4
PACKED, QWEIGHT = ".weight_packed", ".qweight"  # the codes of compressed-tensors, and those of AWQ and GPTQ
ZERO_POINT = ".weight_zero_point"
UNAPPLIED_SETTINGS = "is_marlin_format", "rotation", "transform_config"  # which no tensor need show
Unpacking = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Int4Weight]
UNPACKINGS: dict[tuple[str, str], Unpacking] = {
    ("awq", "gemm"): from_awq,
    ("gptq", "gptq"): from_gptq_v1,
    ("gptq", "gptq_v2"): from_gptq,
}


def has_integer_codes(checkpoint: Checkpoint, stem: str) -> bool:
    """Any width counts. compressed-tensors has the same name for FP4's codes, but keeps those in bytes."""
    is_packed = stem + PACKED in checkpoint and checkpoint.header(stem + PACKED).get_dtype() == "I32"
    return is_packed or stem + QWEIGHT in checkpoint


def _unpacking(checkpoint: Checkpoint, stem: str) -> Unpacking:
    """AWQ and GPTQ name their tensors alike, and only the settings tell GPTQ's two kinds of zero points apart."""
    if not (settings := checkpoint.quantization):
        lack = f"no quantization_config that says how it is packed, in {', '.join([CONFIG, *QUANTIZE_CONFIGS])}"
        raise ValueError(f"{checkpoint.path}: has {stem}{QWEIGHT}, but {lack}")
    unnamed = "awq" if "w_bit" in settings else "gptq"  # the tools' own files did not name it at first
    method = str(settings.get("quant_method", unnamed)).lower()
    keys, usual = (("version", "format"), "gemm") if method == "awq" else (("checkpoint_format", "format"), "gptq")
    form = next((str(settings[key]).lower() for key in keys if settings.get(key)), usual)
    if method not in ("awq", "gptq"):
        raise ValueError(f"{checkpoint.path}: has quant_method={method!r}, but we read {QWEIGHT} only of AWQ and GPTQ")
    if (method, form) not in UNPACKINGS:
        known = " and ".join(repr(name) for owner, name in UNPACKINGS if owner == method)
        raise ValueError(f"{checkpoint.path}: is in {method.upper()}'s format {form!r}, but we read only {known}")
    return UNPACKINGS[method, form]


def _refuse_unapplied_settings(checkpoint: Checkpoint) -> None:
    for key in UNAPPLIED_SETTINGS:
        if checkpoint.quantization.get(key):
            raise ValueError(f"{checkpoint.path}: has the setting {key}, which we do not apply")


def _require_matrices(checkpoint: Checkpoint, name: str, stacked: torch.Tensor, are_words: bool) -> None:
    if stacked.dim() != 3 or not stacked.numel() or are_words != (stacked.dtype == torch.int32):
        due = "int32 words" if are_words else "a scale for each row or group"
        raise ValueError(
            f"{checkpoint.path}: {name} is {stacked.dtype} {list(stacked.shape[1:])}, not a matrix of {due}"
        )


def _require_four_bits(checkpoint: Checkpoint, stem: str, words: int, values: int) -> None:
    """It goes by the tensors, since the settings can give each layer a width of its own."""
    if words * WORD_BITS != values * CODE_BITS:
        raise ValueError(f"{checkpoint.path}: {stem} has {words * WORD_BITS / values:g} bits to a weight, not 4")


def _require_groups_in_order(checkpoint: Checkpoint, names: list[str], weight: Int4Weight) -> None:
    """Each of those tensors has the group of every input. The kernels need a group's inputs side by side."""
    inputs = 2 * weight.codes.shape[2]
    in_order = torch.arange(inputs) * weight.scales.shape[2] // inputs
    for name in names:
        if name in checkpoint and not torch.equal(checkpoint.header(name)[:].long(), in_order):
            raise ValueError(
                f"{checkpoint.path}: {name} has activation ordering (desc_act=True or actorder='group'), "
                "which we do not apply"
            )


def _require_stated_format(checkpoint: Checkpoint, stem: str, weight: Int4Weight) -> None:
    """GPTQ's two formats differ by 1 in every zero point, which shows where the weights are symmetric."""
    least, most = (SYMMETRIC_ZERO,) * 2 if weight.zero_points is None else map(int, weight.zero_points.aminmax())
    if checkpoint.quantization.get("sym") and least == most and abs(least - SYMMETRIC_ZERO) == 1:
        raise ValueError(
            f"{checkpoint.path}: has sym=true, but the zero points of {stem} read as {least}, not {SYMMETRIC_ZERO}, "
            "so its checkpoint_format is wrong"
        )


def _is_said_to_have_zero_points(checkpoint: Checkpoint, stem: str) -> bool:
    """compressed-tensors gives a matrix the settings of a group that targets its name, or else its class."""

    def has_name(target: str) -> bool:
        return bool(re.match(target[3:], stem)) if target.startswith("re:") else target == stem

    groups = [group for group in checkpoint.quantization.get("config_groups", {}).values() if isinstance(group, dict)]
    named = [group for group in groups if any(map(has_name, group.get("targets", ())))]
    schemes = [group["weights"] for group in named or groups if group.get("weights")]
    return bool(schemes) and all(scheme.get("symmetric") is False for scheme in schemes)


def read_int4(checkpoint: Checkpoint, stems: list[str]) -> Int4Weight:
    """Reads those matrices, which must be alike, and stacks them as if each were an expert's."""

    def read(suffix: str, are_words: bool = True) -> torch.Tensor:
        stacked = checkpoint.stack([stem + suffix for stem in stems])
        _require_matrices(checkpoint, stems[0] + suffix, stacked, are_words)
        return stacked

    _refuse_unapplied_settings(checkpoint)
    if stems[0] + QWEIGHT in checkpoint:
        unpack, order = _unpacking(checkpoint, stems[0]), ".g_idx"
        codes, scales, zero_points = read(QWEIGHT), read(".scales", are_words=False), read(".qzeros")
        _require_four_bits(checkpoint, stems[0], words=zero_points.shape[2], values=scales.shape[2])
        weight = unpack(codes, scales, zero_points)
    else:
        codes, scales, order = read(PACKED), read(".weight_scale", are_words=False), ".weight_g_idx"
        shapes = checkpoint.stack([f"{stem}.weight_shape" for stem in stems])
        _require_four_bits(checkpoint, stems[0], words=codes.shape[2], values=int(shapes.flatten()[-1]))
        has_zero_points = stems[0] + ZERO_POINT in checkpoint or _is_said_to_have_zero_points(checkpoint, stems[0])
        weight = from_compressed_tensors(codes, scales, read(ZERO_POINT) if has_zero_points else None)
    (rows, row_bytes), (scaled_rows, groups) = weight.codes.shape[1:], weight.scales.shape[1:]
    if rows != scaled_rows or 2 * row_bytes % groups:
        raise ValueError(f"{checkpoint.path}: {stems[0]} has scales that are not for its rows or for groups in them")
    _require_stated_format(checkpoint, stems[0], weight)
    _require_groups_in_order(checkpoint, [stem + order for stem in stems], weight)
    return weight
