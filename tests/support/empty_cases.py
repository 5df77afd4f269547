"""The boards' arguments at full size but with nothing in them, which is enough to compile kernels."""

import functools
import math

import torch

from kernelproof.shipped.fp4_experts import cases as expert_cases
from kernelproof.shipped.fp4_experts import inputs as expert_inputs
from kernelproof.shipped.muse_attention_decode.cases import HEADS
from kernelproof.shipped.muse_bf16_proj.cases import SHAPES, output_width
from kernelproof.shipped.paged_gqa import cases as gqa_cases
from kernelproof.shipped.paged_gqa import inputs as gqa_inputs
from muse_kernels.boards import fp4_experts

BF16, CPU = torch.bfloat16, torch.device("cpu")


def attention_data(batch, ctx, layer, heads="tp8", q_len=1, spread="fixed", page=64, **_):
    (q_heads, kv_heads), sliding = HEADS[heads], layer == "sliding"
    longest = {"fixed": ctx, "agentic": math.ceil(1.075 * ctx), "mixed": 4 * ctx}[spread]
    cache = torch.empty(1, page, kv_heads, 64, dtype=torch.float8_e4m3fn)
    return {
        "qkv": torch.empty(batch, q_len, 128 * (q_heads + kv_heads), dtype=BF16),
        "attn_input": torch.empty(batch * q_len, 8192, dtype=BF16),
        "stream": torch.empty(batch * q_len, 8192),
        "local_start": torch.empty(1, dtype=torch.int32),
        **{"k_cache": cache, "v_cache": cache, "k_scale": torch.ones(()), "v_scale": torch.ones(())},
        "page_table": torch.empty(batch, math.ceil((longest + q_len) / page), dtype=torch.int32),
        "seq_lens": torch.empty(batch, dtype=torch.int32),
        "cache_loc": torch.empty(batch * q_len, dtype=torch.int64),
        "config": {"window": 2048 * sliding, "rope_theta": 5e5 * sliding, "sm_scale": 0.125, "qk_scale_factor": 5.5},
    }


def linear_weight(kernels, layer):
    (n, k), parts = SHAPES[layer], 2 if layer == "router" else 1
    words = torch.empty(n * parts // 64, k // 64, 1552 if parts == 1 else 2048, dtype=torch.int32)
    return kernels.LinearWeight(torch.empty(n, parts, k, dtype=BF16), kernels.Blocks(words, 0.5))


def stream_experts(kernels):
    matrices = kernels.StreamMatrices(torch.empty(32, 1, 16, dtype=torch.uint8), torch.empty(32))
    return kernels.StreamExperts(
        matrices, matrices, kernels.PostNorm(torch.empty(4096), 4096), 4096, kernels.WeightFormat(5)
    )


def arguments(board, kernels, params):
    """For the `kernel_fn` of `kernels`, which is the board's bundle."""
    if board == "muse_attention_decode":
        return (attention_data(**params),)
    if board == "muse_bf16_proj":
        m, layer = params["m"], params["layer"]
        n, k = SHAPES[layer]
        data = {"x": torch.empty(m, k, dtype=BF16), "config": {"layer": layer, "n": output_width(layer, m, n)}}
        return data, {layer: linear_weight(kernels, layer)}
    if board == "muse_moe_w4a16":
        ids = torch.empty(params["bs"], 8, dtype=torch.int32)
        data = {"hidden_states": torch.empty(len(ids), 4096, dtype=BF16), "topk_ids": ids, "topk_weights": ids.float()}
        return data, stream_experts(kernels)
    norm = torch.empty(8192, dtype=BF16)
    state = kernels.LayerWeights(
        **{layer: linear_weight(kernels, layer) for layer in SHAPES},
        after_attention=kernels.prepare_boundary(None, norm, norm),
        after_experts=kernels.prepare_boundary(norm, norm, norm),
        experts=stream_experts(kernels),
        routing=kernels.Routing(torch.empty(256), torch.empty(4096)),
    )
    return attention_data(**params), state


@functools.cache
def _repeated_expert(model):
    """One expert is really drawn and packed, because its scales choose the kernel. It stands for all of a GPU's."""
    sizes = expert_cases.MODELS[model]
    weights = expert_inputs.make_weights(CPU, {model: sizes._replace(experts=expert_cases.GPUS)})
    experts = fp4_experts.prepare(weights)[model]

    def repeated(matrices):
        return matrices._make(None if x is None else x.expand(sizes.local_experts, *x.shape[1:]) for x in matrices)

    return experts._replace(gate_up=repeated(experts.gate_up), down=repeated(experts.down))


def _fp4_experts_arguments(model, tokens):
    data = expert_inputs.make_inputs(CPU, expert_cases.MODELS[model], 0, model, tokens)
    return data, {model: _repeated_expert(model)}


def _paged_gqa_arguments(layer, requests, context):
    """The launch follows from the page table's size and not the cache's, so the cache is that of a short context."""
    data = gqa_inputs.make_inputs(CPU, 0, layer, requests, context=2)
    _, longest = gqa_cases.length_range(requests, context)
    return (data | {"page_table": torch.empty(requests, longest + 1, dtype=torch.int32)},)


# From a scored case's parameters to the library's arguments. The real ones take gigabytes.
OPEN_MODELS = {"fp4_experts": _fp4_experts_arguments, "paged_gqa": _paged_gqa_arguments}
