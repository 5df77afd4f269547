"""The `verify` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.archive.audit import Audit, Claim, audit, chosen_claims
from kernelproof.archive.layout import entry_label, find_archive
from kernelproof.archive.outputs import require_folder_for_runs
from kernelproof.cli.options import (
    DEFAULT_OUT,
    ArchiveArgument,
    JsonFlag,
    JudgedOption,
    NoSandboxFlag,
    SignersOption,
    archive_at,
)
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.errors import InputError
from kernelproof.plugin.registry import boards_of_suite, find_board
from kernelproof.report.tables import Table
from kernelproof.rules.reruns import Reproduction


def _print_audit(found: Audit) -> None:
    rows = [[link.label, link.link, link.status, link.detail] for link in found.links]
    print_table(Table(["Board", "Link", "Status", "Detail"], rows), text_columns=4)
    if earned := [f"{claim.label}: {claim.standing.status}" for claim in found.claims if claim.standing.status]:
        print_lines("", f"Status: {'; '.join(earned)}")
    if broken := [f"{link.label}: {link.link}" for link in found.links if link.status == "broken"]:
        print_lines("", f"BROKEN: {'; '.join(broken)}")
    elif found.disputes:
        print_lines("", *(f"DISPUTED: {entry.label}: {own.rerun.path}: {own.detail}" for entry, own in found.disputes))
    elif not found.verified:
        lacking = sum(link.status == "no evidence" for link in found.links)
        print_lines("", f"INCOMPLETE: nothing is broken, but {lacking} of {len(found.links)} links have no evidence")
    else:
        scores = ", ".join(f"{claim.label} {claim.result.speedup:.3f}x" for claim in found.claims)
        print_lines("", f"VERIFIED: {scores} (self-judged)")


def _standing_json(claim: Claim) -> dict[str, Any]:
    where = {"entry": claim.place, "track": claim.track.name, "team": claim.result.team}
    return {"name": claim.board, "status": claim.standing.status, "earned": claim.standing.earned, **where}


def _rerun(root: Path, claims: list[Claim], out: Path, sandbox: bool, quiet: bool) -> list[Reproduction]:
    # Imported here, so that an audit does not wait for the judge.
    from kernelproof.cli.runs import run_and_show
    from kernelproof.judge.host.reruns import rerun_claims

    return rerun_claims(root, claims, sandbox, lambda own, how: run_and_show(own, how, out, quiet)[0], print_note)


def verify(
    archive: ArchiveArgument = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Then run the published code on this machine.")] = False,
    board: Annotated[list[str] | None, typer.Option(help="Rerun only this board.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the reruns' records.")] = DEFAULT_OUT,
    judged: JudgedOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail where a link has no evidence.")] = False,
    as_json: JsonFlag = False,
    signers: SignersOption = None,
    track: Annotated[str | None, typer.Option(help="Rerun only this track's entries, such as h200 or cpu.")] = None,
    team: Annotated[str | None, typer.Option(help="Rerun only this team's entries.")] = None,
    no_sandbox: NoSandboxFlag = False,
    history: Annotated[bool, typer.Option("--history", help="Also read what can no longer change a status.")] = False,
    suite: Annotated[str | None, typer.Option(help="Rerun only this suite's boards, such as challenge.")] = None,
) -> None:
    """Audit an archive's chain of evidence. Without --rerun, none of its code is run."""
    boards = [find_board(name).name for name in board or []] + (boards_of_suite(suite) if suite else [])
    for flag, value in (("--board", board), ("--suite", suite), ("--track", track), ("--team", team)):
        if value and not rerun:
            raise InputError(f"{flag} chooses what to rerun, so it needs --rerun")
    found = audit(archive_at(root := find_archive(archive)), judged, signers, history)
    chosen = chosen_claims(root, found.claims, boards, track, team)
    if rerun:
        require_folder_for_runs(out)
    if not as_json:
        _print_audit(found)
    reruns = _rerun(root, chosen, out, not no_sandbox, as_json) if rerun and found.holds else []
    holds = (found.verified if strict else found.stands) and all(own.outcome != "not reproduced" for own in reruns)
    if as_json:
        print_json(
            {
                "holds": holds,
                "verified": holds and found.verified,
                "links": list(map(asdict, found.links)),
                "boards": list(map(_standing_json, found.claims)),
                "reruns": list(map(asdict, reruns)),
            }
        )
    else:
        for own in reruns:
            print_lines(f"{entry_label(own.board, own.entry)}: {own.outcome}: {own.detail}")
    finish(holds)
