"""Puts an exception into the words of a run's failure."""

import errno
import importlib.util
import traceback
from collections.abc import Collection
from pathlib import Path

import torch

from kernelproof.errors import InputError
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.messages import Missing, Raised, Unusable
from kernelproof.plugin.problem import NotInstalled
from kernelproof.records.base import FailureKind

LONGEST_MESSAGE = 300


class Ended(Exception):
    """A runner has failed, and has said how."""

    def __init__(self, cause: Raised | Unusable | Missing) -> None:
        self.cause = cause


def _missing_package(error: BaseException) -> str | None:
    """A missing part of a package that is there is the submission's own mistake."""
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    return package if package and importlib.util.find_spec(package) is None else None


def _kind(error: BaseException, text: str, is_sandboxed: bool) -> FailureKind:
    is_refused_by_the_system = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_refused_by_the_system:
        return "out of memory"
    if "can't allocate memory" in text:
        return "out of memory"
    return "confined" if is_sandboxed and isinstance(error, PermissionError) else "error"


def cause_of(
    error: BaseException, sources: Collection[Path] = (), is_sandboxed: bool = False
) -> Raised | Unusable | Missing:
    """`sources` are the files of the submission that is running in this process, if one is."""
    if isinstance(error, Ended):
        return error.cause
    if isinstance(error, InputError | NotInstalled):
        return Unusable(message=str(error))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Unusable(message=f"the disk filled up during the run: {error}")
    if sources and (package := _missing_package(error)):
        return Missing(package=package)
    traceback.print_exception(error)
    if isinstance(error, Violation):
        return Raised(kind="invalid", message=str(error), rule=error.rule)
    stack = traceback.extract_tb(error.__traceback__)
    while error.__cause__ and type(error).__name__ in ("CompilationError", "InterpreterError"):
        error = error.__cause__  # Triton wraps the cause in a listing of each calling kernel
        stack += traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if Path(frame.filename) in sources]
    text = str(getattr(error, "error_message", None) or error).strip().partition("\n")[0]
    file = f"{Path(frames[-1].filename).name}, " if frames and len(sources) > 1 else ""
    place = f" ({file}line {frames[-1].lineno})" if frames else ""
    message = f"{type(error).__name__}{': ' if text else ''}{text[:LONGEST_MESSAGE]}{place}"
    kind = _kind(error, text, is_sandboxed)
    remedy = "; the sandbox forbids this, and --no-sandbox allows it" if kind == "confined" else ""
    return Raised(kind=kind, message=message + remedy)
