"""A launch whose kernel reads some of its matrices by TMA, a box at a time."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.pipelines.plan import Launch, Strides
from muse_kernels.pipelines.tiles import has_aligned_rows

Describe = Callable[[torch.Tensor], Any]  # from a matrix to its tensor descriptor


def fits_tma(width: int, strides: Strides) -> bool:
    """For a BF16 matrix whose start is aligned."""
    return has_aligned_rows(width, strides) and strides[0] >= width


class BoxedLaunch(Launch):
    """The plan's tensors that `boxes` names reach the kernel as descriptors."""

    def __init__(self, boxes: dict[str, Describe], *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.boxes = boxes

    def through_triton(self, named: dict[str, Any]) -> None:
        super().through_triton(named | {name: describe(named[name]) for name, describe in self.boxes.items()})
