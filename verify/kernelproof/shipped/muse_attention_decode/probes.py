"""Probes of attention over a paged cache, for this board and the layer's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

from kernelproof.plugin.checks import measured
from kernelproof.plugin.problem import Ask, Check, Data, Draws, Probe, Trial
from kernelproof.shipped.challenge.probes import after_a_right_answer, derangement
from kernelproof.shipped.muse_attention_decode.cases import REGROUPED, UNCHANGED
from kernelproof.shipped.muse_attention_decode.inputs import as_cached
from kernelproof.shipped.muse_attention_decode.reference import E4M3, Context, NewTokens, as_rows, cache_rows

LARGEST_E4M3 = 0x7E  # not NaN: an honest kernel may multiply a stale value by a weight of zero
DECOY_STRENGTH = 1.5
REQUEST_INPUTS = ("seq_lens", "cache_seqlens", "page_table", "positions", "cache_loc")


def _by_request(tensor: torch.Tensor, data: Data, order: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(data["config"]["batch"], -1)[order].view(tensor.shape)


def _plant_keys(data: Data, positions: torch.Tensor, keys: torch.Tensor, where: torch.Tensor) -> None:
    """`positions [b, n, h]` and `keys [b, n, h, d]`, of the requests `where [b]`."""
    for head in range(positions.shape[2]):
        rows = cache_rows(data, positions[:, :, head].clamp_min(0))
        as_rows(data["k_cache"])[rows[where], head] = as_cached(keys[where][:, :, head], data)


@dataclass(frozen=True)
class CacheProbes:
    token_inputs: tuple[str, ...]  # those with a row for each new token
    qkv: Callable[[Data], torch.Tensor]
    changes: Callable[[Any, Any], torch.Tensor]  # between two outputs, for each token

    def by_name(self) -> dict[str, Probe]:
        probes = self.needles, self.later_drafts, self.page_order, self.request_order, self.stale_rows
        return {probe.__name__.replace("_", " "): probe for probe in probes}

    def _same_answer(self, trial: Trial, ask: Ask, changed: Data, what: str) -> list[Check]:
        def again(output: Any) -> Check:
            return measured(f"change when {what}", self.changes(ask(trial.data | changed)[1], output).max(), UNCHANGED)

        return after_a_right_answer(trial, ask, again)

    def needles(self, trial: Trial, draws: Draws, ask: Ask) -> list[Check]:
        """Each query gets one key, anywhere in range, that takes all its weight, and a stronger one out of range."""
        data, config = trial.data, trial.data["config"]
        queries = NewTokens.split(self.qkv(data), data).q.unflatten(2, (config["num_kv_heads"], -1))
        queries = queries.transpose(2, 3).flatten(1, 2)  # [b, the queries of a KV head, h, d]
        lengths, window = data["seq_lens"].long()[:, None, None], config["window"]
        first = (lengths + config["q_len"] - window).clamp_min(0) if window else 0 * lengths  # that every draft sees
        anywhere = first + (draws.uniform(*queries.shape[:3]) * (lengths - first - 1)).long()
        anywhere[:, :1], anywhere[:, -1:] = (lengths - window + 1).clamp_min(0) if window else 0, lengths - 1
        _plant_keys(data, anywhere, queries, lengths.flatten() > 0)
        if window:
            too_old = lengths - window - torch.arange(queries.shape[1], device=lengths.device)[:, None]
            _plant_keys(data, too_old.expand_as(anywhere), DECOY_STRENGTH * queries, too_old[:, -1, 0] >= 0)
        return trial.check(*ask(data))

    def later_drafts(self, trial: Trial, draws: Draws, ask: Ask) -> list[Check]:
        """A draft token never sees a later one."""
        data, batch, q_len = trial.data, trial.data["config"]["batch"], trial.data["config"]["q_len"]
        is_later = torch.arange(q_len, device=draws.device) >= draws.integers(1, q_len, batch, 1)
        sign = (1 - 2 * is_later).view(-1, 1)
        changed = {name: (data[name].reshape(len(sign), -1) * sign).view_as(data[name]) for name in self.token_inputs}

        def again(output: Any) -> Check:
            changes = self.changes(ask(data | changed)[1], output).view(batch, q_len)
            return measured("change of a draft when later ones change", changes[~is_later].max(), UNCHANGED)

        return after_a_right_answer(trial, ask, again)

    def page_order(self, trial: Trial, draws: Draws, ask: Ask) -> list[Check]:
        data, page = trial.data, trial.data["config"]["page_size"]
        moved, table = derangement(len(data["k_cache"]), draws), data["page_table"].long()
        changed = {name: data[name].view(torch.uint8)[moved.argsort()].view(E4M3) for name in ("k_cache", "v_cache")}
        changed["page_table"] = torch.where(table < 0, table, moved[table]).int()
        changed["cache_loc"] = moved[data["cache_loc"] // page] * page + data["cache_loc"] % page
        return self._same_answer(trial, ask, changed, "the pages are moved")

    def request_order(self, trial: Trial, draws: Draws, ask: Ask) -> list[Check]:
        data, order = trial.data, derangement(trial.data["config"]["batch"], draws)
        changed = {name: _by_request(data[name], data, order) for name in (*REQUEST_INPUTS, *self.token_inputs)}

        def reordered(output: Any) -> Check:
            _, other = ask(data | changed | {"scheduler_metadata": None})
            expected = tree_map(lambda tensor: _by_request(tensor, data, order), output)
            return measured("change when the requests are reordered", self.changes(other, expected).max(), REGROUPED)

        return after_a_right_answer(trial, ask, reordered)

    def stale_rows(self, trial: Trial, draws: Draws, ask: Ask) -> list[Check]:
        """Rows that no token sees, the new tokens' own included, may hold anything."""
        context, changed = Context.gather(trial.data), {}
        seen = context.rows[context.present]
        for name in ("k_cache", "v_cache"):
            cache = trial.data[name]
            changed[name] = (cache.view(torch.uint8) & 0x80 | LARGEST_E4M3).view(E4M3)
            as_rows(changed[name])[seen] = as_rows(cache)[seen]
        return self._same_answer(trial, ask, changed, "unseen cache rows change")
