"""Runs the six servers of a serving audit, each in a process of its own, and writes up the record."""

import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from kernelproof.errors import InputError, Refusal
from kernelproof.judge.audits.serving import job as jobs
from kernelproof.judge.audits.serving.job import ServerJob
from kernelproof.judge.gpus import gpu_uuids
from kernelproof.judge.host.judgement import now
from kernelproof.judge.host.process import kill_group
from kernelproof.judge.host.supervision import SETUP_LIMIT_S
from kernelproof.judge.messages import fresh_seed
from kernelproof.plugin.registry import find_board
from kernelproof.records.base import FORMAT_VERSION, Baseline
from kernelproof.records.files import read_json
from kernelproof.records.serving import Serving, ServingSamples
from kernelproof.rules.serving import SERVED_BOARD, summarise_serving
from kernelproof.solution.bundle import bundle
from kernelproof.solution.equivalence import ast_digest
from kernelproof.solution.library import library_digest
from muse_kernels.servers.sglang import SGLANG_VERSIONS, SWITCH

PART_LINE = re.compile(rf"{SWITCH}: (\w+) is (ours|SGLang's(?: in only \d+ of \d+ layers)?, because .*)")

# By the name of its samples in the record: a server's task, its kernels, and how its options differ.
SERVERS: dict[str, tuple[Literal["time", "answer"], Literal["stock", "ours", "broken"], dict[str, Any]]] = {
    "stock_answers": ("answer", "stock", {}),
    "other_stock_answers": ("answer", "stock", jobs.OTHER_STOCK_OPTIONS),
    "our_answers": ("answer", "ours", {}),
    "broken_answers": ("answer", "broken", {}),
    "stock": ("time", "stock", {}),
    "ours": ("time", "ours", {}),
}


def installed_engine() -> Baseline:
    needed = f"a serving audit needs SGLang {' or '.join(SGLANG_VERSIONS)} in this environment"
    try:
        version = importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"{needed}, and there is none") from None
    if re.sub(r"(\.post|\.dev|\+).*", "", version) not in SGLANG_VERSIONS:  # the plug-in checks the code itself
        raise InputError(f"{needed}, not {version}")
    if not gpu_uuids():
        raise InputError("a serving audit needs a Hopper GPU, and this machine has no NVIDIA GPU")
    return Baseline(name="SGLang", version=version)


def _digests() -> tuple[str, str]:
    """Of the layer's bundle and of the whole library. Comments and layout do not count."""
    return ast_digest(bundle(SERVED_BOARD, find_board(SERVED_BOARD).entry_points)), library_digest()


def parts_in(log: str) -> dict[str, str]:
    """A part that was SGLang's at any time counts as SGLang's."""
    return dict(sorted(PART_LINE.findall(log), key=lambda found: found[1] != "ours"))


@contextlib.contextmanager
def _started(job: ServerJob) -> Iterator[subprocess.Popen[bytes]]:
    job.folder.mkdir(parents=True)
    environment = os.environ | {SWITCH: "" if job.kernels == "stock" else "all", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-u", "-m", "kernelproof.judge.audits.serving.client", job.model_dump_json()]
    with job.log.open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        kill_group(process)


def _report(job: ServerJob, process: subprocess.Popen[bytes]) -> dict[str, Any]:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SETUP_LIMIT_S)
    kill_group(process)
    if not job.report.exists():
        raise Refusal(f"a server stopped or hung before it had finished; its log is {job.log}")
    return read_json(job.report) | {"parts": parts_in(job.log.read_text(errors="replace"))}


def _reports(servers: dict[str, ServerJob], progress: Callable[[str], None]) -> dict[str, dict[str, Any]]:
    """Those that answer share the GPU. Those that are timed have it to themselves."""
    reports = {}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_started(job)) for name, job in servers.items()}
        for job in servers.values():
            if job.task == "answer":
                job.turn.touch()
        for name, job in servers.items():
            progress(f"waiting for {job.log}")
            job.turn.touch()
            reports[name] = _report(job, processes[name])
    return reports


def audit_serving(engine: Baseline, folder: Path, seed: int | None, progress: Callable[[str], None]) -> Serving:
    """`folder` is new, and gets each server's log."""
    seed, (layer_digest, library) = fresh_seed(seed), _digests()
    servers = {
        name: ServerJob(task=task, kernels=kernels, options=jobs.ENGINE_OPTIONS | own, seed=seed, folder=folder / name)
        for name, (task, kernels, own) in SERVERS.items()
    }
    reports = _reports(servers, progress)
    samples = ServingSamples.model_validate(reports)
    return Serving(
        format_version=FORMAT_VERSION,
        engine=engine,
        ast_digest=layer_digest,
        library_digest=library,
        finished_at=now(),
        seed=seed,
        setup={
            "weights": "random",
            "layers": jobs.LAYERS,
            "answer_layers": jobs.SHALLOW_LAYERS,
            "local_experts": jobs.LOCAL_EXPERTS,
            "vocabulary": jobs.VOCABULARY,
            "options": jobs.ENGINE_OPTIONS,
            "other_stock_options": jobs.OTHER_STOCK_OPTIONS,
        },
        machine=reports["ours"]["machine"],
        summary=summarise_serving(samples),
        samples=samples,
    )
