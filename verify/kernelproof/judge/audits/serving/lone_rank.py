"""Makes an SGLang 1.0.1 of one rank compute what the first of several would, with its collectives left out.

The model already has one rank's heads, experts and vocabulary, and an all-reduce over one rank does nothing. That
leaves the pooler and the unpooler, whose products the ranks share out. SGLang's own code still chooses how. Where it
would gather the other ranks' parts, it gets copies of its own, so the gather's stores are still paid for.
"""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from kernelproof.judge.audits.serving.job import LEFT_OUT
from kernelproof.rules.serving import GATHER_SLICES, GATHER_TOKENS, SCATTER_TOKENS

SLOT_BYTES = 512 * 8192 * 2  # which SGLang reserves for Muse Spark: 512 tokens of the unpooler's BF16 product


@functools.cache
def _note(collective: str) -> None:
    print(LEFT_OUT, collective, flush=True)


class _LoneGroup(NamedTuple):
    """Stands in for the ranks among which a prefill's tokens are shared out."""

    world_size: int
    rank_in_group: int = 0

    def all_gather_into_tensor(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        _note(GATHER_TOKENS)
        whole.unflatten(0, (self.world_size, -1)).copy_(own)

    def reduce_scatter_tensor(self, own: torch.Tensor, whole: torch.Tensor) -> None:
        _note(SCATTER_TOKENS)
        own.copy_(whole[: len(own)])


def _gather_slices(workspace: Any, own: torch.Tensor, whole: torch.Tensor, *_addends: None) -> torch.Tensor:
    _note(GATHER_SLICES)
    whole.unflatten(1, (workspace.world_size, -1)).copy_(own[:, None])
    return whole


def _gather_norm_residual(workspace: Any, own: torch.Tensor, stream: torch.Tensor, **boundary: Any) -> Any:
    """SGLang has the same residual step without the gather."""
    from sglang.srt.models.muse_spark import fused_norm_residual

    return fused_norm_residual(_gather_slices(workspace, own, own.new_empty(stream.shape)), stream, **boundary)[:2]


def leave_out_collectives(ranks: int, keeps_answers: bool) -> None:
    """Call it before the model is built.

    A copy of this rank's tokens is not the other ranks', so the answers would depend on how requests are batched. With
    `keeps_answers` a prefill takes the same steps, but this rank has all of its tokens.
    """
    from sglang.srt.layers import layernorm_sp
    from sglang.srt.layers.communication import muse_spark_gemm_ag
    from sglang.srt.layers.muse_spark.fused import glue
    from sglang.srt.models import muse_spark

    build, group = muse_spark.MuseSpark1xMoE.__init__, _LoneGroup(1 if keeps_answers else ranks)

    def build_as_one_of_several(moe: Any, *arguments: Any, **options: Any) -> None:
        build(moe, *arguments, **options)
        moe.tp_size = ranks

    def row_split_group(x: torch.Tensor) -> _LoneGroup | None:
        return group if len(x) >= glue.PREFILL_SLICE_MIN_TOKENS and glue.sliced_projection_gpu(x.device) else None

    muse_spark.MuseSpark1xMoE.__init__ = build_as_one_of_several
    muse_spark.all_gather_norm_residual = _gather_norm_residual
    muse_spark_gemm_ag.all_gather = _gather_slices
    muse_spark_gemm_ag._LEASE = SimpleNamespace(
        rank=0, world_size=ranks, has_multicast=True, request=SimpleNamespace(push_slot_bytes=SLOT_BYTES)
    )
    glue._row_split_group = row_split_group
    glue.sp_reduce_scatter = functools.partial(layernorm_sp.reduce_scatter_token_rows, group=group)
