# okc: problem=int4_linear_silu
"""`silu(x @ W.T + bias)` in BF16, where `W[n, k] = int4[n, k] * scales[n, k // group]` stays FP32.

`data` has BF16 `x [m, k]` and `bias [n]`, uint8 `packed [n, ceil(k / 2)]`, FP32 `scales [n, ceil(k / group)]` and the
integer `group`, a multiple of 32. Byte j of a row has channel 2j in its low nibble and 2j + 1 in its high one, in two's
complement. With an odd k the last high nibble is noise.

A floating or packed input of two or more dimensions may be a strided view. Outputs are contiguous. A floating one may
have a relative L2 error of 0.01 and, outside the timed workloads, five times that in a row.
"""

from typing import Any

import torch
import torch.nn.functional as F


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    x, packed = data["x"], data["packed"].view(torch.int8)
    k = x.shape[1]
    codes = torch.stack([packed << 4 >> 4, packed >> 4], dim=2).flatten(1)[:, :k]
    weight = codes * data["scales"].repeat_interleave(data["group"], dim=1)[:, :k]
    return F.silu(F.linear(x.float(), weight, data["bias"].float())).bfloat16()
