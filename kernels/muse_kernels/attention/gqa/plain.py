"""The same in PyTorch, for a machine with no GPU: Triton's interpreter does not run Gluon."""

import torch
import torch.nn.functional as F

from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.problem import PagedCache


def _plain_heads(
    x: torch.Tensor, norm: torch.Tensor | None, cos_sin: torch.Tensor | None, positions: torch.Tensor, rule: GqaRule
) -> torch.Tensor:
    x = x.float() if norm is None else F.rms_norm(x.float(), norm.shape, norm.float(), rule.norm_epsilon)
    if cos_sin is None:
        return x
    (cosine, sine), rotated = cos_sin[positions, None].float().chunk(2, dim=3), cos_sin.shape[1]
    shape, axis = ((-1, 2), 4) if rule.rotates_pairs else ((2, -1), 3)
    first, second = x[..., :rotated].unflatten(3, shape).unbind(axis)
    turned = torch.stack([first * cosine - second * sine, second * cosine + first * sine], axis)
    return torch.cat([turned.flatten(3), x[..., rotated:]], dim=3)


def _store_plain(x: torch.Tensor, cached: torch.Tensor, scale: torch.Tensor | None, rows: torch.Tensor) -> None:
    largest = torch.finfo(cached.dtype).max
    stored = (x if scale is None else x / scale).clamp(-largest, largest).to(cached.dtype).flatten(0, 1)
    cached.view(torch.uint8).flatten(0, 1)[rows[rows >= 0]] = stored.view(torch.uint8)[rows >= 0]


def plain_gqa(
    inputs: GqaInputs, cache: PagedCache, weights: GqaWeights, rule: GqaRule
) -> tuple[torch.Tensor, torch.Tensor]:
    sides = (cache.k, cache.key_scale), (cache.v, cache.value_scale)
    new = cache.lengths.clamp_min(0)[:, None] + torch.arange(inputs.q.shape[1])
    q = _plain_heads(inputs.q, weights.q_norm, weights.cos_sin, new, rule).unflatten(2, (cache.k.shape[2], -1))
    if inputs.k is not None and inputs.v is not None:
        _store_plain(_plain_heads(inputs.k, weights.k_norm, weights.cos_sin, new, rule), *sides[0], cache.new_rows)
        _store_plain(inputs.v.float(), *sides[1], cache.new_rows)

    age = new[:, :, None] - torch.arange(int(new.max()) + 1)
    is_seen = (age >= 0) & (age < (rule.window or age.shape[2]))
    is_read, page, position = is_seen.any(dim=1), cache.k.shape[1], torch.arange(age.shape[2])
    rows = (cache.page_table[:, position // page] * page + position % page) * is_read
    keys, values = (
        own.flatten(0, 1)[rows].float().where(is_read[..., None, None], 0) * (1 if scale is None else scale)
        for own, scale in sides
    )
    scores = torch.einsum("blhgd,bwhd->blhgw", q, keys) * rule.scale
    scores = (scores / rule.soft_cap).tanh() * rule.soft_cap if rule.soft_cap else scores
    lse = scores.masked_fill_(~is_seen[:, :, None, None], -torch.inf).logsumexp(dim=4)
    lse = lse if weights.sinks is None else lse.logaddexp(weights.sinks.float().view(lse.shape[2:]))
    out = torch.einsum("blhgw,bwhd->blhgd", (scores - lse[..., None]).exp(), values).flatten(2, 3)
    out = out if inputs.gate is None else out * inputs.gate.float().sigmoid()
    return out.bfloat16().contiguous(), lse.flatten(2)
