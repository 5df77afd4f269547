"""The boards by name."""

from kernelproof.errors import InputError
from kernelproof.problems.board import Board
from kernelproof.problems.muse_attention_decode.cases import BOARD as ATTENTION
from kernelproof.problems.muse_bf16_proj.cases import BOARD as PROJECTIONS
from kernelproof.problems.muse_decode_layer.cases import BOARD as LAYER
from kernelproof.problems.muse_moe_w4a16.cases import BOARD as MOE

BOARDS = {board.name: board for board in (PROJECTIONS, ATTENTION, MOE, LAYER)}


def find_board(name: str) -> Board:
    if name not in BOARDS:
        raise InputError(f'unknown board "{name}"; the boards are {", ".join(BOARDS)}')
    return BOARDS[name]
