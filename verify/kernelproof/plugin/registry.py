"""Finds a board by its name, among those that ship with kernelproof and those of installed plug-ins."""

import functools
from importlib.metadata import EntryPoint, entry_points

from kernelproof import PACKAGE
from kernelproof.errors import InputError
from kernelproof.plugin.board import CHALLENGE, Board
from kernelproof.records.survey import SURVEY

PLUGIN_GROUP = "kernelproof.boards"
SHIPPED_PACKAGE = "kernelproof.shipped"


@functools.cache
def _shipped_entries() -> dict[str, EntryPoint]:
    """They are made from the folders, so that a copy of the package has its boards without being installed."""
    names = sorted(path.parent.name for path in PACKAGE.glob("shipped/*/cases.py"))
    return {name: EntryPoint(name, f"{SHIPPED_PACKAGE}.{name}.cases:BOARD", PLUGIN_GROUP) for name in names}


def board_names() -> list[str]:
    return list(dict.fromkeys([*_shipped_entries(), *sorted(entry_points(group=PLUGIN_GROUP).names)]))


def plugin_entries(name: str) -> dict[str, EntryPoint]:
    """By what they point to."""
    return {entry.value: entry for entry in entry_points(group=PLUGIN_GROUP, name=name)}


def entry_of(name: str) -> EntryPoint:
    """The one entry point that gives that board."""
    plugins, shipped = plugin_entries(name), _shipped_entries().get(name)
    if shipped and plugins:
        raise InputError(f'the plug-in {min(plugins)} claims "{name}", a board of kernelproof; rename or uninstall it')
    if len(plugins) > 1:
        raise InputError(f'two plug-ins claim the board "{name}": {" and ".join(plugins)}; uninstall one')
    if not (entry := shipped or next(iter(plugins.values()), None)):
        raise InputError(f'unknown board "{name}"; install its package, or choose from {", ".join(board_names())}')
    return entry


def load_board(entry: EntryPoint) -> Board:
    if entry.name.lower() == SURVEY:
        raise InputError(f'no board may be named "{SURVEY}", where an archive keeps its surveys; rename {entry.value}')
    try:
        board = entry.load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f'the board "{entry.name}" could not be loaded from {entry.value}: {cause}') from None
    if not isinstance(board, Board):
        raise InputError(f"{entry.value} is not a Board")
    if board.name != entry.name:
        raise InputError(f'{entry.value} is not a Board named "{entry.name}": its name is "{board.name}"')
    return board


def find_board(name: str) -> Board:
    return load_board(entry_of(name))


def shipped_board(name: str) -> Board | None:
    """This imports no plug-in, so an audit may ask it."""
    return load_board(entry) if (entry := _shipped_entries().get(name)) else None


def shipped_boards(suite: str | None = None) -> list[Board]:
    return [board for board in map(load_board, _shipped_entries().values()) if suite in (None, board.suite)]


def chosen_boards(name: str | None) -> list[Board]:
    """The board of that name, or else the challenge's."""
    return [find_board(name)] if name else shipped_boards(CHALLENGE)
