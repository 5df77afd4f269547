# okc: problem=gated_causal_conv
"""A causal convolution of each channel, SiLU and a gate, and then a projection and a residual, in BF16.

`data` has BF16 `x` and `gate [batch, steps, width]`, `taps [width, taps]`, `bias [width]`,
`projection [width, outputs]` and `residual [batch, steps, outputs]`, and int32 `lengths [batch]`. The last tap is the
present step's. The gated values must be rounded to BF16, and the output is zero past a request's length.

A floating or packed input of two or more dimensions may be a strided view. Outputs are contiguous. A floating one may
have a relative L2 error of 0.01 and, outside the timed workloads, five times that in a row.
"""

from typing import Any

import torch
import torch.nn.functional as F


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    steps, taps = data["x"].shape[1], data["taps"].float().T
    padded, mixed = F.pad(data["x"].float(), (0, 0, len(taps) - 1, 0)), data["bias"].float()
    for tap in range(len(taps)):
        mixed = torch.addcmul(mixed, padded[:, tap : tap + steps], taps[tap])
    gated = (F.silu(mixed) * data["gate"]).bfloat16()
    output = (gated.float() @ data["projection"].float() + data["residual"]).bfloat16()
    is_past = torch.arange(steps, device=output.device) >= data["lengths"][:, None]
    return output.masked_fill(is_past[..., None], 0)
