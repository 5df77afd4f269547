"""The Hopper kernels, where the boards' own cases do not reach. Those with "small" in their name suit a sanitizer."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernelproof.judge.protocols.replay import Captured
from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_attention_decode import reference as attention_reference
from kernelproof.shipped.muse_attention_decode.inputs import make_inputs
from kernelproof.shipped.muse_bf16_proj.cases import SHAPES, output_width
from muse_kernels import Linear
from muse_kernels.api.int4_weights import int4_matrices
from muse_kernels.attention.heuristics import verify_splitting
from muse_kernels.attention.problem import attention_arguments
from muse_kernels.boards.muse_attention_decode import kernel_fn as attend
from muse_kernels.hopper.compile_time import compile_time
from muse_kernels.hopper.memory import keep_shared, load_global, reserve_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.threads import lane_index, sync_warp
from muse_kernels.moe.experts import prepare_experts, routed_experts
from muse_kernels.moe.formats.dispatch import decode_word, format_for, load_scales, pack_n_tiles
from muse_kernels.moe.grouped.experts import MOST_GROUPED_TOKENS
from muse_kernels.moe.heuristics import suits_one_token
from muse_kernels.moe.layout import HEADER_BYTES, WeightFormat, load_bases, load_codes
from muse_kernels.moe.problem import Nvfp4Matrices, Routes
from muse_kernels.moe.stream.weights import StreamExperts, prepare_stream_experts
from muse_kernels.projections.blocks import plain_blocks
from muse_kernels.projections.gemm.kernel import packed_gemm
from muse_kernels.projections.gemm.plan import GemmTiling
from muse_kernels.projections.linear import linear, prepare_linear
from muse_kernels.projections.packed import packed_linear, without_rows
from support import int4_experts, other_experts
from support.modules import draw_linear
from support.odd_shapes import assert_holds, draw_experts, draw_routes
from support.unpacking import band_from_operands

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@gluon.jit
def decode_units(n_tiles, out, WORDS: gl.constexpr, form):
    """A warp for each N tile of one unit."""
    shared = reserve_shared(4 * WORDS)
    for word in range(lane_index(), WORDS, 32):
        store_shared(shared_base() + 4 * word, load_global(n_tiles + gl.program_id(0) * WORDS + word, True, (0,)), True)
    sync_warp()
    scales = load_scales(shared_base() + HEADER_BYTES, load_bases(shared_base()), form)
    for quarter in gl.static_range(4):
        codes = load_codes(shared_base() + HEADER_BYTES, quarter)
        for i in gl.static_range(4):
            at = (((gl.program_id(0) * 4 + quarter) * 32 + lane_index()) * 4 + i) * 4
            store_global(out + at, decode_word(codes[i], scales[quarter], form), True)
    keep_shared(shared)


def decoded(matrices, form, dtype=torch.bfloat16):
    """The first expert's matrix of one unit's width, as the kernels decode it."""
    packed = pack_n_tiles(matrices, torch.arange(matrices.codes.shape[1], device=GPU), form)
    n_tiles = packed.packed[0].view(torch.int32)
    out = torch.empty(len(n_tiles), 1, 4, 32, 4, 4, dtype=torch.int32, device=GPU)
    decode_units[(len(n_tiles),)](n_tiles, out, n_tiles.shape[1], compile_time(form), num_warps=1)
    operands = out.view(dtype).unflatten(-1, (4, 2)).cpu()
    return band_from_operands(operands).flatten(0, 1).float() * packed.factors[0].cpu()


@pytest.mark.parametrize(
    ("least", "span", "step", "scale_bytes"),
    [(range(8, 15), 15, 8, 4), (range(8, 96), 32, 1, 5), (range(1), 127, 1, 8)],
)
def test_the_nvfp4_decode_is_exact_for_every_code_and_scale(least, span, step, scale_bytes):
    draws, rows = Draws(0, GPU), 32 * 88
    codes = draws.integers(0, 256, 1, rows, 64, dtype=torch.uint8)
    scales = draws.integers(least.start, least.stop, 1, rows, 1) + step * draws.integers(0, span, 1, rows, 8)
    pairs = scales.repeat_interleave(8, dim=2) * 16 + (codes & 15)
    assert len(pairs.unique()) > 0.97 * 16 * (len(least) * span if step > 1 else 127 - least.start)
    matrices = Nvfp4Matrices(codes, scales.to(torch.uint8).view(torch.float8_e4m3fn), torch.ones(1, device=GPU))
    assert torch.equal(decoded(matrices, WeightFormat(scale_bytes)), nvfp4.dequantize(*matrices[:3])[0].cpu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_the_int4_decode_rounds_each_weight_once(group, has_zero_points, dtype):
    draws = Draws(0, GPU)
    weight = int4_experts.draw_weight(draws, 1, 32 * 88, 128, group, has_zero_points, dtype)
    weight = weight._replace(scales=(draws.normal(*weight.scales.shape) * draws.uniform(1, 32 * 88, 1) ** 3).to(dtype))
    (matrices,) = int4_matrices(weight)
    found = decoded(matrices, format_for(matrices, matrices, lead=0), dtype)
    assert torch.equal(found, other_experts.dense(weight, 0).to(dtype).float().cpu())


def assert_experts_are_right(tokens, experts, hidden, inner, among, scales="board", top_k=8):
    (gate_up, down, norm), reference = draw_experts(GPU, experts, hidden, inner, scales)
    prepared = prepare_experts(gate_up, down, norm.gain - 1, top_k)
    assert isinstance(prepared, StreamExperts)
    x, routes = draw_routes(GPU, tokens, hidden, experts, among, top_k)
    out = routed_experts(x, routes, prepared)
    assert_holds(compare("output", out, reference(x, *routes).bfloat16(), 0.008))
    assert all(torch.equal(routed_experts(x, routes, prepared), out) for _ in range(3))


@pytest.mark.parametrize("tokens", [1, 5, 16, 33, 70])
def test_small_expert_batches_are_right_and_repeatable(tokens):
    assert_experts_are_right(tokens, experts=4, hidden=4096, inner=4096, among=10)


def test_experts_with_zero_and_subnormal_scales_and_other_widths():
    assert_experts_are_right(20, experts=5, hidden=1024, inner=3072, among=30, scales="any")


def test_one_expert_takes_every_token():
    assert_experts_are_right(300, experts=1, hidden=2048, inner=1024, among=8)


def test_gathered_tiles_of_every_size_with_other_widths_and_wide_scales():
    assert_experts_are_right(150, experts=32, hidden=1024, inner=3072, among=150, scales="any")


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 10), (5, 6), (60, 10)])
def test_other_numbers_of_routes_for_each_token(tokens, top_k):
    assert_experts_are_right(tokens, experts=11, hidden=4096, inner=4096, among=11, top_k=top_k)


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"), [(1, 7168, 1536), (12, 512, 512), (40, 6656, 4608), (600, 1536, 512)]
)
def test_small_experts_whose_widths_are_odd_multiples_of_512_or_over_4096(tokens, hidden, inner):
    assert_experts_are_right(tokens, experts=5, hidden=hidden, inner=inner, among=16)


@pytest.mark.parametrize("tokens", [1, 7, 16, 30, 200, 600])
@pytest.mark.parametrize(("hidden", "inner"), [(320, 64), (1344, 704), (4160, 4288)])
def test_small_experts_whose_widths_are_odd_multiples_of_64(tokens, hidden, inner):
    assert_experts_are_right(tokens, experts=5, hidden=hidden, inner=inner, among=9, top_k=3)


@pytest.mark.parametrize("tokens", [30, 100])
def test_small_experts_of_several_tiles_whose_last_items_are_short(tokens):
    assert_experts_are_right(tokens, experts=3, hidden=1344, inner=704, among=3, top_k=3)


@pytest.mark.parametrize("tokens", [1, 7, 16, 30, 100, 200, 512, 900])
@pytest.mark.parametrize(("experts", "among", "top_k"), [(33, 40, 6), (256, 256, 10)])
def test_small_batches_over_several_banks_of_experts(tokens, experts, among, top_k):
    assert_experts_are_right(tokens, experts, hidden=576, inner=384, among=among, top_k=top_k)


@pytest.mark.parametrize("tokens", [1, 20, 300, 600])
def test_small_batches_with_empty_banks_and_an_expert_named_twice(tokens):
    weights, reference = draw_experts(GPU, 130, 1024, 1024)
    prepared, (x, routes) = prepare_stream_experts(*weights), draw_routes(GPU, tokens, 1024, 0, among=4, top_k=4)
    for ids in ((70, 3, 70, -1), (129, 130, 128, 64), (-1, 200, 130, -5)):
        routes.ids[:] = torch.tensor(ids, dtype=torch.int32)
        out, expected = routed_experts(x, routes, prepared), reference(x, *routes).bfloat16()
        if expected.any():
            assert_holds(compare("output", out, expected, 0.008))
        else:
            assert not out.any()


@pytest.mark.parametrize(
    "counts",
    [
        (1, 8, 9, 16, 17, 24, 25, 32),
        (33, 40, 41, 48, 49, 64, 65, 80),
        (81, 96, 97, 104, 105, 137, 193, 290),
        (3, 0, 70, 1, 8, 12, 2, 5, 0, 4, 1, 100, 6, 7, 20, 2),
    ],
    ids=["short", "tall", "several tiles", "lead and fine experts"],
)
@pytest.mark.parametrize("as_large_experts", [False, True])
def test_small_experts_at_the_edges_of_every_tile_height(counts, as_large_experts, monkeypatch):
    if as_large_experts:
        monkeypatch.setattr("muse_kernels.moe.heuristics.MOST_SMALL_EXPERT_WEIGHTS", 0)
    weights, reference = draw_experts(GPU, len(counts), 1024, 2048)
    x, routes = draw_routes(GPU, max(counts), 1024, 0, among=8)
    for token in range(len(x)):
        chosen = [expert for expert, count in enumerate(counts) if (token + 7 * expert) % len(x) < count][:8]
        routes.ids[token, : len(chosen)] = torch.tensor(chosen, dtype=torch.int32)
    assert torch.bincount(routes.ids.flatten())[: len(counts)].tolist() == list(counts)
    out = routed_experts(x, routes, prepare_stream_experts(*weights))
    assert_holds(compare("output", out, reference(x, *routes).bfloat16(), 0.008))


@pytest.mark.parametrize(
    ("experts", "hidden", "inner", "scales"),
    [
        (9, 4096, 4096, "board"),
        (9, 4096, 4096, "any"),
        (70, 2880, 1536, "octaves"),
        (9, 7168, 2048, "board"),
        (9, 1536, 4352, "board"),
    ],
)
def test_small_single_token_with_any_number_of_local_experts_and_one_named_twice(experts, hidden, inner, scales):
    (gate_up, down, norm), reference = draw_experts(GPU, experts, hidden, inner, scales)
    prepared, (x, routes) = prepare_experts(gate_up, down, norm.gain - 1), draw_routes(GPU, 1, hidden, 0, among=8)
    assert suits_one_token(1, 8, prepared, 132)
    routes.ids.fill_(-1)
    assert not routed_experts(x, routes, prepared).any()
    for slot, expert in (*enumerate((4, 0, 8, 2, 7, 1, 3, 6)), (5, 8)):
        routes.ids[0, slot] = expert * (experts - 1) // 8
        out = routed_experts(x, routes, prepared)
        assert_holds(compare("output", out, reference(x, *routes).bfloat16(), 0.008))
        assert torch.equal(routed_experts(x, routes, prepared), out)


@pytest.mark.parametrize("size", [2**-18, 2**24])
def test_a_single_token_keeps_its_precision_far_from_unit_size(size):
    """Its codes are multiplied without their scales, which alone would underflow."""
    (gate_up, down, norm), _ = draw_experts(GPU, 4, 4096, 4096)
    prepared, (x, routes) = (
        prepare_stream_experts(gate_up, down, norm._replace(width=0)),
        draw_routes(GPU, 1, 4096, 4, 8),
    )

    def first_of(*ids):
        batch = Routes(torch.cat(ids), routes.weights.repeat(len(ids), 1))
        return routed_experts(size * x.repeat(len(ids), 1), batch, prepared)[:1] / size**2

    with_scaled_weights = first_of(routes.ids, routes.ids)
    for single_routes in (first_of(routes.ids), first_of(routes.ids, routes.ids + 32)):
        assert_holds(compare("output", single_routes, with_scaled_weights, 0.004))


@pytest.mark.parametrize("tokens", [1000, 4096])
def test_a_prefill_with_every_route_local(tokens):
    assert_experts_are_right(tokens, experts=32, hidden=4096, inner=4096, among=32)


def test_small_prefill_with_other_widths_wide_scales_and_an_expert_that_takes_most_tokens():
    assert_experts_are_right(600, experts=3, hidden=1024, inner=2048, among=9, scales="any")


@pytest.mark.parametrize("tokens", [753, 1024, 1025, 3012, MOST_GROUPED_TOKENS + 5])
def test_prefill_of_one_rank_in_eight(tokens):
    assert_experts_are_right(tokens, experts=32, hidden=4096, inner=4096, among=256)


@pytest.mark.parametrize("tokens", [1, 5, 40, 600])
def test_small_batch_with_no_local_routes_gives_zeros(tokens):
    prepared = prepare_stream_experts(*draw_experts(GPU, 4, 4096, 4096)[0])
    x, routes = draw_routes(GPU, tokens, 4096, experts=0, among=20)
    assert not routed_experts(x, routes, prepared).any()


def assert_attention_is_right(data, after, out):
    assert_holds(attention_reference.check(data, attention_reference.Context.gather(data), after, out))


@pytest.mark.parametrize("q_len", [1, 8])
@pytest.mark.parametrize(
    ("batch", "layer", "page"),
    [(1, "sliding", 64), (1, "full", 1), (16, "sliding", 1), (32, "sliding", 64), (19, "sliding", 1), (3, "full", 64)],
)
def test_small_attention_changes_only_the_new_rows_and_is_repeatable(batch, layer, page, q_len):
    data = make_inputs(GPU, 1, batch=batch, ctx=1500, heads="tp8", layer=layer, q_len=q_len, spread="mixed", page=page)
    before = {name: attention_reference.as_rows(data[name]).clone() for name in ("k_cache", "v_cache")}
    out = attend(data)
    assert_attention_is_right(data, data, out)
    assert torch.equal(attend(data), out)
    for name, rows in before.items():
        changed = (attention_reference.as_rows(data[name]) != rows).flatten(1).any(dim=1).nonzero().flatten()
        assert torch.equal(changed, data["cache_loc"].sort().values)


@pytest.mark.parametrize(
    ("batch", "layer", "q_len"),
    [
        *[(3, "full", 8), (19, "sliding", 8), (40, "full", 1), (2, "sliding", 8), (7, "sliding", 1), (2, "sliding", 3)],
        *[(batch, "sliding", q_len) for batch in (10, 15, 25, 33, 50) for q_len in (1, 8)],  # clusters of 6, 4, 3 and 2
        *[(1, layer, q_len) for layer in ("sliding", "full") for q_len in (1, 8)],
    ],
)
def test_one_graph_follows_changing_lengths_down_to_an_empty_cache(batch, layer, q_len):
    """A single request fills its page table at the last length, which is what the window kernel guesses."""
    page = 1 if batch == 1 else 64
    data = make_inputs(GPU, 2, batch=batch, ctx=2300, heads="tp8", layer=layer, q_len=q_len, page=page)
    captured, draws = Captured(lambda: attend(data)), Draws(0, GPU)
    for longest in (0, 1, 56, 57, 63, 64, 65, 2040, 2047, 2048, 2049, 2300):
        data["seq_lens"].copy_(draws.integers(0, longest + 1, batch))[0] = longest
        data["cache_loc"].copy_(attention_reference.cache_rows(data, attention_reference.new_positions(data)).flatten())
        captured.graph.replay()
        assert_attention_is_right(data, data, captured.output)


@pytest.mark.parametrize(("window", "cluster"), [(250, 5), (350, 7), (448, 8)])
def test_drafts_under_a_short_window_merge_in_larger_clusters(window, cluster):
    data = make_inputs(GPU, 7, batch=3, ctx=1500, heads="tp8", layer="sliding", q_len=8, spread="mixed", page=64)
    data["config"]["window"] = window
    assert verify_splitting(data["qkv"], *attention_arguments(data)).cluster == cluster
    assert_attention_is_right(data, data, attend(data))


@pytest.mark.parametrize("q_len", [1, 8])
@pytest.mark.parametrize("size", [4, 100])
def test_a_key_far_above_all_earlier_ones_moves_the_softmax_reference(size, q_len):
    data = make_inputs(GPU, 3, batch=3, ctx=60_000, heads="tp8", layer="full", q_len=q_len, page=64)
    data["qkv"][..., :1024].sign_()  # exact in E4M3, whose rounding would otherwise choose among such large scores
    queries = attention_reference.NewTokens.split(data["qkv"], data).q[:, :, ::8]
    rows = attention_reference.cache_rows(data, 777 + 7001 * torch.arange(q_len, device=GPU).expand(3, q_len))
    attention_reference.as_rows(data["k_cache"])[rows] = (size * queries).to(torch.float8_e4m3fn).view(torch.uint8)
    assert_attention_is_right(data, data, attend(data))


@pytest.mark.parametrize("length", [0, 1, 64, 65, 2041, 2047, 2048, 2300])
@pytest.mark.parametrize("layer", ["sliding", "full"])
def test_drafts_that_see_no_key_of_a_tile_or_a_split_get_no_nan(layer, length):
    """Such a row's maximum is minus infinity, as -1e30 is in FP16. Masked scores less that would be NaN."""
    data = make_inputs(GPU, 5, batch=3, ctx=2300, heads="tp8", layer=layer, q_len=8, page=64)
    if layer == "sliding" and length > 2048:
        data["config"]["window"] = 2048 - 62  # the last tile has one key, which only the first draft sees
    data["seq_lens"].fill_(length)
    data["cache_loc"].copy_(attention_reference.cache_rows(data, attention_reference.new_positions(data)).flatten())
    assert_attention_is_right(data, data, attend(data))


@pytest.mark.parametrize("kv_scale", [2**-14, 2**-6, 0.3, 8])
def test_fp16_scores_stay_finite_for_the_largest_keys(kv_scale):
    """At the last scale they are 3,584 times as large as a normalised key."""
    data = make_inputs(GPU, 6, batch=3, ctx=3000, heads="tp8", layer="full", q_len=8, page=64)
    queries = attention_reference.NewTokens.split(data["qkv"], data).q[:, :, ::8]
    rows = attention_reference.cache_rows(data, 77 + 301 * torch.arange(8, device=GPU).expand(3, 8))
    signs = queries.sign() * torch.tensor([1, -1], device=GPU)[:, None]
    attention_reference.as_rows(data["k_cache"])[rows] = (448 * signs).to(torch.float8_e4m3fn).view(torch.uint8)
    data["k_scale"].fill_(kv_scale)
    assert attend(data).isfinite().all()


def test_cache_rows_beyond_4_gib():
    data = make_inputs(GPU, 4, batch=3, ctx=1500, heads="tp8", layer="full", q_len=8, page=64)
    skipped = 2**32 // (64 * 128) + 5
    for name in ("k_cache", "v_cache"):
        data[name] = torch.nn.functional.pad(data[name].view(torch.uint8), (0,) * 6 + (skipped, 0)).view(
            data[name].dtype
        )
    data["page_table"] += skipped
    data["cache_loc"] += 64 * skipped
    assert_attention_is_right(data, data, attend(data))


@pytest.mark.parametrize("tokens", [1, 7, 13, 30, 100, 129, 200])
@pytest.mark.parametrize("layer", SHAPES)
def test_small_projections_read_every_escape_back_exactly(layer, tokens):
    draws, (rows, k) = Draws(0, GPU), SHAPES[layer]
    weight = (draws.normal(rows, k) / k**0.5).bfloat16()
    columns = torch.arange(tokens, device=GPU) * 33 % k
    weight[::17, columns[-30:]] = torch.tensor([0, 1e-20, -3e10, 77], device=GPU).bfloat16()[columns[-30:] % 4]
    prepared = prepare_linear(weight.float() if layer == "router" else weight)
    assert (prepared.blocks.words.shape[2] == 2048) == (layer == "router")
    n = output_width(layer, tokens, rows)
    probes = torch.nn.functional.one_hot(columns, k).bfloat16()
    assert torch.equal(linear(probes, prepared, n).float(), weight[:n, columns].T.float())


@pytest.mark.parametrize("layer", ["qkv_gate", "o", "pooler", "unpooler"])
def test_prefill_from_the_packed_copy_gives_every_weight_back_exactly(layer):
    n, k = SHAPES[layer]
    weight = (Draws(0, GPU).normal(n, k) / k**0.5).bfloat16()
    packed, identity = without_rows(prepare_linear(weight)), torch.eye(k, device=GPU).bfloat16()
    for tokens in (257, 400, 600, 700, 753, 850, 1000, k):
        assert torch.equal(packed_linear(identity[-tokens:], packed), weight.T[-tokens:])


def test_small_prefill_from_the_packed_copy():
    weight, x = draw_linear(GPU, 8192, 1024, 300)
    out = packed_linear(x, without_rows(prepare_linear(weight)))
    assert_holds(compare("output", out, (x.double() @ weight.double().T).bfloat16(), 3e-3))


each_split_along_k = pytest.mark.parametrize(
    ("tokens", "n", "tiling"),
    [
        (100, 1000, GemmTiling((64,), leading_parts=3, part_rounds=4)),
        (250, 10_750, GemmTiling((256,), leading_parts=1, part_rounds=8)),
        (300, 3200, GemmTiling((160,), leading_parts=2, part_rounds=4)),
        (700, 4800, GemmTiling((160,), leading_parts=2, part_rounds=4)),
        (211, 1000, GemmTiling((80,))),
        (70, 1000, GemmTiling((112,))),
    ],
    ids=["equal parts", "tails", "parts and tails", "after a whole wave", "a tile that moves back", "one that cannot"],
)


def integer_matrix(draws, n):
    """Returns a weight whose products with small integers are exact, and its blocks."""
    weight = draws.integers(1, 5, n, 21 * 64).bfloat16()
    return weight, prepare_linear(weight).blocks or plain_blocks(weight)


@each_split_along_k
def test_tiles_that_are_split_along_k_add_up_in_every_replay(tokens, n, tiling):
    draws = Draws(0, GPU)
    weight, blocks = integer_matrix(draws, n)
    x = weight.new_zeros(tokens, weight.shape[1])
    captured = Captured(lambda: packed_gemm(x, blocks, n, tiling))
    for _ in range(3):
        x.copy_(draws.integers(-3, 4, *x.shape))
        captured.graph.replay()
        assert torch.equal(captured.output, (x.double() @ weight.double().T).bfloat16())


@each_split_along_k
def test_small_tiles_that_are_split_along_k_add_up_in_every_call(tokens, n, tiling):
    """Memcheck runs with torch's memory cache off, and torch cannot capture a graph then."""
    draws = Draws(0, GPU)
    weight, blocks = integer_matrix(draws, n)
    for _ in range(3):
        x = draws.integers(-3, 4, tokens, weight.shape[1]).bfloat16()
        assert torch.equal(packed_gemm(x, blocks, n, tiling), (x.double() @ weight.double().T).bfloat16())


@pytest.mark.parametrize("n", [2304, 4096])
def test_weights_that_stay_plain_take_the_same_kernel(n):
    draws = Draws(0, GPU)
    weight = (draws.normal(n, 8192) * (draws.uniform(n, 8192) < 0.5)).bfloat16()
    prepared = prepare_linear(weight)
    for tokens in (1, 16, 32, 128, 256, 300):
        x = draws.normal(tokens, 8192).bfloat16()
        for out in (linear(x, prepared), packed_linear(x, without_rows(prepared))):
            assert_holds(compare("output", out, (x.double() @ weight.double().T).bfloat16(), 3e-3))


@pytest.mark.parametrize("slots", [4, 8])
@pytest.mark.parametrize("tokens", [8, 16, 32])
def test_a_strip_with_every_escape_slot_in_use(tokens, slots):
    weight = (Draws(0, GPU).uniform(8192, 1024) + 1).bfloat16()
    weight[5, :slots] = torch.tensor([0, 1e-20, -3e10, 7e7, 1e-9, -1e-30, 1e12, 3e-12][:slots], device=GPU).bfloat16()
    prepared = prepare_linear(weight)
    assert prepared.blocks.words.shape[2] == 1536 + 4 * slots and prepared.blocks.words[0, 0, 1536:][:slots].all()
    assert torch.equal(linear(torch.eye(tokens, 1024, device=GPU).bfloat16(), prepared), weight[:, :tokens].T)


@pytest.mark.parametrize(("n", "k"), [(3700, 2880), (10_242, 1024), (37_984, 512)])
def test_small_projections_with_a_ragged_last_tile_a_bias_and_rows_of_any_size_read_back_exactly(n, k):
    draws = Draws(0, GPU)
    weight = (draws.normal(n, k) * draws.integers(-14, 0, n, 1).float().exp2()).bfloat16()
    weight[5:70:3] = 0
    bias, identity = draws.normal(n).bfloat16(), torch.eye(k, device=GPU).bfloat16()
    module = Linear(weight, bias)
    assert sum(buffer.nbytes for buffer in module.buffers()) < 0.8 * weight.nbytes
    for tokens in (1, 13, 32, 50, 128, 200, 300, k):
        assert torch.equal(module(identity[-tokens:]), (weight.T[-tokens:].float() + bias).bfloat16()), tokens


@pytest.mark.parametrize(("n", "k"), [(1000, 2880), (2306, 1024)])
def test_small_projections_that_keep_their_rows_read_a_ragged_last_tile_and_a_bias_back_exactly(n, k):
    draws = Draws(0, GPU)
    weight, bias = draws.normal(n, k).bfloat16(), draws.normal(n).bfloat16()
    module, identity = Linear(weight, bias), torch.eye(k, device=GPU).bfloat16()
    for tokens in (1, 13, 32):
        assert torch.equal(module(identity[-tokens:]), (weight.T[-tokens:].float() + bias).bfloat16()), tokens
