"""The board's entry point."""

from typing import Any

import torch

from muse_kernels.pipelines.sparse_attention.launches import run_paged_sparse_gqa


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    return run_paged_sparse_gqa(**data)
