"""`PagedAttention` and `DecoderLayer`, which are Muse Spark's, on their boards' problems and beside SGLang."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

import muse_kernels
from kernelproof.judge.audits.survey.operators.comparison import Call, Comparison
from kernelproof.judge.audits.survey.operators.experts import fp4_weight
from kernelproof.judge.audits.survey.operators.gqa import cache_of, tables_of, wipe_new_entries
from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Rival, Setting, Trial, Weights
from kernelproof.shipped.muse_attention_decode import problem as attention_board
from kernelproof.shipped.muse_decode_layer import problem as layer_board

MIXED_REACH = 4  # the boards' mixed lengths go up to this many times their `ctx`
UNPOOLER_SLICES = 8  # as the board and SGLang have it


def _case(load: Load, layer: str, **more: Any) -> Case:
    lengths = {"ctx": load.context // MIXED_REACH, "spread": "mixed"} if load.is_uneven else {"ctx": load.context}
    shape = {"batch": load.requests, "q_len": load.drafts, "layer": layer, "page": 1, "dist": "soft"}
    return Case(str(load), shape | lengths | more)


def _attention(config: dict[str, Any]) -> muse_kernels.PagedAttention:
    return muse_kernels.PagedAttention(
        q_heads=config["num_q_heads"],
        kv_heads=config["num_kv_heads"],
        window=config["window"],
        rope_theta=config["rope_theta"],
        score_scale=config["sm_scale"] * config["qk_scale_factor"],
    )


def _comparison(trial: Trial, ours: Callable[[Data], Call], baseline: Callable[[], Rival]) -> Comparison:
    return Comparison(
        work=trial.work,
        ours=partial(ours, trial.data),
        peers={"SGLang": lambda: partial(baseline().call, trial.data)},
        check=partial(trial.check, trial.data),
        reset=partial(wipe_new_entries, trial.data),
    )


def _attention_call(data: Data) -> Call:
    return partial(_attention(data["config"]), data["qkv"], cache_of(data), **tables_of(data))


class Attention:
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        self.layer, self.problem = subject.sizes["layer"], attention_board.Attention(Setting(device, seed))
        self.baseline = cache(self.problem.baseline)

    def draw(self, load: Load, seed: int) -> Comparison:
        trial = self.problem.draw(_case(load, self.layer, heads="tp8"), seed)
        return _comparison(trial, _attention_call, self.baseline)


def _layer_call(weights: Weights, data: Data) -> Call:
    """A module knows its first expert, and each draw has its own busiest rank."""
    gate_up, down = fp4_weight(weights, "w13"), fp4_weight(weights, "w2")
    experts = muse_kernels.Nvfp4Experts(
        gate_up=gate_up, down=down, post_norm=weights["post_expert_norm"], first_expert=int(data["local_start"])
    )
    named = {name: weights[name] for name in inspect.signature(muse_kernels.DecoderLayer).parameters if name in weights}
    layer = muse_kernels.DecoderLayer(
        attention=_attention(data["config"]), experts=experts, unpooler_slices=UNPOOLER_SLICES, **named
    )
    x, stream = (data[name].unflatten(0, (data["config"]["batch"], -1)) for name in ("attn_input", "stream"))
    call = partial(layer, x, stream, cache_of(data), **tables_of(data))
    return lambda: [output.flatten(0, 1) for output in call()]


class DecoderLayer:
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        # The search for a router gives the board's own loads their usual work, and these are others.
        self.layer, self.problem = (
            subject.sizes["layer"],
            layer_board.DecoderLayer(Setting(device, seed, rehearsal=True)),
        )
        self.baseline = cache(self.problem.baseline)

    def draw(self, load: Load, seed: int) -> Comparison:
        trial = self.problem.draw(_case(load, self.layer), seed)
        return _comparison(trial, partial(_layer_call, self.problem.weights), self.baseline)
