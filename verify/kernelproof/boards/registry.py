"""The boards by name: the challenge's four, the others that ship with the package, and those of installed plug-ins."""

import pkgutil

from kernelproof.boards.board import Board
from kernelproof.boards.muse_attention_decode.cases import BOARD as ATTENTION
from kernelproof.boards.muse_bf16_proj.cases import BOARD as PROJECTIONS
from kernelproof.boards.muse_decode_layer.cases import BOARD as LAYER
from kernelproof.boards.muse_moe_w4a16.cases import BOARD as MOE
from kernelproof.errors import InputError

BOARDS = {board.name: board for board in (PROJECTIONS, ATTENTION, MOE, LAYER)}  # the challenge's
PIPELINES = (
    "int4_linear_silu",
    "rmsnorm_fp8_linear",
    "gated_causal_conv",
    "paged_sparse_gqa",
    "vocab_loss_grad",
    "int4_swiglu_experts",
    "variable_route_experts",
)
OPEN_MODELS = ("fp4_experts", "paged_gqa")  # these share the protocol and the baseline of the challenge's
SHIPPED = (*PIPELINES, "small_ops", *OPEN_MODELS)
PLUGIN_GROUP = "kernelproof.boards"


def board_names() -> list[str]:
    from importlib.metadata import entry_points  # here, so that an audit of the four does not pay for it

    return list(dict.fromkeys([*BOARDS, *SHIPPED, *sorted(entry_points(group=PLUGIN_GROUP).names)]))


def _load_plugin(name: str) -> Board | None:
    from importlib.metadata import entry_points

    targets = {entry.value: entry for entry in entry_points(group=PLUGIN_GROUP, name=name)}
    if not targets:
        return None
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


def _shipped(name: str) -> Board | None:
    package = "boards" if name in OPEN_MODELS else "shipped"
    return pkgutil.resolve_name(f"kernelproof.{package}.{name}.cases:BOARD") if name in SHIPPED else None


def find_board(name: str, protocol: str | None = None) -> Board:
    """A plug-in keeps a name that a shipped board has too, except for a record that only the shipped one fits."""
    if name in BOARDS:
        return BOARDS[name]
    if not (found := [board for board in (_load_plugin(name), _shipped(name)) if board]):
        raise InputError(f'unknown board "{name}"; the boards are {", ".join(board_names())}')
    return next((board for board in found if board.protocol == protocol), found[0])


def is_plugin(board: Board) -> bool:
    return board not in (BOARDS.get(board.name), _shipped(board.name))


def board_module(board: Board) -> str:
    """The module that defines it."""
    from importlib.metadata import entry_points

    if is_plugin(board):
        return entry_points(group=PLUGIN_GROUP)[board.name].module
    return f"{board.problem.rpartition('.')[0]}.cases"


def chosen_boards(name: str | None) -> list[Board]:
    return [find_board(name)] if name else list(BOARDS.values())
