"""The requests that give a runner its implementation: a submission, in the sandbox, or a baseline or a peer."""

import os
import pkgutil
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from kernelproof.judge.guards.memory import cloned
from kernelproof.judge.messages import Entrant
from kernelproof.judge.runner.contestant import Contestant
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.sandbox.environment import SGLANG_BUILDS, scratch_variables
from kernelproof.judge.worker import interpreter
from kernelproof.judge.worker.machine import seed_torch
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Problem, Setting, Weights


def use_environment(_: Runner, variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def enter_sandbox(runner: Runner, entrant: Entrant, on_cpu: bool, sglang_builds: Path) -> None:
    """Each runner gets its own copy of the solution, so that the recorded bytes are the ones that run."""
    scratch = Path(tempfile.mkdtemp(dir=entrant.scratch))
    shutil.copytree(entrant.folder, folder := scratch / "solution")
    if entrant.uses_sglang and sglang_builds.is_dir():  # the baseline's, which take minutes to make
        shutil.copytree(sglang_builds, scratch / SGLANG_BUILDS)
    runner.kept["folder"], runner.sources = folder, [folder / name for name in entrant.files]
    runner.is_sandboxed = entrant.confinement.sandbox != "none"
    os.environ.update(scratch_variables(scratch, entrant.cache, runner.is_sandboxed))
    tempfile.tempdir = None  # which then follows TMPDIR
    if runner.is_sandboxed:
        from kernelproof.judge.sandbox.confinement import confine

        assert entrant.confinement.memory_limit_bytes
        os.chdir(scratch)
        confine([scratch, entrant.cache], entrant.imported_packages, not on_cpu, entrant.confinement.memory_limit_bytes)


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
