"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.audit import audit
from kernelproof.archive.layout import find_archive
from kernelproof.archive.outputs import require_writable_file, write_file
from kernelproof.cli.options import ArchiveArgument, JsonFlag, JudgedOption, SignersOption, archive_at, archive_name
from kernelproof.cli.output import finish, print_json, print_lines
from kernelproof.cli.progress import working
from kernelproof.report.chart import chart
from kernelproof.report.findings import verdict_of
from kernelproof.report.terminal import archive_line
from kernelproof.report.view import views_of
from kernelproof.report.web_page import web_page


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
    for path, suffix in ((out, ".html"), (svg, ".svg")):
        if path:
            require_writable_file(path, suffix)
    with working(f"Auditing {root}"):
        found = audit(archive_at(root), judged, signers)
    write_file(out, web_page(found))
    if svg:
        write_file(svg, chart(views_of(found.claims), is_broken=not found.holds))
    if as_json:
        print_json({"holds": found.stands, "verified": found.verified, "page": str(out), "chart": svg and str(svg)})
    else:
        print_lines(archive_line(archive_name(root), found), f"The page is in {out}, and says {verdict_of(found)[0]}.")
    finish(found.stands)
