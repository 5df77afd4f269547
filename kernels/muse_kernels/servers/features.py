"""A server's features that some of our parts cannot be used with."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from muse_kernels.api.checks import can_run_on, interpreter_obstacle


class Feature(NamedTuple):
    is_on: bool
    excludes: tuple[str, ...]
    reason: str


def first_obstacle(part: str, device: torch.device, features: Callable[[], list[Feature]]) -> str | None:
    """The features are looked up only for a device that the kernels run on."""
    if obstacle := interpreter_obstacle():
        return obstacle
    if not can_run_on(device):
        return f"{device} is no Hopper GPU"
    return next((feature.reason for feature in features() if feature.is_on and part in feature.excludes), None)
