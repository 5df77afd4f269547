"""The record of a serving audit: a real server with and without the kernels."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from kernelproof.records.base import Baseline, Conditions, Document, Machine, Positive, Record, Sha256, Timestamp

Count = Annotated[int, Field(gt=0, lt=2**63)]
Times = Annotated[list[Count], Field(min_length=1)]
Rows = Annotated[list[Annotated[list[float], Field(min_length=2)]], Field(min_length=1)]


class DecodeSamples(Record):
    """Pairs of whole generations from cached prompts. The long one of a pair takes `steps` more steps."""

    batch: Count
    context: Count
    steps: Count
    short_ns: Times
    long_ns: Times

    @model_validator(mode="after")
    def _pairs_give_a_time(self) -> Self:
        if len(self.short_ns) != len(self.long_ns) or any(map(int.__ge__, self.short_ns, self.long_ns)):
            raise ValueError(f"batch {self.batch} at {self.context} tokens needs a longer time for each short one")
        return self

    @property
    def step_ns(self) -> list[float]:
        return [(long - short) / self.steps for short, long in zip(self.short_ns, self.long_ns, strict=True)]


class PrefillSamples(Record):
    tokens: Count
    runs_ns: Times


class ServerSamples(Record):
    parts: dict[str, str]  # what the plug-in's log says of each: "ours", or why it is the server's
    loaded_bytes: Count  # of the GPU's memory, when the server sizes its cache
    final_bytes: Count  # after the last load, with the cache and the graphs
    decodes: Annotated[list[DecodeSamples], Field(min_length=1)]
    prefills: Annotated[list[PrefillSamples], Field(min_length=1)]
    conditions: Conditions | None
    left_out: list[str] = []  # the collectives that its log says it came to and left out, as one rank of several

    @property
    def loads(self) -> list[tuple[int, ...]]:
        return [(own.batch, own.context) for own in self.decodes] + [(own.tokens,) for own in self.prefills]


class Answers(Record):
    parts: dict[str, str]
    logprobs: Annotated[dict[str, Rows], Field(min_length=1)]  # by group: a row a position, a column a watched token

    @property
    def shape(self) -> dict[str, tuple[int, set[int]]]:
        return {group: (len(rows), set(map(len, rows))) for group, rows in self.logprobs.items()}


class ServingSamples(Record):
    stock: ServerSamples
    ours: ServerSamples
    stock_answers: Answers
    other_stock_answers: Answers  # of a second configuration, which sets the bound
    our_answers: Answers
    broken_answers: Answers  # of a kernel that is wrong on purpose

    @model_validator(mode="after")
    def _all_sides_did_the_same(self) -> Self:
        if self.stock.loads != self.ours.loads:
            raise ValueError("the two servers were not timed at the same loads")
        shape, others = self.stock_answers.shape, (self.other_stock_answers, self.our_answers, self.broken_answers)
        if any(len(widths) > 1 for _, widths in shape.values()) or any(own.shape != shape for own in others):
            raise ValueError("the servers' log-probabilities are not of the same positions and tokens")
        return self


class ServingSummary(Record):
    passed: bool
    speedup: Positive  # of a decode step: the geometric mean over the loads
    prefill_ratio: Positive  # our time over the stock server's, where it is highest
    memory_ratio: Positive  # the same, of the memory


class ServedModel(Record):
    name: str  # of a built-in architecture, or of a checkpoint's folder
    model_type: str  # as `config.json` has it
    checkpoint_config_digest: Sha256 | None = None  # None where the weights are random

    @property
    def is_muse_spark(self) -> bool:
        return self.model_type == "muse_spark"


MUSE_SPARK = ServedModel(name="muse-spark", model_type="muse_spark")
MUSE_SPARK_RANK_0 = ServedModel(name="muse-spark-rank0", model_type="muse_spark")


class Serving(Document):
    engine: Baseline
    model: ServedModel = MUSE_SPARK
    ast_digest: Sha256  # of the decoder layer, bundled from the library that served
    library_digest: Sha256
    finished_at: Timestamp
    seed: int
    setup: dict[str, Any]
    machine: Machine
    summary: ServingSummary
    samples: ServingSamples

    @property
    def subject(self) -> str:
        """The server and the model. A later audit of the same supersedes this one."""
        server = f"{self.engine.name} {self.engine.version}"
        if self.model == MUSE_SPARK:
            return server
        if self.model == MUSE_SPARK_RANK_0:
            return f"{server} as rank 0 of 8 without collectives"
        return f"{server} on {'the checkpoint ' if self.model.checkpoint_config_digest else ''}{self.model.name}"
