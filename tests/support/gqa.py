"""Ordinary attention against a plain formulation, one request at a time."""

from unittest import mock

import torch
import torch.nn.functional as F

from kernelproof.plugin.checks import compare, compare_elementwise
from kernelproof.plugin.problem import Draws
from muse_kernels import KVCache, paged_gqa
from muse_kernels.api.gqa import paged_gqa_op
from muse_kernels.attention.gqa import plan
from muse_kernels.attention.gqa.kernel import gqa_attention
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.problem import PagedCache
from support.odd_shapes import assert_holds

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def draw_step(device, lengths, q_len, q_heads, kv_heads, head_dim, dtype=BF16, page=4):
    """The inputs are views of one projection's output. Rows that nobody has written hold NaN."""
    draws, pages = Draws(q_heads, device), -(-(max(lengths) + q_len) // page)
    qkv = (2 * draws.normal(len(lengths), q_len, q_heads + 2 * kv_heads, head_dim)).bfloat16()
    table, lengths = draws.permutation(len(lengths) * pages).view(-1, pages), torch.tensor(lengths, device=device)
    rows = (table[:, :, None] * page + torch.arange(page, device=device)).flatten(1)
    caches = draws.normal(2, rows.numel(), kv_heads, head_dim)
    caches[:, rows[torch.arange(rows.shape[1], device=device) >= lengths[:, None]]] = torch.nan
    scales = torch.tensor([0.5, 0.25], device=device) if dtype == E4M3 else ()
    cache = KVCache(*(own.unflatten(0, (-1, page)).to(dtype, copy=True) for own in caches), *scales)
    slots = rows.gather(1, lengths[:, None] + torch.arange(q_len, device=device)).flatten()
    tables = {"page_table": table.int(), "lengths": lengths.int(), "slots": slots}
    return (*qkv.split([q_heads, kv_heads, kv_heads], dim=2), cache), tables


def rope_table(device, positions, rotated):
    angles = torch.arange(positions, device=device)[:, None] * 1e4 ** -torch.arange(0, 1, 2 / rotated, device=device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def normed_and_rotated(x, norm, positions, cos_sin=None, rope_style="halves", **_):
    x = x.float() if norm is None else F.rms_norm(x.float(), norm.shape, norm.float(), 1e-6)
    if cos_sin is None:
        return x
    turns, rotated = torch.complex(*cos_sin[positions, None].chunk(2, dim=2)), cos_sin.shape[1]
    shape, dim = ((-1, 2), 3) if rope_style == "pairs" else ((2, -1), 2)
    turned = torch.complex(*x[..., :rotated].unflatten(2, shape).unbind(dim)) * turns
    return torch.cat([torch.stack([turned.real, turned.imag], dim).flatten(2), x[..., rotated:]], dim=2)


def check_request(request, arguments, tables, options, out, lse):
    (q, k, v), cache = (own[request] for own in arguments[:3]), arguments[3]
    dtype, new = q.dtype, int(tables["lengths"][request]) + torch.arange(len(q), device=q.device)
    first = max(int(new[0]) - options.get("window", 10**9) + 1, 0)
    keys, values = (
        own.float()[tables["page_table"][request]].flatten(0, 1)[first : new[-1] + 1]
        * (1 if scale is None else scale.view(-1, 1))
        for own, scale in (cache[::2], cache[1::2])
    )
    q, k = (normed_and_rotated(x, options.get(name), new, **options) for x, name in ((q, "q_norm"), (k, "k_norm")))
    for found, expected in ((keys, k), (values, v.float())):
        assert_holds(compare("stored", found[-len(q) :], expected, 0.04 if cache.k.dtype == E4M3 else 0.003))

    keys, values = (own.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for own in (keys, values))
    scores = torch.einsum("lhd,whd->lhw", q, keys) * options.get("scale", q.shape[2] ** -0.5)
    scores = (scores / cap).tanh() * cap if (cap := options.get("soft_cap")) else scores
    age = new[:, None, None] - torch.arange(first, new[-1] + 1, device=q.device)
    scores = scores.masked_fill((age < 0) | (age >= options.get("window", 10**9)), -torch.inf)
    sinks = options.get("sinks", torch.full(q.shape[1:2], -torch.inf, device=q.device))
    scores = torch.cat([scores, sinks.float().expand(len(q), -1)[..., None]], dim=2)
    expected = torch.einsum("lhw,whd->lhd", scores.softmax(2)[..., :-1], values)
    expected *= options["gate"][request].float().sigmoid() if "gate" in options else 1
    assert_holds(compare("output", out[request], expected.to(dtype), 0.008))
    assert_holds(compare_elementwise("lse", lse[request], scores.logsumexp(2), atol=0.02, rtol=0.002))


def steps(device):
    """The arguments, tables and options of models of several kinds."""
    draws, longest = Draws(0, device), 9000 if device.type == "cuda" else 300
    norms = {name: (1 + 0.3 * draws.normal(128)).bfloat16() for name in ("q_norm", "k_norm")}
    gpt_oss = {"window": 128, "sinks": 3 + draws.normal(8), "cos_sin": rope_table(device, longest + 1, 64)}
    qwen3 = norms | {"cos_sin": rope_table(device, longest + 5, 128)}
    others = {"cos_sin": rope_table(device, longest + 3, 24), "rope_style": "pairs", "soft_cap": 2.0, "scale": 0.2}
    others |= {"window": 2, "gate": draws.normal(2, 3, 6, 64).bfloat16()}
    partial = {"cos_sin": rope_table(device, longest + 2, 24)}
    yield *draw_step(device, [0, 127, longest], 1, 8, 1, 64, page=1), gpt_oss
    yield *draw_step(device, [longest], 5, 16, 1, 128, E4M3, page=64), qwen3
    yield *draw_step(device, [1, longest], 3, 6, 2, 64, E4M3), others
    yield *draw_step(device, [3, longest], 2, 2, 2, 32), partial
    yield *draw_step(device, [7, longest], 19, 3, 1, 256), {"window": 290}


def answers(device):
    for arguments, tables, options in steps(device):
        if window := options.get("window"):  # freed pages may hold anything
            page = arguments[3].k.shape[1]
            freed = tables["page_table"][-1, : (int(tables["lengths"][-1]) - window + 1) // page]
            for own in arguments[3][:2]:
                own.view(torch.uint8)[freed] = 0xFF
        outputs = paged_gqa(*arguments, **tables, **options, return_lse=True)
        for request in range(len(tables["lengths"])):
            check_request(request, arguments, tables, options, *outputs)


def _shared_out(device, lengths):
    """On few SMs a share spans requests, and a request shares."""
    loads = (132, 8, 1), (10, 40, 1), (3, 8, 1), (132, 8, 16), (5, 40, 16)
    for sms, requests, q_len in loads[: 5 if device.type == "cuda" else 1]:
        with mock.patch.object(plan, "sm_count", lambda _, sms=sms: sms):
            arguments, tables = draw_step(device, lengths[:requests], q_len, 4, 1, 128)
            inputs, cache = GqaInputs(*arguments[:3]), PagedCache(*arguments[3], *tables.values())
            # The second call finds the mailbox as the first left it, and the new tokens in the cache.
            for given in (inputs, GqaInputs(inputs.q)):
                outputs = gqa_attention(given, cache, GqaWeights(), GqaRule(128**-0.5))
                for request in range(requests):
                    check_request(request, arguments, tables, {}, *outputs)


def uneven_requests(device):
    _shared_out(device, [0, 2100, 1, 63, 64, 65, 0, 130] * 5)
    if device.type == "cuda":  # These count as equally long, which leaves the short one's last shares no keys.
        _shared_out(device, [2100, 2099, 2090, 2100, 2097, 2080, 2100, 2100] * 4 + [2100] * 8)
        _shared_out(device, [2100, 2099, 2090, 700, 2097, 2080, 2100, 2100] * 5)


def drafts(device):
    """With each size of head, each type of cache, one and two blocks of queries, and a short and a long window."""
    shapes = [(8, 16, 2, 128, BF16, 0), (8, 16, 1, 128, E4M3, 1000), (5, 7, 1, 64, BF16, 128), (8, 8, 1, 64, E4M3, 0)]
    shapes += [(8, 4, 1, 256, BF16, 0), (8, 4, 1, 256, E4M3, 100)]
    for q_len, q_heads, kv_heads, head_dim, dtype, window in shapes[: None if device.type == "cuda" else 1]:
        lengths = [0, 5000 if device.type == "cuda" else 70, 57, 64]
        arguments, tables = draw_step(device, lengths, q_len, q_heads, kv_heads, head_dim, dtype, page=16)
        options = {"sinks": 3 + Draws(0, device).normal(q_heads)} | ({"window": window} if window else {})
        outputs = paged_gqa(*arguments, **tables, **options, return_lse=True)
        for request in range(len(lengths)):
            check_request(request, arguments, tables, options, *outputs)


def side_by_side(k, v):
    """As vLLM keeps them: `[pages, KV heads, page size, key | value]`."""
    return torch.cat([k, v], dim=3).transpose(1, 2).contiguous().transpose(1, 2).chunk(2, dim=3)


def heads_first(k, v):
    """The values only, as Transformers keeps both."""
    return k, v.transpose(1, 2).contiguous().transpose(1, 2)


def servers_tensors(device):
    """Strided caches and tables, FP16, a scale for each head, and `out`."""
    longest = 700 if device.type == "cuda" else 40
    for layout, dtype, q_len, page in (
        (side_by_side, E4M3, 1, 16),
        (heads_first, FP16, 9, 300),
        (side_by_side, FP16, 2, 5),
        (heads_first, FP16, 17, 24),  # a wide block, of whose warps' keys only some lie in one page
        (side_by_side, E4M3, 17, 16),
    ):
        (q, k, v, cache), tables = draw_step(device, [3, longest], q_len, 4, 2, 128, dtype, page)
        scales = torch.tensor([[0.5, 2], [0.25, 1]], device=device) if dtype == E4M3 else ()
        as_bytes = layout(*(own.view(torch.uint8) for own in cache[:2]))
        arguments = q.half(), k.half(), v.half(), KVCache(*(own.view(dtype) for own in as_bytes), *scales)
        tables["page_table"] = F.pad(tables["page_table"], (0, 7), value=-(2**31))[:, :-7]
        out = torch.zeros(2, q_len, 4, 2, 128, dtype=FP16, device=device)
        given, lse = paged_gqa(*arguments, **tables, out=(half := out[..., 1, :]), return_lse=True)
        assert given is half and not out[..., 0, :].any()
        for request in range(2):
            check_request(request, arguments, tables, {}, half, lse)


def ragged_tokens(device):
    """Each request has only the first few of its drafts, or none."""
    lengths = [9, 0, 3000 if device.type == "cuda" else 50, 64, 30]
    for counts, q_heads, window in (([1, 16, 3, 0, 9], 16, 0), ([2, 1, 1, 2, 0], 4, 0), ([0, 4, 1, 7, 1], 6, 20)):
        (*padded, cache), tables = draw_step(device, lengths, max(counts), q_heads, 2, 64)
        is_new = torch.arange(max(counts), device=device) < torch.tensor(counts, device=device)[:, None]
        starts = F.pad(is_new.sum(1).cumsum(0), (1, 0)).int()
        options = {"sinks": 3 + Draws(0, device).normal(q_heads)} | ({"window": window} if window else {})
        flat = {"slots": tables["slots"][is_new.flatten()], "starts": starts, "most_new": max(counts)}
        out, lse = paged_gqa(*(x[is_new] for x in padded), cache, **tables | flat, **options, return_lse=True)
        arguments = *([x[request, :count] for request, count in enumerate(counts)] for x in padded), cache
        for request in (request for request, count in enumerate(counts) if count):
            check_request(request, arguments, tables, options, out.split(counts), lse.split(counts))
        stored = paged_gqa(padded[0][is_new], None, None, cache, **tables | flat | {"slots": None}, **options)
        assert torch.equal(stored, out)


def as_an_operator(device):
    (q, k, v, cache), tables = draw_step(device, [5, 6], 1, 2, 1, 32)
    before = [own.nan_to_num_().clone() for own in cache[:2]]
    paged_gqa(q, k, v, cache, **tables | {"slots": tables["slots"] * 0 - 1})
    assert all(map(torch.equal, before, cache))

    expected = paged_gqa(q, k, v, cache, **tables)
    compiled = torch.compile(paged_gqa, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, KVCache(*before), **tables), expected) and all(map(torch.equal, before, cache))
    compiled(q, k, v, cache, **tables, out=(out := torch.empty_like(expected)))
    assert torch.equal(out, expected)
    for given in (None, out):
        settings = *[None] * 5, 1, None, 0, 0.0, 1e-6, False
        torch.library.opcheck(paged_gqa_op, (q, given, k, v, None, *cache, *tables.values(), *settings))
    assert paged_gqa(q[:0], k[:0], v[:0], cache, **{name: own[:0] for name, own in tables.items()}).shape == (
        0,
        1,
        2,
        32,
    )


def negative_lengths(device):
    """They count as 0. The row before the table of angles holds NaN, and so does every row that was never written."""
    for q_len in (1, 3):
        arguments, tables = draw_step(device, [0, 70, 0], q_len, 2, 1, 128)
        before = torch.full((8, 128), torch.nan, device=device)
        options = {"cos_sin": torch.cat([before, rope_table(device, 80, 128)])[8:]}
        lengths = torch.tensor([-1, 70, -8], dtype=torch.int32, device=device)
        outputs = paged_gqa(*arguments, **tables | {"lengths": lengths}, **options, return_lse=True)
        for request in range(3):
            check_request(request, arguments, tables, options, *outputs)
