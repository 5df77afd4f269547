"""INT4 experts as a caller gives them: their checks, and their way to the kernels."""

from typing import NamedTuple

import torch

from muse_kernels.api.checks import BF16, FP16, FP32, require_weight
from muse_kernels.moe.problem import SYMMETRIC_ZERO, Int4Matrices

LEAST_GROUP = 32
LARGEST_CODE = 15


class Int4Weight(NamedTuple):
    """One `[n, k]` matrix of each expert. A weight is `(code - zero point) * scale`, and codes count from 0 to 15.

    A group is a multiple of 32 neighbours in a row, or the whole row.
    """

    codes: torch.Tensor  # uint8 [experts, n, k / 2], the low nibble first
    scales: torch.Tensor  # BF16 or FP16 [experts, n, k / group]
    zero_points: torch.Tensor | None = None  # uint8, in the shape of the scales. Without them, each is 8.


def check_int4(name: str, weight: Int4Weight, shape: tuple[int, int, int], down: Int4Weight) -> None:
    """`down` has been checked already, unless it is `weight`."""
    (experts, n, k), device = shape, down.codes.device
    require_weight(f"{name}.codes", weight.codes, torch.uint8, (experts, n, k // 2), device)
    dtypes = (BF16, FP16) if weight is down else down.scales.dtype
    require_weight(f"{name}.scales", weight.scales, dtypes, (experts, n, "groups"), device)
    if k % (LEAST_GROUP * (groups := weight.scales.shape[2])):
        found = f"{name}.scales has {groups} for a row of {k} codes, which makes groups of {k / groups:g}"
        raise ValueError(f"{found}, but a group must be a multiple of {LEAST_GROUP} codes")
    if weight.zero_points is not None:
        require_weight(f"{name}.zero_points", weight.zero_points, torch.uint8, weight.scales.shape, device)


def require_int4_values(name: str, weight: Int4Weight) -> None:
    if not all(extreme.isfinite() for extreme in weight.scales.aminmax()):
        raise ValueError(f"{name}.scales has a NaN or an infinity")
    if weight.zero_points is not None and (largest := int(weight.zero_points.max())) > LARGEST_CODE:
        raise ValueError(f"{name}.zero_points must count from 0 to {LARGEST_CODE}, but has {largest}")


def _is_symmetric(weight: Int4Weight) -> bool:
    """GPTQ stores zero points even where they are all alike."""
    return weight.zero_points is None or all(extreme == SYMMETRIC_ZERO for extreme in weight.zero_points.aminmax())


def int4_matrices(*weights: Int4Weight) -> list[Int4Matrices]:
    """Either all of them have zero points, or none has."""
    are_symmetric = all(map(_is_symmetric, weights))

    def converted(codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None) -> Int4Matrices:
        if are_symmetric:
            zero_points = None
        elif zero_points is None:
            zero_points = codes.new_full((), SYMMETRIC_ZERO).expand_as(scales)
        return Int4Matrices(codes, scales.detach(), scales.new_ones(len(codes), dtype=FP32), None, zero_points)

    return [converted(*weight) for weight in weights]
