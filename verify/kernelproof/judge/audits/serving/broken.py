"""Makes our experts wrong on purpose, to show that the comparison of answers can fail."""

from collections.abc import Callable
from typing import Any

import torch

PATHS = ("one_token_experts", "joined_experts", "stream_experts", "grouped_experts", "general_experts")


def _with_neighbouring_experts(path: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def broken(x: torch.Tensor, routes: Any, *rest: Any, are_routes_ready: bool = False) -> torch.Tensor:
        """The new ids are never ready early, so that argument is dropped."""
        return path(x, routes._replace(ids=routes.ids ^ 1), *rest)

    return broken


def break_the_experts() -> None:
    from muse_kernels.moe import experts  # here, so that a stock server never imports our kernels

    for name in PATHS:
        setattr(experts, name, _with_neighbouring_experts(getattr(experts, name)))
