"""A definition's random inputs. SOL-ExecBench guesses an input's role from its name, and draws values to suit."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

INTEGER_BOUND, INT8_BOUND, FP8_BOUND = 1024, 128, 2
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by their codes; the fourth bit is the sign
Draw = Callable[[tuple[int, ...], torch.device], torch.Tensor]  # in FP32


def _normal(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.randn(shape, device=device)


def _uniform(low: float, high: float) -> Draw:
    return lambda shape, device: torch.empty(shape, device=device).uniform_(low, high)


def _angles(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return _normal(shape, device).clamp_(-math.pi, math.pi)


def _fp4_pairs(values: torch.Tensor) -> torch.Tensor:
    """Two to a byte along the last axis, the first in the low bits."""
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=values.device)
    codes = torch.bucketize(values.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2) + 8 * (values < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.float4_e2m1fn_x2)


def random_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Draws an input that has no particular role."""
    if dtype == torch.bool:
        return torch.randint(2, shape, dtype=dtype, device=device)
    if not dtype.is_floating_point:
        bound = INT8_BOUND if dtype == torch.int8 else INTEGER_BOUND
        return torch.randint(-bound, bound, shape, dtype=dtype, device=device)
    if dtype == torch.float4_e2m1fn_x2:
        return _fp4_pairs(_normal(shape, device))
    if dtype.itemsize == 1:
        return _normal(shape, device).clamp_(-FP8_BOUND, FP8_BOUND).to(dtype)
    return torch.randn(shape, dtype=dtype, device=device)


@dataclass(frozen=True)
class Role:
    names: str  # a pattern for the whole name
    draw: Draw
    descriptions: str | None = None  # or else a pattern for the name, a line end, and the description in lower case
    least_axes: int = 0
    is_square: bool = False  # in its last two axes

    def suits(self, name: str, description: str, shape: tuple[int, ...]) -> bool:
        if len(shape) < self.least_axes or (self.is_square and shape[-1] != shape[-2]):
            return False
        is_described = self.descriptions and re.match(self.descriptions, f"{name}\n{description}", re.DOTALL)
        return bool(re.fullmatch(self.names, name) or is_described)


NORM = r"(norm|.*(_norm|layernorm)|.*norm\d*)"
CAUSAL_MASK = Role(
    "attention_mask|causal_mask",
    lambda shape, device: torch.full(shape[-2:], -math.inf, device=device).triu(1).expand(shape),
    descriptions=r"\w*\n(?=.*attention mask)(?=.*causal)",
    least_axes=2,
    is_square=True,
)
ROLES = (  # the first that suits an input counts
    Role(rf"{NORM}_weight", lambda shape, device: torch.ones(shape, device=device)),
    Role(rf"{NORM}_bias", lambda shape, device: torch.zeros(shape, device=device)),
    CAUSAL_MASK,
    Role(
        "(x|text|aspect_ratio|drop|attention)_mask",
        lambda shape, device: torch.randint(2, shape, device=device).float(),
        descriptions=r"\w*_mask\n.*(binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked)",
    ),
    Role("cos|cos_cached|rope_cos", lambda shape, device: _angles(shape, device).cos()),
    Role("sin|sin_cached|rope_sin", lambda shape, device: _angles(shape, device).sin()),
    Role(r"(.*_)?(rstd|std|var)\d*|.*_variance|variance\d*", lambda shape, device: _normal(shape, device).abs() + 0.1),
    Role("A_cumsum", lambda shape, device: _uniform(-0.1, 0)(shape, device).cumsum(-1)),
    Role("A_log", _uniform(-5, -1)),
    Role("A", _uniform(-1, -0.001)),
    Role("g", _uniform(-5, 0)),
    Role(
        "(attn|attention|routing)_weights",
        lambda shape, device: _normal(shape, device).softmax(-1),
        descriptions=r"\w*\n(?=.*softmax)(?=.*output)",
    ),
    Role(
        r"(weight|.*_(weights?|projs?|weight_matrix))\d*",
        lambda shape, device: _normal(shape, device) / math.sqrt(shape[-1] or 1),
        least_axes=2,
    ),
)


def tensor_by_role(
    name: str, description: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    role = next((role for role in ROLES if role.suits(name, description.lower(), shape)), None)
    if role is None or not dtype.is_floating_point or dtype.itemsize == 1:
        return random_tensor(shape, dtype, device)
    return role.draw(shape, device).to(dtype).clamp_min(torch.finfo(dtype).min).contiguous()
