"""Calls SGLang's real layers with the adapter in place, and its own functions on the same tensors.

Run as `python -m support.sglang_calls cpu|cuda CHECK...`, because the hooks cannot be taken out again. On a CPU the
kernels run under Triton's interpreter, where SGLang's own cannot, so they are held to the boards' references alone.
"""

import functools
import importlib.metadata
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import Parameter

from kernelproof.judge.worker import interpreter

DEVICE = torch.device("cuda", 0) if sys.argv[1] == "cuda" else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
if not ON_GPU:
    interpreter.enable()

from kernelproof.judge.guards.memory import cloned  # noqa: E402
from kernelproof.plugin.checks import compare  # noqa: E402
from kernelproof.plugin.problem import Draws  # noqa: E402
from kernelproof.shipped.muse_attention_decode import inputs, reference  # noqa: E402
from support.odd_shapes import assert_holds  # noqa: E402
from support.sglang_layers import import_layers, load_plugin, standing_in  # noqa: E402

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


def linear():
    from sglang.srt.layers.quantization import unquant

    from muse_kernels.servers.sglang.linear import adopt

    with standing_in():
        from sglang.srt.models.gpt_oss import GptOssAttention

    draws, method = Draws(0, DEVICE), unquant.UnquantizedLinearMethod()
    original = (draws.normal(2304, 8192) / 90).bfloat16()
    for switch, kind in (("all", torch.nn.Module), ("all copies", torch.nn.Module), ("all", GptOssAttention)):
        os.environ["MUSE_KERNELS_SGLANG"] = switch
        layer = bare(torch.nn.Module, weight=Parameter(original.clone(), requires_grad=False), quant_method=method)
        obstacle = adopt(bare(kind, qkv_proj=layer, o_proj=torch.nn.Identity()))
        if (switch, kind) == ("all", torch.nn.Module):
            assert "no BF16 matrix that can be freed" in obstacle
            continue
        assert obstacle is None
        assert layer.weight.isnan().all() == (ON_GPU and switch == "all"), "the interpreter needs the original"
        for tokens, bias in ((1, None), (32, original[:, 1]), (600, None), (4, original[:, 0]))[0 if ON_GPU else -1 :]:
            x, addend = draws.normal(tokens, 8192).bfloat16(), draws.normal(tokens, 2304).bfloat16()
            with spy("muse_kernels.api.serving.linear", "packed_linear") as ours:
                summed = replayed(functools.partial(unquant._bf16_gemm_dispatch_impl, x, layer.weight, bias, addend))
                applied = method.apply(layer, x, bias)
            assert ours.call_count == (3 if ON_GPU else 2)
            expected = torch.nn.functional.linear(x, original, bias)
            assert_holds(compare("output", applied, expected, 0.005))
            assert_holds(compare("sum", summed, expected + addend, 0.005))


def server_state(data, padded_rows):
    """SGLang's own backend and pool over the board's tensors, and a batch with rows of padding as a graph has them."""
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend, FlashAttentionMetadata
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    q_len, page, batch = data["config"]["q_len"], data["config"]["page_size"], data["config"]["batch"] + padded_rows
    dtype = data["k_cache"].dtype
    caches = [
        torch.cat([cache[:1], cache]).view(dtype) for cache in (data[f"{x}_cache"].view(torch.uint8) for x in "kv")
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
        **{"kv_cache_dtype": dtype, "kv_cache_dtype_str": "fp8_e4m3", "forward_metadata": metadata},
        **dict.fromkeys(("kv_index_translator", "runner_ids"), SimpleNamespace(is_translating=False)),
        get_paged_mha_kv_cache=lambda _: caches,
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
    arguments = padded(data["positions"], 0, q_len), padded(data["qkv"].flatten(0, 1), torch.nan, q_len), forward_batch
    return backend, arguments, {"k_cache": caches[0][1:], "v_cache": caches[1][1:]}, [x[0] for x in caches]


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
    identity = bare(torch.nn.Module, forward=lambda x: (x, None), weight=data["qkv"].new_empty(1, 1))
    return bare(
        MuseSpark1xAttention,
        **{"num_heads": 16, "num_kv_heads": 2, "head_dim": 64, "q_size": 1024, "kv_size": 128, "norm_eps": 1e-5},
        **dict.fromkeys(("qkv_proj", "o_proj"), identity),
        use_o_gate=True,
        attn=layer,
        rotary_emb=rotary,
        _fused_kv_store=lambda _: None,  # which serves another backend
        _fused_qk_norm=FusedQKNorm(head_dim=64, num_q_heads=16, num_kv_heads=2, eps=1e-5),
        _fused_o_norm_gate=FusedRMSNormGate(MuseSpark1xRMSNorm(64, eps=1e-5, has_weight=False), True, 64),
    )


def attention():
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    from muse_kernels.servers.sglang.attention import adopt, forward

    shapes = [("sliding", 1, 1, 1.0), ("full", 8, 64, 2**-6), ("full", 1, 1, 1.0), ("sliding", 8, 64, 1.0)]
    for kind, q_len, page, kv_scale in shapes if ON_GPU else shapes[:2]:
        size = {"batch": 3, "ctx": 3000} if ON_GPU else {"batch": 1, "ctx": 30}
        data = inputs.make_inputs(DEVICE, 0, **size, layer=kind, q_len=q_len, page=page, kv_scale=kv_scale, dist="soft")
        module, tokens = _attention_module(data), len(data["positions"])
        assert adopt(module) is None
        backend, arguments, after, reserved = server_state(data, padded_rows=1)
        before = [page.view(torch.uint8).clone() for page in reserved]
        with (
            forward_context(ForwardContext(backend)),
            spy("muse_kernels.api.serving.attention", "gated_attention") as kernel,
        ):
            output = replayed(functools.partial(module, *arguments))
        assert kernel.called
        assert all(torch.equal(page.view(torch.uint8), old) for page, old in zip(reserved, before, strict=True))
        own = output[:tokens].view(*data["qkv"].shape[:2], -1)
        assert_holds(reference.check(data, reference.Context.gather(data), after, own))
        if ON_GPU and importlib.metadata.version("sglang") == "0.5.23":  # 1.0.1's own path needs a whole server
            backend, arguments, theirs, _ = server_state(cloned(data), padded_rows=1)
            with forward_context(ForwardContext(backend)):
                expected = module.forward.__wrapped__(module, *arguments)
            assert_holds(compare("output", output[:tokens], expected[:tokens], 0.15))
            for pair in zip(*(reference.stored_entries(data, x) for x in (after, theirs)), strict=True):
                assert_holds(compare("new entries", *pair, 0.08))

    backend.topk = 4  # a tree of drafts
    with forward_context(ForwardContext(backend)):
        assert forward(lambda *_: "SGLang's own", module, *arguments) == "SGLang's own"


if __name__ == "__main__":
    import_layers()
    load_plugin()
    for name in sys.argv[2:]:
        globals()[name]()
        print(name, "holds")
