"""The arguments and options that commands share."""

import enum
import os
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.layout import installed_archives, is_archive
from kernelproof.archive.pages import Archive
from kernelproof.report.generated import pages
from kernelproof.solution.sources import RUNS

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
ArchiveOption = Annotated[Path, typer.Option("--archive", help="The archive's folder.")]
ArchiveArgument = Annotated[Path | None, typer.Argument(help="Default: this folder, else the installed archive.")]
JudgedOption = Annotated[Path | None, typer.Option(help="A folder with the judged files of another team's archive.")]
SignersOption = Annotated[Path | None, typer.Option(help="Check signatures against your allowed_signers file.")]
CaseOption = Annotated[list[str] | None, typer.Option(help='Only cases with these words, such as "decode 16".')]
SeedOption = Annotated[int | None, typer.Option(min=0, max=2**48, help="Repeat an earlier run's inputs.")]
BoardOption = Annotated[str | None, typer.Option("--board", help="The board of a file whose first line names none.")]
NoSandboxFlag = Annotated[
    bool, typer.Option("--no-sandbox", help="Run the code with your rights, files, environment and network.")
]
BoardArgument = Annotated[str | None, typer.Argument(help="Default: the challenge's four.")]
DEFAULT_OUT = Path(RUNS)


class Device(enum.StrEnum):
    cuda = "cuda"
    cpu = "cpu"


def archive_at(root: Path) -> Archive:
    return Archive(root, pages)


def archive_name(root: Path) -> str:
    """A reader in somebody else's repository must not take our archive for theirs."""
    if root in installed_archives() and root != Path.cwd():
        return f"kernelproof's own, in {root}" + ("" if is_archive(Path()) else ", and not the current folder")
    return f"{root}{os.sep}" if root == Path() else str(root)
