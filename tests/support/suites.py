"""The shipped boards, by suite."""

from kernelproof.plugin.board import CHALLENGE
from kernelproof.plugin.registry import shipped_boards

BOARDS = {board.name: board for board in shipped_boards(CHALLENGE)}
OPEN_MODELS = [board.name for board in shipped_boards("open models")]
PIPELINES = [board.name for board in shipped_boards("pipelines") if not board.small_scored]  # those for a GPU alone
SHIPPED = [board.name for board in shipped_boards()]
