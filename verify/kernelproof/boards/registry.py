"""The boards by name: the challenge's four, and those of installed plug-ins."""

from kernelproof.boards.board import Board
from kernelproof.boards.muse_attention_decode.cases import BOARD as ATTENTION
from kernelproof.boards.muse_bf16_proj.cases import BOARD as PROJECTIONS
from kernelproof.boards.muse_decode_layer.cases import BOARD as LAYER
from kernelproof.boards.muse_moe_w4a16.cases import BOARD as MOE
from kernelproof.errors import InputError

BOARDS = {board.name: board for board in (PROJECTIONS, ATTENTION, MOE, LAYER)}
PLUGIN_GROUP = "kernelproof.boards"


def board_names() -> list[str]:
    from importlib.metadata import entry_points  # here, so that an audit of the four does not pay for it

    return list(dict.fromkeys([*BOARDS, *sorted(entry_points(group=PLUGIN_GROUP).names)]))


def _load_plugin(name: str) -> Board:
    from importlib.metadata import entry_points

    targets = {entry.value: entry for entry in entry_points(group=PLUGIN_GROUP, name=name)}
    if not targets:
        raise InputError(f'unknown board "{name}"; the boards are {", ".join(board_names())}')
    if len(targets) > 1:
        raise InputError(f'two plug-ins claim the board "{name}": {" and ".join(targets)}; uninstall one')
    ((target, entry),) = targets.items()
    try:
        board = entry.load()
    except Exception as error:
        raise InputError(
            f'the board "{name}" could not be loaded from {target}: {type(error).__name__}: {error}'
        ) from None
    if not isinstance(board, Board) or board.name != name:
        raise InputError(f'{target} is not a Board named "{name}"')
    return board


def find_board(name: str) -> Board:
    return BOARDS.get(name) or _load_plugin(name)


def board_module(board: Board) -> str:
    """The module that defines it."""
    from importlib.metadata import entry_points

    if board.name in BOARDS:
        return f"{__package__}.{board.name}.cases"
    return entry_points(group=PLUGIN_GROUP)[board.name].module


def chosen_boards(name: str | None) -> list[Board]:
    return [find_board(name)] if name else list(BOARDS.values())
