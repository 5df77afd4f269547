"""The `init` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.founding import found_archive
from kernelproof.archive.teams import require_team_name
from kernelproof.cli.options import JsonFlag, archive_at
from kernelproof.cli.output import print_json, print_lines
from kernelproof.formats.archive_files import SOURCE_VARIABLE, WORKFLOW, archive_files
from kernelproof.report.markdown import as_markdown, with_figures


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new one, or one whose files are kept.")],
    team: Annotated[str, typer.Option(help="Who is credited with what is published there.")],
    source: Annotated[
        str | None, typer.Option(help="What readers and the workflow install kernelproof from, such as a git URL.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Start your team's archive, with a README, git's settings and a workflow that audits it."""
    require_team_name(team)
    files = archive_files(as_markdown(team), with_figures("", "Nothing is published yet.").strip(), source)
    written = found_archive(archive_at(folder), team, files)
    if as_json:
        return print_json({"archive": str(folder), "team": team, "written": written})
    print_lines(f"{folder}: the archive of {team}. Written: {', '.join(written) or 'nothing, as it was all there'}.")
    if WORKFLOW in written and not source:
        print_lines(f"For the workflow, set the repository variable {SOURCE_VARIABLE} to a git URL of kernelproof.")
    print_lines("Next:", "", shlex.join(["kernelproof", "publish", "RUN.json", f"--archive={folder}"]))
