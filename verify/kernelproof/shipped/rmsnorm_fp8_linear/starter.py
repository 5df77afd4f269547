# okc: problem=rmsnorm_fp8_linear
"""RMSNorm in FP32, and then a product of E4M3 values with a scale for each row and each column, in BF16.

`data` has BF16 `x [m, k]`, `gamma [k]`, `weight [k, n]` and `bias [n]`. Rounding is to nearest even, and the product
accumulates in FP32.

A floating or packed input of two or more dimensions may be a strided view. Outputs are contiguous. A floating one may
have a relative L2 error of 0.01 and, outside the timed workloads, five times that in a row.
"""

from typing import Any

import torch


def quantised(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.abs().amax(dim, keepdim=True).clamp_min(1e-12) / 448
    return (x / scale).to(torch.float8_e4m3fn).float(), scale


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    x = data["x"].float()
    normed = x / (x.square().mean(dim=1, keepdim=True) + 1e-6).sqrt() * data["gamma"]
    (rows, row_scales), (columns, column_scales) = quantised(normed, 1), quantised(data["weight"].float(), 0)
    return (rows @ columns * row_scales * column_scales + data["bias"]).bfloat16()
