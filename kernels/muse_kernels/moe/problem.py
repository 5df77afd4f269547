"""The experts' arguments."""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl

TOP_K = tl.constexpr(8)  # Muse Spark's
POST_NORM_EPSILON = tl.constexpr(1e-8)
SCALE_BLOCK = tl.constexpr(16)  # codes that share a scale
SYMMETRIC_ZERO = 8  # INT4's zero point, where a checkpoint has none
BANK_EXPERTS = tl.constexpr(32)  # A warp keeps track of this many at once, one to a lane.

# A code dropped on bits 15, 8, 7 and 6 of a BF16 is its value times 2^-126, the subnormal 0.5 included.
# Scales are raised by 2^119, the most that 448 allows, so every product is exact and 2^7 too small.
SCALE_RAISE = tl.constexpr(2.0**119)
PRODUCT_CORRECTION = 2.0**7


class Nvfp4Matrices(NamedTuple):
    """One matrix of each expert, as checkpoints store it."""

    codes: torch.Tensor  # uint8 [experts, n, k / 2], the low nibble first
    scales: torch.Tensor  # E4M3 [experts, n, k / 16]
    global_scales: torch.Tensor  # FP32 [experts]
    row_terms: torch.Tensor | None = None  # FP32 [experts, n, 2]: a factor for each row's sum, and then its bias


class Int4Matrices(NamedTuple):
    """One matrix of each expert, whose weights are `(code - zero point) * scale`."""

    codes: torch.Tensor  # uint8 [experts, n, k / 2], the low nibble first
    scales: torch.Tensor  # BF16 or FP16 [experts, n, k / group]
    global_scales: torch.Tensor  # FP32 [experts]
    row_terms: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None  # uint8, in the shape of the scales. Without them, each is 8.


Matrices = Nvfp4Matrices | Int4Matrices


class Widths(NamedTuple):
    """An expert's widths, with the padding that a kernel needs."""

    inputs: int
    inner: int
    outputs: int
    lead: int = 0  # channels of the inner padding that come before the real ones


class Swiglu(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + up_offset)`, after `limit` has capped `gate` and `abs(up)`."""

    alpha: float = 1.0
    limit: float = 0.0  # 0 caps nothing
    up_offset: float = 0.0


PLAIN_SWIGLU = Swiglu()
ActivationKind = Literal["swiglu", "geglu", "geglu_tanh", "relu2"]


class Activation(NamedTuple):
    """The numbers are those of a `Swiglu`. "relu2" is `relu(up) ** 2`, and its experts have no gate."""

    alpha: float = 1.0
    limit: float = 0.0
    up_offset: float = 0.0
    kind: ActivationKind = "swiglu"


PLAIN_ACTIVATION = Activation()


@triton.constexpr_function
def rows_per_channel(kind: str) -> int:
    """Counts the first matrix's rows for each channel of the inner width."""
    return 1 if kind == "relu2" else 2


class PostNorm(NamedTuple):
    """The norm of each expert's output, which comes before the weighted sum."""

    gain: torch.Tensor  # FP32 [hidden], applied before the norm
    width: int  # the channels that are no padding; 0 for a model that has no such norm


class Routes(NamedTuple):
    ids: torch.Tensor  # int32 [tokens, top k]; an id outside [0, experts) is another GPU's
    weights: torch.Tensor  # FP32 [tokens, top k]


def expert_matrices(weights: dict[str, torch.Tensor], name: str, experts: int) -> Nvfp4Matrices:
    """Takes the first `experts` matrices of that name from the `weights` of the MoE and layer boards."""
    return Nvfp4Matrices(*(weights[name + part][:experts] for part in ("", "_sf", "_gs")))


def with_row_terms(matrices: Matrices, bias: torch.Tensor | None = None) -> Matrices:
    """Moves the global scales and the bias into the row terms.

    The global scales may be `[experts, 2]`, where the gate and the up projection each have their own.
    """
    experts, n, _ = matrices.codes.shape
    halves = matrices.global_scales.view(experts, -1)
    factors = halves.repeat_interleave(n // halves.shape[1], dim=1)
    factors = factors if matrices.row_terms is None else factors * matrices.row_terms[..., 0]
    row_terms = torch.stack([factors, torch.zeros_like(factors) if bias is None else bias.float()], dim=2)
    return matrices._replace(global_scales=factors.new_ones(experts), row_terms=row_terms)


def group_of(matrices: Matrices) -> int:
    """Counts the codes that share a scale."""
    return 2 * matrices.codes.shape[2] // matrices.scales.shape[2]


def some_experts(matrices: Matrices, experts: slice) -> Matrices:
    parts: list[Any] = [None if part is None else part[experts] for part in matrices]
    return type(matrices)(*parts)


def unpack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
