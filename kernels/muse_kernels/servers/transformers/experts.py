"""The module that takes the place of one layer's experts in a Transformers model."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from muse_kernels.api.expert_weights import Swiglu
from muse_kernels.api.experts import load_experts

# A code has four bits. NVFP4, and INT4 in groups of 32, have a byte of scale for every sixteen codes.
BYTES_PER_WEIGHT = 9 / 16
MOST_ROUTES = 16  # for a configuration that has its own name for that number
# From near 0, where the GELUs differ, to beyond any model's limit.
PROBED_VALUES = (-3000.0, -20.0, -2.5, -1.0, -0.3, 0.4, 1.0, 2.5, 20.0, 3000.0)


def _swiglu_of(gate: torch.Tensor, up: torch.Tensor, swiglu: Swiglu) -> torch.Tensor:
    limit = swiglu.limit or math.inf
    gate = gate.clamp(max=limit)
    return gate * (swiglu.alpha * gate).sigmoid() * (up.clamp(-limit, limit) + swiglu.up_offset)


def _first_number(module: Any, *names: str, default: float) -> float:
    return next(
        (float(value) for name in names if isinstance(value := getattr(module, name, None), int | float)), default
    )


def _activation_of(theirs: Any) -> dict[str, Any] | None:
    """Its arguments of `from_checkpoint`, or None if we lack it. Each model spells out its own, so we try it out."""
    values = torch.tensor(PROBED_VALUES, dtype=torch.float64, device="cpu")
    pairs = torch.cartesian_prod(values, values)
    gate, up = pairs.chunk(2, dim=1)
    if not theirs.has_gate:
        return {"activation": "relu2"} if torch.allclose(theirs.act_fn(up), up.relu().square()) else None
    alpha = _first_number(theirs, "alpha", "swiglu_alpha", default=1.0)
    limit = _first_number(theirs, "limit", "swiglu_limit", default=0.0)
    swiglus = (Swiglu(alpha, limit if limit < math.inf else 0.0, up_offset) for up_offset in (0.0, 1.0))
    candidates: list[tuple[dict[str, Any], torch.Tensor]] = [
        *(({"swiglu": swiglu}, _swiglu_of(gate, up, swiglu)) for swiglu in swiglus),
        ({"activation": "geglu"}, F.gelu(gate) * up),
        ({"activation": "geglu_tanh"}, F.gelu(gate, approximate="tanh") * up),
    ]
    found = theirs._apply_gate(pairs)  # with one channel, the order of the gate's and the up projection's is no matter
    return next((arguments for arguments, expected in candidates if torch.allclose(found, expected)), None)


class Experts(torch.nn.Module):
    """It holds no weights until `load`. Before that, Transformers puts `placeholder` on the device that it chooses."""

    def __init__(self, theirs: Any, path: Path, prefix: str) -> None:
        super().__init__()
        kind = f"{path}: {prefix} is a {type(theirs).__name__}"
        if not hasattr(theirs, "is_concatenated"):
            raise ValueError(f"{kind}, which does not have Transformers' common interface of experts")
        if theirs.is_concatenated == (theirs.config.model_type == "gpt_oss"):
            raise ValueError(f"{kind}, whose gate and up rows alternate, which we read only for gpt-oss")
        if getattr(theirs, "has_post_expert_norm", False):
            raise ValueError(f"{kind}, which norms each expert's output")
        if (activation := _activation_of(theirs)) is None:
            raise ValueError(f"{kind}, whose activation we lack")
        top_k = getattr(theirs.config, "num_experts_per_tok", None) or MOST_ROUTES
        self.source = {"path": path, "prefix": prefix, "top_k": top_k, **activation}
        self.count = len(theirs.down_proj)
        self.packed_bytes = math.ceil(BYTES_PER_WEIGHT * sum(weight.numel() for weight in theirs.parameters()))
        self.placeholder = torch.nn.Parameter(torch.empty(1), requires_grad=False)

    def load(self, dtype: torch.dtype) -> None:
        self.packed = load_experts(**self.source, dtype=dtype, device=self.placeholder.device)
        if (found := self.packed.count) < self.count:
            place = f"{self.source['path']}: {self.source['prefix']}"
            raise ValueError(f"{place} has {found} experts, but the model has {self.count}")
        del self.placeholder

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        """`hidden_states [tokens, hidden]` -> the weighted sum over the routes `[tokens, top k]`."""
        return self.packed(hidden_states.contiguous(), top_k_index.contiguous(), top_k_weights.float().contiguous())
