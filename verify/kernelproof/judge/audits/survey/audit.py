"""Runs a survey, saves its record, and stores it in an archive if it may be."""

import contextlib
import importlib.metadata
import importlib.util
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.outputs import require_folder_for_runs, write_file
from kernelproof.archive.pages import Archive
from kernelproof.archive.publication import publish_survey
from kernelproof.errors import InputError, Refusal
from kernelproof.judge.audits.integration import Kept
from kernelproof.judge.audits.survey.crew import Crew, Progress, working
from kernelproof.judge.audits.survey.messages import Task
from kernelproof.judge.audits.survey.plan import one_of_each_kind, planned, with_words
from kernelproof.judge.audits.survey.subjects import PEER_DISTRIBUTIONS, PEERS, Subject, has_words
from kernelproof.judge.gpus import gpu_memory_bytes
from kernelproof.judge.host.conditions import monitoring
from kernelproof.judge.host.judgement import now
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.files import to_json
from kernelproof.records.stored import read_stored
from kernelproof.records.survey import Coverage, Survey
from kernelproof.rules.survey import survey_faults
from kernelproof.solution.library import library_digest

WORKER_BYTES = 8 << 30  # of the GPU's memory
MOST_WORKERS = 16
PATIENCE_S = 900  # SGLang compiles Marlin for minutes


@dataclass(frozen=True)
class Request:
    seed: int
    subjects: Sequence[Subject]
    coverage: Coverage
    without: tuple[str, ...] = ()
    patience_s: float = PATIENCE_S


def request_for(seed: int, cases: Sequence[str], is_quick: bool, without: Sequence[str], patience_s: float) -> Request:
    for pattern in without:
        if not any(has_words(pattern, [peer]) for peer in PEERS):
            raise InputError(f'--without "{pattern}" names no peer; the peers are {", ".join(PEERS)}')
    subjects = with_words(planned(seed), cases) if cases else planned(seed)
    subjects = one_of_each_kind(subjects) if is_quick else subjects
    return Request(seed, subjects, "selected" if cases or is_quick else "full", tuple(without), patience_s)


def _peer_libraries() -> dict[str, str]:
    versions = {}
    for name in PEER_DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def run_survey(request: Request, device: str, workers: int, logs: Path, progress: Progress) -> Survey:
    """An interrupt gives what there is so far, unless no worker has started yet."""
    crew, coverage = Crew(request.patience_s, progress), request.coverage
    with monitoring() as monitor, working(crew, workers, device, logs):
        digest = library_digest()
        try:
            crew.compile([Task(subject, request.seed, request.without) for subject in request.subjects])
            monitor.start(crew.machine.gpu_uuid if crew.machine else None, own_processes=workers)
            crew.time()
        except KeyboardInterrupt:
            coverage = "partial"
        conditions = monitor.conditions
    if crew.machine is None:
        raise KeyboardInterrupt
    return Survey(
        format_version=FORMAT_VERSION,
        finished_at=now(),
        seed=request.seed,
        library_digest=digest,
        machine=crew.machine,
        libraries=_peer_libraries(),
        conditions=conditions,
        coverage=coverage,
        planned=sum(len(subject.loads) for subject in request.subjects),
        without=list(request.without),
        cases=crew.cases,
        untimed=crew.untimed,
    )


def _worker_count(request: Request) -> int:
    if not (memory := gpu_memory_bytes()):
        raise InputError("a survey needs a Hopper GPU, and this machine has no NVIDIA GPU; --list needs none")
    if not importlib.util.find_spec("triton"):
        raise InputError("a survey needs torch and Triton; install kernelproof's `kernels` extra")
    return max(1, min(len(os.sched_getaffinity(0)), min(memory) // WORKER_BYTES, len(request.subjects), MOST_WORKERS))


def keep(survey: Survey, path: Path, archive: Archive) -> Kept:
    """It is saved first, so that a broken archive loses no measurement."""
    write_file(path, to_json(survey.model_dump(mode="json")))
    if reason := next(survey_faults(survey), None):
        return Kept(path, reason)
    try:
        return Kept(publish_survey(read_stored(Survey, path), archive), None)
    except (InputError, Refusal, OSError) as error:
        return Kept(path, str(error))


def survey_library(request: Request, archive: Archive, out: Path, progress: Progress) -> tuple[Survey, Kept]:
    require_folder_for_runs(out)
    workers = _worker_count(request)
    out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="survey-", dir=out))
    survey = run_survey(request, "cuda", workers, folder, progress)
    return survey, keep(survey, folder / "survey.json", archive)
