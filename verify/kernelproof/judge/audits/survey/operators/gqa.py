"""`paged_gqa`, with the reference and the FlashAttention 3 of its board."""

from functools import partial
from typing import Any

import torch

import muse_kernels
from kernelproof.judge.audits.survey.operators import gqa_peers
from kernelproof.judge.audits.survey.operators.comparison import Call, Comparison
from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.plugin.checks import failed, form_fault
from kernelproof.plugin.problem import Check, Data, Draws
from kernelproof.shipped.muse_attention_decode.reference import E4M3, as_rows, cache_rows, new_positions
from kernelproof.shipped.paged_gqa import reference
from kernelproof.shipped.paged_gqa.cases import Layer
from kernelproof.shipped.paged_gqa.inputs import FP8_SCALES, QUERY_DEVIATION

PAGE = 16
SHORT_SHARE = 64  # where lengths are uneven, the others have up to this part of the longest's
OF_EACH_REQUEST = ("q", "k", "v", "page_table", "seq_lens")


def cache_of(data: Data) -> muse_kernels.KVCache:
    return muse_kernels.KVCache(data["k_cache"], data["v_cache"], data["k_scale"], data["v_scale"])


def tables_of(data: Data) -> dict[str, Any]:
    return {"page_table": data["page_table"], "lengths": data["seq_lens"], "slots": data["cache_loc"]}


def wipe_new_entries(data: Data) -> None:
    for name in ("k_cache", "v_cache"):
        as_rows(data[name])[data["cache_loc"]] = 0


def _lengths(draws: Draws, load: Load) -> torch.Tensor:
    if not load.is_uneven:
        return torch.full((load.requests,), load.context, device=draws.device)
    lengths = draws.integers(1, load.context // SHORT_SHARE + 2, load.requests)
    lengths[draws.integers(0, load.requests, 1)] = load.context
    return lengths


def _inputs(draws: Draws, load: Load, layer: Layer, q_heads: int, kv_heads: int) -> Data:
    """A request's pages follow one another, so that torch's attention, which has no table, can read the same cache."""
    lengths, device, new = _lengths(draws, load), draws.device, (load.requests, load.drafts)
    pages = (lengths + load.drafts + PAGE - 1) // PAGE
    first_pages, columns = pages.cumsum(0) - pages, torch.arange(int(pages.max()), device=device)
    data: Data = {name: torch.tensor(own if layer.is_fp8 else 1.0, device=device) for name, own in FP8_SCALES.items()}
    for x in "kv":
        cached = draws.normal(int(pages.sum()), PAGE, kv_heads, layer.head_dim).div_(data[f"{x}_scale"])
        data[f"{x}_cache"] = cached.to(E4M3 if layer.is_fp8 else torch.bfloat16)
        data[x] = draws.normal(*new, kv_heads, layer.head_dim).bfloat16()
    data |= {
        "q": (QUERY_DEVIATION * draws.normal(*new, q_heads, layer.head_dim)).bfloat16(),
        "sinks": (4 + draws.normal(q_heads)).bfloat16() if layer.has_sinks else None,
        "page_table": (first_pages[:, None] + columns).where(columns < pages[:, None], 0).int(),
        "seq_lens": lengths.int(),
        "cache_seqlens": (lengths + load.drafts).int(),
        "cu_seqlens_q": torch.arange(load.requests + 1, device=device, dtype=torch.int32) * load.drafts,
        "config": {
            "window": layer.window,
            "sm_scale": layer.head_dim**-0.5,
            "q_len": load.drafts,
            "num_q_heads": q_heads,
        },
    }
    return data | {"cache_loc": cache_rows(data, new_positions(data)).flatten()}


def _ours(data: Data, layer: Layer) -> Call:
    cache = cache_of(data) if layer.is_fp8 else muse_kernels.KVCache(data["k_cache"], data["v_cache"])
    options = {"window": layer.window, "sinks": data["sinks"]}
    return partial(muse_kernels.paged_gqa, data["q"], data["k"], data["v"], cache, **tables_of(data), **options)


def _check(data: Data, output: Any) -> list[Check]:
    """Of the longest request and the last, each alone, since the reference pads all to one length."""
    if fault := form_fault("output", output, data["q"].shape, torch.bfloat16, data["q"].device):
        return fault
    if not output.isfinite().all():
        return [failed("output has NaN or infinite values")]
    checks = []
    for request in {int(data["seq_lens"].argmax()), len(output) - 1}:
        alone = data | {name: data[name][request : request + 1] for name in OF_EACH_REQUEST}
        checks += reference.check(alone, alone, output[request : request + 1])
    return checks


class Gqa:
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        sizes = subject.sizes
        self.device, self.heads = device, (sizes["q_heads"], sizes["kv_heads"])
        self.layer = Layer(sizes["dim"], sizes["window"], sizes["has_sinks"], sizes["is_fp8"])

    def draw(self, load: Load, seed: int) -> Comparison:
        layer = self.layer
        data = _inputs(Draws(seed, self.device), load, layer, *self.heads)
        peers = {"FlashAttention-3": gqa_peers.flash_attention_3}
        if not layer.is_fp8:
            peers["torch-flash"] = gqa_peers.torch_flash
        if not (layer.is_fp8 or layer.has_sinks or load.is_uneven):
            peers["torch-sdpa"] = gqa_peers.torch_sdpa
        return Comparison(
            work=layer.work(data["seq_lens"].tolist(), load.drafts, *self.heads),
            ours=partial(_ours, data, layer),
            peers={name: partial(prepare, data) for name, prepare in peers.items()},
            check=partial(_check, data),
            reset=partial(wipe_new_entries, data),
        )
