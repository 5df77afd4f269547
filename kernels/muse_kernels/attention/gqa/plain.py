"""The same in PyTorch, for a machine with no GPU: Triton's interpreter does not run Gluon."""

import torch
import torch.nn.functional as F

from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights, Ragged
from muse_kernels.attention.problem import PagedCache


def _plain_heads(
    x: torch.Tensor, norm: torch.Tensor | None, cos_sin: torch.Tensor | None, positions: torch.Tensor, rule: GqaRule
) -> torch.Tensor:
    x = x.float() if norm is None else F.rms_norm(x.float(), norm.shape, norm.float(), rule.norm_epsilon)
    if cos_sin is None:
        return x
    (cosine, sine), rotated = cos_sin[positions, None].float().chunk(2, dim=2), cos_sin.shape[1]
    shape, axis = ((-1, 2), 3) if rule.rotates_pairs else ((2, -1), 2)
    first, second = x[..., :rotated].unflatten(2, shape).unbind(axis)
    turned = torch.stack([first * cosine - second * sine, second * cosine + first * sine], axis)
    return torch.cat([turned.flatten(2), x[..., rotated:]], dim=2)


def _head_scales(scale: torch.Tensor | None) -> torch.Tensor | int:
    return 1 if scale is None else scale.view(-1, 1)


def _store_plain(x: torch.Tensor, cached: torch.Tensor, scale: torch.Tensor | None, slots: torch.Tensor) -> None:
    largest, page, kept = torch.finfo(cached.dtype).max, cached.shape[1], slots[slots >= 0]
    stored = (x / _head_scales(scale)).clamp(-largest, largest).to(cached.dtype)
    cached.view(torch.uint8)[kept // page, kept % page] = stored.contiguous().view(torch.uint8)[slots >= 0]


def _attend_plain(
    inputs: GqaInputs, cache: PagedCache, weights: GqaWeights, rule: GqaRule
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attends for one request, whose inputs and tables have no axis of requests."""
    sides, length = ((cache.k, cache.key_scale), (cache.v, cache.value_scale)), max(int(cache.lengths), 0)
    new = length + torch.arange(len(inputs.q))
    q = _plain_heads(inputs.q, weights.q_norm, weights.cos_sin, new, rule).unflatten(1, (cache.k.shape[2], -1))
    if inputs.k is not None and inputs.v is not None:
        _store_plain(_plain_heads(inputs.k, weights.k_norm, weights.cos_sin, new, rule), *sides[0], cache.new_rows)
        _store_plain(inputs.v.float(), *sides[1], cache.new_rows)

    end, page = length + len(new), cache.k.shape[1]
    positions = torch.arange(max(length - rule.window + 1, 0) if rule.window else 0, end)
    rows, age = (cache.page_table[positions // page], positions % page), new[:, None, None, None] - positions
    keys, values = (cached[rows].float() * _head_scales(scale) for cached, scale in sides)
    scores = torch.einsum("lhgd,whd->lhgw", q, keys) * rule.scale
    scores = (scores / rule.soft_cap).tanh() * rule.soft_cap if rule.soft_cap else scores
    lse = scores.masked_fill_((age < 0) | (age >= (rule.window or end)), -torch.inf).logsumexp(dim=3)
    lse = lse if weights.sinks is None else lse.logaddexp(weights.sinks.float().view(lse.shape[1:]))
    out = torch.einsum("lhgw,whd->lhgd", (scores - lse[..., None]).exp(), values).flatten(1, 2)
    return out if inputs.gate is None else out * inputs.gate.float().sigmoid(), lse.flatten(1)


def plain_gqa(
    inputs: GqaInputs,
    ragged: Ragged | None,
    cache: PagedCache,
    weights: GqaWeights,
    rule: GqaRule,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    requests = len(cache.lengths)
    starts = ragged.starts.tolist() if ragged else [request * inputs.q.shape[1] for request in range(requests + 1)]
    for request in range(requests):
        tokens = slice(starts[request], starts[request + 1])
        if tokens.stop > tokens.start:
            place = (0, tokens) if ragged else (request, slice(None))
            own_inputs = GqaInputs._make(None if tensor is None else tensor[place] for tensor in inputs)
            tables = cache.page_table[request], cache.lengths[request], cache.new_rows[tokens]
            out[place], lse[place] = _attend_plain(own_inputs, PagedCache(*cache[:4], *tables), weights, rule)
