"""Prints a digest of every launch in the shipped boards' scored cases and in a server's prefill. It needs no GPU.

Run `python -m support.machine_code [NAME ...]` in `tests/` before and after a change that should alter no
instruction, and compare the two outputs with `diff`.
"""

import argparse
import functools
import hashlib
import struct
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir

from kernelproof.judge.runner.compile_pool import compiling_in_parallel
from kernelproof.plugin.board import CHALLENGE
from kernelproof.plugin.registry import find_board
from support import empty_cases
from support.served_kernels import LIBRARY, prefill
from support.sm90 import compiling
from support.solutions import problem_of, solution_of
from support.suites import SHIPPED

PREFILL = "prefill"
NAMES = [*SHIPPED, PREFILL]


def _has_unstable_sass(kernel):
    """Triton moves sums out of a loop in an order that varies between runs. It marks the reshape of each."""
    return kernel.asm["ttgir"].count("efficient_layout") > 1


def _nameless_ir(kernel):
    """Triton's IR from before that pass, with the options that decide the rest of the compilation."""
    context = ir.context()
    ir.load_dialects(context)
    module = ir.parse_mlir_module(kernel.metadata_group[f"{kernel.name}.ttir"], context)
    options = kernel.metadata.num_stages, kernel.metadata.maxnreg, kernel.metadata.enable_fp_fusion
    return module.str_nodebug().replace(f"@{kernel.name}", "@"), options


def _instructions(kernel):
    """The code and the constants in the cubin, a 64-bit ELF file. `cuobjdump` would take minutes over all kernels."""
    cubin = kernel.asm["cubin"]
    table, header_bytes, count, names_index = struct.unpack_from("<40xQ10xHHH", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * header_bytes) for index in range(count)]
    _, names, _ = sections[names_index]
    contents = [
        cubin[start : start + size]
        for name, start, size in sections
        if cubin.startswith((b".text.", b".nv.constant"), names + name)
    ]
    assert contents, "the cubin has no code"
    return contents


def _numbers(value, kind):
    """The numbers in an argument that reach the kernel at run time. Constants are in the instructions already."""
    if isinstance(kind, tuple):
        return [number for field in zip(value, kind, strict=True) for number in _numbers(*field)]
    return [value] if kind != "constexpr" and isinstance(value, int | float) else []


def digest(launch):
    """Hashes the encoded instructions, the launch's shape and its scalar arguments, but no name or line number."""
    kernel = launch.compiled
    metadata, signature = kernel.metadata, kernel.src.signature
    code = _nameless_ir(kernel) if _has_unstable_sass(kernel) else _instructions(kernel)
    grid = (*launch.grid, 1, 1)[:3]
    shape = grid, metadata.num_warps, metadata.num_ctas, metadata.shared, metadata.launch_pdl
    numbers = _numbers([launch.arguments.get(name) for name in signature], tuple(signature.values()))
    return hashlib.sha256(repr((code, shape, numbers)).encode()).hexdigest()[:12]


def _arguments(board, case):
    if board.suite == CHALLENGE:
        return empty_cases.arguments(board.name, LIBRARY, case.params)
    if build := empty_cases.OPEN_MODELS.get(board.name):
        return build(**case.params)
    problem = problem_of(board.name)
    assert problem.weights is None, f"a CPU scales the weights of {board.name} down; add it to support.empty_cases"
    return (problem.draw(case, seed=0).data,)


def calls(name):
    """Yields a label and a function of no arguments for each call."""
    if name == PREFILL:
        yield PREFILL, prefill
        return
    board = find_board(name)
    for case in board.scored:
        yield f"{name}, {case.name}", functools.partial(solution_of(name), *_arguments(board, case))


def without_cublas():
    """Its kernels are not ours, and a CPU would take minutes over their products."""
    return mock.patch.object(torch, "mm", lambda *_, out: out)


def lines(name):
    """One line for each call, with the digests of its launches in their order."""
    labelled = dict(calls(name))
    with without_cublas(), compiling(lambda _: None), compiling_in_parallel():
        for call in labelled.values():
            call()
    for label, call in labelled.items():
        with without_cublas(), compiling((launches := []).append):
            call()
        yield f"{label}: {' '.join(map(digest, launches)) or 'no kernel of ours'}"


def main():
    parser = argparse.ArgumentParser(prog="python -m support.machine_code", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; all by default")
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f'unknown name "{unknown[0]}"; the names are {", ".join(NAMES)}')
    print("Triton", triton.__version__)
    for name in names:
        for line in lines(name):
            print(line, flush=True)


if __name__ == "__main__":
    main()
