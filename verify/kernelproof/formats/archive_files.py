"""The files that a team's archive starts with."""

import json
import shlex

from kernelproof import __version__
from kernelproof.archive.founding import StartingFile
from kernelproof.errors import InputError
from kernelproof.formats.folders import filled

WORKFLOW = ".github/workflows/kernelproof.yml"
SOURCE_VARIABLE = "KERNELPROOF_SOURCE"


def archive_files(title: str, figures: str, source: str | None) -> dict[str, StartingFile]:
    """`title` and `figures` are Markdown. `source` is what pip installs kernelproof from."""
    if source is not None and not (source.strip() and source.isascii() and source.isprintable()):
        raise InputError("--source must be one line of ASCII that pip can install, such as git+https://HOST/REPO@TAG")
    if source and ("${{" in source or "`" in source):  # which GitHub and Markdown would obey
        raise InputError("--source cannot have ${{ or ` in it")
    values = {
        "title": title,
        "figures": figures,
        "version": __version__,
        "variable": SOURCE_VARIABLE,
        "source_in_shell": source and shlex.quote(source),
        "source_in_yaml": json.dumps(source) if source else f"${{{{ vars.{SOURCE_VARIABLE} }}}}",
    }

    def text(template: str) -> str:
        return filled(f"archive/{template}", **values).decode()

    return {
        "README.md": StartingFile(text("README.md"), addition=text("checking.md")),
        ".gitattributes": StartingFile(text("gitattributes"), addition=text("gitattributes")),
        ".gitignore": StartingFile(text("gitignore"), addition=text("gitignore")),
        WORKFLOW: StartingFile(text("workflow.yml")),
    }
