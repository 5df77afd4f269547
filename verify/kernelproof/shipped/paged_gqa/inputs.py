"""The inputs of the board of ordinary paged attention."""

import math

import torch

from kernelproof.plugin.problem import Data, Draws
from kernelproof.shipped.muse_attention_decode.reference import E4M3, as_rows, cache_rows, new_positions
from kernelproof.shipped.paged_gqa.cases import LAYERS, length_range

QUERY_DEVIATION = 1.5  # and so the scores'
FP8_SCALES = {"k_scale": 0.05, "v_scale": 0.03}
NEEDLE_SCORE, DECOY_SCORE = 14, 20  # the first outweighs 100,000 other keys


def _plant_needles(data: Data, draws: Draws) -> None:
    """Some queries get a key that takes their weight: the oldest in range, the newest, or one between.

    With a window, a stronger one lies just outside it.
    """
    cache, window, lengths = data["k_cache"], data["config"]["window"], data["seq_lens"].long()[:, None]
    queries = data["q"][:, 0].float().unflatten(1, (cache.shape[2], -1))
    keys = queries / queries.square().sum(3, keepdim=True) / data["config"]["sm_scale"] / data["k_scale"]
    oldest = (lengths - window + 1).clamp_min(0) if window else 0 * lengths
    between = oldest + (draws.uniform(*lengths.shape) * (lengths - oldest)).long()
    places = [(oldest, NEEDLE_SCORE), (lengths - 1, NEEDLE_SCORE), (between, NEEDLE_SCORE), (oldest - 1, DECOY_SCORE)]
    for head, (positions, score) in enumerate(places):
        is_cached = ((positions >= 0) & (positions < lengths))[:, 0]
        planted = (score * keys[:, :, head % keys.shape[2]]).to(cache.dtype).view(torch.uint8)
        rows = cache_rows(data, positions.clamp_min(0))[:, 0]
        as_rows(cache)[rows[is_cached]] = planted[is_cached]


def make_inputs(
    device: torch.device,
    seed: int,
    layer: str,
    requests: int,
    context: int,
    q_len: int = 1,
    q_heads: int = 8,
    kv_heads: int = 1,
    page: int = 1,
    needles: bool = False,
) -> Data:
    draws, (head_dim, window, has_sinks, is_fp8) = Draws(seed, device), LAYERS[layer]
    fewest, most = length_range(requests, context)
    lengths, pages = draws.integers(fewest, most + 1, requests), math.ceil((most + q_len) / page)
    data: Data = {name: torch.tensor(scale if is_fp8 else 1.0, device=device) for name, scale in FP8_SCALES.items()}
    for x in "kv":
        cached = draws.normal(requests * pages, page, kv_heads, head_dim).div_(data[f"{x}_scale"])
        data[f"{x}_cache"] = cached.to(E4M3 if is_fp8 else torch.bfloat16)
        data[x] = draws.normal(requests, q_len, kv_heads, head_dim).bfloat16()
    # Up to about the log of a softmax's sum, so that some heads' sinks take a good part of the weight.
    sinks = (math.log(min(window or context, context) + 1) + 2 - 4 * draws.uniform(q_heads)).bfloat16()
    data |= {
        "q": (QUERY_DEVIATION * draws.normal(requests, q_len, q_heads, head_dim)).bfloat16(),
        "sinks": sinks if has_sinks else None,
        "page_table": draws.permutation(requests * pages).view(requests, pages).int(),
        "seq_lens": lengths.int(),
        "cache_seqlens": (lengths + q_len).int(),
        "cu_seqlens_q": torch.arange(requests + 1, device=device, dtype=torch.int32) * q_len,
        "scheduler_metadata": None,
        "config": {"window": window, "sm_scale": head_dim**-0.5, "q_len": q_len, "num_q_heads": q_heads},
    }
    data["cache_loc"] = cache_rows(data, new_positions(data)).flatten()
    if needles:
        _plant_needles(data, draws)
    return data
