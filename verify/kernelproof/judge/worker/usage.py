"""Says where the code that a submission loads comes from: Python, an installed distribution, or neither."""

import csv
import functools
import importlib.metadata
import sysconfig
from pathlib import Path

from kernelproof.judge.link.replies import Loaded
from kernelproof.judge.messages import Entrant, Send, Used
from kernelproof.judge.sandbox.paths import import_folders
from kernelproof.records.files import file_digest


@functools.cache
def _owners(folder: Path) -> dict[str, importlib.metadata.Distribution]:
    """By each file that a distribution has installed there, or by each top-level module where it keeps no list."""
    owners: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions(path=[str(folder)]):
        if listing := distribution.read_text("RECORD"):
            names = [row[0] for row in csv.reader(listing.splitlines()) if row]
        elif distribution.read_text("SOURCES.txt"):  # setuptools leaves this in a project that is not installed
            names = []
        else:  # as Debian's packages
            names = (distribution.read_text("top_level.txt") or distribution.name.replace("-", "_")).split()
        owners |= dict.fromkeys(names, distribution)
    return owners


def _distribution_of(file: Path, folder: Path) -> importlib.metadata.Distribution | None:
    relative = file.relative_to(folder)
    return _owners(folder).get(relative.as_posix()) or _owners(folder).get(relative.parts[0].partition(".")[0])


class Usage:
    def __init__(self, entrant: Entrant, send: Send) -> None:
        self.send, self.own_folders = send, (entrant.scratch, entrant.cache)
        self.folders = sorted(import_folders(), key=lambda folder: -len(folder.parts))  # the innermost first
        self.standard_library = {Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_config_var("DESTSHARED") or "")}
        self.shared_modules: list[str] = []

    def note(self, loaded: Loaded) -> None:
        if not loaded.files and loaded.shared_modules == self.shared_modules:
            return
        self.shared_modules, distributions, outside = loaded.shared_modules, set(), {}
        for file in map(Path, set(loaded.files)):
            folder = next((folder for folder in self.folders if file.is_relative_to(folder) and file != folder), None)
            is_system_library = folder is None and file.suffix != ".py"  # which ctypes has loaded
            if is_system_library or folder in self.standard_library or any(map(file.is_relative_to, self.own_folders)):
                continue
            if distribution := folder and _distribution_of(file, folder):
                distributions.add(distribution)
            else:
                outside[str(file)] = file_digest(str(file))
        versions = {distribution.name: distribution.version for distribution in distributions}
        self.send(Used(distributions=versions, outside_files=outside, shared_modules=self.shared_modules))
