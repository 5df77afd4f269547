"""Accepts a server by the code that we hook or rely on, whatever its version says."""

import ast
import importlib.metadata
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import check_equivalence
from muse_kernels.servers.switch import Switch

DIGEST_LENGTH = 16  # against accidents, not forgery


def names_in(modules: Iterable[ModuleType]) -> list[str]:
    """The dotted names of what these modules hook or rely on."""
    return sorted({name for module in modules for name in (*module.HOOKS, *module.RELIES_ON)})


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.stmt]:
    """Every statement of a module or class that defines, assigns or imports the name, also under an `if` or a `try`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if node.name == name:
                yield node
        elif isinstance(node, ast.Assign):
            if any(isinstance(target, ast.Name) and target.id == name for target in node.targets):
                yield node
        elif isinstance(node, ast.ImportFrom):
            if any((alias.asname or alias.name) == name for alias in node.names):
                yield node
        elif not isinstance(node, ast.expr):
            yield from _bindings(node, name)


class Releases(NamedTuple):
    """The releases of a server that its plug-in was tested with."""

    switch: Switch
    root: str  # the package that the dotted names are under
    digests: Path  # a JSON file, with the digest of each name's code in each release

    def full_name(self, name: str) -> str:
        """A name that starts with the server's top package is outside the root."""
        return name if name.partition(".")[0] == self.root.partition(".")[0] else f"{self.root}.{name}"

    def locate(self, package: Path, name: str) -> tuple[Path, list[str]]:
        """The file of a dotted name, and the rest of the name within it. `package` is the server's top folder."""
        path, (_, first, *rest) = package, self.full_name(name).split(".")
        while (path / first).is_dir():
            path, (first, *rest) = path / first, rest
        return path / f"{first}.py", rest

    def digests_of(self, package: Path, names: Iterable[str]) -> dict[str, str | None]:
        """None for a name that is missing. Comments, docstrings, layout and Python's version do not count.

        The files are read and not imported, so another plug-in's hooks do not count either.
        """
        trees: dict[Path, ast.AST] = {}
        digests = {}
        for name in names:
            file, path_within = self.locate(package, name)
            if file not in trees:
                trees[file] = check_equivalence.parse(file.read_bytes() if file.is_file() else b"", str(file))
            scopes, found = [trees[file]], []
            for part in path_within:
                found = [node for scope in scopes for node in _bindings(scope, part)]
                scopes = list(found)
            digests[name] = check_equivalence.digest(ast.Module(found, []))[:DIGEST_LENGTH] if found else None
        return digests

    def refusal(self, names: list[str]) -> str | None:
        """None if the installed server has one release's code under all these names. A mix of two is refused."""
        package = Path(next(iter(importlib.import_module(self.root.partition(".")[0]).__path__)))
        found, server = self.digests_of(package, names), self.switch.server
        changes = {
            release: [name for name in names if found[name] != known[name]]
            for release, known in json.loads(self.digests.read_text()).items()
        }
        nearest = min(changes, key=lambda release: len(changes[release]))
        if not changes[nearest]:
            return None
        changed = ", ".join(map(self.full_name, changes[nearest]))
        return (
            f"{self.switch.variable} leaves {server}'s own kernels in place, because {package} differs from {server}"
            f" {nearest} in code that the plug-in relies on: {changed}. Install {server} {' or '.join(changes)}."
        )

    def write(self, folders: list[str], names: list[str]) -> None:
        """Stores the digests of the releases that are installed in those folders."""
        top, digests = self.root.partition(".")[0], {}
        for folder in folders:
            (distribution,) = importlib.metadata.distributions(name=top, path=[folder])
            digests[distribution.version] = self.digests_of(Path(folder, top), names)
        self.digests.write_text(json.dumps(digests, indent=2) + "\n")
