"""A submission may look at its own frame and no further.

Python raises no audit event for a step from a frame to its caller's, so the source must show that none is taken.
"""

import ast
import inspect
from collections.abc import Iterator
from itertools import islice
from types import FrameType

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.guards.witness import Arguments, Watchers, Witness, module_of, outwards

SPYING_EVENTS = (
    *("gc.get_objects", "gc.get_referents", "gc.get_referrers", "sys._current_frames", "sys._getframe"),
    *("sys.setprofile", "sys.settrace", "object.__getattr__"),
)
FRAME_GETTERS = ("_getframe", "currentframe")
HARMLESS_ATTRIBUTES = ("f_code", "f_globals", "f_lineno")
REACH_VARIABLES = {"locals", "vars", "eval", "exec", "f_locals", "__closure__"}

End = tuple[int | None, int | None]  # of a call: its last line and column


def _name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _read_harmlessly(scope: ast.AST) -> list[ast.expr]:
    return [n.value for n in ast.walk(scope) if isinstance(n, ast.Attribute) and n.attr in HARMLESS_ATTRIBUTES]


def _kept_harmlessly(function: ast.FunctionDef) -> Iterator[ast.expr]:
    """The values of local variables of which nothing else is ever read."""
    nodes, harmless = list(ast.walk(function)), _read_harmlessly(function)
    if not any(isinstance(node, ast.Global | ast.Nonlocal | ast.ClassDef) for node in nodes):
        other = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load) and n not in harmless}
        for node in nodes:
            if isinstance(node, ast.Assign) and all(
                type(own) is ast.Name and own.id not in other for own in node.targets
            ):
                yield node.value


def _harmless_calls(tree: ast.Module) -> set[End]:
    values, nodes = _read_harmlessly(tree), list(ast.walk(tree))
    if REACH_VARIABLES.isdisjoint(map(_name, nodes)):
        values += [own for node in nodes if isinstance(node, ast.FunctionDef) for own in _kept_harmlessly(node)]
    calls = (value for value in values if isinstance(value, ast.Call) and _name(value.func) in FRAME_GETTERS)
    return {(call.end_lineno, call.end_col_offset) for call in calls}


def _running_call(frame: FrameType) -> End:
    _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return line, column


def frame_watchers(witness: Witness) -> Watchers:
    harmless = {name: _harmless_calls(tree) for name, tree in witness.trees.items()}

    def is_a_glance(arguments: Arguments, innermost: FrameType, caller: FrameType) -> bool:
        """At its own frame, for its name or its line."""
        is_direct = innermost is caller or innermost.f_code is inspect.currentframe.__code__
        allowed = harmless.get(caller.f_code.co_filename, ())
        return is_direct and arguments == (caller,) and _running_call(caller) in allowed

    def on_spying(event: str, arguments: Arguments, innermost: FrameType) -> None:
        """Libraries look at their callers all the time, so only the submission's own looking counts."""
        walks = (f for f in outwards(innermost) if module_of(f) != "inspect" and f.f_code.co_name != "walk_stack")
        caller = innermost if witness.is_own(innermost) else next(walks, innermost)
        if witness.is_own(caller) and not (event == "sys._getframe" and is_a_glance(arguments, innermost, caller)):
            raise Violation("frames", f"it looked into the judge's frames or objects ({event})")

    return dict.fromkeys(SPYING_EVENTS, on_spying)
