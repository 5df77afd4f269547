"""`judge` on a folder or a cluster: it resumes where it stopped, and ends with a leaderboard."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from check_equivalence import SourceError
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.cli.runs import run_report, save_run, verdict_line
from kernelproof.errors import InputError
from kernelproof.judge.host.batch import judge_here, judge_on_ray
from kernelproof.judge.host.submission import Submission, read_submission
from kernelproof.judge.host.supervise import judge_digest
from kernelproof.judge.plan import Options, plan
from kernelproof.records.files import content_digest, read_record, sha256
from kernelproof.records.run import Run
from kernelproof.report.leaderboard import leaderboard, leaderboard_table
from kernelproof.rules.validity import disturbances


def _files_in(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        if not (found := sorted(path.glob("*.py")) if path.is_dir() else [path]):
            raise InputError(f"{path}: has no .py file")
        yield from found


def _run_file(submission: Submission, options: Options, out: Path) -> Path:
    """Named after all that decides the run, so that a changed file or option is judged again."""
    deciding = {name: str(value) for name, value in dataclasses.asdict(options).items()}
    digest = content_digest(deciding | {"file": sha256(submission.source), "judge": judge_digest(submission.board)})
    return out / f"{submission.path.stem}-{digest[:16]}.json"


def _finished_run(path: Path) -> Run | None:
    """A run that was disturbed, interrupted or failed by the baseline is made again."""
    try:
        run = read_record(Run, path)
    except InputError:
        return None
    is_cut_short = run.failure and run.failure.kind in ("interrupted", "baseline")
    return None if is_cut_short or any(disturbances(run.conditions, run.benchmarks)) else run


def judge_batch(paths: list[Path], options: Options, out: Path, ray_address: str | None, as_json: bool) -> None:
    if out.suffix == ".json":
        raise InputError(f"{out}: give --out a folder")
    files: dict[Path, Path] = {}  # a submission's -> its run's
    submissions, refused = [], []
    for file in dict.fromkeys(_files_in(paths)):
        try:
            submission = read_submission(file)
            plan(submission.board, options)
        except (InputError, SourceError) as error:
            refused.append(str(error) if str(error).startswith(str(file)) else f"{file}: {error}")
        else:
            submissions.append(submission)
            files[file] = _run_file(submission, options, out)
    if not submissions:
        raise InputError(refused[0])
    runs = {file: run for file, path in files.items() if (run := _finished_run(path))}
    waiting = [submission for submission in submissions if submission.path not in runs]
    if runs:
        print_note(f"{len(runs)} of {len(files)} have their runs in {out} already.")

    judged = judge_on_ray(waiting, options, ray_address) if ray_address and waiting else judge_here(waiting, options)
    for submission, outcome in judged:  # Ctrl-C comes out of this once the interrupted runs have been saved
        if isinstance(outcome, InputError):
            refused.append(str(outcome))
            continue
        save_run(outcome, files[submission.path])
        runs[submission.path] = outcome.run
        for line in (*outcome.notices, f"{submission.path}: {verdict_line(outcome.run)}"):
            print_note(line)

    places = leaderboard({str(file): run for file, run in runs.items()})
    passed = not refused and all(run.summary.passed for run in runs.values())
    if as_json:
        reports = [run_report(file, files[file], runs[file]) for file in sorted(runs)]
        print_json(
            {
                "passed": passed,
                "runs": reports,
                "leaderboard": list(map(dataclasses.asdict, places)),
                "not_judged": refused,
            }
        )
    else:
        print_table(leaderboard_table(places), text_columns=6)
        print_lines("", *(f"Not judged: {reason}" for reason in refused), f"The runs are in {out}")
    finish(passed)
