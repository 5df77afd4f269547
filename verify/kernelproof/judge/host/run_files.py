"""Saves a run with what its worker printed, and puts its verdict into words."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from kernelproof.archive.outputs import new_file, write_file
from kernelproof.errors import InputError
from kernelproof.judge.host.judgement import Judgement
from kernelproof.judge.host.submission import Submission
from kernelproof.records.files import to_json
from kernelproof.records.run import Run
from kernelproof.rules.disturbances import disturbances, inconclusive
from kernelproof.solution.sources import RUNS, is_source


def save_run(judgement: Judgement, out: Path) -> Path:
    """`out` is a folder or a .json file."""
    run, was_there = judgement.run, out.is_file()
    stem = f"{run.problem}-{run.finished_at.replace('-', '').replace(':', '')}"
    write_file(path := out if out.suffix == ".json" else new_file(out, stem), to_json(run.model_dump(mode="json")))
    if judgement.output:
        write_file(path.with_suffix(".log"), judgement.output.encode())
    elif out.suffix == ".json" and was_there:  # an earlier run's log would seem to be this one's
        path.with_suffix(".log").unlink(missing_ok=True)
    return path


def require_room(out: Path, submissions: Sequence[Submission]) -> None:
    if out.suffix == ".json" and len(submissions) > 1:
        raise InputError(f"{out}: one file cannot hold {len(submissions)} runs; give --out a folder")
    for folder in (own.path.resolve() for own in submissions if own.solution.form == "folder"):
        saved = (out if out.suffix == ".json" else out / "run.json").resolve()
        if saved.is_relative_to(folder) and is_source(PurePosixPath(saved.relative_to(folder))):
            raise InputError(f"{out}: a run there would become a part of the solution; save it in {RUNS}/ or elsewhere")


def verdict_line(run: Run) -> str:
    summary = run.summary
    if run.failure:
        return f"{run.verdict}: {run.failure}"
    if summary.speedup and summary.speedup_ci:
        low, high = summary.speedup_ci
        saved = "" if summary.time_saved is None else f", {summary.time_saved:.1%} of the time saved"
        saved = f", {1 / summary.speedup - 1:.0%} slower than the baseline" if summary.speedup < 1 else saved
        score = f"score {summary.score_us:.1f} us{saved}"
        figures = f"{summary.speedup:.3f}x (95% interval {low:.3f} to {high:.3f})"
        if inconclusive(run):
            return f"PASSED, but its time is inconclusive: {figures}"
        return f"PASSED{', but disturbed' if any(disturbances(run)) else ''}: {figures}, {score}"
    count = len(run.checked)
    others = ", which leaves the other cases unchecked" if run.mode in ("quick", "partial") else ""
    return f"PASSED: {count} cases; a {run.mode} run with no score{others}"
