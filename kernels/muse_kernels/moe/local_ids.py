"""From the ids that a caller has to those that the kernels take."""

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel

CONVERTED_IDS = tl.constexpr(512)  # by one program


@triton.jit(do_not_specialize=["count", "first_expert"])
def _local_ids_kernel(ids: tl.tensor, out: tl.tensor, count: tl.tensor, first_expert: tl.tensor) -> None:
    place = tl.program_id(0) * CONVERTED_IDS + tl.arange(0, CONVERTED_IDS)
    grid_dependency_sync()
    given = tl.load(ids + place, place < count)
    tl.store(out + place, tl.minimum(tl.maximum(given, -1), 2**31 - 1).to(tl.int32) - first_expert, place < count)


def local_ids(ids: torch.Tensor, first_expert: int) -> torch.Tensor:
    """Converts contiguous ids to int32, counted from this GPU's first expert. No wide id wraps round to a local one."""
    if ids.dtype == torch.int32 and not first_expert:
        return ids
    out = torch.empty_like(ids, dtype=torch.int32)
    launch_kernel(
        _local_ids_kernel, (triton.cdiv(ids.numel(), CONVERTED_IDS.value),), ids, out, ids.numel(), first_expert
    )
    return out
