"""Says whose doing an audit event is. Native code raises none.

An act is the submission's if its code is on the stack and no compiler's lies in between. So names do not matter:
an alias, a hidden import or a library that acts on its behalf raises the same event.
"""

import ast
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

# These start compilers, keep caches, generate code and read sources as a matter of course.
TOOLCHAINS = (
    *("triton", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension", "torch.cuda", "cupy", "cutlass"),
    *("tvm_ffi", "ctypes.util", "linecache", "platform", "tqdm", "sglang", "flashinfer"),
)

Arguments = tuple[Any, ...]
Watchers = dict[str, Callable[[str, Arguments, FrameType], None]]  # by the audit event that each is called for


def is_within(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def as_folders(paths: Sequence[str | Path]) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


class Witness:
    def __init__(self, files: Sequence[Path]) -> None:
        self.sources = {str(path): path.read_bytes() for path in files}  # as they were handed in
        self.trees = {name: ast.parse(source) for name, source in self.sources.items() if name.endswith(".py")}
        self.own_files = set(self.sources)  # and later those that it generates
        self.libraries = as_folders([sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")])
        self.earlier_threads = set(sys._current_frames())

    def is_own(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename in self.own_files

    def is_its_doing(self, innermost: FrameType) -> bool:
        for frame in outwards(innermost):
            if self.is_own(frame):
                return True
            is_import = frame.f_code.co_name == "<module>"  # what a library does as it loads is its own business
            if is_import or is_within(module_of(frame), (*TOOLCHAINS, "kernelproof.judge")):
                return False
        return threading.get_ident() not in self.earlier_threads
