"""Fills Triton's cache on all cores. Triton itself compiles one kernel at a time, when it is first launched.

Nothing is launched meanwhile, so whatever the submission computes is garbage. The process that does this is
thrown away.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

from kernelproof.judge.runner.state import Runner
from kernelproof.plugin.problem import Data

MOST_COMPILERS = 16


@contextlib.contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Inside, each new kernel is compiled by a child process and its launch is skipped. Leaving waits for them."""
    import triton  # here, because the worker must choose between the GPU and the interpreter before Triton loads
    from triton.runtime import Autotuner, JITFunction
    from triton.runtime.cache import triton_key

    compile_kernel, started, running = JITFunction._do_compile, set(), list[int]()
    triton_key()  # a hash of all of Triton, which takes a second, and which each child would work out again

    def compile_and_exit(function: Any, *arguments: Any) -> NoReturn:
        try:
            kernel = compile_kernel(function, *arguments)
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # which gcc builds
        finally:
            os._exit(0)

    def compile_in_a_child(function: Any, key: str, *arguments: Any) -> None:
        # A function's cache key depends on which functions got theirs before it, so the parent keeps that order.
        if (function.cache_key, key) not in started:
            started.add((function.cache_key, key))
            if len(running) >= min(os.cpu_count() or 1, MOST_COMPILERS):
                os.waitpid(running.pop(0), 0)
            running.append(os.fork() or compile_and_exit(function, key, *arguments))

    try:
        with (
            mock.patch.object(JITFunction, "_do_compile", compile_in_a_child),
            # An autotuner would store what it makes of the skipped launches, and the real run would believe it.
            mock.patch.object(Autotuner, "check_disk_cache", lambda _tuner, _key, _configs, benchmark: benchmark()),
        ):
            yield
    finally:
        for child in running:
            os.waitpid(child, 0)


def start_rehearsing(runner: Runner) -> None:
    runner.kept["compilers"] = contextlib.ExitStack()
    runner.kept["compilers"].enter_context(compiling_in_parallel())


def rehearse(runner: Runner, data: Data) -> None:
    runner.call(data)


def await_compilers(runner: Runner) -> None:
    runner.kept["compilers"].close()
