"""SGLang 1.0.1's decoder layer as it shares the pooler and the unpooler out, small and on a CPU.

Run as `python -m support.sglang_slices FOLDER RANK RANKS`. Four or eight ranks gather over Gloo where a Hopper would
multicast. A single rank runs the whole matrices, and then the serving audit's first rank of eight.
"""

import logging
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from kernelproof.judge.audits.serving.lone_rank import leave_out_collectives
from support.sglang_layers import import_layers, load_plugin
from support.sglang_ranks import arguments_for, build_layers, join_ranks, load_share, start_up

DECODED_TOKENS, PREFILLED_TOKENS = 2, 5


def norm_residual(branch, stream, post_eps, pre_eps, post_weight, pre_weight, alpha, beta, post_norm_is_input_scale):
    """In the place of SGLang's CUDA kernel."""
    assert post_norm_is_input_scale
    stream = alpha * stream + beta * torch.rms_norm(branch.float() * post_weight, stream.shape[1:], eps=post_eps)
    return torch.rms_norm(stream, stream.shape[1:], pre_weight.float(), pre_eps).bfloat16(), stream


def pass_for_a_hopper():
    """A matrix that we have packed reads as NaN there, and is not contiguous."""
    from sglang.kernels.ops.communication import muse_spark_all_gather
    from sglang.kernels.ops.layernorm.muse_spark_norm_residual import FusedPostNormResidualPreNorm
    from sglang.srt.layers.muse_spark.fused import glue
    from sglang.srt.layers.quantization import unquant
    from sglang.srt.models import muse_spark

    from muse_kernels.api.serving.linear import ServedMatrix

    glue.sliced_projection_gpu = FusedPostNormResidualPreNorm.jit_selected = lambda *_: True
    muse_spark_all_gather.MAX_TOKENS, glue.PREFILL_SLICE_MIN_TOKENS = DECODED_TOKENS, PREFILLED_TOKENS
    muse_spark.all_gather_norm_residual_supported = lambda **_: True
    muse_spark.fused_norm_residual = norm_residual
    muse_spark.bf16_gemm_dispatch = unquant.bf16_gemm_dispatch = unquant._bf16_gemm_dispatch_impl
    ServedMatrix.stand_in = property(lambda own: torch.full((), torch.nan, dtype=torch.bfloat16).expand(own.shape))


def gather_over_gloo(rank, ranks):
    from sglang.srt.layers.communication import muse_spark_gemm_ag
    from sglang.srt.layers.muse_spark.fused import glue
    from sglang.srt.models import muse_spark
    from sglang.srt.runtime_context import get_parallel

    group, request = get_parallel().tp_group, SimpleNamespace(push_slot_bytes=2**20)

    def gathered(own):
        torch.distributed.all_gather(slices := [torch.empty_like(own) for _ in range(ranks)], own, group.cpu_group)
        return torch.cat(slices, dim=1)

    muse_spark_gemm_ag._LEASE = SimpleNamespace(rank=rank, world_size=ranks, has_multicast=True, request=request)
    muse_spark_gemm_ag.all_gather = lambda _, own, whole, *__: whole.copy_(gathered(own))
    muse_spark.all_gather_norm_residual = lambda _, own, stream, **step: norm_residual(gathered(own), stream, **step)
    # These two skip the custom operators, which exist only for CUDA.
    group.all_gather_into_tensor = group._all_gather_into_tensor
    group.reduce_scatter_tensor = group._reduce_scatter_tensor
    glue._row_split_group = lambda x: group if len(x) >= PREFILLED_TOKENS else None


def first_layer(rank, ranks, model_name="muse-spark", has_our_matrices=True):
    from muse_kernels.servers.sglang import linear

    load_share(model := build_layers(), rank, ranks, model_name)
    if not has_our_matrices:
        with mock.patch.object(linear, "_pack"), mock.patch("muse_kernels.servers.switch._report"):
            start_up(model)
    else:
        start_up(model)
    return model[0]


@torch.no_grad()
def results_of(name, forward, layer, rank=0, ranks=1):
    """At each batch, the outputs, and the tokens, rows and columns of each product that SGLang's code asked for."""
    from sglang.srt.layers.quantization import unquant

    results = {}
    for tokens in (DECODED_TOKENS, PREFILLED_TOKENS):
        with mock.patch.object(unquant, "bf16_gemm_dispatch", wraps=unquant.bf16_gemm_dispatch) as product:
            outputs = forward(layer, *arguments_for(layer, rank, ranks, tokens))
        products = [(len(call.args[0]), *call.args[1].shape) for call in product.call_args_list]
        results[name, tokens] = {"outputs": outputs, "products": products}
    return results


def fused(layer, *arguments):
    with mock.patch.object(layer.mlp, "forward", side_effect=AssertionError("the fused layer has its own steps")):
        return layer(*arguments)


def steps(layer, *arguments):
    return type(layer).forward.__wrapped__(layer, *arguments)


def one_of_several(rank, ranks):
    gather_over_gloo(rank, ranks)
    layer = first_layer(rank, ranks)
    return results_of("fused", fused, layer, rank, ranks) | results_of("steps", steps, layer, rank, ranks)


def alone():
    results = results_of("whole", fused, first_layer(0, 1))
    results |= results_of("whole of repeats", fused, first_layer(0, 1, "muse-spark-rank0"))
    leave_out_collectives(8, keeps_answers=True)
    results |= results_of("answering", fused, layer := first_layer(0, 1, "muse-spark-rank0"))
    leave_out_collectives(8, keeps_answers=False)
    results |= results_of("timed fused", fused, layer) | results_of("timed steps", steps, layer)
    return results | results_of("timed stock", steps, first_layer(0, 1, "muse-spark-rank0", has_our_matrices=False))


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    import_layers()
    load_plugin()
    logging.getLogger("muse_kernels").addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("muse_kernels").setLevel(logging.INFO)
    join_ranks(folder, rank, ranks, {})
    pass_for_a_hopper()
    torch.save(one_of_several(rank, ranks) if ranks > 1 else alone(), folder / f"{rank}.pt")
