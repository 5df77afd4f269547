"""Compiles kernels for Hopper on a machine with no GPU."""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from kernelproof.judge.runner.compile_pool import compiling_in_parallel
from support.wgmma_hazards import INSTRUCTION, overwritten_operands


class CompileOnlyDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


@dataclass
class Launch:
    compiled: object
    grid: tuple
    arguments: dict

    def _cuobjdump(self, flag):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin.name], text=True)

    @functools.cached_property
    def _sass(self):
        return self._cuobjdump("-sass")

    def sass(self):
        return self._sass

    def overwritten_wgmma_operands(self):
        return overwritten_operands(self.sass()) if "wgmma.mma_async" in self.compiled.asm["ptx"] else []

    def overlaps_its_products(self):
        sass = self.sass() if "wgmma" in self.compiled.asm["ptx"] else ""
        return 2 * sass.count("WARPGROUP.ARRIVE") <= sass.count("GMMA.")

    def garbles_e4m3(self):
        """ptxas 12.8 can drop one of the two conversions that fill a word, and merge with whatever a register held."""
        if "e4m3" not in self.compiled.asm["ptx"]:  # a listing takes as long as a small kernel takes to compile
            return False
        written_by = {"RZ": "F2FP"}
        for opcode, target, last in re.findall(r"\*/\s+(?:@\S+ )?(\S+) (R\d+),[^;]*?(\w+)(?:\.reuse)? ?;", self.sass()):
            if "E4M3.F32.PACK_AB_MERGE_C" in opcode and not written_by.get(last, "").startswith("F2FP"):
                return True
            written_by[target] = opcode
        return False

    def spills_in_a_mainloop(self):
        """Whether the shortest loop round any product has a spill or a reload."""
        code = [(int(at, 16), opcode, operands) for at, _, opcode, operands in INSTRUCTION.findall(self.sass())]
        branches = [(int(to.split()[-1], 16), at) for at, opcode, to in code if opcode.startswith("BRA")]
        loops = sorted((range(start, end + 1) for start, end in branches if start < end), key=len)
        mainloops = {next(loop for loop in loops if at in loop) for at, opcode, _ in code if "MMA." in opcode}
        return any(at in loop for at, opcode, _ in code if opcode.startswith(("STL", "LDL")) for loop in mainloops)

    def registers_and_spills(self):
        return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", self._cuobjdump("-res-usage")).groups()))


@contextlib.contextmanager
def compiling(on_launch):
    """Inside, every kernel launch compiles for sm_90 and is handed to `on_launch` instead of a GPU."""
    real_run, real_driver = JITFunction.run, triton.runtime.driver._active

    def run(self, *args, grid, warmup, **options):
        compiled = real_run(self, *args, grid=grid, warmup=True, **options)
        if compiled and not warmup:
            on_launch(Launch(compiled, tuple(grid), dict(zip(self.arg_names, args, strict=False), **options)))
        return compiled

    triton.runtime.driver.set_active(CompileOnlyDriver())
    JITFunction.run = run
    try:
        yield
    finally:
        JITFunction.run = real_run
        triton.runtime.driver.set_active(real_driver)


def launches_of(call):
    """Whose kernels are first compiled on all cores."""
    with compiling(lambda _: None), compiling_in_parallel():
        call()
    with compiling((launches := []).append):
        call()
    return launches
