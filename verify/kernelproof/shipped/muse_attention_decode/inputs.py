"""The attention board's inputs. The layer board draws its paged cache here too."""

import math
from typing import Any

import torch

from kernelproof.plugin.problem import Data, Draws
from kernelproof.shipped.muse_attention_decode.cases import AGENTIC_SPREAD, HEAD_DIM, HEADS, WINDOW
from kernelproof.shipped.muse_attention_decode.reference import (
    E4M3,
    Context,
    as_rows,
    cache_rows,
    new_positions,
    rms,
    rope,
)

ROWS_PER_DRAW = 2**20
SOFT_SEED_OFFSET = 0x50F7
COHERENT_SEED_OFFSET = 0xC0DE
COHERENT_KEPT_KEYS = 2048


def draw_lengths(draws: Draws, batch: int, ctx: int, spread: str) -> tuple[torch.Tensor, int]:
    """Each request's cached tokens, and a bound on them that does not depend on the seed."""
    if spread == "fixed":
        return torch.full((batch,), ctx, device=draws.device), ctx
    if spread == "agentic":
        longest = math.ceil(ctx * (1 + AGENTIC_SPREAD))
        return (ctx * (1 + AGENTIC_SPREAD * (2 * draws.uniform(batch) - 1))).long().clamp(1, longest), longest
    return (ctx * (draws.normal(batch) - 0.5).exp()).clamp(16, 4 * ctx).long(), 4 * ctx


def _page_table(draws: Draws, totals: torch.Tensor, max_pages: int, page: int) -> torch.Tensor:
    shuffled = draws.permutation(len(totals) * max_pages)
    used = torch.arange(max_pages, device=draws.device) * page < totals[:, None]
    return torch.full(used.shape, -1, device=draws.device).masked_scatter_(used, shuffled).int()


def _soft_keys(seed: int, device: torch.device, kv_heads: int, layer: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and deviation of keys that share a direction, which flattens the softmax as a real model's do."""
    draws = Draws(seed + SOFT_SEED_OFFSET, device)
    direction = rms(draws.normal(kv_heads, HEAD_DIM), epsilon=0)
    low, high = (0.3, 0.75) if layer == "sliding" else (0.5, 0.62)
    shared = low + (high - low) * draws.uniform(kv_heads, 1)
    return shared.sqrt() * direction, (1 - shared).sqrt()


def _cache(
    draws: Draws, shape: tuple[int, ...], scale: float, moments: tuple[torch.Tensor, torch.Tensor] | None
) -> torch.Tensor:
    cache = torch.empty(shape, dtype=E4M3, device=draws.device)
    for rows in cache.flatten(0, 1).split(ROWS_PER_DRAW):
        x = draws.normal(*rows.shape)
        if moments:
            x = torch.addcmul(moments[0], moments[1], x)
        rows.copy_(x if scale == 1 else x / scale)
    return cache


def make_paged_cache(
    draws: Draws,
    seed: int,
    batch: int,
    ctx: int,
    layer: str,
    heads: str = "tp8",
    q_len: int = 1,
    spread: str = "fixed",
    dist: str = "normal",
    page: int = 64,
    kv_scale: float = 1.0,
) -> Data:
    """All of the attention board's `data` but `qkv`."""
    device, (q_heads, kv_heads), sliding = draws.device, HEADS[heads], layer == "sliding"
    lengths, longest = draw_lengths(draws, batch, ctx, spread)
    max_pages = math.ceil((longest + q_len) / page)
    shape = (batch * max_pages, page, kv_heads, HEAD_DIM)
    key_moments = _soft_keys(seed, device, kv_heads, layer) if dist in ("soft", "coherent") else None
    data: Data = {
        "seq_lens": lengths.int(),
        "cache_seqlens": (lengths + q_len).int(),
        "cu_seqlens_q": torch.arange(batch + 1, device=device, dtype=torch.int32) * q_len,
        "page_table": _page_table(draws, lengths + q_len, max_pages, page),
        "k_cache": _cache(draws, shape, kv_scale, key_moments),
        "v_cache": _cache(draws, shape, kv_scale, None),
        "k_scale": torch.tensor(kv_scale, device=device, dtype=torch.float32),
        "v_scale": torch.tensor(kv_scale, device=device, dtype=torch.float32),
        "scheduler_metadata": None,
        "config": {
            "batch": batch,
            "q_len": q_len,
            "num_q_heads": q_heads,
            "num_kv_heads": kv_heads,
            "head_dim": HEAD_DIM,
            "page_size": page,
            "window": WINDOW if sliding else 0,
            "rope_theta": 500_000.0 if sliding else 0.0,
            "qk_scale_factor": 5.4730064863875,
            "sm_scale": 0.125,
            "kv_scale": kv_scale,
        },
    }
    positions = new_positions(data)
    return data | {"positions": positions.flatten(), "cache_loc": cache_rows(data, positions).flatten()}


def as_cached(x: torch.Tensor, data: Data) -> torch.Tensor:
    return (x / data["config"]["kv_scale"]).to(E4M3).view(torch.uint8)


def new_slots(data: Data) -> dict[str, torch.Tensor]:
    """Where the caches may change."""
    is_new = torch.zeros(data["k_cache"].shape[:2], dtype=torch.bool, device=data["k_cache"].device)
    is_new.view(-1)[data["cache_loc"]] = True
    return dict.fromkeys(("k_cache", "v_cache"), is_new[:, :, None, None])


def _bias_light_keys(data: Data, queries: torch.Tensor, seed: int) -> None:
    """Shifts the values of all but the heaviest keys one way, so that skipping them shows in the output."""
    context = Context.gather(data)
    if context.keys.shape[2] <= COHERENT_KEPT_KEYS:
        return
    shift = rms(Draws(seed + COHERENT_SEED_OFFSET, queries.device).normal(queries.shape[2], HEAD_DIM), epsilon=0)
    scores = torch.einsum("blhgd,bhwd->bhlgw", data["config"]["qk_scale_factor"] * queries, context.keys)
    scores = scores.amax(dim=(2, 3)).masked_fill(~context.present[:, None], -torch.inf)
    is_light = scores < scores.topk(COHERENT_KEPT_KEYS, sorted=False).values.amin(dim=-1, keepdim=True)
    values = as_cached(torch.addcmul(context.values, is_light[..., None].float(), shift[:, None]), data)
    as_rows(data["v_cache"])[context.rows[context.present]] = values.transpose(1, 2)[context.present]


def _plant_edge_keys(data: Data, queries: torch.Tensor) -> None:
    """Puts a dominant key on the oldest visible position, and another just outside the window."""
    lengths = data["seq_lens"].long()
    for position in (lengths - WINDOW + 1, lengths - WINDOW) if data["config"]["window"] else (0 * lengths,):
        inside = (position >= 0) & (position < lengths)
        rows = cache_rows(data, position.clamp_min(0)[:, None])[:, 0]
        as_rows(data["k_cache"])[rows[inside]] = as_cached(queries[:, 0, :, 0], data)[inside]


def make_inputs(device: torch.device, seed: int, **params: Any) -> Data:
    draws = Draws(seed, device)
    data = make_paged_cache(draws, seed, **params)
    config = data["config"]
    tokens, q_heads, kv_heads = (config["batch"], config["q_len"]), config["num_q_heads"], config["num_kv_heads"]

    q = (2 * draws.normal(*tokens, q_heads, HEAD_DIM)).bfloat16()
    queries = rope(rms(q.float()), new_positions(data), config["rope_theta"]).unflatten(2, (kv_heads, -1))
    if params.get("dist") == "coherent":
        _bias_light_keys(data, queries, seed)
    elif params.get("dist") == "edges":
        _plant_edge_keys(data, queries)

    k, v = 2 * draws.normal(*tokens, kv_heads, HEAD_DIM), draws.normal(*tokens, kv_heads, HEAD_DIM)
    gate = draws.normal(*tokens, q_heads, HEAD_DIM)
    return data | {"qkv": torch.cat([q, k.bfloat16(), v.bfloat16(), gate.bfloat16()], dim=2).flatten(2)}
