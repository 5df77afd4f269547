"""The experts' weights as a caller gives them: their checks, and their way to the kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch

from muse_kernels.api.checks import BF16, E4M3, FP16, FP32, require_weight
from muse_kernels.api.int4_weights import LEAST_GROUP, Int4Weight, check_int4, int4_matrices, require_int4_values
from muse_kernels.moe.mxfp4 import MX_BLOCK, nvfp4_from_mxfp4
from muse_kernels.moe.problem import (
    PLAIN_SWIGLU,
    SCALE_BLOCK,
    Activation,
    ActivationKind,
    Matrices,
    Nvfp4Matrices,
    Swiglu,
    rows_per_channel,
    with_row_terms,
)

E8M0 = torch.float8_e8m0fnu
E4M3_NAN = 0x7F  # with either sign


class Nvfp4Weight(NamedTuple):
    """One `[n, k]` matrix of each expert, as ModelOpt stores it."""

    codes: torch.Tensor  # uint8 [experts, n, k / 2], the low nibble first
    scales: torch.Tensor  # E4M3 [experts, n, k / 16]
    global_scales: torch.Tensor  # FP32 [experts]; or, for `gate_up`, [experts, 2]


class Mxfp4Weight(NamedTuple):
    """One `[n, k]` matrix of each expert."""

    codes: torch.Tensor  # uint8 [experts, n, k / 2], the low nibble first
    scales: torch.Tensor  # E8M0, or its bytes, [experts, n, k / 32]


Fp4Weight = Nvfp4Weight | Mxfp4Weight
Weight = Fp4Weight | Int4Weight


def _moved(tensor: torch.Tensor | None, device: torch.device) -> Any:
    return None if tensor is None else tensor.to(device)


class ExpertWeights(NamedTuple):
    gate_up: Weight
    down: Weight
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    swiglu: Swiglu = PLAIN_SWIGLU
    activation: ActivationKind = "swiglu"

    def kernel_activation(self) -> Activation:
        return Activation(*self.swiglu, kind=self.activation)

    def to(self, device: torch.device) -> "ExpertWeights":
        gate_up, down = (type(weight)(*(_moved(part, device) for part in weight)) for weight in self[:2])
        gate_up_bias, down_bias = (_moved(bias, device) for bias in self[2:4])
        return ExpertWeights(gate_up, down, gate_up_bias, down_bias, self.swiglu, self.activation)


def _check_matrices(name: str, weight: Weight, shape: tuple[int, int, int], down: Any, halves: int = 1) -> None:
    if isinstance(weight, Int4Weight):
        return check_int4(name, weight, shape, down)
    (experts, n, k), device = shape, down.codes.device
    block, dtypes = (MX_BLOCK, (E8M0, torch.uint8)) if isinstance(weight, Mxfp4Weight) else (SCALE_BLOCK.value, E4M3)
    require_weight(f"{name}.codes", weight.codes, torch.uint8, (experts, n, k // 2), device)
    if k % block:
        raise ValueError(f"{name}.codes has {k} codes in a row, which is no multiple of {block}")
    require_weight(f"{name}.scales", weight.scales, dtypes, (experts, n, k // block), device)
    if isinstance(weight, Nvfp4Weight):
        has_two = halves == 2 and getattr(weight.global_scales, "ndim", 1) == 2
        require_weight(f"{name}.global_scales", weight.global_scales, FP32, (experts, 2)[: 1 + has_two], device)


def checked_swiglu(swiglu: Swiglu) -> Swiglu:
    if not isinstance(swiglu, Swiglu):
        raise TypeError(f"swiglu must be a Swiglu, not a {type(swiglu).__name__}")
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in swiglu) or swiglu.limit < 0:
        raise ValueError(f"swiglu must have finite numbers and no negative limit, not {swiglu}")
    return Swiglu(*map(float, swiglu))


def require_kind(weights: ExpertWeights, is_int4: bool) -> None:
    kind, words = (Int4Weight, "an Int4Weight") if is_int4 else (Fp4Weight, "an Nvfp4Weight or an Mxfp4Weight")
    for name, weight in (("gate_up", weights.gate_up), ("down", weights.down)):
        if not isinstance(weight, kind):
            raise TypeError(f"{name} must be {words}, not a {type(weight).__name__}")


def check_weights(weights: ExpertWeights) -> None:
    if weights.activation not in get_args(ActivationKind):
        raise ValueError(f"activation must be one of {get_args(ActivationKind)}, not {weights.activation!r}")
    if weights.activation != "swiglu" and weights.swiglu != PLAIN_SWIGLU:
        raise ValueError(f"swiglu cannot be set where the activation is {weights.activation!r}")
    (gate_up, down), halves = weights[:2], rows_per_channel(weights.activation)
    require_kind(weights, is_int4=isinstance(gate_up, Int4Weight))
    require_weight("down.codes", down.codes, torch.uint8, ("experts", "hidden", "inner / 2"))
    (experts, hidden, _), inner, device = down.codes.shape, 2 * down.codes.shape[2], down.codes.device
    if hidden % 16 or inner % 16:
        raise ValueError(f"down.codes is of a [{hidden}, {inner}] matrix, but both sizes must be multiples of 16")
    _check_matrices("down", down, (experts, hidden, inner), down)
    _check_matrices("gate_up", gate_up, (experts, halves * inner, hidden), down, halves)
    for name, bias, n in (
        ("gate_up_bias", weights.gate_up_bias, halves * inner),
        ("down_bias", weights.down_bias, hidden),
    ):
        if bias is not None:
            require_weight(name, bias, (BF16, FP16, FP32), (experts, n), device)


def require_sound_values(weights: ExpertWeights) -> None:
    """The kernels widen a block scale by its bits, and would read a NaN as 480. MXFP4's conversion checks its own."""
    for name, weight in (("gate_up", weights.gate_up), ("down", weights.down)):
        if isinstance(weight, Int4Weight):
            require_int4_values(name, weight)
        elif isinstance(weight, Nvfp4Weight):
            if any((scales & E4M3_NAN).max() == E4M3_NAN for scales in weight.scales.view(torch.uint8).chunk(16)):
                raise ValueError(f"{name}.scales has a NaN")
            if not weight.global_scales.isfinite().all():
                raise ValueError(f"{name}.global_scales has a NaN or an infinity")


def with_dtype(weights: ExpertWeights, dtype: torch.dtype | None) -> ExpertWeights:
    """Checks the activations' dtype, and rounds INT4's scales to it. None leaves the weights as they are."""
    if not isinstance(dtype, torch.dtype | None):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}")
    gate_up, down = weights.gate_up, weights.down
    if not isinstance(down, Int4Weight):
        if dtype not in (None, BF16):
            raise ValueError(f"FP4 experts take BF16 activations, not {dtype}; pass dtype=torch.bfloat16")
        return weights
    if (dtype := dtype or down.scales.dtype) not in (BF16, FP16):
        raise ValueError(f"INT4 experts cannot compute in {dtype}; pass dtype=torch.bfloat16 or torch.float16")
    gate_up, down = (weight._replace(scales=weight.scales.to(dtype)) for weight in (gate_up, down))
    return weights._replace(gate_up=gate_up, down=down)


def gate_rows_first(rows: torch.Tensor) -> torch.Tensor:
    """`[experts, n, ...]`, from gpt-oss's order, in which the gate's rows and the up projection's alternate."""
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def inner_slice(weights: ExpertWeights, inner: range) -> ExpertWeights:
    """One rank's part under tensor parallelism. The ranks' outputs are summed, so only the first keeps `down_bias`."""
    check_weights(weights)
    gate_up, down, gate_up_bias, down_bias = weights[:4]
    width = 2 * down.codes.shape[2]
    block = width // down.scales.shape[2]
    step = LEAST_GROUP if isinstance(down, Int4Weight) else block  # INT4's groups can be cut
    if inner.stop > width:
        raise ValueError(f"inner must lie within the experts' inner width of {width}, not be {inner}")
    if inner.start % step or inner.stop % step:
        raise ValueError(f"inner must start and stop at multiples of {step}, which share a scale, not be {inner}")

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(1, (-1, width))[:, :, inner.start : inner.stop].flatten(1, 2)

    def groups(tensor: torch.Tensor) -> torch.Tensor:
        """Where the slice cuts a group, all are split into smaller ones that repeat its value. Otherwise a view."""
        smaller = math.gcd(block, inner.start, inner.stop)
        split = tensor.unsqueeze(-1).expand(*tensor.shape, block // smaller).flatten(-2)
        return split[..., inner.start // smaller : inner.stop // smaller]

    grouped = [name for name in ("scales", "zero_points") if getattr(down, name, None) is not None]
    by_row = [name for name in ("codes", "scales", "zero_points") if getattr(gate_up, name, None) is not None]
    return weights._replace(
        gate_up=gate_up._replace(**{name: rows(getattr(gate_up, name)) for name in by_row}),
        down=down._replace(
            codes=down.codes[..., inner.start // 2 : inner.stop // 2],
            **{name: groups(getattr(down, name)) for name in grouped},
        ),
        gate_up_bias=None if gate_up_bias is None else rows(gate_up_bias),
        down_bias=down_bias if inner.start == 0 else None,
    )


def _as_nvfp4(name: str, weight: Fp4Weight) -> Nvfp4Matrices:
    parts = [part.detach().contiguous() for part in weight]
    return nvfp4_from_mxfp4(name, *parts) if isinstance(weight, Mxfp4Weight) else Nvfp4Matrices(*parts)


def _as_matrices(gate_up: Any, down: Any) -> Sequence[Matrices]:
    if isinstance(down, Int4Weight):
        return int4_matrices(gate_up, down)
    return _as_nvfp4("gate_up", gate_up), _as_nvfp4("down", down)


def kernel_matrices(weights: ExpertWeights) -> tuple[Matrices, Matrices]:
    """With one global scale each, and with row terms only where they are needed."""
    gate_up, down = _as_matrices(weights.gate_up, weights.down)
    biases = [bias if bias is None else bias.detach() for bias in (weights.gate_up_bias, weights.down_bias)]
    has_two_scales = gate_up.global_scales.dim() == 2
    is_linear_in_up = not (weights.swiglu.limit or weights.swiglu.up_offset)
    has_terms = any(part is not None for part in (*biases, gate_up.row_terms, down.row_terms))
    if has_terms or (has_two_scales and not is_linear_in_up):
        return with_row_terms(gate_up, biases[0]), with_row_terms(down, biases[1])
    if not has_two_scales:
        return gate_up, down
    gate, up = gate_up.global_scales.unbind(1)  # the down projection makes up for the second
    rest = down.global_scales * torch.where(gate == 0, 0, up / gate)
    return gate_up._replace(global_scales=gate.contiguous()), down._replace(global_scales=rest)
