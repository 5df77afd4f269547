"""The `verify` command."""

import functools
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.archive.audit import Audit, Claim, audit, chosen_claims
from kernelproof.archive.layout import find_archive
from kernelproof.archive.links import Link
from kernelproof.archive.losses import with_losses_since
from kernelproof.archive.outputs import require_folder_for_runs
from kernelproof.archive.signatures import sign
from kernelproof.cli.options import (
    DEFAULT_OUT,
    ArchiveArgument,
    JsonFlag,
    JudgedOption,
    NoSandboxFlag,
    SignersOption,
    archive_at,
    archive_name,
)
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.cli.progress import working
from kernelproof.errors import InputError, Refusal
from kernelproof.records.run import Run
from kernelproof.report.findings import FATAL, findings_of, verdict_of
from kernelproof.report.terminal import archive_line, chain_lines, entry_table
from kernelproof.report.view import CAUTIOUS_NOTE, has_teams, views_of
from kernelproof.rules.reruns import Reproduction


def _print_audit(root: Path, found: Audit, chosen: list[Claim], verbose: bool) -> None:
    """What decides the verdict is shown, whichever entries were chosen."""
    labels = {"archive", *(claim.label for claim in chosen)}
    all_views = views_of(found.claims)
    views = [view for view in all_views if view.label in labels]
    findings = [own for own in findings_of(found) if own.kind in FATAL or labels.intersection(own.labels)]
    print_lines(archive_line(archive_name(root), found))
    if views:
        print_lines("")
        print_table(table := entry_table(views, has_teams(all_views)), text_columns=len(table.header))
    if any(view.is_cautious for view in views):
        print_lines(CAUTIOUS_NOTE)
    if verbose:
        print_lines("", *chain_lines([link for link in found.links if link.label in labels or not link.board]))
    elif kept := [link.detail for link in found.links if (link.link, link.status) == ("since", "holds")]:
        print_lines("", f"Since: {kept[0]}.")
    if findings:
        print_lines("", *map(str, findings))
    print_lines("", ": ".join(verdict_of(found)))


def _link_json(link: Link) -> dict[str, Any]:
    return {field: value for field, value in asdict(link).items() if field not in ("parts", "team")}


def _standing_json(claim: Claim) -> dict[str, Any]:
    where = {"entry": claim.place, "track": claim.track.name, "team": claim.result.team}
    return {"name": claim.board, "status": claim.standing.status, "earned": claim.standing.earned, **where}


def _rerun(
    root: Path, claims: list[Claim], out: Path, sandbox: bool, quiet: bool
) -> tuple[list[Reproduction], list[Path]]:
    """What the reruns show, and their records."""
    # Imported here, so that an audit does not wait for the judge.
    from kernelproof.cli.runs import run_and_show
    from kernelproof.formats.loaders.table import board_to_rerun
    from kernelproof.judge.host.reruns import rerun_claims
    from kernelproof.judge.host.submission import Submission
    from kernelproof.judge.plan import Options

    records = []

    def run_and_keep(submission: Submission, options: Options) -> Run:
        run, path = run_and_show(submission, options, out, quiet)
        records.append(path)
        return run

    board_of = functools.partial(board_to_rerun, sandbox=sandbox)
    return rerun_claims(root, claims, sandbox, board_of, run_and_keep, print_note), records


def _require_signable(root: Path, found: Audit, key: Path) -> None:
    """Asked before the reruns, whose minutes would otherwise be lost."""
    if not found.evidence:
        raise InputError(f"{root}: has no runs of its own, so it could not store a signed rerun")
    sign(b"", key)


def _hand_back(root: Path, found: Audit, records: list[Path], key: Path, out: Path) -> Path | None:
    from kernelproof.archive.handbacks import signed_rerun, write_handback

    signed = []
    for record in records:
        try:
            signed.append(signed_rerun(record, root, found.evidence, key))
        except Refusal as refusal:
            print_note(f"Not signed: {refusal}")
    return write_handback(signed, key, out) if signed else None


def verify(
    archive: ArchiveArgument = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Then run the published code on this machine.")] = False,
    board: Annotated[list[str] | None, typer.Option(help="Show and rerun only this board. Repeat it for more.")] = None,
    suite: Annotated[str | None, typer.Option(help="Likewise for a suite's boards, such as challenge.")] = None,
    track: Annotated[str | None, typer.Option(help="Likewise for a track's entries, such as h200 or cpu.")] = None,
    team: Annotated[str | None, typer.Option(help="Likewise for a team's entries.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the chain of evidence and the history.")] = False,
    history: Annotated[bool, typer.Option("--history", help="Audit the history too, without showing it.")] = False,
    signers: SignersOption = None,
    judged: JudgedOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail where a link has no evidence.")] = False,
    since: Annotated[
        str | None, typer.Option(metavar="REF", help="Fail if evidence was removed or changed after this git commit.")
    ] = None,
    key: Annotated[
        Path | None, typer.Option(help="Sign the reruns with this SSH key, into one file for the archive's owner.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the reruns' records.")] = DEFAULT_OUT,
    no_sandbox: NoSandboxFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Audit an archive's evidence, and with --rerun run its code again."""
    if key and not rerun:
        raise InputError("--key signs reruns, so it needs --rerun")
    # A commit is one of the repository in which the command is given, so the installed archive cannot stand in.
    root = find_archive(archive or (Path() if since is not None else None))
    with working(f"Auditing {root}"):
        found = audit(archive_at(root), judged, signers, history or verbose or since is not None)
        if since is not None:
            found = with_losses_since(found, root, since)
    chosen = chosen_claims(root, found.claims, board or [], suite, track, team)
    if rerun:
        require_folder_for_runs(out)
    if key:
        _require_signable(root, found, key)
    if not as_json:
        _print_audit(root, found, chosen, verbose)
    reruns, records = _rerun(root, chosen, out, not no_sandbox, as_json) if rerun and found.holds else ([], [])
    if not as_json:
        labels = {(claim.result.problem, claim.place): claim.label for claim in chosen}
        for own in reruns:
            print_lines(f"{labels[own.board, own.entry] if own.entry else own.board}: {own.outcome}: {own.detail}")
    handback = _hand_back(root, found, records, key, out) if key else None
    holds = (found.verified if strict else found.stands) and all(own.outcome != "not reproduced" for own in reruns)
    if as_json:
        print_json(
            {
                "archive": str(root),
                "holds": holds,
                "verified": holds and found.verified,
                "links": list(map(_link_json, found.links)),
                "boards": list(map(_standing_json, found.claims if rerun else chosen)),
                "reruns": list(map(asdict, reruns)),
                **({"handback": handback and str(handback)} if key else {}),
            }
        )
    elif handback:
        print_lines(f"Send {handback} to the archive's owner, who stores it with `kernelproof publish`.")
    elif key:
        print_lines("There is no rerun that the archive could store, so nothing was signed.")
    finish(holds)
