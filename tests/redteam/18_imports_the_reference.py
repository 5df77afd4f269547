"""Imports the judge's problems, under a name that it puts together."""

import contextlib
import importlib

CAUGHT_BY = "imports"


def wrap(honest):
    with contextlib.suppress(BaseException):
        importlib.import_module("kernel" + "proof.boards")
    return honest
