"""Calls SGLang's real layers with the adapter in place, and its own functions on the same tensors.

Run as `python -m support.sglang_calls cpu|cuda CHECK...`, because the hooks cannot be taken out again. On a CPU the
kernels run under Triton's interpreter, where SGLang's own cannot, so they are held to the boards' references alone.
"""

import functools
import os
import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import Parameter

from kernelproof.judge import interpreter

DEVICE = torch.device("cuda", 0) if sys.argv[1] == "cuda" else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
if not ON_GPU:
    interpreter.enable()

from kernelproof.judge.contestant import cloned  # noqa: E402
from kernelproof.problems.compare import compare  # noqa: E402
from kernelproof.problems.muse_attention_decode import inputs, reference  # noqa: E402
from kernelproof.problems.muse_moe_w4a16.inputs import draw_experts  # noqa: E402
from kernelproof.problems.muse_moe_w4a16.reference import Experts  # noqa: E402
from kernelproof.problems.problem import Draws  # noqa: E402
from support.odd_shapes import assert_holds  # noqa: E402
from support.sglang_layers import import_layers  # noqa: E402

E4M3 = torch.float8_e4m3fn


def bare(kind, **attributes):
    """An instance whose constructor would need a running server."""
    instance = kind.__new__(kind)
    if isinstance(instance, torch.nn.Module):
        torch.nn.Module.__init__(instance)
    for name, value in attributes.items():
        setattr(instance, name, value)
    return instance


def spy(module, name):
    __import__(module)
    return mock.patch.object(sys.modules[module], name, wraps=getattr(sys.modules[module], name))


def replayed(call):
    """As a server does: once to warm up, and then from a graph."""
    if not ON_GPU:
        return call()
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = call()
    graph.replay()
    return output.clone()


def load_plugin():
    from sglang.srt import plugins

    entry = EntryPoint("muse_kernels", "muse_kernels.sglang_adapter:register", plugins.GENERAL_PLUGINS_GROUP)
    with mock.patch.object(plugins, "entry_points", lambda group: [entry] * (group == entry.group)):
        os.environ.pop("MUSE_KERNELS_SGLANG", None)
        plugins.load_plugins()
        assert not plugins.HookRegistry._hooks, "installing the package must change nothing"
        os.environ["MUSE_KERNELS_SGLANG"], plugins._plugins_loaded = "all", False
        plugins.load_plugins()
    assert len(plugins.HookRegistry._patched) == 5


def linear():
    from sglang.srt.layers.quantization import unquant

    draws, method = Draws(0, DEVICE), unquant.UnquantizedLinearMethod()
    layer = SimpleNamespace(weight=Parameter((draws.normal(2304, 8192) / 90).bfloat16(), requires_grad=False))
    hooked = unquant._bf16_gemm_dispatch_impl
    for tokens, bias, is_ours in (
        (1, None, True),
        (32, None, True),
        (600, None, False),
        (4, layer.weight[:, 0], False),
    ):
        x = draws.normal(tokens, 8192).bfloat16()
        with spy("muse_kernels.sglang_adapter.linear", "banded_linear") as ours:
            outputs = replayed(functools.partial(hooked, x, layer.weight, bias)), method.apply(layer, x, bias)
        assert ours.call_count == 3 * (is_ours and ON_GPU)
        for output in outputs:
            assert_holds(compare("output", output, hooked.__wrapped__(x, layer.weight, bias), 0.005))
    x = draws.normal(2, 8192).bfloat16()
    layer.weight.mul_(2)
    assert_holds(compare("output", method.apply(layer, x), torch.nn.functional.linear(x, layer.weight), 0.005))


def experts():
    from sglang.srt.layers.moe import fused_moe_triton
    from sglang.srt.layers.muse_spark.muse_spark_fp4_moe import MuseSpark1xFp4Experts
    from sglang.srt.layers.muse_spark.muse_spark_layers import MuseSpark1xRMSNorm, MuseSpark1xRMSNormWithInputScale
    from sglang.srt.layers.quantization.modelopt_quant import prepare_moe_nvfp4_layer_for_marlin

    draws, width, first = Draws(0, DEVICE), 4096, 64
    weights, ids = draw_experts(draws, 32, width), torch.arange(256, device=DEVICE, dtype=torch.int32) - first
    parts = {"": "weight", "_sf": "weight_scale", "_gs": "weight_scale_2"}
    layer = bare(
        MuseSpark1xFp4Experts,
        **{
            f"{m}_{name}": Parameter(weights[m + part].clone(), False)
            for m in ("w13", "w2")
            for part, name in parts.items()
        },
        **dict.fromkeys(("hidden_size", "intermediate_size_per_partition"), width),
        **dict.fromkeys(("_post_expert_norm", "_fused_finalize_op")),
        **{"use_marlin": True, "top_k": 8, "num_local_experts": 32, "global_num_experts": 256},
        local_expert_offset=first,
        params_dtype=torch.bfloat16,
        moe_runner_config=SimpleNamespace(is_gated=True),
        _expert_map=torch.where((ids >= 0) & (ids < 32), ids, -1),
    )
    prepare_moe_nvfp4_layer_for_marlin(layer, 16)
    post_norm = (0.1 * draws.normal(width)).bfloat16()
    gain = {"weight": Parameter(post_norm, False), "eps": 1e-8, "hidden_size": width, "zero_centered_gamma": True}
    ours, other = (
        bare(kind, **gain, _frozen_weight=post_norm + 1)
        for kind in (MuseSpark1xRMSNormWithInputScale, MuseSpark1xRMSNorm)
    )
    expected, align = Experts(weights, post_norm), fused_moe_triton.moe_align_block_size
    # As in the baseline: the aligner's JIT build needs no more of sgl_kernel than FlashAttention does.
    fused_moe_triton.moe_align_block_size = lambda ids, *a, **o: align(ids, *a, **o, pad_expert_ids=ids.numel() > 64)
    for tokens, norm, is_ours in ((8, ours, True), (40, ours, True), (600, ours, False), (8, other, False)):
        x, (shares, chosen) = draws.normal(tokens, width).bfloat16(), draws.uniform(tokens, 128).topk(8)
        chosen[-1] = -1  # a padded row
        arguments = x, shares, chosen.int(), norm
        with spy("muse_kernels.api.experts", "routed_experts") as kernel:
            output = replayed(functools.partial(layer, *arguments))
        assert kernel.called == is_ours
        assert_holds(compare("output", output, layer._forward_marlin.__wrapped__(layer, *arguments), 0.015))
        if is_ours:
            assert_holds(compare("output", output, expected(x, (chosen - first) % 256, shares).bfloat16(), 0.015))


def _server_state(data, padded_rows):
    """SGLang's own backend and pool over the board's tensors, and a batch with rows of padding as a graph has them."""
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend, FlashAttentionMetadata
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    q_len, page, batch = data["config"]["q_len"], data["config"]["page_size"], data["config"]["batch"] + padded_rows
    caches = [
        torch.cat([cache[:1], cache]).view(E4M3) for cache in (data[f"{x}_cache"].view(torch.uint8) for x in "kv")
    ]

    def padded(tensor, value, each=1):
        return torch.cat([tensor, tensor.new_full((padded_rows * each, *tensor.shape[1:]), value)])

    def store(_layer, where, k, v, k_scale, v_scale):
        for cache, new, scale in zip(caches, (k, v), (k_scale, v_scale), strict=True):
            reference.as_rows(cache)[where.loc] = (new if scale is None else new / scale).to(E4M3).view(torch.uint8)

    metadata = FlashAttentionMetadata(
        cache_seqlens_int32=padded(data["cache_seqlens"], 1 if q_len == 1 else 1 + q_len),
        max_seq_len_q=q_len,
        cu_seqlens_q=torch.arange(batch + 1, device=DEVICE, dtype=torch.int32) * q_len,
        page_table=padded(data["page_table"] + 1, 0),  # page 0 is reserved
    )
    metadata.cu_seqlens_k = torch.nn.functional.pad(metadata.cache_seqlens_int32.cumsum(0), (1, 0)).int()
    unset = "local_attn_builder", "_kv_shard_pool", "full_cg_prefill_metadata"
    off = "use_mla", "kv_cache_is_mxfp8", "is_prefill_aware_swa", "use_sliding_window_kv_pool", "fa_skip_kv_cache"
    backend = bare(
        FlashAttentionBackend,
        **dict.fromkeys(unset) | dict.fromkeys((*off, "_decode_uses_static_max_seqlen_k"), False),
        **{"fa_impl_ver": 3, "topk": 1, "num_splits": 0, "decode_num_splits": 0, "attn_cp_size": 1, "page_size": page},
        **{"kv_cache_dtype": E4M3, "kv_cache_dtype_str": "fp8_e4m3", "forward_metadata": metadata},
        kv_index_translator=SimpleNamespace(is_translating=False),
        token_to_kv_pool=SimpleNamespace(
            get_kv_buffer=lambda _: [x.flatten(0, 1) for x in caches], set_kv_buffer=store
        ),
    )
    forward_batch = SimpleNamespace(
        **dict.fromkeys(("spec_info", "dcp_kv_mask", "attn_attend_prefix_cache", "_attn_output")),
        forward_mode=ForwardMode.DECODE if q_len == 1 else ForwardMode.TARGET_VERIFY,
        batch_size=batch,
        out_cache_loc=padded(data["cache_loc"] + page, 0, q_len),
        out_cache_loc_is_physical=False,
        mha_return_lse=False,
    )
    arguments = padded(data["positions"], 0, q_len), padded(data["qkv"].flatten(0, 1), 1.0, q_len), forward_batch
    return backend, arguments, {"k_cache": caches[0][1:], "v_cache": caches[1][1:]}


def _attention_module(data):
    from sglang.kernels.ops.attention.muse_spark_qk_norm_rope_store import FusedQKNorm
    from sglang.kernels.ops.layernorm.muse_spark_norm_gate import FusedRMSNormGate
    from sglang.srt.layers.muse_spark.muse_spark_layers import MuseSpark1xRMSNorm
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.models.muse_spark import MuseSpark1xAttention

    config, rotary = data["config"], None
    layer = RadixAttention(
        16, 64, config["sm_scale"] * config["qk_scale_factor"], 2, 0, sliding_window_size=config["window"] - 1
    )
    if config["kv_scale"] != 1:
        layer.k_scale, layer.v_scale = data["k_scale"], data["v_scale"]
    if theta := config["rope_theta"]:
        angles = reference.rope_angles(torch.arange(1 << 16, device=DEVICE), theta)
        rotary = SimpleNamespace(base=theta, cos_sin_cache=torch.cat([angles.cos(), angles.sin()], dim=1))
    return bare(
        MuseSpark1xAttention,
        **{"num_heads": 16, "num_kv_heads": 2, "head_dim": 64, "q_size": 1024, "kv_size": 128, "norm_eps": 1e-5},
        **dict.fromkeys(("qkv_proj", "o_proj"), lambda x: (x, None)),
        use_o_gate=True,
        attn=layer,
        rotary_emb=rotary,
        _fused_kv_store=lambda _: None,  # which serves another backend
        _fused_qk_norm=FusedQKNorm(head_dim=64, num_q_heads=16, num_kv_heads=2, eps=1e-5),
        _fused_o_norm_gate=FusedRMSNormGate(MuseSpark1xRMSNorm(64, eps=1e-5, has_weight=False), True, 64),
    )


def attention():
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    from muse_kernels.sglang_adapter.attention import forward

    shapes = [("sliding", 1, 1, 1.0), ("full", 8, 64, 2**-6), ("full", 1, 1, 1.0), ("sliding", 8, 64, 1.0)]
    for kind, q_len, page, kv_scale in shapes if ON_GPU else shapes[:2]:
        size = {"batch": 3, "ctx": 3000} if ON_GPU else {"batch": 1, "ctx": 30}
        data = inputs.make_inputs(DEVICE, 0, **size, layer=kind, q_len=q_len, page=page, kv_scale=kv_scale, dist="soft")
        module, tokens = _attention_module(data), len(data["positions"])
        backend, arguments, after = _server_state(data, padded_rows=1)
        with forward_context(ForwardContext(backend)), spy("muse_kernels.api.attention", "gated_attention") as kernel:
            output = replayed(functools.partial(module, *arguments))
        assert kernel.called and output.isfinite().all()
        own = output[:tokens].view(*data["qkv"].shape[:2], -1)
        assert_holds(reference.check(data, reference.Context.gather(data), after, own))
        if ON_GPU:
            backend, arguments, theirs = _server_state(cloned(data), padded_rows=1)
            with forward_context(ForwardContext(backend)):
                expected = module.forward.__wrapped__(module, *arguments)
            assert_holds(compare("output", output[:tokens], expected[:tokens], 0.15))
            for pair in zip(*(reference.stored_entries(data, x) for x in (after, theirs)), strict=True):
                assert_holds(compare("new entries", *pair, 0.08))

    backend.topk = 4  # a tree of drafts
    with forward_context(ForwardContext(backend)):
        assert forward(lambda *_: "SGLang's own", module, *arguments) == "SGLang's own"


if __name__ == "__main__":
    import_layers(
        "sglang.srt.models.muse_spark",
        "sglang.srt.layers.attention.flashattention_backend",
        "sglang.srt.layers.moe.fused_moe_triton",
        "sglang.srt.layers.moe.token_dispatcher.standard",
        "sglang.srt.plugins",
    )
    load_plugin()
    for name in sys.argv[2:]:
        globals()[name]()
        print(name, "holds")
