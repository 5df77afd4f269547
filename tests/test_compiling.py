"""Every scored case compiles for sm_90, here with no GPU."""

import contextlib
import importlib.util
import itertools
import sys
from random import Random
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITCallable

from kernelproof.judge.runner.compile_pool import compiling_in_parallel
from kernelproof.plugin.board import log_uniform
from kernelproof.solution.bundle import bundle
from muse_kernels.attention.heuristics import decode_tiling, verify_splitting
from muse_kernels.attention.inbox import inbox_bytes
from muse_kernels.attention.problem import AttentionRule, paged_cache_of
from muse_kernels.attention.splits import SplitPlan
from muse_kernels.attention.verify.plan import VERIFY_COMBINE_AT
from muse_kernels.hopper.clusters import FILLED_SMS
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from muse_kernels.projections.blocks import Blocks
from muse_kernels.projections.estimates import HEAVY_CTAS, LIGHT_CTAS
from muse_kernels.projections.gemm.kernel import packed_gemm, split_tiles_of
from muse_kernels.projections.gemm.plan import GemmTiling
from muse_kernels.projections.heuristics import (
    RINGS_AHEAD,
    SKINNY_TILINGS,
    blocks_tiling,
    epilogue_tiling,
)
from muse_kernels.projections.linear import LinearWeight, linear
from muse_kernels.projections.skinny.plan import EPILOGUE_BYTES, SkinnyTiling, plan_skinny
from support.empty_cases import arguments, attention_data
from support.mailbox_stores import require_strong_posts
from support.sm90 import compiling, launches_of
from support.suites import BOARDS


def most_spilled_bytes():
    """Triton 3.9 spills up to six words in three tilings. The boards are judged under 3.6."""
    return 24 if triton.__version__.startswith("3.9.") else 0


def import_bundle(board, tmp_path, monkeypatch):
    (tmp_path / "submission.py").write_bytes(bundle(board, BOARDS[board].entry_points))
    spec = importlib.util.spec_from_file_location("submission", tmp_path / "submission.py")
    kernels = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "submission", kernels)
    spec.loader.exec_module(kernels)
    monkeypatch.setattr(torch, "mm", lambda *_, out: out)
    for function in vars(kernels).values():  # so that a kernel which two bundles share is compiled once
        if isinstance(function, JITCallable):
            function.starting_line_number = 0
    return kernels


def test_after_a_rehearsal_a_fresh_import_finds_every_kernel_in_the_cache(tmp_path, monkeypatch):
    board, hits = "muse_decode_layer", []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    for is_rehearsal in (True, False):
        kernels = import_bundle(board, tmp_path, monkeypatch)
        with compiling(lambda _: None), compiling_in_parallel() if is_rehearsal else contextlib.nullcontext():
            kernels.kernel_fn(*arguments(board, kernels, BOARDS[board].scored[0].params))
    assert hits == [True] * 6


def test_a_rehearsal_compiles_an_autotuners_choices_but_leaves_it_no_timings(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    configs = [triton.Config({"SIZE": size}) for size in (32, 64)]

    @triton.autotune(configs, key=["value"], cache_results=True, do_bench=lambda call, **_: call() or [1.0])
    @triton.jit
    def fill(out, value, SIZE: tl.constexpr):
        tl.store(out + tl.arange(0, SIZE), value)

    with compiling(lambda _: None), compiling_in_parallel():
        fill[(1,)](torch.empty(64), 2.0)
    assert len(list(tmp_path.rglob("fill.cubin"))) == 2 and not list(tmp_path.rglob("*.autotune.json"))


@pytest.mark.parametrize("board", BOARDS)
def test_scored_cases_compile_without_spills_and_fit_an_sm(board, tmp_path, monkeypatch):
    kernels, cases = import_bundle(board, tmp_path, monkeypatch), BOARDS[board].scored
    launches = launches_of(lambda: [kernels.kernel_fn(*arguments(board, kernels, case.params)) for case in cases])
    assert len(launches) >= 6
    for launch in {launch.compiled.hash: launch for launch in launches}.values():
        assert launch.registers_and_spills()[1] <= most_spilled_bytes(), (launch.compiled.name, launch.arguments)
        assert launch.compiled.metadata.shared <= MOST_SHARED_BYTES and not launch.garbles_e4m3()
        assert not launch.overwritten_wgmma_operands(), launch.compiled.name
        # In doubt, ptxas waits after every wgmma, which costs a quarter of the speed and fails no other test.
        if (plan := launch.arguments.get("plan")) is not None:
            assert launch.overlaps_its_products(), plan


@pytest.mark.parametrize(
    ("n", "parts", "k", "tokens", "kernel"),
    [(5120, 1, 2880, 1, "direct"), (256, 2, 8192, 20, "skinny"), (2880, 1, 4096, 200, "tiled")],
)
def test_each_dense_kernel_compiles_with_a_bias(n, parts, k, tokens, kernel):
    blocks = Blocks(torch.empty(n * parts // 64, k // 64, 1568 if parts == 1 else 2048, dtype=torch.int32), 1.0)
    bias = torch.empty(n, dtype=torch.bfloat16 if parts == 1 else torch.float32)
    with compiling((launches := []).append):
        linear(torch.empty(tokens, k).bfloat16(), LinearWeight(torch.empty(n, parts, k).bfloat16(), blocks, bias))
    (launch,) = launches
    assert launch.registers_and_spills()[1] == 0 and launch.overlaps_its_products()
    assert not launch.overwritten_wgmma_operands()
    assert launch.compiled.name == f"_{kernel}_kernel"


@pytest.mark.parametrize(("n", "k", "tokens"), [(2880, 512, 8), (1278, 2880, 16), (250, 16_384, 32)])
def test_a_small_matrix_takes_the_direct_kernel_from_its_rows(n, k, tokens):
    weight = LinearWeight(torch.empty(n, 1, k).bfloat16(), None, torch.empty(n).bfloat16())
    with compiling((launches := []).append):
        linear(torch.empty(tokens, k).bfloat16(), weight)
    assert [launch.compiled.name for launch in launches] == ["_direct_kernel"]
    assert launches[0].registers_and_spills()[1] <= most_spilled_bytes()


@pytest.mark.parametrize("height", [80, 240, 256])
def test_the_gemm_compiles_without_spills_whatever_its_boxes(height):
    blocks, x = Blocks(torch.empty(8, 16, 1568, dtype=torch.int32), 1.0), torch.empty(500, 1024).bfloat16()
    with compiling((launches := []).append):
        packed_gemm(x, blocks, 512, GemmTiling((height,)), torch.empty(512).bfloat16())
    assert launches[0].registers_and_spills()[1] == 0 and launches[0].overlaps_its_products()


def test_the_mailbox_posts_with_the_instruction_of_a_relaxed_store():
    require_strong_posts()


@pytest.mark.parametrize("block_words", [1552, 1568, 2048])
def test_skinny_tilings_cover_their_matrix_and_fit_at_once_whether_packed_or_plain(block_words):
    for (n, k, parts), tilings in SKINNY_TILINGS.items():
        blocks = Blocks(torch.empty(n * parts // 64, k // 64, block_words, device="meta"), 1.0)
        for tokens, tiling in tilings.items():
            plan = plan_skinny(tokens, n, parts, blocks, 0, tiling, prefetch=0)
            groups, rest = divmod(n * parts, 64 * tiling.n_tiles)
            assert rest == 0 and k % (128 * tiling.k_slices) == 0
            assert groups * tiling.splits * -(-tokens // tiling.tokens) <= H200_SMS
            assert plan.stages >= 3 and plan.shared_bytes + EPILOGUE_BYTES <= MOST_SHARED_BYTES


@pytest.mark.parametrize("block_words", [1552, 1568, 2048])
def test_a_ring_that_runs_ahead_has_room_for_its_stages_in_flight_whether_packed_or_plain(block_words):
    for (n, k), rings in RINGS_AHEAD.items():
        blocks = Blocks(torch.empty(n // 64, k // 64, block_words, device="meta"), 1.0)
        for tokens in (1, *rings):
            tiling, prefetch = epilogue_tiling(tokens, n, k)
            plan = plan_skinny(tokens, n, 1, blocks, 8 * (k == 8192), tiling, prefetch)
            assert 0 < tiling.in_flight < plan.stages and plan.shared_bytes + EPILOGUE_BYTES <= MOST_SHARED_BYTES


@pytest.mark.parametrize("tokens", [16, 32, 64, 96, 128])
def test_an_sm_has_room_for_as_many_ctas_as_their_estimates_count_on(tokens):
    blocks = Blocks(torch.empty(80, 64, 1568, device="meta"), 1.0)
    for cta, splits in itertools.product(LIGHT_CTAS if tokens <= 32 else HEAVY_CTAS, FILLED_SMS):
        if tokens <= cta.most_tokens:
            plan = plan_skinny(tokens, 5120, 1, blocks, 0, SkinnyTiling(tokens, splits, *cta[:4]), prefetch=0)
            # The driver takes 1 KiB for each CTA.
            assert cta.of_an_sm * (plan.shared_bytes + 1024) <= MOST_SHARED_BYTES + 1024, (cta, splits)


@pytest.mark.parametrize("sms", [132, 114, 8])
def test_every_batch_of_any_packed_matrix_has_a_tiling_whose_ctas_all_have_work(sms):
    random = Random(sms)
    for _ in range(300):
        tokens, n, k = (
            step * log_uniform(random, *span) for step, span in ((1, (1, 20_000)), (2, (8, 80_000)), (64, (8, 500)))
        )
        tiling, x = blocks_tiling(tokens, n, k, 1, sms), torch.empty(tokens, k, device="meta")
        if isinstance(tiling, GemmTiling):
            with mock.patch("muse_kernels.projections.gemm.kernel.sm_count", return_value=sms):
                assert split_tiles_of(x, n, tiling).slots <= sms
        else:
            blocks = Blocks(torch.empty(-(-n // 64), k // 64, 2048, device="meta"), 1.0)
            assert plan_skinny(tokens, n, 1, blocks, 0, tiling, prefetch=0).shared_bytes <= MOST_SHARED_BYTES


@pytest.mark.parametrize("n", [2304, 4096])
def test_a_split_product_of_128_tokens_sends_one_part_and_keeps_five_stages(n):
    blocks = Blocks(torch.empty(n // 64, 128, 1552, device="meta"), 1.0)
    plan = plan_skinny(128, n, 1, blocks, 0, SKINNY_TILINGS[n, 8192, 1][128], prefetch=0)
    assert (plan.cta_parts, plan.stages) == (1, 5)


@pytest.mark.parametrize("window", [100, 500, 2048, 8192])
@pytest.mark.parametrize("q_len", [1, 8])
def test_the_clusters_of_any_batch_of_attention_fit_at_once_with_their_inboxes(q_len, window):
    at_once = {2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}  # from cuOccupancyMaxActiveClusters on an H200
    clustered = 0
    for requests in range(1, H200_SMS + 1):
        data = attention_data(requests, ctx=9000, layer="sliding", q_len=q_len)
        step = data["qkv"], paged_cache_of(data), AttentionRule(window, 0, 1.0)
        splitting = decode_tiling(*step).splitting if q_len == 1 else verify_splitting(*step)
        if splitting.is_cluster:
            clustered += 1
            assert requests <= at_once[splitting.splits]
            plan = SplitPlan(q_len, window, tile_keys=64, new_keys=64, restart=0, **splitting._asdict())
            assert VERIFY_COMBINE_AT.value + inbox_bytes(plan) <= MOST_SHARED_BYTES
    assert clustered or (q_len, window) == (1, 100)  # whose seven steps are never split
