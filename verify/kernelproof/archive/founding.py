"""Makes a folder a team's archive. Whatever it holds already stays."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.layout import CHECKSUMS, SETTINGS, entries, has_our_layout, require_inside, result_folders
from kernelproof.archive.pages import Archive
from kernelproof.archive.teams import named_team, require_distinct
from kernelproof.archive.update import changing
from kernelproof.errors import InputError
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.files import read_text, to_json
from kernelproof.records.settings import Settings


@dataclass(frozen=True)
class StartingFile:
    text: str
    addition: str = ""  # for a file that is there already, and does not have this passage's first line


def _content(path: Path, file: StartingFile) -> bytes | None:
    """None for a file that stays as it is."""
    if not path.exists():
        return file.text.encode()
    if not file.addition or file.addition.splitlines()[0] in (text := read_text(path)).splitlines():
        return None
    return f"{text.rstrip()}\n\n{file.addition}".encode()


def found_archive(archive: Archive, team: str, files: Mapping[str, StartingFile]) -> list[str]:
    """Returns the names of the files that it wrote or added to."""
    if (root := archive.root).exists() and not root.is_dir():
        raise InputError(f"{root}: is not a folder")
    others = [*result_folders(root), *(entry.run.parent for entry in entries(root)), *root.glob(CHECKSUMS)]
    if others and not has_our_layout(root):
        raise InputError(f"{others[0]}: was not written by kernelproof; give a folder without it")
    root.mkdir(parents=True, exist_ok=True)
    settings = to_json(Settings(format_version=FORMAT_VERSION, team=team).model_dump(mode="json"))
    with changing(archive) as (evidence, changes):
        if (named := named_team(root)) not in (None, team):
            raise InputError(f'{root}: is the archive of "{named}"; to rename it, edit {SETTINGS} and run `renew`')
        require_distinct(team, (e.result.team for e in evidence))
        for name, file in {SETTINGS: StartingFile(settings.decode()), **files}.items():
            if content := _content(require_inside(root, root / name), file):
                changes[root / name] = content
    return [path.relative_to(root).as_posix() for path in changes]
