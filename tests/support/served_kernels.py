"""Compiles what a server launches to decode, to verify drafts and to prefill, and prints the kernels' names."""

import importlib
import pkgutil
from types import SimpleNamespace

import torch
import triton

import muse_kernels
from muse_kernels.attention.attention import gated_attention
from muse_kernels.attention.gqa.kernel import gqa_attention
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.problem import AttentionRule, PagedCache
from muse_kernels.boards.muse_attention_decode import kernel_fn as attend
from muse_kernels.boards.muse_decode_layer import kernel_fn
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from muse_kernels.layer.split import after_experts_sum, up_to_experts_sum
from muse_kernels.moe.experts import prepare_experts, routed_experts
from muse_kernels.moe.heuristics import MOST_STREAM_TOKENS
from muse_kernels.moe.problem import Routes
from support.empty_cases import arguments
from support.gqa import draw_step
from support.mailbox_stores import require_strong_posts
from support.modules import draw_step as draw_muse_step
from support.odd_shapes import draw_experts
from support.sm90 import compiling
from support.split import split_weights
from support.suites import BOARDS

BOARD = BOARDS["muse_decode_layer"]
PREFILL_TOKENS = 1000, 1025  # for the streaming experts, and for the grouped ones
MODULES = ("layer.decoder", "projections.linear", "moe.stream.weights")
LIBRARY = SimpleNamespace(
    **{k: v for m in MODULES for k, v in vars(importlib.import_module(f"muse_kernels.{m}")).items()}
)
OVERLAPPED = ("_packed_gemm_kernel", "_tiled_kernel", "grouped_gemm_kernel")


def check(launch):
    name = launch.compiled.name
    if name == "_stream_kernel" and launch.arguments["buffers"].tokens > MOST_STREAM_TOKENS:
        assert not launch.spills_in_a_mainloop(), name  # it spills a few words while it sorts its many routes
    else:
        assert launch.registers_and_spills()[1] == 0, name
    assert launch.compiled.metadata.shared <= MOST_SHARED_BYTES, name
    assert launch.compiled.metadata.enable_fp_fusion, name
    assert not launch.overwritten_wgmma_operands(), name
    if name in OVERLAPPED:
        assert launch.overlaps_its_products(), name
    print(name)


def prefill():
    _, layer = arguments(BOARD.name, LIBRARY, BOARD.scored[0].params)
    for tokens in PREFILL_TOKENS:
        stream = torch.empty(tokens, 8192)
        mixed, stream = up_to_experts_sum(stream, stream.bfloat16(), split_weights(layer))
        after_experts_sum(stream, mixed, split_weights(layer))


def ordinary_attention():
    for window in (0, 128):
        (q, k, v, cache), tables = draw_step(torch.device("cpu"), [300] * 32, 1, 8, 1, 128)
        gqa_attention(GqaInputs(q, k, v), PagedCache(*cache, *tables.values()), GqaWeights(), GqaRule(0.1, window))


def gated_attention_of_four_ranks():
    qkv, cache, tables = draw_muse_step(torch.device("cpu"), [300] * 4, 1, 32, 4, 64)
    gated_attention(qkv, PagedCache(*cache, *tables.values()), AttentionRule(0, 1e4, 0.1))


def narrow_experts():
    (gate_up, down, _), _ = draw_experts(torch.device("cpu"), 2, 512, 256)
    weights = prepare_experts(gate_up, down, post_norm=None)
    routed_experts(torch.empty(1, 512).bfloat16(), Routes(torch.empty(1, 8).int(), torch.empty(1, 8)), weights)


def hash_every_device_function():
    """Triton 3.6 cannot hash some syntax that later releases take, such as a nested tuple left of an assignment."""
    for module in pkgutil.walk_packages(muse_kernels.__path__, "muse_kernels."):
        if ".servers" not in module.name:
            functions = vars(importlib.import_module(module.name)).values()
            assert all(function.cache_key for function in functions if isinstance(function, triton.JITFunction))


if __name__ == "__main__":
    print(triton.__version__)
    hash_every_device_function()
    require_strong_posts()
    with compiling(check):
        for case in (BOARD.scored[0], BOARD.scored[-1]):
            kernel_fn(*arguments(BOARD.name, LIBRARY, case.params))
        attend(*arguments("muse_attention_decode", LIBRARY, BOARD.scored[1].params))
        prefill()
        ordinary_attention()
        gated_attention_of_four_ranks()
        narrow_experts()
