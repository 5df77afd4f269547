"""What a call would launch, found out without launching it: to name its path, or to compile its kernels ahead."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import triton
from triton.runtime.cache import triton_key

from muse_kernels.api.eager import TorchWatcher
from muse_kernels.hopper.launch import logging_launches

Batch = TypeVar("Batch")
TORCH_PRODUCTS = ("linear", "mm", "addmm", "bmm", "_scaled_mm", "_grouped_mm")


def path_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[str]:
    """The parts of the library whose kernels this call of a module or a function would launch, such as "moe.stream".

    "cuBLAS" comes last if torch makes a product. None of the library's kernels is compiled or run.
    """
    with logging_launches(is_dry=True) as launches, TorchWatcher(launches) as watcher:
        function(*args, **kwargs)
    parts = [".".join(launch.kernel.__module__.split(".")[1:3]) for launch in launches]
    uses_cublas = bool(watcher.products) or any(name in TORCH_PRODUCTS for name in watcher.operations)
    return [*dict.fromkeys(parts), *["cuBLAS"] * uses_cublas]


class _ForkedCompilers(Executor):
    """Child processes fill Triton's cache on disk. Threads would gain little, as Gluon's front end is Python."""

    def __init__(self) -> None:
        self.children: list[int] = []
        self.pending: list[tuple[Future[Any], Callable[[], Any]]] = []
        triton_key()  # a hash of all of Triton, which takes a second, and which each child would work out again

    def submit(self, compile_kernel: Callable[[], Any], /) -> Future[Any]:  # type: ignore[override]
        if len(self.children) >= len(os.sched_getaffinity(0)):
            os.waitpid(self.children.pop(0), 0)
        if not (child := os.fork()):
            try:
                kernel = compile_kernel()
                triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # which gcc may have to build
            finally:
                os._exit(0)
        self.children.append(child)
        self.pending.append((Future(), compile_kernel))
        return self.pending[-1][0]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Reads each kernel from the cache. One that failed is compiled again here, so that its error is raised."""
        for child in self.children:
            os.waitpid(child, 0)
        for future, compile_kernel in self.pending:
            try:
                future.set_result(compile_kernel())
            except Exception as error:
                future.set_exception(error)


def precompile(call: Callable[[Batch], Any], batches: Iterable[Batch]) -> None:
    """Compiles, on all cores, every kernel of the library that `call(batch)` would launch for any of the batches.

    Those kernels do not run meanwhile, so their outputs are garbage, and `call` must not depend on them.
    """
    compilers = _ForkedCompilers()
    with triton.AsyncCompileMode(compilers), compilers:
        for batch in batches:
            with logging_launches(is_dry=True) as launches:
                call(batch)
            for launch in launches:
                launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
