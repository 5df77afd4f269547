"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.audit import audit
from kernelproof.archive.layout import find_archive
from kernelproof.archive.outputs import require_writable_file, write_file
from kernelproof.cli.options import ArchiveArgument, JsonFlag, JudgedOption, SignersOption, archive_at
from kernelproof.cli.output import finish, print_json, print_lines
from kernelproof.report.overview import chart, page


def report(
    archive: ArchiveArgument = None,
    out: Annotated[Path, typer.Option(help="The page.")] = Path("report.html"),
    svg: Annotated[Path | None, typer.Option(help="Also draw the main chart in this .svg file.")] = None,
    judged: JudgedOption = None,
    signers: SignersOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Audit an archive and write its results as one self-contained HTML page."""
    root = find_archive(archive)
    outputs = [(out, ".html", page)] + ([(svg, ".svg", chart)] if svg else [])
    for path, suffix, _ in outputs:
        require_writable_file(path, suffix)
    found = audit(archive_at(root), judged, signers)
    for path, _, draw in outputs:
        write_file(path, draw(found))
    if as_json:
        print_json({"holds": found.stands, "verified": found.verified, "page": str(out), "chart": svg and str(svg)})
    else:
        verdict = "DISPUTED" if found.holds else "BROKEN"
        print_lines(f"The page is in {out}" + ("" if found.stands else f", and shows that the archive is {verdict}"))
    finish(found.stands)
