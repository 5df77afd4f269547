"""Writes a folder of files for somebody else: all of it or nothing."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelproof.errors import InputError


def filled(template: str, **values: Any) -> bytes:
    import jinja2  # here, so that an audit does not pay for the import

    loader = jinja2.PackageLoader("kernelproof.formats")
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, keep_trailing_newline=True, trim_blocks=True
    )
    return environment.get_template(f"{template}.jinja").render(values).encode()


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder}: is already there; give --out a new or empty folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        for name, content in files.items():
            (path := Path(staging, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if path.suffix == ".sh":
                path.chmod(0o755)
        folder.mkdir(exist_ok=True)
        for path in Path(staging).iterdir():
            shutil.move(path, folder)
