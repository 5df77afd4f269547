"""Accepts an SGLang by the code that we hook or rely on, whatever its version says.

`releases.json` has that code's digests in each release that the plug-in was tested with. To write it again, run
`python -m muse_kernels.servers.sglang.releases FOLDER...`, with the folders that those releases are installed in.
"""

import ast
import importlib.metadata
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import check_equivalence
from muse_kernels.servers.sglang import EVERY_PART, SWITCH, modules_for

DIGESTS = Path(__file__).with_suffix(".json")
DIGEST_LENGTH = 16  # against accidents, not forgery


def names_in(modules: Iterable[ModuleType]) -> list[str]:
    """The dotted names, under `sglang.srt`, of what these modules hook or rely on."""
    return sorted({name for module in modules for name in (*module.HOOKS, *module.RELIES_ON)})


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.stmt]:
    """Every statement of a module or class that defines or assigns the name, also under an `if` or a `try`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if node.name == name:
                yield node
        elif isinstance(node, ast.Assign):
            if any(isinstance(target, ast.Name) and target.id == name for target in node.targets):
                yield node
        elif not isinstance(node, ast.expr):
            yield from _bindings(node, name)


def _locate(package: Path, name: str) -> tuple[Path, list[str]]:
    """The file of a dotted name, and the rest of the name within it."""
    path, (first, *rest) = package / "srt", name.split(".")
    while (path / first).is_dir():
        path, (first, *rest) = path / first, rest
    return path / f"{first}.py", rest


def digests_of(package: Path, names: Iterable[str]) -> dict[str, str | None]:
    """None for a name that is missing. Comments, docstrings, layout and Python's version do not count.

    The files are read and not imported, so another plug-in's hooks do not count either.
    """
    trees: dict[Path, ast.AST] = {}
    digests = {}
    for name in names:
        file, path_within = _locate(package, name)
        if file not in trees:
            trees[file] = check_equivalence.parse(file.read_bytes() if file.is_file() else b"", str(file))
        scopes, found = [trees[file]], []
        for part in path_within:
            found = [node for scope in scopes for node in _bindings(scope, part)]
            scopes = list(found)
        digests[name] = check_equivalence.digest(ast.Module(found, []))[:DIGEST_LENGTH] if found else None
    return digests


def accepted_release(package: Path, names: list[str]) -> str:
    """The release whose code the `sglang` package has under all these names. A mix of two releases is refused."""
    found = digests_of(package, names)
    changes = {
        release: [name for name in names if found[name] != known[name]]
        for release, known in json.loads(DIGESTS.read_text()).items()
    }
    nearest = min(changes, key=lambda release: len(changes[release]))
    if changes[nearest]:
        changed = ", ".join(f"sglang.srt.{name}" for name in changes[nearest])
        raise RuntimeError(
            f"{SWITCH} leaves SGLang's own kernels in place, because {package} differs from SGLang {nearest} in code"
            f" that the plug-in relies on: {changed}. Install SGLang {' or '.join(changes)}."
        )
    return nearest


def _write_digests(folders: list[str]) -> None:
    names, digests = names_in(modules_for(EVERY_PART)), {}
    for folder in folders:
        (distribution,) = importlib.metadata.distributions(name="sglang", path=[folder])
        digests[distribution.version] = digests_of(Path(folder, "sglang"), names)
    DIGESTS.write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    _write_digests(sys.argv[1:] or sys.exit(__doc__))
