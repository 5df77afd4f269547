"""Many submissions, on this machine or a cluster. A batch resumes where it stopped."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from check_equivalence import SourceError
from kernelproof.archive.outputs import require_folder_for_runs, write_file
from kernelproof.errors import InputError
from kernelproof.judge.host.digest import judge_digest
from kernelproof.judge.host.pools import judge_here, judge_on_ray
from kernelproof.judge.host.run_files import require_room, save_run, verdict_line
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.plan import Options, plan
from kernelproof.records.files import content_digest, file_digest, read_json, read_record, to_json
from kernelproof.records.run import Run
from kernelproof.rules.disturbances import disturbances
from kernelproof.solution.sources import is_solution_folder


@dataclass
class Batch:
    files: dict[Path, Path] = field(default_factory=dict)  # a submission's -> its run's
    runs: dict[Path, Run] = field(default_factory=dict)  # likewise
    refused: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.refused and all(run.summary.passed for run in self.runs.values())


def is_batch(path: Path) -> bool:
    return path.is_dir() and not is_solution_folder(path)


def _solutions_in(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        if not is_batch(path):
            yield path
        elif found := sorted([*path.glob("*.py"), *filter(is_solution_folder, path.iterdir())]):
            yield from found
        else:
            raise InputError(f"{path}: has no .py file")


def _run_file(submission: Submission, options: Options, out: Path) -> Path:
    """Named after all that decides the run, so that a changed file or option is judged again."""
    deciding = {name: str(value) for name, value in dataclasses.asdict(options).items()}
    deciding |= {"board": submission.board.name, "solution": submission.solution.sha256}
    deciding |= {"problem": submission.board.origin.digest} if submission.board.origin else {}
    digest = content_digest(deciding | {"judge": judge_digest(submission.board)})
    return out / f"{submission.path.resolve().stem}-{digest[:16]}.json"


def _imports_file(run_file: Path) -> Path:
    return run_file.with_suffix(".imports")


def _finished_run(path: Path) -> Run | None:
    """None for one that was disturbed or cut short, or whose imports have failed or changed since."""
    try:
        run, imports = read_record(Run, path), read_json(_imports_file(path))
    except InputError:
        return None
    failure = run.failure
    is_cut_short = failure and (
        failure.kind in ("interrupted", "baseline") or (failure.kind, failure.stage) == ("error", "import")
    )
    return (
        None
        if is_cut_short or any(disturbances(run)) or imports != {file: file_digest(file) for file in imports}
        else run
    )


def judge_batch(
    paths: list[Path],
    read: Callable[[Path], Submission],
    options: Options,
    out: Path,
    ray_address: str | None,
    note: Callable[[str], None],
) -> Batch:
    require_folder_for_runs(out)
    batch, submissions = Batch(), []
    for file in dict.fromkeys(_solutions_in(paths)):
        try:
            submission = read(file)
            plan(submission.board, options)
        except (InputError, SourceError) as error:
            batch.refused.append(str(error) if str(error).startswith(str(file)) else f"{file}: {error}")
        else:
            submissions.append(submission)
            batch.files[submission.path] = _run_file(submission, options, out)
    if not submissions:
        raise InputError(batch.refused[0])
    require_room(out, submissions)
    batch.runs = {file: run for file, path in batch.files.items() if (run := _finished_run(path))}
    if batch.runs:
        note(f"{len(batch.runs)} of {len(batch.files)} have their runs in {out} already.")

    waiting = [submission for submission in submissions if submission.path not in batch.runs]
    judged = judge_on_ray(waiting, options, ray_address) if ray_address and waiting else judge_here(waiting, options)
    for submission, outcome in judged:  # Ctrl-C comes out of this once the interrupted runs have been saved
        if isinstance(outcome, InputError):
            batch.refused.append(str(outcome))
            continue
        write_file(_imports_file(path := batch.files[submission.path]), to_json(outcome.outside_imports))
        save_run(outcome, path)
        batch.runs[submission.path] = outcome.run
        for line in (*outcome.notices, f"{submission.path}: {verdict_line(outcome.run)}"):
            note(line)
    return batch
