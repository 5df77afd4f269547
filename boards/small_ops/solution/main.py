"""`small_ops` on a GPU, in Triton: one launch for each operation."""

from typing import Any

import torch
from decode import decode
from prefill import prefill
from rmsnorm import rmsnorm
from rope import rope

OPERATIONS: dict[str, Any] = {"rmsnorm": rmsnorm, "rope": rope, "prefill": prefill, "decode": decode}


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    return OPERATIONS[data["op"]](**{name: value for name, value in data.items() if name != "op"})
