"""Chooses the entries of an archive that this machine is to run again."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelproof.archive.audit import Claim
from kernelproof.errors import CannotCheck, InputError
from kernelproof.judge.gpus import gpu_names
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.plan import Options
from kernelproof.plugin.board import Board
from kernelproof.records.run import Run
from kernelproof.records.tracks import CPU, track_of
from kernelproof.rules.reruns import Reproduction, compare_with_record


def _runnable_here(claims: list[Claim]) -> list[Claim]:
    """Those of this machine's tracks. If that leaves a GPU or the whole command with nothing to do, the others too."""
    gpu_tracks = set(map(track_of, gpu_names()))
    if gpu_tracks and not any(claim.track in gpu_tracks for claim in claims):
        return claims
    return [claim for claim in claims if claim.track in gpu_tracks or claim.track == CPU] or claims


def _first_builds(boards: Sequence[Board]) -> str | None:
    """What a verifier should know before the wait."""
    if not any(board.uses_sglang for board in boards):
        return None
    return (
        "Each entry takes about a minute on 16 cores. The first time, SGLang also builds its kernels, which"
        " takes about ten minutes more; it keeps them for later runs."
    )


def _rerun(claim: Claim, run: Callable[[], Run]) -> Reproduction:
    try:
        reproduction = compare_with_record(claim.result, claim.run, run())
    except CannotCheck as error:
        detail = str(error).removeprefix(f"{claim.path}: ")
        reproduction = Reproduction(claim.result.problem, "not comparable", claim.result.speedup, None, detail)
    return dataclasses.replace(reproduction, entry=claim.place)


def rerun_claims(
    root: Path,
    claims: list[Claim],
    sandbox: bool,
    board_of: Callable[[Claim], Board],
    run: Callable[[Submission, Options], Run],
    note: Callable[[str], None],
) -> list[Reproduction]:
    planned, runnable = [], _runnable_here(claims)
    for claim in claims:
        if claim not in runnable:
            note(f"{claim.label}: not rerun, because it is for {claim.track.title}")
        elif claim.solution is None:
            raise InputError(f"{claim.path}: missing, so there is nothing to rerun")
        else:
            on_cpu = claim.track == CPU
            options = Options(on_cpu=on_cpu, skips_peer=True, needs_baseline=True, archive=root, sandbox=sandbox)
            planned.append((claim, Submission(claim.solution, board_of(claim)), options))
    if wait := _first_builds([submission.board for _, submission, options in planned if not options.on_cpu]):
        note(wait)
    reproductions = []
    for number, (claim, submission, options) in enumerate(planned, 1):
        note(f"Rerunning {claim.label} ({number} of {len(planned)})")
        reproductions.append(_rerun(claim, functools.partial(run, submission, options)))
    return reproductions
