"""The requests that give a runner its implementation: a submission, in the sandbox, or a baseline or a peer."""

import os
import pkgutil
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from kernelproof.judge.guards.memory import cloned
from kernelproof.judge.messages import Entrant, Site
from kernelproof.judge.runner.contestant import Contestant
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.sandbox.environment import SGLANG_BUILDS, scratch_variables
from kernelproof.judge.worker import interpreter
from kernelproof.judge.worker.machine import seed_torch
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Problem, Setting, Weights


def use_environment(_: Runner, variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def _use_scratch(scratch: Path, cache: Path, is_sandboxed: bool) -> None:
    os.environ.update(scratch_variables(scratch, cache, is_sandboxed))
    tempfile.tempdir = None  # which then follows TMPDIR


def enter_sandbox(runner: Runner, entrant: Entrant, on_cpu: bool, sglang_builds: Path) -> None:
    """Each runner gets its own copy of the solution, so that the recorded bytes are the ones that run."""
    scratch = Path(tempfile.mkdtemp(dir=entrant.scratch))
    shutil.copytree(entrant.folder, folder := scratch / "solution")
    if entrant.uses_sglang and sglang_builds.is_dir():  # the baseline's, which take minutes to make
        shutil.copytree(sglang_builds, scratch / SGLANG_BUILDS)
    runner.kept["folder"], runner.sources = folder, [folder / name for name in entrant.files]
    runner.is_sandboxed = entrant.confinement.sandbox != "none"
    _use_scratch(scratch, entrant.cache, runner.is_sandboxed)
    if runner.is_sandboxed:
        from kernelproof.judge.sandbox.confinement import confine

        assert entrant.confinement.memory_limit_bytes
        os.chdir(scratch)
        confine(
            writable=[scratch, entrant.cache],
            readable=[entrant.board_folder] if entrant.board_folder else [],
            imported_packages=entrant.imported_packages,
            uses_gpu=not on_cpu,
            memory_bytes=entrant.confinement.memory_limit_bytes,
        )


def settle_in(site: Site, on_cpu: bool, runners: Sequence[int] = ()) -> None:
    """Makes this process one that may import a board which is not installed. A worker names its `runners`."""
    scratch, is_sandboxed = Path(tempfile.mkdtemp(dir=site.scratch)), site.confinement.sandbox != "none"
    (cache := site.scratch / "cache").mkdir(exist_ok=True)
    _use_scratch(scratch, cache, is_sandboxed)
    if is_sandboxed:
        from kernelproof.judge.sandbox.confinement import confine

        assert site.confinement.memory_limit_bytes
        os.chdir(scratch)
        confine(
            writable=[scratch, cache],
            readable=[site.folder],
            imported_packages=site.imported_packages,
            uses_gpu=not on_cpu,
            memory_bytes=site.confinement.memory_limit_bytes,
            runners=runners,
        )
    sys.path.insert(0, str(site.folder))  # only now, so that none of its modules can stand in for the sandbox's


def enter_site(runner: Runner, site: Site, on_cpu: bool) -> None:
    runner.is_sandboxed = site.confinement.sandbox != "none"
    settle_in(site, on_cpu)


def use_interpreter(_: Runner) -> None:
    interpreter.enable()


def import_submission(runner: Runner, entrant: Entrant, helpers: Mapping[str, Path]) -> None:
    runner.contestant = Contestant(entrant, runner.kept["folder"], runner.device, runner.reply)
    runner.contestant.load(helpers)
    runner.call = runner.contestant.call


def take_weights(runner: Runner, weights: Weights) -> None:
    runner.kept["weights"] = cloned(weights)


def prepare(runner: Runner) -> None:
    assert runner.contestant
    runner.contestant.prepare(runner.kept.pop("weights"))


def answer(runner: Runner, data: Data) -> Any:
    assert runner.contestant
    return runner.hand_over(runner.contestant.answer(data))


def require_no_traces(runner: Runner) -> None:
    assert runner.contestant
    runner.contestant.require_no_traces()


def build_problem(runner: Runner, problem: str, setting: Setting) -> None:
    seed_torch(setting.seed)
    runner.kept["problem"] = pkgutil.resolve_name(problem)(setting)


def build_rival(runner: Runner, role: Literal["baseline", "peer"]) -> None:
    runner.serve_rival(getattr(runner.kept["problem"], role)().call)


def warm_up_rival(runner: Runner, case: Case, seed: int) -> bool:
    """On inputs that its own problem draws, which so learns the case. Says whether the rival takes that case."""
    problem: Problem = runner.kept["problem"]
    return runner.call(problem.draw(case, seed).data) is not None
