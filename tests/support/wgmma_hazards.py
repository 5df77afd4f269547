"""Finds, in SASS, an instruction that writes a register which a running wgmma still reads as its A operand.

ptxas up to CUDA 13.2 can allocate registers that way across a `wgmma.wait_group` of 1 or more, and the sums are then
wrong without a sign. See https://github.com/triton-lang/triton/issues/9433.
"""

import re
from typing import NamedTuple

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([A-Z][\w.]*) *([^;]*?) ?;")
REGISTER, PREDICATE = re.compile(r"R(\d+)(\.reuse)?"), re.compile(r"!?U?P[\dT]")
A_REGISTERS = 4
MOST_PENDING = 8  # more groups than any wait leaves running
ONLY_READ = {"BAR", "BRX", "CALL", "FCHK", "NANOSLEEP", "RET", "WARPSYNC"}  # of those that start with a register
UNKNOWN_TARGETS = {"BRX", "JMP", "JMX", "CALL", "RET"}


class Instruction(NamedTuple):
    address: int
    is_guarded: bool
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.address:#x}: {self.opcode} {', '.join(self.operands)}"

    @property
    def mnemonic(self):
        return self.opcode.partition(".")[0]

    @property
    def is_wgmma(self):
        return self.mnemonic.endswith("GMMA")

    def registers(self, place, count):
        found = REGISTER.fullmatch(self.operands[place]) if place < len(self.operands) else None
        return set(range(int(found[1]), int(found[1]) + count)) if found else set()

    def result_words(self):
        parts = self.opcode.split(".")
        if self.is_wgmma:
            return int(parts[1].split("x")[1]) // (4 if parts[2] == "F16" else 2)
        if self.mnemonic == "LDSM":
            return int(parts[-1]) if parts[-1] in ("2", "4") else 1
        if self.mnemonic.endswith("MMA"):
            return 2 if parts[2] == "F16" else 4
        if "128" in parts:
            return 4
        is_pair = "64" in parts or "WIDE" in parts or (self.mnemonic == "CS2R" and "32" not in parts)
        return 2 if is_pair else 1

    def written(self):
        if self.mnemonic in ONLY_READ:
            return set()
        # SHFL, LOP3 and the atomics name a predicate first. A comparison names two, and writes no register.
        return self.registers(1 if PREDICATE.fullmatch(self.operands[0]) else 0, self.result_words())


def _successors(index, code, index_of):
    instruction = code[index]
    following = [index + 1] if index + 1 < len(code) else []
    if instruction.mnemonic == "EXIT":
        return following if instruction.is_guarded else []
    if instruction.mnemonic == "BRA":
        is_conditional = instruction.is_guarded or len(instruction.operands) > 1
        return [index_of[int(instruction.operands[-1], 16)], *(following if is_conditional else [])]
    assert instruction.mnemonic not in UNKNOWN_TARGETS, f"cannot follow {instruction} while a wgmma runs"
    return following


def _while_running(start, code, index_of):
    """Every instruction that some path reaches after the wgmma at `start`, and before a wait that covers it."""
    stack, seen = [(start, 0)], set()
    while stack:
        index, commits = stack.pop()  # the groups that have been closed since, its own included
        instruction = code[index]
        if instruction.is_wgmma and instruction.operands[-1] == "gsb0":
            commits = min(commits + 1, MOST_PENDING)
        is_wait = instruction.opcode == "WARPGROUP.DEPBAR.LE" and not instruction.is_guarded
        if is_wait and commits > int(instruction.operands[1], 16):
            continue
        for successor in _successors(index, code, index_of):
            if (successor, commits) not in seen:
                seen.add((successor, commits))
                stack.append((successor, commits))
                yield code[successor]


def overwritten_operands(sass):
    """A line for each fault in one kernel's listing from `cuobjdump -sass`."""
    code = [
        Instruction(int(address, 16), bool(guard), opcode, operands.split(", "))
        for address, guard, opcode, operands in INSTRUCTION.findall(sass)
    ]
    assert any(instruction.is_wgmma for instruction in code), "the listing has no wgmma"
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    written = {instruction.address: instruction.written() for instruction in code}
    faults = set()
    for index, wgmma in enumerate(code):
        if wgmma.is_wgmma and (operand := wgmma.registers(1, A_REGISTERS)):
            writers = (later for later in _while_running(index, code, index_of) if written[later.address] & operand)
            faults |= {f"{writer} overwrites the A operand of {wgmma}" for writer in writers}
    return sorted(faults)
