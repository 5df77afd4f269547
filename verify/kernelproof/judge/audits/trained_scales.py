"""Makes random NVFP4 weights as costly to read as trained ones."""

import torch

OUTLYING_SCALE = 2**-5  # over four octaves below any other that we draw, and still a normal E4M3 number


def add_outlying_scale(scales: torch.Tensor) -> None:
    """Changes one of each expert's block scales `[experts, n, k / 16]`.

    A trained layer has a few rows whose scales lie far apart, which denies it the kernels' most compact layout.
    Evenly drawn scales would get that layout, and so a time that no real model has.
    """
    scales[:, 0, 0].fill_(OUTLYING_SCALE)
