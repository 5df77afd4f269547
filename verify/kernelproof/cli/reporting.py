"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.audit import audit
from kernelproof.archive.checksums import is_covered
from kernelproof.archive.layout import find_archive
from kernelproof.cli.archiving import ArchiveArgument, JudgedOption, SignersOption
from kernelproof.cli.output import JsonFlag, finish, print_json, require_writable_file, write_file
from kernelproof.errors import InputError
from kernelproof.report.page import chart, page


def _would_be_covered(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and is_covered(path.relative_to(root).as_posix())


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
        if _would_be_covered(path.resolve(), root.resolve()):
            raise InputError(f"{path}: a file there would break the archive's checksums")
    found = audit(root, judged, signers)
    for path, _, draw in outputs:
        write_file(path, draw(found))
    if as_json:
        print_json({"holds": found.holds, "verified": found.verified, "page": str(out), "chart": svg and str(svg)})
    else:
        print(f"The page is in {out}" + ("" if found.holds else ", and shows that the archive is BROKEN"))
    finish(found.holds)
