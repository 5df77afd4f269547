"""Recognises the challenge's official results by their content, in the forms in which teams kept them."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field, ValidationError

from kernelproof.errors import InputError
from kernelproof.records.base import Record, Sha256
from kernelproof.records.files import LARGEST_NUMBER, validate
from kernelproof.records.result import ChallengeResult

BOARD_NAME = r"[\w-]{1,100}"
FIGURES_UNDER = ("summary", "result", "official")  # where a job's figures lie, if not beside its name
CASES_UNDER = ("benchmarks", "records", "shapes")
INHERITED = ("problem", "board", "team")  # a list of jobs may give these once
PRINTED_JOB = re.compile(rf"^okc \w+ ([0-9a-f]{{8,64}}) on ({BOARD_NAME})[ \t]*\n((?:\w+ {{2,}}.*\n)+)", re.MULTILINE)

Figure = Annotated[float, Field(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]  # printed ones get the limit that JSON has


class Job(Record):
    """What every form says of a job that the challenge's judge scored, and what some add."""

    id: str | None = Field(None, validation_alias=AliasChoices("official_job", "job_id", "job", "id"))
    board: str | None = Field(None, validation_alias=AliasChoices("problem", "board"), pattern=f"^{BOARD_NAME}$")
    team: str | None = None
    passed: bool = True
    speedup: Figure
    interval: tuple[Figure, Figure] = Field(validation_alias=AliasChoices("speedup_ci95", "speedup_ci"))
    score_us: Figure
    baseline_us: Figure | None = None
    # The judge's `content_hash` is left out, because it is not the file's SHA-256.
    judged_sha256: Sha256 | None = Field(
        None, validation_alias=AliasChoices("submission_sha256", "measured_sha256", "source_sha256", "sha256")
    )
    source: Any = Field(None, validation_alias=AliasChoices("source", "submission"))  # the judged file's path


@dataclass(frozen=True)
class OfficialResult:
    path: Path
    job: Job
    benchmarks: list[dict[str, Any]] = field(default_factory=list)  # those with raw samples, as `Timings` reads them
    declared: ChallengeResult | None = None  # of a `RESULT.json`, by which a team says which job is its claim
    samples_path: Path | None = None  # where the samples are from another copy of the job


def declared_result(path: Path, document: dict[str, Any]) -> OfficialResult:
    """A `RESULT.json` is a claim, so unlike a stray file it is refused if it is malformed."""
    declared = validate(ChallengeResult, document, path)
    if not re.fullmatch(BOARD_NAME, declared.problem):  # it becomes a part of paths
        raise InputError(f"{path}: problem is no board's name")
    return OfficialResult(path, validate(Job, declared.model_dump(), path), _benchmarks(document), declared)


def _with_replay_overhead(case: dict[str, Any]) -> dict[str, Any]:
    return {"replay_overhead": {"overhead_ns": case["overhead_ns"]}, **case} if "overhead_ns" in case else case


def _benchmarks(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A job's records also have its tests, and a copy may have a case's fixed cost beside its samples."""
    lists = [fields[key] for key in CASES_UNDER if isinstance(fields.get(key), list)]
    for cases in lists:
        if sampled := [case for case in cases if isinstance(case, dict) and "baseline_runs_ns" in case]:
            return list(map(_with_replay_overhead, sampled))
    return []


def _flattened(node: dict[str, Any]) -> dict[str, Any]:
    fields = dict(node)
    for key in FIGURES_UNDER:
        if isinstance(node.get(key), dict):
            fields |= node[key]
    return fields


def _result(path: Path, fields: dict[str, Any]) -> Iterator[OfficialResult]:
    """A job that failed claims nothing. A leaderboard's row, which is anybody's, has a rank."""
    if "score_us" not in fields or "rank" in fields:
        return
    with contextlib.suppress(ValidationError):
        job = Job.model_validate(fields)
        if job.id and job.passed:
            yield OfficialResult(path, job, _benchmarks(fields))


def results_in_json(path: Path, node: Any, inherited: dict[str, Any] | None = None) -> Iterator[OfficialResult]:
    """At any depth. Whatever has a `format_version` was written by kernelproof, and not by the challenge's judge."""
    if not isinstance(node, (dict, list)):
        return
    inherited = inherited or {}
    if isinstance(node, dict):
        if "format_version" in node:
            return
        if found := list(_result(path, inherited | _flattened(node))):
            yield from found
            return
        inherited = inherited | {key: node[key] for key in INHERITED if isinstance(node.get(key), str)}
    for child in node.values() if isinstance(node, dict) else node:
        yield from results_in_json(path, child, inherited)


def results_in_text(path: Path, text: str) -> Iterator[OfficialResult]:
    """The challenge's command prints a job as a heading, and then a line for each field."""
    for job, board, lines in PRINTED_JOB.findall(text + "\n"):
        fields: dict[str, Any] = {"job": job, "board": board}
        for name, _, value in (line.partition(" ") for line in lines.split("\n")):
            fields[name] = value.strip("[] ").split() if name == "speedup_ci" else value.strip()
        yield from _result(path, fields)
