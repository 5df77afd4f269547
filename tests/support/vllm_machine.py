"""Lets vLLM's engine run on a CPU much as it does on a Hopper, though its wheel has compiled kernels only for GPUs.

Its scheduler, worker, loaders, models and FlashAttention backend are the real ones. Its Triton kernels are interpreted,
and the few compiled kernels that it reaches get the plain stand-ins below.
"""

import multiprocessing
import os
import time
from unittest import mock

import torch

from support.interpreted import interpret_for_a_server

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
OPTIONS = {"skip_tokenizer_init": True, "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
OPTIONS |= {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16, "use_tqdm_on_load": False}
OPTIONS |= {"kv_cache_memory_bytes": 2**22, "gpu_memory_utilization": 0.01}


def _topk_softmax(weights, ids, _, logits, renormalize, is_padding=None):
    chosen = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(chosen.values / chosen.values.sum(1, keepdim=True) if renormalize else chosen.values)
    ids.copy_(chosen.indices if is_padding is None else chosen.indices.masked_fill(is_padding[:, None], -1))


def _store(key, value, key_cache, value_cache, slots, _, key_scale, value_scale):
    kept, page = slots[slots >= 0], key_cache.shape[1]
    for new, cache, scale in ((key, key_cache, key_scale), (value, value_cache, value_scale)):
        new = new[: len(slots)][slots >= 0]
        if cache.itemsize == 1:
            new = (new / scale).to(torch.float8_e4m3fn).view(cache.dtype)
        cache[kept // page, kept % page] = new


def flash_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, window_size, softcap, s_aux, **options):
    """One request at a time, from the arguments that vLLM's backend gives its kernel."""
    for request, length in enumerate(seqused_k.tolist()):
        tokens = slice(*cu_seqlens_q[request : request + 2].tolist())
        rows = block_table[request, torch.arange(length) // k.shape[1]], torch.arange(length) % k.shape[1]
        queries, keys, values = q[tokens].float().unflatten(1, (k.shape[2], -1)), k[rows].float(), v[rows].float()
        if k.itemsize == 1:
            q_scale, k_scale, v_scale = (options[f"{name}_descale"][request, :, None] for name in "qkv")
            queries, keys, values = queries * q_scale[..., None], keys * k_scale, values * v_scale
        scores = torch.einsum("lhgd,whd->lhgw", queries, keys).flatten(1, 2) * options["softmax_scale"]
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        age = torch.arange(length - len(queries), length)[:, None, None] - torch.arange(length)
        is_hidden = (age < 0) & options["causal"] | (age > window_size[0]) & (window_size[0] >= 0)
        sinks = torch.full(q.shape[1:2], -torch.inf) if s_aux is None else s_aux.float()
        scores = torch.cat([scores.masked_fill(is_hidden, -torch.inf), sinks.expand(len(queries), -1)[..., None]], 2)
        shares = scores.softmax(2)[..., :-1].unflatten(1, (k.shape[2], -1))
        out[tokens] = torch.einsum("lhgw,whd->lhgd", shares, values).flatten(1, 2)


def stand_in(folder):
    """Imports vLLM, which keeps its files in that folder. Gives the stand-in for FlashAttention, which counts calls."""
    os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(folder), VLLM_CONFIG_ROOT=str(folder))
    interpret_for_a_server()
    from vllm import _custom_ops
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonWNA16Experts
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.executor import multiproc_executor

    registry._run_in_subprocess = lambda function: function()  # which would import all of vLLM again
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")  # the ranks keep the stand-ins
    shm_broadcast.sched_yield = lambda: time.sleep(0.002)  # or waiting ranks would spin
    torch.ops._C.init_cpu_memory_env = lambda _: None
    _custom_ops.topk_softmax = _topk_softmax
    MarlinExperts._supports_current_device = staticmethod(lambda: True)  # so that vLLM has a kernel to choose
    TritonWNA16Experts._supports_current_device = staticmethod(lambda: True)
    int_wna16._get_priority_backends = lambda: [int_wna16.WNA16MoEBackend.MARLIN, int_wna16.WNA16MoEBackend.TRITON]
    type(current_platform).get_attn_backend_cls = lambda *_, **__: f"{flash_attn.__name__}.FlashAttentionBackend"
    utils.dispatch_cpu_unquantized_gemm = lambda *_, **__: None  # which would repack the weights for oneDNN
    utils.cpu_unquantized_gemm = utils.default_unquantized_gemm
    flash_attn.get_flash_attn_version = lambda **_: 3
    flash_attn.flash_attn_supports_sinks = flash_attn.flash_attn_supports_kv_cache_dtype = lambda *_, **__: True
    flash_attn.get_scheduler_metadata, flash_attn.reshape_and_cache_flash = lambda **_: None, _store
    flash_attn._FA4_DENSE_ATTENTION_KERNEL = mock.Mock(wraps=flash_attention)
    return flash_attn._FA4_DENSE_ATTENTION_KERNEL
