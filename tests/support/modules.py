"""The public modules at sizes that no board has, against plain formulations. Each check takes the device."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from kernelproof.plugin.board import Case
from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Draws, Setting
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_attention_decode.reference import rms
from kernelproof.shipped.muse_decode_layer.problem import DecoderLayer as LayerProblem
from kernelproof.shipped.muse_decode_layer.reference import Layer
from muse_kernels import DecoderLayer, KVCache, Linear, Nvfp4Experts, Nvfp4Weight, PagedAttention
from support.odd_shapes import assert_holds

E4M3 = torch.float8_e4m3fn
LAYER_WEIGHTS = (
    *("qkv_gate", "o", "attn_residual_gate", "pre_ffn_norm", "router", "router_bias", "pooler", "pre_expert_norm"),
    *("unpooler", "post_ffn_norm", "ffn_residual_gate", "next_pre_attn_norm"),
)
BIASED_SHAPES = [(1278, 2880, 20), (5120, 2880, 1), (8192, 1024, 9), (4096, 8192, 200), (2880, 4096, 40)]


def assert_same(module, other):
    assert module.layout == other.layout and all(map(torch.equal, module.buffers(), other.buffers()))


def draw_linear(device, n, k, tokens, dtype=torch.bfloat16):
    draws = Draws(n, device)
    return (draws.normal(n, k) / k**0.5).to(dtype), draws.normal(tokens, k).bfloat16()


def draw_nvfp4(device, experts, hidden, inner, seed=0):
    draws = Draws(seed, device)
    gate_up, down = (
        Nvfp4Weight(*nvfp4.random_weights((experts, n, k), draws.generator))
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    return gate_up._replace(global_scales=gate_up.global_scales[:, None] * (0.5 + draws.uniform(experts, 2))), down


def draw_routes(device, tokens, hidden, among, top_k, seed=0):
    draws = Draws(seed, device)
    weights, ids = draws.uniform(tokens, among).topk(top_k)
    return draws.normal(tokens, hidden).bfloat16(), ids, weights


def expected_experts(gate_up, down, post_norm, first, x, ids, weights):
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(down.codes)):
        gate, up = (x.float() @ nvfp4.dequantize(gate_up.codes[expert], gate_up.scales[expert], 1).T).chunk(2, dim=1)
        gate_scale, up_scale = gate_up.global_scales[expert]
        y = (F.silu(gate * gate_scale) * up * up_scale) @ nvfp4.dequantize(*(part[expert] for part in down)).T
        y = y if post_norm is None else rms(y * (1 + post_norm.float()), 1e-8)
        out += ((ids == first + expert) * weights).sum(dim=1, keepdim=True) * y
    return out.bfloat16()


def draw_step(device, lengths, q_len, q_heads, kv_heads, head_dim, page=4, seed=0):
    """`qkv`, the cache, and the keyword arguments."""
    draws, pages = Draws(seed, device), -(-(max(lengths) + q_len) // page)
    k, v = (4 * draws.normal(len(lengths) * pages, page, kv_heads, head_dim) for _ in "kv")
    cache = KVCache(k.to(E4M3), v.to(E4M3), *torch.full((2,), 0.25, device=device))
    table, lengths = draws.permutation(len(k)).view(-1, pages), torch.tensor(lengths, device=device)
    positions = lengths[:, None] + torch.arange(q_len, device=device)
    slots = (table.gather(1, positions // page) * page + positions % page).flatten()
    qkv = draws.normal(len(lengths), q_len, 2 * (q_heads + kv_heads) * head_dim).bfloat16()
    return qkv, cache, {"page_table": table.int(), "lengths": lengths.int(), "slots": slots}


def expected_attention(qkv, cache, tables, q_heads, kv_heads, head_dim, window=0, rope_theta=0.0):
    """Request by request, from the cache as it was before the call. Gives the new keys too."""
    outputs, new_keys = [], []
    for rows, pages, length in zip(qkv.float(), tables["page_table"], tables["lengths"].tolist(), strict=True):
        q, k, v, gate = rows.view(len(rows), -1, head_dim).split([q_heads, kv_heads, kv_heads, q_heads], dim=1)
        q, k, positions = rms(q), rms(k), torch.arange(length + len(rows), device=qkv.device)
        if rope_theta:
            angles = positions[length:, None, None] * rope_theta ** -(
                torch.arange(0, head_dim, 2, device=qkv.device) / head_dim
            )
            turn = torch.polar(torch.ones_like(angles), angles)
            q, k = (
                torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2))) * turn).flatten(2) for x in (q, k)
            )
        new_keys.append(k)
        keys, values = (
            torch.cat([old.float()[pages].flatten(0, 1)[:length], (new * 4).to(E4M3).float()]).transpose(0, 1) / 4
            for old, new in ((cache.k, k), (cache.v, v))
        )
        age = positions[length:, None] - positions
        mask = (age >= 0) & (age < (window or len(positions)))
        attended = F.scaled_dot_product_attention(q.transpose(0, 1), keys, values, mask, enable_gqa=True)
        outputs.append((rms(attended.transpose(0, 1)) * gate.sigmoid()).flatten(1))
    return torch.stack(outputs).bfloat16(), torch.cat(new_keys)


def board_layer(weights, data, **options):
    config = data["config"]
    attention = PagedAttention(
        q_heads=16,
        kv_heads=2,
        window=config["window"],
        rope_theta=config["rope_theta"],
        score_scale=config["sm_scale"] * config["qk_scale_factor"],
    )
    gate_up, down = (Nvfp4Weight(*(weights[name + part] for part in ("", "_sf", "_gs"))) for name in ("w13", "w2"))
    first = int(data["local_start"])
    experts = Nvfp4Experts(gate_up=gate_up, down=down, post_norm=weights["post_expert_norm"], first_expert=first)
    return DecoderLayer(
        attention=attention, experts=experts, **{name: weights[name] for name in LAYER_WEIGHTS}, **options
    )


def layer_arguments(data):
    shape = data["config"]["batch"], data["config"]["q_len"], -1
    cache = KVCache(data["k_cache"].clone(), data["v_cache"].clone(), data["k_scale"], data["v_scale"])
    tables = {"page_table": data["page_table"], "lengths": data["seq_lens"], "slots": data["cache_loc"]}
    return (data["attn_input"].view(shape), data["stream"].view(shape), cache), tables


def draw_small_layer(device, hidden=96, width=48, heads=(6, 2, 32), experts=5, top_k=3):
    """The layer, its weights for the reference, and its arguments."""
    draws, (q_heads, kv_heads, head_dim) = Draws(0, device), heads
    shapes = {"qkv_gate": (2 * (q_heads + kv_heads) * head_dim, hidden), "o": (hidden, q_heads * head_dim)}
    shapes |= {"pooler": (width, hidden), "unpooler": (hidden, width), "pre_expert_norm": (width,)}
    weights = {name: (draws.normal(*shapes.get(name, [hidden])) / hidden**0.5).bfloat16() for name in LAYER_WEIGHTS}
    weights |= {"router": 3 * draws.normal(experts, hidden) / hidden**0.5, "router_bias": 0.1 * draws.normal(experts)}
    gate_up, down = draw_nvfp4(device, experts, width, 32)
    attention = PagedAttention(q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim)
    layer = DecoderLayer(attention=attention, experts=Nvfp4Experts(gate_up=gate_up, down=down, top_k=top_k), **weights)
    _, cache, tables = draw_step(device, [9, 0], 1, *heads)
    stream = draws.normal(2, 1, hidden)
    return layer, weights | {"gate_up": gate_up, "down": down}, (rms(stream).bfloat16(), stream, cache), tables


def linears(device):
    shapes = [(75, 208, 19)]
    if device.type == "cuda":  # for each split of K, an odd number of blocks, more N tiles than SMs, large batches
        shapes += [
            (512, 4096, 1),
            (1278, 576, 7),
            (1278, 2880, 13),
            (250, 16_384, 27),
            (1536, 2048, 9),
            (2560, 4160, 32),
            (2880, 2880, 16),
            (14336, 4096, 5),
            (2880, 4096, 40),
            (2880, 2880, 3),
            (2880, 2880, 300),
            (5120, 2880, 200),
            (2048, 4096, 300),
        ]
    for shape in shapes:
        for dtype, tolerance in ((torch.bfloat16, 3e-3), (torch.float32, 2e-5))[: 2 if shape[0] == 75 else 1]:
            weight, x = draw_linear(device, *shape, dtype)
            for keep_rows in (False, True)[: 1 + (device.type == "cuda")]:
                out = Linear(weight, keep_rows=keep_rows)(x[None])
                assert_holds(compare("output", out, (x.double() @ weight.double().T).to(dtype)[None], tolerance))
    assert Linear(weight)(x[:0]).shape == (0, len(weight))


def biases(device):
    """On a GPU, also through each tuned kernel, with and without a split of K, and through cuBLAS."""
    cases = [((75, 208, 19), dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    if device.type == "cuda":
        cases += [(shape, torch.bfloat16) for shape in BIASED_SHAPES]
        cases += [((256, 8192, tokens), torch.float32) for tokens in (5, 20)]
    for shape, dtype in cases:
        weight, x = draw_linear(device, *shape, dtype)
        x, bias = x.half() if dtype == torch.float16 else x, Draws(1, device).normal(len(weight) + 1).to(dtype)[1:]
        expected = F.linear(x.double(), weight.double(), bias.double()).to(dtype)
        tolerance = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 2e-5}[dtype]
        for keep_rows in (False, True)[: 1 + (device.type == "cuda")]:
            assert_holds(compare("output", out := Linear(weight, bias, keep_rows=keep_rows)(x), expected, tolerance))
            assert out.dtype == dtype


def attentions(device):
    shapes = [([0, 21], 1, (4, 1, 128), {}), ([37], 3, (6, 2, 32), {"window": 20, "rope_theta": 1e4})]
    if device.type == "cuda":
        shapes += [([5000, 0, 700], 1, (32, 4, 128), {"rope_theta": 1e6}), ([300] * 20, 8, (16, 1, 64), {})]
        shapes += [
            ([0, 5000], 1, (16, 2, 64), {}),
            ([900, 3], 2, (14, 2, 64), {"window": 128}),
            ([600], 1, (2, 2, 256), {}),
        ]
    for lengths, q_len, heads, options in shapes:
        qkv, cache, tables = draw_step(device, lengths, q_len, *heads)
        expected, new_keys = expected_attention(qkv, cache, tables, *heads, **options)
        attention = PagedAttention(q_heads=heads[0], kv_heads=heads[1], head_dim=heads[2], **options)
        assert_holds(compare("output", attention(qkv, cache, **tables), expected, 0.04))
        assert_holds(compare("keys", cache.k.float().flatten(0, 1)[tables["slots"]] / 4, new_keys, 0.04))


def padded_rows(device):
    """On a GPU, once for each of the window, decode, verify and general kernels."""
    shapes = [((16, 2, 64), *own) for own in ((2048, 1), (0, 1), (0, 8))] * (device.type == "cuda")
    for heads, window, q_len in [*shapes, ((4, 1, 32), 0, 1)]:
        qkv, cache, tables = draw_step(device, [9, 0], q_len, *heads)
        whole = [torch.cat([x, x]) for x in (cache.k, cache.v)]  # so that there is memory before the cache
        cache, before = (
            KVCache(*(x.chunk(2)[1] for x in whole), cache.k_scale, cache.v_scale),
            [x.float() for x in whole],
        )
        tables["slots"][1:] = -1
        PagedAttention(q_heads=heads[0], kv_heads=heads[1], head_dim=heads[2], window=window)(qkv, cache, **tables)
        for new, old in zip(whole, before, strict=True):
            changed = (new.float() != old).flatten(0, 1).flatten(1).any(dim=1).nonzero().flatten()
            assert changed.tolist() == [len(cache.k) * cache.k.shape[1] + int(tables["slots"][0])]


def negative_lengths(device):
    """They count as 0. On a GPU, also in the window kernel, and in both kinds of split for decoding and verifying."""
    tuned = [(3, 1, 2048), (3, 1, 0), (40, 1, 0), (3, 8, 0), (5, 8, 2048)] * (device.type == "cuda")
    for requests, q_len, window, heads in [*((*shape, (16, 2, 64)) for shape in tuned), (3, 1, 0, (4, 1, 32))]:
        qkv, cache, tables = draw_step(device, [0, 0] + [70] * (requests - 2), q_len, *heads)
        options = {"window": window, "rope_theta": 1e4}
        expected, new_keys = expected_attention(qkv, cache, tables, *heads, **options)
        tables["lengths"][:2] = torch.tensor([-1, -100])
        attention = PagedAttention(q_heads=heads[0], kv_heads=heads[1], head_dim=heads[2], **options)
        assert_holds(compare("output", attention(qkv, cache, **tables), expected, 0.04))
        assert_holds(compare("keys", cache.k.float().flatten(0, 1)[tables["slots"]] / 4, new_keys, 0.04))


def strided_inputs(device):
    weight, x = draw_linear(device, *((2304, 8192, 4) if device.type == "cuda" else (16, 32, 4)))
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    spaced, swapped = x.repeat_interleave(2, 1)[:, ::2], x.unflatten(0, (2, 2)).transpose(0, 1)
    linear = Linear(weight)
    for view in (x.T.contiguous().T, spaced, swapped, x[:1].expand(4, -1), shifted):
        assert_holds(compare("output", linear(view), F.linear(view.double(), weight.double()).bfloat16(), 3e-3))


def freed_pages(device):
    """Rows before the window hold NaN. On a GPU, once for each of the window, decode, verify and general kernels."""
    shapes = [([900] * batch, q_len, (16, 2, 64)) for batch, q_len in ((1, 1), (70, 1), (5, 8))]
    for lengths, q_len, heads in [*shapes * (device.type == "cuda"), ([150], 1, (4, 1, 32))]:
        qkv, cache, tables = draw_step(device, lengths, q_len, *heads, page=1)
        expected, _ = expected_attention(qkv, cache, tables, *heads, window=100)
        for x in (cache.k, cache.v):
            x.view(torch.uint8)[tables["page_table"][:, : lengths[0] + 1 - 100]] = 0x7F
        attention = PagedAttention(q_heads=heads[0], kv_heads=heads[1], head_dim=heads[2], window=100)
        assert_holds(compare("output", attention(qkv, cache, **tables), expected, 0.04))


def wide_ids(device):
    gate_up, down = draw_nvfp4(device, 2, 80, 48)
    x, ids, weights = draw_routes(device, 2, 80, 2, 2)
    module = Nvfp4Experts(gate_up=gate_up, down=down, top_k=2)
    assert module(x, ids, weights).any()
    assert not module(x, ids + torch.tensor([[2**32], [-(2**32)]], device=device), weights).any()


def autocast(device):
    for shape in [(2304, 8192, 8), (2304, 8192, 300)] if device.type == "cuda" else [(75, 208, 3)]:
        weight, x = draw_linear(device, *shape)
        plain = Linear(weight)(x)
        with torch.autocast(device.type, torch.float16):
            torch.testing.assert_close(Linear(weight)(x), plain, atol=0, rtol=0)


def experts(device):
    shapes = [(3, 80, 48, 5, 4, True), (3, 80, 48, 5, 4, False)]
    if device.type == "cuda":
        shapes += [(8, 2880, 2880, 1, 4, False), (32, 2048, 768, 70, 8, True), (40, 512, 768, 9, 10, False)]
    for count, hidden, inner, tokens, top_k, has_norm in shapes:
        gate_up, down = draw_nvfp4(device, count, hidden, inner)
        post_norm = (0.1 * Draws(0, device).normal(hidden)).bfloat16() if has_norm else None
        module = Nvfp4Experts(gate_up=gate_up, down=down, post_norm=post_norm, first_expert=2, top_k=top_k)
        x, ids, weights = draw_routes(device, tokens, hidden, count + 4, top_k)
        ids[0, :3] = 3  # one expert, named three times
        expected = expected_experts(gate_up, down, post_norm, 2, x, ids, weights)
        assert_holds(compare("output", module(x, ids, weights), expected, 0.01))


def layers(device):
    layer, weights, (x, stream, cache), tables = draw_small_layer(device)
    reference = Layer({**weights, "post_expert_norm": weights["pre_expert_norm"]})
    attended, _ = expected_attention(x.float() @ weights["qkv_gate"].float().T, cache, tables, 6, 2, 32)
    middle = reference.alpha1 * stream[:, 0] + reference.beta1 * rms(attended[:, 0].float() @ weights["o"].float().T)
    h = rms(middle) * (1 + weights["pre_ffn_norm"])
    scores = (32**-0.5 * h @ weights["router"].T).sigmoid()
    ids = (scores + weights["router_bias"]).topk(3).indices
    pooled = rms(h @ weights["pooler"].float().T) * (1 + weights["pre_expert_norm"])
    shares = F.normalize(scores.gather(1, ids), p=1)
    branch = expected_experts(weights["gate_up"], weights["down"], None, 0, pooled, ids, shares).float()
    branch = branch @ weights["unpooler"].float().T * (1 + weights["post_ffn_norm"])
    _, found, found_ids = layer(x, stream, cache, **tables)
    assert torch.equal(found_ids[:, 0], ids.int())
    assert_holds(compare("stream", found[:, 0], reference.alpha2 * middle + reference.beta2 * rms(branch), 0.03))


def boards_layer(device):
    problem = LayerProblem(Setting(device, seed=1, rehearsal=True))
    trial = problem.draw(Case("short", {"batch": 2, "ctx": 20, "layer": "sliding", "dist": "soft"}), 0)
    (x, stream, cache), tables = layer_arguments(trial.data)
    sliced = board_layer(problem.weights, trial.data, unpooler_slices=8)(x, stream, cache, **tables)
    assert_holds(trial.check({"k_cache": cache.k, "v_cache": cache.v}, [output.flatten(0, 1) for output in sliced]))
    if device.type == "cuda":  # fused with all of the unpooler, against the steps one by one
        whole = board_layer(problem.weights, trial.data)(x, stream, cache, **tables)
        in_steps = board_layer(problem.weights | {"pre_ffn_norm": problem.weights["pre_ffn_norm"].float()}, trial.data)
        assert_holds(compare("stream", whole[1], in_steps(x, stream, cache, **tables)[1], 0.01))
        assert not torch.allclose(whole[1], sliced[1], atol=0.1)


def small_calls(device):
    """Each module, with its positional and its keyword arguments."""
    weight, x = draw_linear(device, *((2304, 8192, 4) if device.type == "cuda" else (16, 32, 4)))
    qkv, cache, tables = draw_step(device, [5], 1, 16 if device.type == "cuda" else 2, 2, 64)
    gate_up, down = draw_nvfp4(device, 2, 32, 32)
    layer, _, arguments, layer_tables = draw_small_layer(device, heads=(2, 1, 32), experts=2, top_k=1)
    return [
        (Linear(weight), (x,), {}),
        (Linear(weight.half(), weight[:, 0].half()), (x.half(),), {}),
        (PagedAttention(q_heads=qkv.shape[2] // 128 - 2, kv_heads=2), (qkv, cache), tables),
        (Nvfp4Experts(gate_up=gate_up, down=down), draw_routes(device, 2, 32, 2, 1), {}),
        (layer, arguments, layer_tables),
    ]


def operators(device):
    for module, arguments, options in small_calls(device):
        # opcheck compares tensors in ways that torch lacks for FP8, so it gets the caches as bytes.
        as_bytes = [
            x.view(torch.uint8) if getattr(x, "dtype", None) == E4M3 else x
            for x in module.arguments(*arguments, **options)
        ]
        torch.library.opcheck(module.op, as_bytes)


def compiled(device):
    for module, arguments, options in small_calls(device):
        caches = [x for x in arguments if isinstance(x, KVCache)]
        before = [cache.k.clone() for cache in caches]
        found = torch.compile(module, fullgraph=True)(*arguments, **options)
        assert not any(
            torch.equal(c.k.view(torch.uint8), k.view(torch.uint8)) for c, k in zip(caches, before, strict=True)
        )
        torch.testing.assert_close(found, module(*arguments, **options), atol=0, rtol=0)


def saved(device):
    for module, arguments, options in small_calls(device):
        if hasattr(module, "save"):
            with tempfile.TemporaryDirectory() as folder:
                module.save(Path(folder, "weights"))
                loaded = type(module).load(Path(folder, "weights"), "cpu").to(device, torch.float16)
            torch.testing.assert_close(loaded(*arguments, **options), module(*arguments, **options), atol=0, rtol=0)
