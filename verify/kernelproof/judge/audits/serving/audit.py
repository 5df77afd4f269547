"""Runs the six servers of a serving audit, each in a process of its own, and writes up the record."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernelproof.errors import InputError, Refusal
from kernelproof.judge.audits.serving.engines import ENGINES
from kernelproof.judge.audits.serving.job import (
    JOB_VARIABLE,
    LEFT_OUT,
    SHALLOW_LAYERS,
    TIMED_STEPS,
    WARM_STEPS,
    Kernels,
    ServerJob,
    Task,
)
from kernelproof.judge.audits.serving.models import MUSE_SPARK_LOCAL_EXPERTS, MUSE_SPARK_RANKS, Model
from kernelproof.judge.host.judgement import now
from kernelproof.judge.host.process import kill_group
from kernelproof.judge.host.supervision import SETUP_LIMIT_S
from kernelproof.judge.messages import fresh_seed
from kernelproof.plugin.registry import find_board
from kernelproof.records.base import FORMAT_VERSION, Baseline
from kernelproof.records.files import read_json
from kernelproof.records.serving import MUSE_SPARK_RANK_0, Serving, ServingSamples
from kernelproof.rules.serving import SERVED_BOARD, Loads, required_parts, summarise_serving
from kernelproof.solution.bundle import bundle
from kernelproof.solution.equivalence import ast_digest
from kernelproof.solution.library import library_digest

PART_LINE = re.compile(r"MUSE_KERNELS_\w+: (\w+) is (ours|\w+'s(?: in only \d+ of \d+ layers)?, because .*)")
CLIENT = (sys.executable, "-P", "-u", "-m", "kernelproof.judge.audits.serving.client")
RESERVED_POSITIONS = 2  # of a model's, which SGLang gives to no request

# By the name of its samples in the record.
SERVERS: dict[str, tuple[Task, Kernels]] = {
    "stock_answers": ("answer", "stock"),
    "other_stock_answers": ("answer", "stock"),
    "our_answers": ("answer", "ours"),
    "broken_answers": ("answer", "broken"),
    "stock": ("time", "stock"),
    "ours": ("time", "ours"),
}


class Request(NamedTuple):
    """What the user asks to have audited."""

    engine: str  # a key of `ENGINES`
    model: Model
    loads: Loads
    options: dict[str, Any]  # of the engine, which take the place of the audit's own

    def check(self) -> None:
        """Refuses at once what would stop a server minutes later."""
        if self.engine == "vllm" and self.model.described().is_muse_spark:
            raise InputError("the vLLM plug-in does not serve Muse Spark; give another --model, or --engine sglang")
        context, positions = self.loads.contexts[-1], self.model.setting("max_position_embeddings")
        if positions and context > (longest := positions - WARM_STEPS - TIMED_STEPS - RESERVED_POSITIONS):
            raise InputError(f"{self.model.name} has {positions} positions, so give a --context of at most {longest}")

    def check_release(self, engine: Baseline) -> None:
        if self.model.described() == MUSE_SPARK_RANK_0 and engine.version.startswith("0."):
            layout = f"{self.model.name} is laid out as by SGLang 1.0.1"
            raise InputError(f"{layout}, and this is {engine.version}; give --model muse-spark")


def _digests() -> tuple[str, str]:
    """Of the layer's bundle and of the whole library. Comments and layout do not count."""
    return ast_digest(bundle(SERVED_BOARD, find_board(SERVED_BOARD).entry_points)), library_digest()


def parts_in(log: str) -> dict[str, str]:
    """A part that was the server's at any time counts as the server's."""
    return dict(sorted(PART_LINE.findall(log), key=lambda found: found[1] != "ours"))


def left_out_in(log: str) -> list[str]:
    return sorted(set(re.findall(f"{LEFT_OUT} (.+)", log)))


def server_job(request: Request, name: str, seed: int, folder: Path) -> ServerJob:
    task, kernels = SERVERS[name]
    engine, model = ENGINES[request.engine], request.model
    if task == "answer" and not model.checkpoint:
        model = model.with_layers(SHALLOW_LAYERS)
    options = engine.options(model, request.loads) | request.options
    if name == "other_stock_answers":
        options |= engine.other_stock_options
    return ServerJob(
        engine=request.engine,
        model=model,
        loads=request.loads,
        task=task,
        kernels=kernels,
        options=options,
        seed=seed,
        folder=folder / name,
    )


def prepare(job: ServerJob) -> dict[str, str]:
    """Writes the job's files, and gives the variables that its server needs."""
    job.folder.mkdir(parents=True)
    (job_file := job.folder / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
    if not job.model.checkpoint:
        (job.folder / "config.json").write_text(json.dumps(job.model.config))
    engine = ENGINES[job.engine]
    switch = "" if job.kernels == "stock" else "all"
    return engine.environment | {JOB_VARIABLE: str(job_file), engine.switch: switch, "HF_HUB_OFFLINE": "1"}


@contextlib.contextmanager
def _started(job: ServerJob) -> Iterator[subprocess.Popen[bytes]]:
    environment = os.environ | prepare(job)
    with job.log.open("wb") as log:
        process = subprocess.Popen(CLIENT, stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        kill_group(process)


def _report(job: ServerJob, process: subprocess.Popen[bytes]) -> dict[str, Any]:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(SETUP_LIMIT_S)
    kill_group(process)
    log = job.log.read_text(errors="replace")
    if not job.report.exists():
        errors = re.findall(r"\b\w+(?:Error|Exception): .*", log)
        cause = f"stopped with {errors[-1][:300]}" if errors else "stopped or hung before it had finished"
        raise Refusal(f"a server {cause}; its log is {job.log}")
    if refusal := (report := read_json(job.report)).get("refusal"):
        raise Refusal(f"{refusal}; its log is {job.log}")
    return report | {"parts": parts_in(log)} | ({"left_out": left_out_in(log)} if job.task == "time" else {})


def _reports(servers: dict[str, ServerJob], progress: Callable[[str], None]) -> dict[str, dict[str, Any]]:
    reports = {}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_started(job)) for name, job in servers.items()}
        for job in servers.values():
            if job.shares_the_gpu:
                job.turn.touch()
        for name, job in servers.items():
            progress(f"waiting for {job.log}")
            job.turn.touch()
            reports[name] = _report(job, processes[name])
    return reports


def audit_serving(
    request: Request, engine: Baseline, folder: Path, seed: int | None, progress: Callable[[str], None]
) -> Serving:
    """`folder` is new, and gets each server's log."""
    seed, (layer_digest, library), model = fresh_seed(seed), _digests(), request.model.described()
    servers = {name: server_job(request, name, seed, folder) for name in SERVERS}
    reports = _reports(servers, progress)
    samples = ServingSamples.model_validate(reports)
    return Serving(
        format_version=FORMAT_VERSION,
        engine=engine,
        model=model,
        ast_digest=layer_digest,
        library_digest=library,
        finished_at=now(),
        seed=seed,
        setup={
            "weights": "checkpoint" if request.model.checkpoint else "random",
            "layers": request.model.setting("num_hidden_layers"),
            "answer_layers": servers["our_answers"].model.setting("num_hidden_layers"),
            **({"local_experts": MUSE_SPARK_LOCAL_EXPERTS} if request.model.is_share_of_muse_spark else {}),
            **({"rank": 0, "ranks": MUSE_SPARK_RANKS, "collectives": "left out"} if model == MUSE_SPARK_RANK_0 else {}),
            "vocabulary": request.model.setting("vocab_size"),
            "options": servers["ours"].options,
            "other_stock_options": ENGINES[request.engine].other_stock_options,
        },
        machine=reports["ours"]["machine"],
        summary=summarise_serving(samples, required_parts(engine, model)),
        samples=samples,
    )
