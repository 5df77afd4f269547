"""The `publish` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.archive import publication
from kernelproof.archive.disputes import disputes_of
from kernelproof.archive.evidence import read_evidence
from kernelproof.archive.handbacks import is_handback, store_handback
from kernelproof.archive.layout import entry_label, is_archive
from kernelproof.cli.options import ArchiveOption, JsonFlag, archive_at
from kernelproof.cli.output import finish, print_json, print_lines
from kernelproof.cli.progress import working
from kernelproof.errors import InputError
from kernelproof.records.files import read_json
from kernelproof.records.stored import read_stored
from kernelproof.records.survey import Survey
from kernelproof.rules.result import cautious_share

Outcome = tuple[dict[str, Any], list[str]]  # as JSON, and as text


def _open_disputes(archive: Path, board: str) -> list[str]:
    entries = read_evidence(archive, board=board)
    return [f"DISPUTED: {e.label}: {own.detail}" for e in entries for own in disputes_of(e) if own.is_open]


def _require_archive(archive: Path) -> None:
    """A first result starts an archive, but a rerun needs the one that has its code."""
    if not is_archive(archive):
        raise InputError(f"{archive.absolute()}: is no archive, so it cannot take a rerun; give --archive")


def _store_rerun(run: Path, archive: Path, answer: str | None) -> Outcome:
    _require_archive(archive)
    if answer is None:
        label, found = publication.publish_rerun(run, archive_at(archive))
    else:
        label, found = publication.publish_answer(run, archive_at(archive), answer)
    stored = f"{label}: {'answer' if answer else 'rerun'} stored"
    return asdict(found), [f"{stored}, {found.outcome}: {found.detail}", *_open_disputes(archive, found.board)]


def _store_handback(path: Path, archive: Path, signers: Path | None) -> Outcome:
    _require_archive(archive)
    receipt = store_handback(path, archive_at(archive), signers)
    reruns = [found for _, found in receipt.stored]
    signer = f"by {', '.join(receipt.signers)}" if receipt.signers else f"with the key {receipt.key}"
    lines = [
        f"{path}: signed {signer}",
        *(f"{label}: rerun and signature stored, {found.outcome}: {found.detail}" for label, found in receipt.stored),
        *(f"Not stored: {refusal}" for refusal in receipt.refused),
        *(line for board in dict.fromkeys(found.board for found in reruns) for line in _open_disputes(archive, board)),
    ]
    signed = {"key": receipt.key, "signers": receipt.signers}
    return {**signed, "reruns": list(map(asdict, reruns)), "refused": receipt.refused}, lines


def _store_result(run: Path, archive: Path, team: str | None, baseline_note: str | None) -> Outcome:
    entry, result = publication.publish(run, archive_at(archive), team, baseline_note)
    figure = f"{result.speedup:.3f}x"
    if (share := cautious_share(result)) < 1:
        figure = f"{share * result.speedup:.2f}x, by the cautious score, and {figure} as measured"
    return result.model_dump(mode="json"), [
        f"{entry_label(entry.board, entry.place, result.team)}: published at {figure}",
        *_open_disputes(archive, entry.board),
    ]


def publish(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    rerun: Annotated[bool, typer.Option("--rerun", help="Store it as a rerun of the published code.")] = False,
    archive: ArchiveOption = Path(),
    team: Annotated[str | None, typer.Option(help="Default: the solution's, else the archive's own.")] = None,
    baseline_note: Annotated[str | None, typer.Option(help="Why the baseline is off the official one.")] = None,
    as_json: JsonFlag = False,
    answer: Annotated[str | None, typer.Option(help="With --rerun: why this stored rerun does not stand.")] = None,
    signers: Annotated[
        Path | None, typer.Option(help="Take a verifier's file only from somebody in your allowed_signers file.")
    ] = None,
) -> None:
    """Write a full, passed run, a verifier's signed reruns or a survey into an archive: all of its files or none."""
    if answer is not None and not rerun:
        raise InputError("--answer answers a rerun, so it needs --rerun")
    with working(f"Publishing {run}"):
        if is_handback(given := read_json(run)):
            if answer is not None or team is not None or baseline_note is not None:
                raise InputError(f"{run}: is a verifier's file, which takes no --answer, --team or --baseline-note")
            document, lines = _store_handback(run, archive, signers)
        elif signers:
            raise InputError(f"{run}: is no signed file from `verify --rerun --key`, so --signers does not apply")
        elif {"coverage", "cases"} <= given.keys():
            if rerun or team is not None or baseline_note is not None:
                raise InputError(f"{run}: is a survey, which takes no --rerun, --team or --baseline-note")
            path = publication.publish_survey(read_stored(Survey, run), archive_at(archive))
            document, lines = {"record": str(path)}, [f"The survey is stored in {path}"]
        elif rerun:
            document, lines = _store_rerun(run, archive, answer)
        else:
            document, lines = _store_result(run, archive, team, baseline_note)
    if as_json:
        print_json(document)
    else:
        print_lines(*lines)
    finish(not document.get("refused"))
