"""The `profile` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.outputs import require_writable_file, write_file
from kernelproof.cli.options import BoardOption, CaseOption, JsonFlag, NoSandboxFlag, SeedOption
from kernelproof.cli.output import finish, print_json, print_lines, print_table
from kernelproof.cli.progress import working
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.judge.audits.profile import host as profiling
from kernelproof.judge.host.submission import read_submission
from kernelproof.report.timeline import steps_of, timeline_picture, timeline_table


def profile(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    case: CaseOption = None,
    svg: Annotated[Path | None, typer.Option(help="Also draw the timelines in this .svg file.")] = None,
    seed: SeedOption = None,
    as_json: JsonFlag = False,
    board: BoardOption = None,
    no_sandbox: NoSandboxFlag = False,
) -> None:
    """Show when each kernel of a replay starts and ends."""
    submission = read_submission(file, board)
    if svg:
        require_writable_file(svg, ".svg")
    with working(f"Profiling {file}"):
        found = profiling.profile(submission, tuple(case or ()), seed, not no_sandbox)
    if svg and found.traces and not found.failure:
        write_file(svg, timeline_picture(found.traces, found.gpu or "unknown GPU"))
    if as_json:
        cases = [{"name": trace.name, "kernels": list(map(asdict, steps_of(trace.kernels)))} for trace in found.traces]
        failure = found.failure.model_dump() if found.failure else None
        print_json(
            {"problem": submission.board.name, "gpu": found.gpu, "seed": found.seed, "cases": cases, "failure": failure}
        )
    else:
        for trace in found.traces:
            print_table(timeline_table(trace))
            print_lines("")
        if found.failure:
            print_lines(f"{file}: {found.failure.verdict}: {found.failure}")
    stop_if_interrupted(found.failure)
    finish(not found.failure)
