"""Puts the archive's results into the wheel, without their history and with checksums to match."""

import json
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PUBLISHED = "kernelproof/published"


def history_names(root: Path) -> set[str]:
    return {
        (index.parent / name).relative_to(root).as_posix()
        for index in root.glob("results/*/index.json")
        for name in json.loads(index.read_bytes())["history"]
    }


class PresentResults(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # which finds the archive in the checkout
            return
        root = Path(self.root)
        history = history_names(root)
        lines = {line.partition("  ")[2]: line for line in (root / "SHA256SUMS").read_text("utf-8").splitlines()}
        kept = {name: line for name, line in lines.items() if name not in history}
        checksums = Path(self.scratch.name, "SHA256SUMS")
        checksums.write_bytes("".join(f"{line}\n" for line in kept.values()).encode())
        files = {root / name: name for name in kept if name.startswith("results/")}
        files |= {checksums: "SHA256SUMS", root / "README.md": "README.md"}
        build_data["force_include"] |= {str(path): f"{PUBLISHED}/{name}" for path, name in files.items()}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
