"""Whether the kernels make a server quicker, no bigger and no less right, from a serving audit's samples."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelproof.records.base import Baseline
from kernelproof.records.serving import MUSE_SPARK_RANK_0, ServedModel, Serving, ServingSamples, ServingSummary
from kernelproof.records.tracks import H200
from kernelproof.rules.validity import track_fault

SERVED_BOARD = "muse_decode_layer"  # whose folder keeps the records


class Loads(NamedTuple):
    """Every batch is timed at every length of prompt. Both are in rising order."""

    batches: tuple[int, ...]
    contexts: tuple[int, ...]


# Stored summaries are recomputed by audits, so these are part of the record format.
MUSE_SPARK_LOADS, OTHER_LOADS = Loads((1, 16, 32), (1024, 16384)), Loads((1, 16, 32, 128), (512, 2048))
LEAST_REPETITIONS = 3
OURS = "ours"
MOST_PREFILL_RATIO = MOST_MEMORY_RATIO = 1.03
DISTANCE_FACTOR = 2  # times the distance between two stock configurations
# What rank 0 of eight comes to at the standard loads, besides its all-reduces, if it shares its products out.
GATHER_SLICES, GATHER_TOKENS, SCATTER_TOKENS = (
    "all-gather of slices",
    "all-gather of tokens",
    "reduce-scatter of tokens",
)
RANK_0_COLLECTIVES = {GATHER_SLICES, GATHER_TOKENS, SCATTER_TOKENS}


class Pair(NamedTuple):
    name: str
    stock: float
    ours: float


class Distances(NamedTuple):
    """From the stock server's log-probabilities."""

    group: str
    other_stock: float
    ours: float
    broken: float

    @property
    def bound(self) -> float:
        return DISTANCE_FACTOR * self.other_stock


def standard_loads(model: ServedModel) -> Loads:
    return MUSE_SPARK_LOADS if model.is_muse_spark else OTHER_LOADS


def required_parts(engine: Baseline, model: ServedModel) -> tuple[str, ...]:
    """Those that the plug-in must serve. Another model's matrices may well have no shape at which we are quicker."""
    if model.is_muse_spark:
        return "linear", "experts", "attention", "layer"
    return ("marlin", "gqa") if engine.name == "SGLang" else ("experts", "attention")


def step_times(samples: ServingSamples) -> list[Pair]:
    return [
        Pair(f"batch {a.batch}, {a.context} tokens", statistics.median(a.step_ns), statistics.median(b.step_ns))
        for a, b in zip(samples.stock.decodes, samples.ours.decodes, strict=True)
    ]


def prefill_times(samples: ServingSamples) -> list[Pair]:
    return [
        Pair(f"{a.tokens} tokens", statistics.median(a.runs_ns), statistics.median(b.runs_ns))
        for a, b in zip(samples.stock.prefills, samples.ours.prefills, strict=True)
    ]


def memory(samples: ServingSamples) -> list[Pair]:
    stock, ours = samples.stock, samples.ours
    return [
        Pair("after loading", stock.loaded_bytes, ours.loaded_bytes),
        Pair("at the end", stock.final_bytes, ours.final_bytes),
    ]


def logprob_distance(a: Sequence[Sequence[float]], b: Sequence[Sequence[float]]) -> float:
    """The median over positions, because a near tie in the router sends a few far off in any two configurations."""
    rows = np.array([a, b])
    rows -= np.logaddexp.reduce(rows, axis=2, keepdims=True)  # among the watched tokens
    return float(np.median(np.sqrt(np.square(rows[0] - rows[1]).mean(axis=1))))


def distances(samples: ServingSamples) -> list[Distances]:
    stock, others = samples.stock_answers, (samples.other_stock_answers, samples.our_answers, samples.broken_answers)
    return [
        Distances(group, *(logprob_distance(own, other.logprobs[group]) for other in others))
        for group, own in stock.logprobs.items()
    ]


def shortfalls(samples: ServingSamples, required: Sequence[str]) -> Iterator[str]:
    """Why the audit has not passed."""
    for parts in (samples.ours.parts, samples.our_answers.parts):
        yield from (f"{part} is {parts.get(part, 'not in the log')}" for part in required if parts.get(part) != OURS)
    if samples.stock.parts or samples.stock_answers.parts or samples.other_stock_answers.parts:
        yield "a stock server had the plug-in"
    if samples.stock.left_out != samples.ours.left_out:
        yield "the two servers did not leave out the same collectives"
    for stock, ours in zip(samples.stock.decodes, samples.ours.decodes, strict=True):
        if max(ours.step_ns) >= min(stock.step_ns):
            yield f"a step at batch {ours.batch} with {ours.context} tokens is not always quicker"
    for name, pairs, most in (
        ("prefill of", prefill_times(samples), MOST_PREFILL_RATIO),
        ("memory", memory(samples), MOST_MEMORY_RATIO),
    ):
        yield from (f"{name} {p.name} is {p.ours / p.stock:.3f} times stock" for p in pairs if p.ours > most * p.stock)
    for own in distances(samples):
        if own.ours > own.bound:
            yield f"log-probabilities of {own.group} are {own.ours:.3g} from stock, above {own.bound:.3g}"
        if own.broken <= own.bound:
            yield f"the check of {own.group} lets a broken kernel pass"


def summarise_serving(samples: ServingSamples, required: Sequence[str]) -> ServingSummary:
    return ServingSummary(
        passed=not any(shortfalls(samples, required)),
        speedup=statistics.geometric_mean(pair.stock / pair.ours for pair in step_times(samples)),
        prefill_ratio=max(pair.ours / pair.stock for pair in prefill_times(samples)),
        memory_ratio=max(pair.ours / pair.stock for pair in memory(samples)),
    )


def describe_serving(record: Serving) -> str:
    summary = record.summary
    shortfall = next(shortfalls(record.samples, required_parts(record.engine, record.model)), None)
    return (
        f"{f'failed ({shortfall})' if shortfall else 'passed'}: a decode step is {summary.speedup:.3f}x"
        f" {record.subject}, with up to {summary.prefill_ratio:.3f} times its prefill time"
        f" and {summary.memory_ratio:.3f} times its memory"
    )


def reasons_not_to_store_serving(record: Serving) -> Iterator[str]:
    """A failed audit is none. Nor is throttling: prefill draws the GPU's full power in any server."""
    if fault := track_fault(record.machine, H200):
        yield fault
    batches, contexts = standard_loads(record.model)
    loads = [(batch, context) for context in contexts for batch in batches] + [(context,) for context in contexts]
    for server in (record.samples.stock, record.samples.ours):
        samples = [own.long_ns for own in server.decodes] + [own.runs_ns for own in server.prefills]
        if server.loads != loads or min(map(len, samples)) < LEAST_REPETITIONS:
            yield f"it does not have {LEAST_REPETITIONS} samples of every standard load"
        if set(server.left_out) != (RANK_0_COLLECTIVES if record.model == MUSE_SPARK_RANK_0 else set()):
            yield f"a server of {record.model.name} left out {', '.join(server.left_out) or 'no collective'}"
        if server.conditions and server.conditions.other_processes:
            yield f"other processes were on the GPU ({server.conditions.other_processes})"


def serving_faults(record: Serving) -> Iterator[str]:
    summary = summarise_serving(record.samples, required_parts(record.engine, record.model))
    if not all(math.isclose(value, getattr(record.summary, field)) for field, value in summary):
        yield "its summary does not follow from its samples"
    yield from reasons_not_to_store_serving(record)
