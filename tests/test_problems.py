"""The references against second formulations, and the generators and floors against the challenge's figures."""

import math

import pytest
import torch

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_attention_decode import inputs as attention_inputs
from kernelproof.shipped.muse_attention_decode import reference as attention
from kernelproof.shipped.muse_bf16_proj import inputs as projection_inputs
from kernelproof.shipped.muse_bf16_proj import reference as projection
from kernelproof.shipped.muse_decode_layer import inputs as layer_inputs
from kernelproof.shipped.muse_decode_layer.cases import layer_work
from kernelproof.shipped.muse_decode_layer.checks import check_routing
from kernelproof.shipped.muse_decode_layer.reference import Layer, residual_coefficients
from kernelproof.shipped.muse_decode_layer.router_search import busiest_work
from kernelproof.shipped.muse_moe_w4a16 import inputs as moe_inputs
from kernelproof.shipped.muse_moe_w4a16.cases import expert_work
from kernelproof.shipped.muse_moe_w4a16.reference import count_local
from support.suites import BOARDS

CPU = torch.device("cpu")


def least_work(board, name):
    return BOARDS[board].least_work(next(case for case in BOARDS[board].scored if case.name == name))


def holds(checks):
    return all(check.holds for check in checks)


def test_the_boards_have_the_challenges_cases():
    counts = {name: (len(board.tests), len(board.scored)) for name, board in BOARDS.items()}
    assert counts == {
        "muse_bf16_proj": (9, 30),
        "muse_attention_decode": (16, 12),
        "muse_moe_w4a16": (5, 6),
        "muse_decode_layer": (13, 12),
    }


@pytest.mark.parametrize(
    ("board", "case", "official_us"),
    [
        ("muse_bf16_proj", "decode 1 unpooler", 1.7),
        ("muse_bf16_proj", "verify 16 qkv_gate", 8.4),
        ("muse_bf16_proj", "verify 32 pooler", 17.4),
        ("muse_bf16_proj", "verify 32 router", 2.7),
        ("muse_attention_decode", "decode 1 full", 4.27),
        ("muse_attention_decode", "verify 32 full", 126.78),
    ],
)
def test_floors_are_the_official_ones(board, case, official_us):
    assert least_work(board, case).floor_ns / 1000 == pytest.approx(official_us, abs=0.06, rel=1e-3)


def test_the_layers_floor_is_the_official_one_for_the_same_experts():
    attention_work = least_work("muse_attention_decode", "decode 1 sliding")
    assert layer_work(1, attention_work, expert_work(1, 0.75 * 2.5, 2)).floor_ns / 1000 == pytest.approx(40.0, abs=0.06)


def test_one_bad_row_fails_though_the_whole_is_close():
    expected = torch.ones(10_000, 4)
    found = expected.clone()
    found[5] *= 1.06
    assert [check.holds for check in compare("output", found, expected, 0.01)] == [True, False]


def test_probe_rows_catch_weights_that_lost_their_last_bit():
    weights = projection_inputs.make_weights(CPU, shrink=16)
    data = projection_inputs.make_inputs(weights, 1, m=16, layer="pooler")
    lossy = {"pooler": (weights["pooler"].view(torch.int16) & -2).view(torch.bfloat16)}
    checks = projection.check(data, projection.reference(data, weights), projection.reference(data, lossy))
    assert [check.name for check in checks if not check.holds] == ["probe row error"]


def test_nvfp4_worked_values():
    packed = torch.tensor([[0x21, 0xF7, 0x08, 0, 0, 0, 0, 0x5C]], dtype=torch.uint8)
    weights = nvfp4.dequantize(packed, torch.tensor([[1.5]]).to(torch.float8_e4m3fn), 2.0)
    assert weights[0, [0, 1, 2, 3, 4, 14, 15]].tolist() == [1.5, 3, 18, -18, 0, -6, 9]
    every_byte = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(nvfp4.pack_e2m1(nvfp4.unpack_e2m1(every_byte)), every_byte)
    assert nvfp4.unpack_e2m1(nvfp4.pack_e2m1(torch.tensor([0.25, 0.75, 2.5, 5.1]))).tolist() == [0, 1, 2, 6]
    x = Draws(0, CPU).normal(64, 256)
    assert 0.05 < (nvfp4.fake_quantize(x) - x).norm() / x.norm() < 0.12


def test_random_experts_have_the_boards_global_scale():
    assert float(nvfp4.random_weights((1, 2, 4096), torch.Generator())[2]) == pytest.approx(3.8546e-5, rel=1e-4)


@pytest.mark.parametrize(("tokens", "experts", "routes"), [(1, 2.58, 2.6), (16, 11.86, 25.8), (128, 22.81, 193.3)])
def test_moe_routing_has_the_official_statistics(tokens, experts, routes):
    draws = [moe_inputs.make_inputs(CPU, 16, seed, tokens, "ep8")["topk_ids"] for seed in range(1500)]
    means = torch.tensor([count_local(ids) for ids in draws]).float().mean(dim=0)
    assert means.tolist() == pytest.approx([experts, routes], rel=0.035)


def turned(head, position, theta):
    head = head.double() / (head.double().square().mean() + 1e-5).sqrt()
    angles = position / theta ** (torch.arange(32).double() / 32) if theta else torch.zeros(32).double()
    return torch.view_as_real(torch.view_as_complex(head.view(32, 2)) * torch.polar(angles * 0 + 1, angles)).flatten()


def attention_one_head_at_a_time(data, qkv):
    config = data["config"]
    page, scale, theta = config["page_size"], config["kv_scale"], config["rope_theta"]
    heads, out = qkv.view(config["batch"], config["q_len"], 36, 64), []
    for b, length in enumerate(data["seq_lens"].tolist()):
        pages = data["page_table"][b, : math.ceil(length / page)].long()
        keys, values = ((data[name].double()[pages].flatten(0, 1)[:length] * scale) for name in ("k_cache", "v_cache"))
        for j, token in enumerate(heads[b]):
            key = torch.stack([turned(token[16 + h], length + j, theta) for h in range(2)])
            keys, values = (
                torch.cat([old, (new / scale).float().to(torch.float8_e4m3fn).double()[None] * scale])
                for old, new in ((keys, key), (values, token[18:20].double()))
            )
            seen = slice(-config["window"], None)
            for h in range(16):
                q = (config["qk_scale_factor"] * turned(token[h], length + j, theta)).bfloat16().double()
                a = (keys[seen, h // 8] @ q / 8).softmax(0) @ values[seen, h // 8]
                out.append(a / (a.square().mean() + 1e-5).sqrt() * token[20 + h].double().sigmoid())
    return torch.cat(out).view(-1, 1024)


def attention_reference(data):
    new = attention.NewTokens.split(data["qkv"], data)
    return attention.gated_attention(data, attention.Context.gather(data), new)


@pytest.mark.parametrize(
    "params",
    [
        {"batch": 2, "ctx": 2100, "layer": "sliding", "q_len": 3, "dist": "edges", "page": 1},
        {"batch": 3, "ctx": 90, "layer": "full", "q_len": 2, "spread": "mixed", "kv_scale": 0.015625},
    ],
)
def test_the_attention_reference_matches_a_loop_over_heads(params):
    data = attention_inputs.make_inputs(CPU, 3, heads="tp8", **params)
    expected = attention_one_head_at_a_time(data, data["qkv"]).float()
    assert holds(compare("output", attention_reference(data).flatten(0, 1), expected, 2e-3))


@pytest.mark.parametrize("window", [2047, 2049])
def test_edge_keys_expose_a_window_that_is_off_by_one(window):
    data = attention_inputs.make_inputs(CPU, 3, batch=2, ctx=3000, heads="tp8", layer="sliding", dist="edges")
    wrong = attention_reference(data | {"config": data["config"] | {"window": window}})
    assert not holds(compare("output", wrong, attention_reference(data), 0.15))


def test_coherent_inputs_shift_all_values_but_the_heaviest_2048():
    soft, coherent = (
        attention_inputs.make_inputs(CPU, 3, batch=2, ctx=3000, heads="tp8", layer="full", dist=dist)
        for dist in ("soft", "coherent")
    )
    unchanged = (attention.Context.gather(soft).values == attention.Context.gather(coherent).values).all(dim=3)
    assert unchanged.sum(dim=2).flatten().tolist() == [2048] * 4


def test_a_closed_residual_gate_keeps_the_stream_and_an_even_one_its_norm():
    alpha, beta = residual_coefficients(torch.tensor([-30.0, 0.0, 30.0]))
    assert alpha.tolist() == pytest.approx([1, 0.75**0.5, 1e-3**0.5]) and beta.tolist() == pytest.approx([0, 0.5, 1])


def test_the_layer_reference_matches_a_loop_over_tokens():
    w = layer_inputs.make_weights(CPU, 128)
    data = layer_inputs.make_inputs(CPU, 128, 5, batch=2, ctx=40, layer="sliding", q_len=2)
    layer = Layer(w)
    before = layer.attention_half(data, attention.Context.gather(data))
    ids = layer.biased_scores(before.h).topk(8).indices
    start = moe_inputs.busiest_start(ids)
    next_input, stream = layer.expert_half(before, ids, start)

    def norm(x, epsilon=1e-5):
        return x / (x.square().mean() + epsilon).sqrt()

    def mix(stream, branch, gate):
        beta = (gate / 0.3).sigmoid()
        return (1 - beta**2).clamp_min(1e-3).sqrt() * stream + beta * norm(branch, 1e-8)

    d = {name: value.double() for name, value in w.items()}
    attended = attention_one_head_at_a_time(data, data["attn_input"].double() @ d["qkv_gate"].T)
    for t in range(4):
        s1 = mix(data["stream"][t].double(), d["o"] @ attended[t], d["attn_residual_gate"])
        h = norm(s1) * (1 + d["pre_ffn_norm"])
        scores = (d["router"] @ h / 32**0.5).sigmoid()
        chosen = (scores + d["router_bias"]).topk(8).indices
        x, m = norm(d["pooler"] @ h) * (1 + d["pre_expert_norm"]), torch.zeros(64).double()
        for e in chosen[(chosen >= start) & (chosen < start + 32)]:
            w13, w2 = (
                nvfp4.dequantize(*(w[n + p][e - start] for p in ("", "_sf", "_gs"))).double() for n in ("w13", "w2")
            )
            gate, up = w13[:64] @ x, w13[64:] @ x
            y = w2 @ (gate * gate.sigmoid() * up)
            m += scores[e] / scores[chosen].sum() * norm(y * (1 + d["post_expert_norm"]), 1e-8)
        f = torch.cat([d["unpooler"][:16] @ m, torch.zeros(112)])
        s2 = mix(s1, f * (1 + d["post_ffn_norm"]), d["ffn_residual_gate"])
        assert set(chosen.tolist()) == set(ids[t].tolist())
        assert holds(compare("stream", stream[t], s2.float(), 2e-3))
        assert holds(compare("input", next_input[t], (norm(s2) * (1 + d["next_pre_attn_norm"])).bfloat16(), 5e-3))


def test_routing_may_swap_a_near_tie_but_not_drop_a_clear_local_expert():
    biased = torch.zeros(1, 256)
    biased[0, :9] = torch.tensor([0.9] * 7 + [0.51, 0.5])
    start = torch.tensor([0])
    assert holds(check_routing(torch.tensor([[0, 1, 2, 3, 4, 5, 6, 8]]), biased, start))
    assert not holds(check_routing(torch.tensor([[8, 1, 2, 3, 4, 5, 6, 7]]), biased, start))


def test_the_router_search_counts_the_busiest_gpus_work():
    ids = torch.tensor([[0, 1, 40], [0, 2, 70], [33, 34, 200]])
    assert busiest_work(ids, torch.tensor([0, 0, 1]), 2).tolist() == [[3, 4], [2, 2]]
