"""Sorts a rank's routes into blocks for the peer, in one launch, so as not to slow it.

A server's aligner takes two, and the build of it that needs no server cannot drop the other ranks' routes.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _sort_routes_kernel(
    ids: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    total: tl.tensor,
    ROUTES: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each CTA counts every expert's routes, and places one expert's."""
    own, route = tl.program_id(0), tl.arange(0, triton.next_power_of_2(ROUTES))
    expert, experts = tl.load(ids + route, route < ROUTES, -1), tl.arange(0, EXPERTS)
    blocks = tl.cdiv(tl.sum((experts[:, None] == expert).to(tl.int32), 1), BLOCK)
    first_block, is_own = tl.sum(tl.where(experts < own, blocks, 0)), (expert == own).to(tl.int32)
    count, own_order = tl.sum(is_own), order + first_block * BLOCK
    tl.store(own_order + tl.cumsum(is_own, 0) - 1, route, expert == own)
    padding = count + tl.arange(0, triton.next_power_of_2(BLOCK))
    tl.store(own_order + padding, ROUTES, padding < tl.cdiv(count, BLOCK) * BLOCK)
    tl.store(owners + first_block + route, own, route < tl.cdiv(count, BLOCK))
    tl.store(total, tl.sum(blocks) * BLOCK, own == 0)


def sorted_routes(ids: torch.Tensor, experts: int, block: int) -> tuple[torch.Tensor, ...]:
    """For a few thousand routes and a power of two of experts. The number of routes fills up an expert's last block."""
    blocks = ids.numel() // block + min(ids.numel(), experts)
    order, owners, total = (ids.new_empty(size) for size in (blocks * block, blocks, 1))
    _sort_routes_kernel[(experts,)](ids, order, owners, total, ids.numel(), experts, block, num_warps=8)
    return order, owners, total
