"""Chooses a survey's cases from the catalogue: four fifths by a fixed rule, and the rest from the seed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from kernelproof.errors import InputError
from kernelproof.judge.audits.survey.catalogue import INT4_SCHEMES, MODELS, OpenModel
from kernelproof.judge.audits.survey.subjects import Load, Subject, has_words
from kernelproof.plugin.board import log_uniform

RANKS = (1, 4, 8)
MOST_TOKENS = 8192
LISTED_TO_DRAWN, MOST_DRAWN_LOADS = 4, 4
# Many processes prepare their weights on one GPU at once, and packing takes several times a weight's size.
MOST_EXPERT_WEIGHTS, MOST_MATRIX_WEIGHTS = 2_200_000_000, 350_000_000
INNER_STEP = 64  # servers split the experts' inner width only into multiples of this

# Subjects take these ladders in turn, so that a few loads of each cover the range.
EXPERT_LOADS = (
    (Load(1), Load(16), Load(128, is_uneven=True), Load(512), Load(4096, is_uneven=True)),
    (Load(1), Load(64), Load(256), Load(1024, is_uneven=True), Load(MOST_TOKENS)),
)
LINEAR_LOADS = (tuple(map(Load, (1, 16, 128, 1024))), tuple(map(Load, (4, 32, 256, MOST_TOKENS))))
DECODE_LOADS = (Load(1, context=32_768), Load(32, context=4096), Load(256, context=1024), Load(64, True, 100_000))
GQA_LOADS = ((*DECODE_LOADS, Load(256, False, 4096, drafts=8)), (*DECODE_LOADS, Load(256, True, 65_536, drafts=8)))
MUSE_LOADS = (Load(1, context=32_768), Load(32, True, 32_768), Load(8, False, 8192, 8), Load(128, True, 32_768, 8))


def _experts(model: OpenModel, ranks: int, splits_width: bool) -> Subject | None:
    """One rank's share: a slice of every expert, or some whole ones."""
    if not (experts := model.experts):
        return None
    splits_width = ranks == 1 or (splits_width and experts.inner % (ranks * INNER_STEP) == 0)
    local, inner = (experts.total, experts.inner // ranks) if splits_width else (experts.total // ranks, experts.inner)
    if 3 * local * model.hidden * inner > MOST_EXPERT_WEIGHTS:
        return None
    form = f"{'mxfp4' if experts.is_gpt_oss else 'nvfp4'} {local}x{model.hidden}x{inner}"
    sizes = experts._asdict() | {"hidden": model.hidden, "inner": inner, "local": local}
    return Subject("Nvfp4Experts", f"{model.name} {'tp' if splits_width else 'ep'}{ranks} {form}", sizes, ())


def _int4_experts(model: OpenModel, ranks: int, splits_width: bool) -> Subject | None:
    """Servers do not split a group between ranks."""
    scheme, share = INT4_SCHEMES.get(model.name), _experts(model, ranks, splits_width)
    if not (scheme and share) or share.sizes["inner"] % scheme.group:
        return None
    title = share.title.replace("nvfp4", f"group={scheme.group}" + " zero-points" * scheme.has_zero_points)
    return Subject("Int4Experts", title, share.sizes | scheme._asdict(), ())


EXPERTS = {"Nvfp4Experts": _experts, "Int4Experts": _int4_experts}


def _has_other_ranks(subject: Subject) -> bool:
    """Some of its routes go to experts that it does not hold."""
    return subject.sizes.get("local") != subject.sizes.get("total")


def _heads(model: OpenModel, ranks: int) -> dict[str, int] | None:
    """One rank's. With fewer KV heads than ranks, each has a copy of one."""
    if not (heads := model.heads) or heads.query % ranks:
        return None
    return {"q_heads": heads.query // ranks, "kv_heads": max(1, heads.kv // ranks), "dim": heads.dim}


def _matrices(model: OpenModel, ranks: int) -> list[Subject]:
    shapes = {"head": (model.vocabulary // ranks, model.hidden)}
    if heads := _heads(model, ranks):
        shapes["qkv"] = (heads["q_heads"] + 2 * heads["kv_heads"]) * heads["dim"], model.hidden
        shapes["out"] = model.hidden, heads["q_heads"] * heads["dim"]
    if model.mlp:
        shapes |= {"gate_up": (2 * model.mlp // ranks, model.hidden), "down": (model.hidden, model.mlp // ranks)}
    return [
        Subject("Linear", f"{model.name} tp{ranks} {name} {n}x{k}", {"n": n, "k": k}, ())
        for name, (n, k) in shapes.items()
        if n * k <= MOST_MATRIX_WEIGHTS
    ]


def _gqa(model: OpenModel, ranks: int, is_fp8: bool, is_sliding: bool) -> Subject | None:
    if not (model.heads and (heads := _heads(model, ranks))):
        return None
    window = model.heads.window * is_sliding
    form = f"{'fp8' if is_fp8 else 'bf16'} heads={heads['q_heads']}/{heads['kv_heads']} dim={heads['dim']}"
    sizes = heads | {"window": window, "has_sinks": model.heads.has_sinks, "is_fp8": is_fp8}
    return Subject("paged_gqa", f"{model.name} tp{ranks} {form}" + f" window={window}" * bool(window), sizes, ())


def _muse(operator: str, layer: str) -> Subject:
    return Subject(operator, f"muse-spark tp8 {layer}", {"layer": layer}, ())


def _dense_sizes(model: OpenModel, ranks: int) -> dict[str, Any] | None:
    return {"n": model.mlp // ranks, "k": model.hidden} if model.mlp else None


def _conv_sizes(model: OpenModel, ranks: int) -> dict[str, Any]:
    return {"width": model.hidden // ranks, "outputs": model.hidden}


def _vocabulary_sizes(model: OpenModel, ranks: int) -> dict[str, Any] | None:
    sizes = {"vocabulary": model.vocabulary // ranks, "width": model.hidden}
    return sizes if sizes["vocabulary"] * model.hidden <= 2 * MOST_MATRIX_WEIGHTS else None


def _routed_sizes(model: OpenModel, ranks: int) -> dict[str, Any] | None:
    """These pipelines take no route to another rank. Their peers hold the weights in BF16."""
    if not (experts := model.experts) or experts.inner % (ranks * INNER_STEP):
        return None
    sizes = {"experts": experts.total, "width": model.hidden, "inner": experts.inner // ranks, "top_k": experts.top_k}
    return sizes if experts.total * model.hidden * sizes["inner"] <= MOST_MATRIX_WEIGHTS else None


class PipelineRule(NamedTuple):
    sizes: Callable[[OpenModel, int], dict[str, Any] | None]
    tokens: tuple[int, ...] = (1, 64, 4096)


PIPELINES = {
    "vocab_loss": PipelineRule(_vocabulary_sizes, (MOST_TOKENS, 512)),
    "vocab_loss_grad": PipelineRule(_vocabulary_sizes, (16, 256, 4096)),
    "int4_linear_silu": PipelineRule(_dense_sizes),
    "rmsnorm_fp8_linear": PipelineRule(_dense_sizes),
    "gated_causal_conv": PipelineRule(_conv_sizes, (16, 512, MOST_TOKENS)),
    "paged_sparse_gqa": PipelineRule(_heads, (1, 32, 256)),
    "int4_swiglu_experts": PipelineRule(_routed_sizes),
    "variable_route_experts": PipelineRule(_routed_sizes),
}


def _pipeline(operator: str, model: OpenModel, ranks: int) -> Subject | None:
    if not (sizes := PIPELINES[operator].sizes(model, ranks)):
        return None
    return Subject(operator, f"{model.name} tp{ranks} {'x'.join(map(str, sizes.values()))}", sizes, ())


def _loaded(subjects: Sequence[Subject | None], ladders: Sequence[tuple[Load, ...]]) -> Iterator[Subject]:
    for subject, loads in zip(filter(None, subjects), itertools.cycle(ladders)):
        yield replace(subject, loads=loads)


def _listed_pipelines() -> Iterator[Subject]:
    """Each case is a subject of its own, so that its `torch.compile` runs beside the others."""
    for operator, rule in PIPELINES.items():
        subjects = [own for model in MODELS for ranks in model.ranks if (own := _pipeline(operator, model, ranks))]
        spaced = subjects[:: len(subjects) // len(rule.tokens)]
        for subject, tokens in zip(spaced, rule.tokens, strict=False):
            yield replace(subject, loads=(Load(tokens),))
            if operator == "vocab_loss":
                sizes = subject.sizes | {"is_forward_only": True}
                yield Subject(operator, f"{subject.title} forward", sizes, (Load(tokens),))


def _listed() -> Iterator[Subject]:
    shares = [_experts(model, ranks, bool(turn)) for model in MODELS for turn, ranks in enumerate(model.ranks)]
    # Experts take longest to compile, so of the shares that differ only in their number of experts one is kept.
    unlike = {(own.sizes["hidden"], own.sizes["inner"], _has_other_ranks(own)): own for own in shares if own}
    yield from _loaded(list(unlike.values()), EXPERT_LOADS)
    shares = [_int4_experts(model, ranks, bool(turn)) for model in MODELS for turn, ranks in enumerate(model.ranks)]
    yield from _loaded(shares, EXPERT_LOADS)
    yield from _loaded([_muse("DecoderLayer", "sliding")], [MUSE_LOADS])
    layers = [
        _gqa(model, model.ranks[n % 2], is_fp8=n % 4 == 3, is_sliding=n % 5 == 0) for n, model in enumerate(MODELS)
    ]
    yield from _loaded(layers, GQA_LOADS)
    yield from _loaded([_muse("PagedAttention", layer) for layer in ("sliding", "full")], [MUSE_LOADS])
    yield from _listed_pipelines()
    choices = [_matrices(model, ranks) for model in MODELS for ranks in model.ranks]
    yield from _loaded([own[n % len(own)] for n, own in enumerate(choices)], LINEAR_LOADS)


def _draw_subject(operator: str, random: Random) -> Subject | None:
    model, ranks = random.choice(MODELS), random.choice(RANKS)
    if operator in EXPERTS:
        return EXPERTS[operator](model, ranks, random.random() < 0.5)
    if operator == "Linear":
        return random.choice(_matrices(model, ranks))
    if operator == "paged_gqa":
        return _gqa(model, ranks, random.random() < 0.25, random.random() < 0.5)
    if operator in PIPELINES:
        return _pipeline(operator, model, ranks)
    return _muse(operator, random.choice(["sliding", "full"]))


def _draw_load(operator: str, random: Random) -> Load:
    if operator in PIPELINES:
        return Load(log_uniform(random, 2, max(PIPELINES[operator].tokens)))
    if operator == "Linear":
        return Load(log_uniform(random, 2, MOST_TOKENS))
    is_uneven = random.random() < 0.5
    if operator in EXPERTS:
        return Load(log_uniform(random, 2, MOST_TOKENS), is_uneven)
    if operator != "paged_gqa":
        drafts = random.choice([1, 8])
        return Load(drafts * log_uniform(random, 2, 32), is_uneven, log_uniform(random, 1000, 32_000), drafts)
    requests, drafts = log_uniform(random, 2, 200), random.choice([1, 1, 2, 4, 8])
    context = log_uniform(random, 8000, 120_000) if is_uneven else log_uniform(random, 500, 250_000 // requests)
    return Load(requests * drafts, is_uneven, context, drafts)


def _drawn(operator: str, count: int, random: Random) -> Iterator[Subject]:
    titles = set()
    while count > 0:
        if (subject := _draw_subject(operator, random)) and subject.title not in titles:
            loads = tuple(dict.fromkeys(_draw_load(operator, random) for _ in range(min(count, MOST_DRAWN_LOADS))))
            titles.add(subject.title)
            count -= len(loads)
            yield replace(subject, loads=loads, is_drawn=True)


def planned(seed: int) -> list[Subject]:
    """The operators that take longest to compile come first."""
    random, subjects = Random(seed), []
    for operator, group in itertools.groupby(_listed(), key=lambda subject: subject.operator):
        listed = list(group)
        count = round(sum(len(subject.loads) for subject in listed) / LISTED_TO_DRAWN)
        subjects += [*listed, *_drawn(operator, count, random)]
    return subjects


def with_words(subjects: Sequence[Subject], patterns: Sequence[str]) -> list[Subject]:
    labels = [subject.label_of(load) for subject in subjects for load in subject.loads]
    for pattern in patterns:
        if not pattern.split() or not any(has_words(label, [pattern]) for label in labels):
            raise InputError(f'no case has the words "{pattern}"; `kernelproof survey --list` shows them all')
    chosen = (
        replace(own, loads=tuple(load for load in own.loads if has_words(own.label_of(load), patterns)))
        for own in subjects
    )
    return [subject for subject in chosen if subject.loads]


def one_of_each_kind(subjects: Sequence[Subject]) -> list[Subject]:
    """A light case of each operator, and of each form of it that a peer has other code for."""
    kinds: dict[tuple[Any, ...], Subject] = {}
    for own in sorted(subjects, key=lambda own: (own.is_drawn, own.loads[0].tokens > 512)):
        kind = own.operator, _has_other_ranks(own), *map(own.sizes.get, ("is_gpt_oss", "is_fp8", "has_sinks"))
        kinds.setdefault(kind, replace(own, loads=own.loads[1:2] or own.loads))
    return list(kinds.values())
