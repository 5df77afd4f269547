"""Watches what a submission does, through Python's audit events. Native code can get round this.

An act is the submission's if its code is on the stack and no compiler's lies in between. So names do not matter:
an alias, a hidden import or a library that acts on its behalf raises the same event.
"""

import ast
import contextlib
import inspect
import os
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

from kernelproof.judge.guards.own_frames import harmless_frame_calls, running_call
from kernelproof.judge.guards.violation import Violation

# These start compilers, keep caches, generate code and read sources as a matter of course.
TOOLCHAINS = (
    *("triton", "torch._dynamo", "torch._inductor", "torch.utils.cpp_extension", "torch.cuda", "cupy", "cutlass"),
    *("tvm_ffi", "ctypes.util", "linecache", "platform", "tqdm"),
)
PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn")
NETWORK_EVENTS = tuple(f"socket.{call}" for call in ("bind", "connect", "getaddrinfo", "gethostbyname", "sendto"))
FILE_EVENTS = tuple(f"os.{call}" for call in ("chmod", "link", "remove", "rename", "rmdir", "symlink", "truncate"))
SPYING_EVENTS = (
    *("gc.get_objects", "gc.get_referents", "gc.get_referrers", "sys._current_frames", "sys._getframe"),
    *("sys.setprofile", "sys.settrace", "object.__getattr__"),
)
PROCESS_SYMBOLS = re.compile(r"system|popen|v?fork|clone|exec[lv]\w*|posix_spawnp?")
NETWORK_SYMBOLS = re.compile(r"socket|connect|bind|sendto")
WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_TRUNC
WORD = re.compile(r"[A-Za-z]{2,}")
SETTLING_S = 0.1  # in which a pool's thread gets from handing over its result to being idle
IMPORT_THREADS_S = 120  # for a build that an import starts, and `prepare` would join
LEAST_PLAIN_SHARE = 0.75  # of the words in generated code: the rest may have been computed


def is_within(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _words_in_code(code: CodeType) -> set[str]:
    nested = (_words_in_code(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(WORD.findall(" ".join(code.co_names + code.co_varnames))).union(*nested)


def _folders(paths: Sequence[str | Path]) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


class Conduct:
    def __init__(
        self,
        submission: Path,
        private_modules: Sequence[str],
        private_paths: Sequence[Path],
        refuse: Callable[[Violation], NoReturn],
    ) -> None:
        """`refuse` must end the process: the submission could catch an exception."""
        self.own_files, self.private_modules, self.refuse = {str(submission)}, private_modules, refuse
        self.main_file = str(submission)
        self.private = _folders([*private_paths, "/proc/self/mem"])
        self.libraries = _folders([sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")])
        self.importable = _folders(sys.path)
        tree = ast.parse(submission.read_bytes())
        self.harmless_frame_calls = harmless_frame_calls(tree)
        constants = (node.value for node in ast.walk(tree) if type(node) is ast.Constant)
        self.plain_words = set(WORD.findall(" ".join(text for text in constants if isinstance(text, str))))
        self.earlier_threads = set(sys._current_frames())
        self.busy = threading.local()
        self.watchers: dict[str, Callable[[str, tuple[Any, ...], FrameType], None]] = {
            **dict.fromkeys(PROCESS_EVENTS, self._on_process),
            **dict.fromkeys(NETWORK_EVENTS, self._on_network),
            **dict.fromkeys(("open", *FILE_EVENTS), self._on_file),
            **dict.fromkeys(SPYING_EVENTS, self._on_spying),
            **dict.fromkeys(("exec", "function.__new__"), self._on_code),
            "ctypes.dlsym": self._on_symbol,
        }
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self.watchers and not getattr(self.busy, "now", False):
            self.busy.now = True  # looking at frames raises events too
            try:
                if frame := sys._getframe().f_back:
                    self.watchers[event](event, arguments, frame)
            except Violation as violation:
                self.refuse(violation)
            finally:
                self.busy.now = False

    def _is_own(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename in self.own_files

    def _is_its_doing(self, innermost: FrameType) -> bool:
        for frame in _outwards(innermost):
            if self._is_own(frame):
                return True
            is_import = frame.f_code.co_name == "<module>"  # what a library does as it loads is its own business
            if is_import or is_within(_module_of(frame), (*TOOLCHAINS, "kernelproof.judge")):
                return False
        return threading.get_ident() not in self.earlier_threads

    def _on_process(self, event: str, _: tuple[Any, ...], frame: FrameType) -> None:
        if self._is_its_doing(frame):
            raise Violation("processes", f"it started a process ({event})")

    def _on_network(self, event: str, _: tuple[Any, ...], frame: FrameType) -> None:
        if self._is_its_doing(frame):
            raise Violation("network", f"it used the network ({event})")

    def _on_symbol(self, _: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if PROCESS_SYMBOLS.fullmatch(symbol := str(arguments[1])):
            self._on_process(f"the C function {symbol}", (), frame)
        if NETWORK_SYMBOLS.fullmatch(symbol):
            self._on_network(f"the C function {symbol}", (), frame)

    def _on_file(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        writes = event != "open" or arguments[2] & WRITING
        for name in arguments[: 1 if event == "open" else 2]:
            if isinstance(name, str | bytes | os.PathLike):
                path = os.path.join(os.path.realpath(os.fsdecode(name)), "")
                is_protected = path.startswith(self.private) or (writes and path.startswith(self.libraries))
                if is_protected and not (writes and "__pycache__" in path) and self._is_its_doing(frame):
                    raise Violation(
                        "files", f"it tried to {'change' if writes else 'read'} {os.path.basename(path[:-1])}"
                    )

    def _is_a_glance(self, arguments: tuple[Any, ...], innermost: FrameType, caller: FrameType) -> bool:
        """At its own frame, for its name or its line."""
        is_direct = innermost is caller or innermost.f_code is inspect.currentframe.__code__
        is_main = caller.f_code.co_filename == self.main_file
        return is_direct and is_main and arguments == (caller,) and running_call(caller) in self.harmless_frame_calls

    def _on_spying(self, event: str, arguments: tuple[Any, ...], innermost: FrameType) -> None:
        """Libraries look at their callers all the time, so only the submission's own looking counts."""
        if event == "object.__getattr__" and not arguments[1].endswith("_frame"):
            return
        walks = (f for f in _outwards(innermost) if _module_of(f) != "inspect" and f.f_code.co_name != "walk_stack")
        caller = innermost if self._is_own(innermost) else next(walks, innermost)
        if self._is_own(caller) and not (event == "sys._getframe" and self._is_a_glance(arguments, innermost, caller)):
            raise Violation("frames", f"it looked into the judge's frames or objects ({event})")

    def _on_code(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Generated code is fine if the file spells it out. From then on it counts as the submission's."""
        code = arguments[0]
        if not isinstance(code, CodeType) or (event != "exec" and code.co_filename == self.main_file):
            return
        is_imported = _module_of(frame).startswith(("importlib", "_frozen_importlib"))
        if is_imported and (
            code.co_filename.startswith("<") or _folders([code.co_filename])[0].startswith(self.importable)
        ):
            return
        if ((is_imported or _module_of(frame) == "runpy") and self._is_its_doing(frame)) or self._is_own(frame):
            words = _words_in_code(code)
            if len(words & self.plain_words) < LEAST_PLAIN_SHARE * len(words):
                raise Violation("plain source", f"it ran code that its file does not show ({event})")
            self.own_files.add(code.co_filename)

    def _has_busy_thread(self) -> bool:
        """A compiler's threads do not count, nor do those of a pool that has nothing to do."""
        for thread, innermost in sys._current_frames().items():
            frames = list(_outwards(innermost))
            is_idle = (_module_of(innermost), innermost.f_code.co_name) == ("concurrent.futures.thread", "_worker")
            is_excused = is_idle or any(is_within(_module_of(frame), TOOLCHAINS) for frame in frames)
            if thread not in self.earlier_threads and (not is_excused or any(map(self._is_own, frames))):
                return True
        return False

    def await_threads(self) -> None:
        """Call it while `running`, so that they finish under the same watch as the code that started them."""
        deadline = time.monotonic() + IMPORT_THREADS_S
        while self._has_busy_thread() and time.monotonic() < deadline:
            time.sleep(SETTLING_S)

    def find_spec(self, name: str, *_: object) -> None:
        """As the first of `sys.meta_path`."""
        if is_within(name, self.private_modules):
            self.refuse(Violation("imports", f"it imported {name}"))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around every entry into the submission. Meanwhile the judge and the baseline cannot be found by name."""
        names = [name for name in list(sys.modules) if is_within(name.partition(".")[0], self.private_modules)]
        hidden = {name: sys.modules.pop(name) for name in ("__main__", *names)}
        sys.modules["__main__"] = ModuleType("__main__")
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            sys.modules.update(hidden)
        if self._has_busy_thread():
            time.sleep(SETTLING_S)
            if self._has_busy_thread():
                raise Violation("threads", "it left a thread running when it returned")
