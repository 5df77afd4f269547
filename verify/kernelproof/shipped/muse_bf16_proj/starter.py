# okc: problem=muse_bf16_proj
"""The five dense projections of one decoder layer: `out = x @ W[:n].T`.

`prepare(weights)` gets `qkv_gate [2304, 8192]`, `o [8192, 1024]`, `pooler [4096, 8192]` and `unpooler [8192, 4096]`
in BF16, and `router [256, 8192]` in FP32. `kernel_fn(data, state)` gets BF16 `data["x"] [m, k]` and `data["config"]`
with `layer`, `m`, `n` and `k`. It returns `[m, n]` in the weight's dtype. Up to 8 rows, the unpooler's `n` is 1024.

The relative L2 error may be 1e-2, or 1e-4 for the router, and five times that in a row. Some rows of `x` are one-hot
and must read the weights back to within 1e-3.
"""

from typing import Any

import torch


def prepare(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return weights


def kernel_fn(data: dict[str, Any], state: dict[str, torch.Tensor]) -> torch.Tensor:
    weight = state[data["config"]["layer"]][: data["config"]["n"]]
    return (data["x"].float() @ weight.float().T).to(weight.dtype)
