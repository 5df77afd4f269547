"""The package of a new board, with a small problem in it that works and is there to be replaced."""

import importlib.util
import keyword
import re

from kernelproof.errors import InputError
from kernelproof.formats.folders import filled
from kernelproof.plugin.registry import board_names
from kernelproof.records.survey import SURVEY

BOARD_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")


def board_files(name: str) -> dict[str, bytes]:
    if not BOARD_NAME.fullmatch(name) or keyword.iskeyword(name):
        raise InputError(f'"{name}" cannot name a board: use lower-case words and digits joined by "_", as in my_board')
    if name == SURVEY:
        raise InputError(f'"{SURVEY}" cannot name a board: an archive keeps its surveys under that name')
    if name in board_names():
        raise InputError(f'there is a board "{name}" already')
    if importlib.util.find_spec(name):
        raise InputError(f'there is a Python package "{name}" already, which the board\'s would hide')
    targets = {file: file for file in ("pyproject.toml", "README.md")}
    targets |= {f"src/{name}/{file}": file for file in ("__init__.py", "cases.py", "problem.py", "starter.py")}
    return {target: filled(f"board/{template}", name=name) for target, template in targets.items()}
