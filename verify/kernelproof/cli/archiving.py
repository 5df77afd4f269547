"""Commands on an archive: `verify`, `bundle`, `publish` and `attest`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import check_equivalence
from kernelproof.archive import publish as publishing
from kernelproof.archive.audit import Audit, audit
from kernelproof.archive.layout import Entry, find_archive, signature_of
from kernelproof.boards.registry import BOARDS, chosen_boards, find_board
from kernelproof.cli.judging import RUNS, require_writable, run_and_show
from kernelproof.cli.output import ArchiveOption, JsonFlag, finish, print_json, print_lines, print_table, write_file
from kernelproof.errors import InputError
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.plan import Options
from kernelproof.report.tables import Table
from kernelproof.rules.reruns import Reproduction, compare_with_record

ArchiveArgument = Annotated[Path | None, typer.Argument(help="Default: this folder, else the installed archive.")]
JudgedOption = Annotated[Path | None, typer.Option(help="A folder with the judged files of another team's archive.")]
SignersOption = Annotated[Path | None, typer.Option(help="Check signatures against your allowed_signers file.")]


def _print_audit(found: Audit) -> None:
    rows = [[link.board or "archive", link.link, link.status, link.detail] for link in found.links]
    print_table(Table(["Board", "Link", "Status", "Detail"], rows), text_columns=4)
    if earned := [f"{standing.board}: {standing.status}" for standing in found.standings if standing.status]:
        print_lines("", f"Status: {'; '.join(earned)}")
    if broken := [f"{link.board or 'archive'}: {link.link}" for link in found.links if link.status == "broken"]:
        print_lines("", f"BROKEN: {'; '.join(broken)}")
    elif found.disputes:
        print_lines("", *(f"DISPUTED: {own.board}: {own.rerun.path}: {own.detail}" for own in found.disputes))
    elif not found.verified:
        lacking = sum(link.status == "no evidence" for link in found.links)
        print(
            f"\nINCOMPLETE: nothing is broken, but {lacking} of {len(found.links)} links have no evidence", flush=True
        )
    else:
        scores = ", ".join(f"{claim.result.problem} {claim.result.speedup:.3f}x" for claim in found.claims)
        print_lines("", f"VERIFIED: {scores} (self-judged)")


def _rerun(found: Audit, root: Path, boards: list[str], out: Path, quiet: bool) -> list[Reproduction]:
    planned, options = [], Options(needs_baseline=True, archive=root)
    for claim in found.claims:
        if not boards or claim.result.problem in boards:
            if claim.source is None:
                raise InputError(f"{claim.path}: missing, so there is nothing to rerun")
            planned.append((claim, Submission(claim.path, claim.source, find_board(claim.result.problem))))
    return [
        compare_with_record(claim.result, claim.run, run_and_show(submission, options, out, quiet)[0])
        for claim, submission in planned
    ]


def verify(
    archive: ArchiveArgument = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Then run the published code on this GPU.")] = False,
    board: Annotated[list[str] | None, typer.Option(help="Rerun only this board.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the reruns' records.")] = RUNS,
    judged: JudgedOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail where a link has no evidence.")] = False,
    as_json: JsonFlag = False,
    signers: SignersOption = None,
) -> None:
    """Audit an archive's chain of evidence. Without --rerun, none of its code is run."""
    boards = [find_board(name).name for name in board or []]
    if boards and not rerun:
        raise InputError("--board chooses what to rerun, so it needs --rerun")
    root = find_archive(archive)
    found = audit(root, judged, signers)
    if missing := set(boards) - {claim.result.problem for claim in found.claims}:
        raise InputError(f"{root}: has no result for {', '.join(sorted(missing))}")
    if rerun and out.suffix == ".json":
        raise InputError(f"{out}: give --out a folder")
    if rerun:
        require_writable(out)
    if not as_json:
        _print_audit(found)
    reruns = _rerun(found, root, boards, out, quiet=as_json) if rerun and found.holds else []
    holds = (found.verified if strict else found.stands) and all(
        reproduction.outcome != "not reproduced" for reproduction in reruns
    )
    if as_json:
        print_json(
            {
                "holds": holds,
                "verified": holds and found.verified,
                "links": list(map(asdict, found.links)),
                "boards": [{"name": s.board, "status": s.status, "earned": s.earned} for s in found.standings],
                "reruns": list(map(asdict, reruns)),
            }
        )
    else:
        for reproduction in reruns:
            print_lines(f"{reproduction.board}: {reproduction.outcome}: {reproduction.detail}")
    finish(holds)


def _currency(source: bytes, published: Path) -> str:
    if not published.exists():
        return "unpublished"
    built = check_equivalence.parse(source, "the bundle")
    return (
        "outdated" if check_equivalence.first_difference(built, check_equivalence.parse_file(published)) else "current"
    )


def bundle(
    board: Annotated[str | None, typer.Argument(help="Default: every board.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Only say whether the published file is current.")] = False,
    out: Annotated[Path, typer.Option(help="The folder for <board>.py.")] = Path("build"),
    archive: Annotated[Path | None, typer.Option(help="The archive that --check reads.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build one-file submissions from the kernel library."""
    from kernelproof.solution.bundle import bundle as build  # here, because importing libcst takes longer than an audit

    if board and find_board(board).name not in BOARDS:
        raise InputError(f"the kernel library has no solution for {board}")
    sources = {chosen.name: build(chosen.name, chosen.entry_points) for chosen in chosen_boards(board)}
    if check:
        root = find_archive(archive)
        outcomes = {name: _currency(source, Entry(root, name).submission) for name, source in sources.items()}
    else:
        outcomes = {name: str(out / f"{name}.py") for name in sources}
        for name, source in sources.items():
            write_file(Path(outcomes[name]), source)
    if as_json:
        print_json({"boards": [{"name": name, "status" if check else "file": to} for name, to in outcomes.items()]})
    else:
        print("\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    finish(not check or set(outcomes.values()) == {"current"})


def _require_folder(archive: Path) -> None:
    if not archive.is_dir():
        raise InputError(f"{archive}: no such folder")


def publish(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    rerun: Annotated[bool, typer.Option("--rerun", help="Store it as a rerun of the published code.")] = False,
    archive: ArchiveOption = Path(),
    team: Annotated[str | None, typer.Option(help="The author. Default: the board's own, else kernelproof.")] = None,
    baseline_note: Annotated[str | None, typer.Option(help="Why the baseline is off the official one.")] = None,
    as_json: JsonFlag = False,
    answer: Annotated[str | None, typer.Option(help="With --rerun: why this stored rerun does not stand.")] = None,
) -> None:
    """Write a full, passed H200 run into an archive: all of its files or none."""
    if answer is not None and not rerun:
        raise InputError("--answer answers a rerun, so it needs --rerun")
    _require_folder(archive)
    if rerun:
        reproduction = publishing.publish_rerun(run, archive, answer)
        document = asdict(reproduction)
        stored = "answer" if answer else "rerun"
        line = f"{reproduction.board}: {stored} stored, {reproduction.outcome}: {reproduction.detail}"
    else:
        result = publishing.publish(run, archive, team, baseline_note)
        document, line = result.model_dump(mode="json"), f"{result.problem}: published at {result.speedup:.3f}x"
    if as_json:
        print_json(document)
    else:
        print_lines(line)


def attest(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    key: Annotated[Path, typer.Option(help="Your SSH private key, or a public key whose private one ssh-agent has.")],
    archive: ArchiveOption = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Vouch for a run in the archive: sign an in-toto statement about it with your SSH key."""
    _require_folder(archive)
    statement = publishing.attest(run, archive, key)
    if as_json:
        print_json({"statement": str(statement), "signature": str(signature_of(statement))})
    else:
        print(f"Signed: {statement}")
