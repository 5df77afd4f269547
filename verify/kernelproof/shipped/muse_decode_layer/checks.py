"""The layer board's bounds: routing first, then the outputs given that routing."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelproof.plugin.checks import compare, failed, form_fault, measured, relative_error, row_errors
from kernelproof.plugin.problem import Check, Data
from kernelproof.shipped.muse_attention_decode.cases import LOOSEST_TOLERANCE
from kernelproof.shipped.muse_attention_decode.reference import check_new_entries, stored_entries
from kernelproof.shipped.muse_decode_layer.cases import routing_bounds
from kernelproof.shipped.muse_decode_layer.reference import AfterAttention, Layer
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS, LOCAL_EXPERTS, TOP_K
from kernelproof.shipped.muse_moe_w4a16.reference import count_local


def _form_faults(data: Data, output: Any) -> list[Check]:
    if not isinstance(output, tuple | list) or len(output) != 3:
        return [failed("the output must be three tensors: the next attention input, the stream and the chosen experts")]
    shape, device = data["stream"].shape, data["stream"].device
    faults = [
        *form_fault("next attention input", output[0], shape, torch.bfloat16, device),
        *form_fault("residual stream", output[1], shape, torch.float32, device),
        *form_fault("chosen experts", output[2], (shape[0], TOP_K), torch.int32, device),
    ]
    if faults:
        return faults
    ids = output[2].sort(dim=1).values
    if ids.min() < 0 or ids.max() >= EXPERTS or (ids.diff(dim=1) == 0).any():
        return [failed(f"the chosen experts must lie in 0-{EXPERTS - 1} and differ within a token")]
    return []


def check_routing(ids: torch.Tensor, biased: torch.Tensor, local_start: torch.Tensor) -> list[Check]:
    ids = ids.long()
    ranked, best = biased.topk(TOP_K + 1)
    best, eighth, ninth = best[:, :TOP_K], ranked[:, TOP_K - 1, None], ranked[:, TOP_K, None]
    best_local = (best - local_start) % EXPERTS
    is_missed = (best_local < LOCAL_EXPERTS) & (best[:, :, None] != ids[:, None, :]).all(dim=2)
    missed_lead = ((ranked[:, :TOP_K] - ninth) * is_missed).max()
    (experts, routes), (due_experts, due_routes) = count_local((ids - local_start) % EXPERTS), count_local(best_local)
    shortfall = float((eighth - biased.gather(1, ids)).max())
    errors = shortfall, float(missed_lead), due_routes - routes, due_experts - experts
    bounds = routing_bounds(len(ids), due_routes, due_experts)
    return [measured(name, error, bound) for (name, bound), error in zip(bounds.items(), errors, strict=True)]


def check(layer: Layer, data: Data, halves: Sequence[AfterAttention], after: Data, output: Any) -> list[Check]:
    """`halves` are the exact attention half, and the one with FP8 queries."""
    if faults := _form_faults(data, output):
        return faults
    (next_input, stream, ids), (exact, with_fp8) = output, halves
    checks = check_routing(ids, layer.biased_scores(exact.h), data["local_start"])

    carried = layer.alpha1 * layer.alpha2 * data["stream"]  # what passes through would hide an error in the rest
    exact_input, exact_stream = layer.expert_half(exact, ids, data["local_start"])
    fp8_input, fp8_stream = layer.expert_half(with_fp8, ids, data["local_start"])
    for name, found, expected, fp8 in (
        ("residual update", stream - carried, exact_stream - carried, fp8_stream - carried),
        ("next attention input", next_input, exact_input, fp8_input),
    ):
        checks += compare(name, found, expected, min(LOOSEST_TOLERANCE, max(0.03, 2.5 * relative_error(fp8, expected))))
    return checks + check_new_entries(stored_entries(data, after), exact.new)


def token_changes(output: Any, other: Any) -> torch.Tensor:
    """How far each token's stream is from the other's. One expert swapped for another is a near-tie, and no change."""
    swapped = (output[2][:, :, None] != other[2][:, None, :]).all(dim=2).sum(dim=1)
    return row_errors(output[1], other[1]) * (swapped != 1)
