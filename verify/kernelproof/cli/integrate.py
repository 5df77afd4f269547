"""The `integrate` command."""

import ast
import contextlib
import enum
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.cli.options import DEFAULT_OUT, ArchiveOption, JsonFlag, NoSandboxFlag, SeedOption, archive_at
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.cli.progress import working
from kernelproof.cli.runs import stop_if_interrupted
from kernelproof.errors import InputError
from kernelproof.judge.audits.integration import Kept, integrate_in_loops, integrate_in_server
from kernelproof.judge.audits.serving.audit import Request
from kernelproof.judge.audits.serving.models import ARCHITECTURES, find_model
from kernelproof.plugin.registry import find_board
from kernelproof.records.serving import MUSE_SPARK, Serving
from kernelproof.report.serving import answer_table, cost_table
from kernelproof.rules.integration import describe_loop
from kernelproof.rules.serving import SERVED_BOARD, Loads, describe_serving, standard_loads


class Engine(enum.StrEnum):
    SGLANG = "sglang"
    VLLM = "vllm"


def _engine_option(assignment: str) -> tuple[str, Any]:
    """The name may be spelt as the server's flag, and the value as JSON, as Python or as plain text."""
    name, sign, text = (part.strip() for part in assignment.partition("="))
    if not (sign and text and (name := name.lstrip("-").replace("-", "_")).isidentifier()):
        raise InputError(f'--option takes NAME=VALUE, such as tensor_parallel_size=2, and not "{assignment}"')
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return name, json.loads(json.dumps(parse(text), allow_nan=False))
    if text.startswith(("{", "[")):
        raise InputError(f"--option {name} starts like JSON, but is none: {text}")
    return name, text


def _request(engine: Engine, name: str | None, batches: list[int], contexts: list[int], options: list[str]) -> Request:
    if name is None and engine != Engine.SGLANG:
        raise InputError(f"--engine {engine} needs --model, such as qwen3-30b-a3b or a checkpoint's folder")
    model = find_model(MUSE_SPARK.name if name is None else name)
    standard = standard_loads(model.described())
    loads = Loads(tuple(sorted(set(batches))) or standard.batches, tuple(sorted(set(contexts))) or standard.contexts)
    given: dict[str, Any] = {}
    for option, value in map(_engine_option, options):
        if option in given:
            raise InputError(f"--option gives {option} twice")
        if option in ("model", "model_path"):
            raise InputError(f"--option cannot give {option}; use --model")
        given[option] = value
    return Request(engine.value, model, loads, given)


def _show_serving(record: Serving, kept: Kept, as_json: bool) -> None:
    parts = record.samples.ours.parts
    if as_json:
        shown = record.model_dump(mode="json", include={"engine", "model", "summary"}) | {"parts": parts}
        print_json({"passed": record.summary.passed, **shown, "record": str(kept.path), "not_stored": kept.not_stored})
    else:
        for table in (cost_table(record), answer_table(record)):
            print_table(table)
            print_lines("")
        print_lines(*(f"{part} is {whose}" for part, whose in parts.items()))
        print_lines(describe_serving(record), kept.whereabouts)
    finish(record.summary.passed)


def integrate(
    board: Annotated[str | None, typer.Argument(help="Default: every board that has a decode loop.")] = None,
    archive: ArchiveOption = Path(),
    out: Annotated[
        Path, typer.Option(help="The folder for logs, and records that the archive cannot take.")
    ] = DEFAULT_OUT,
    seed: SeedOption = None,
    as_json: JsonFlag = False,
    engine: Annotated[
        Engine | None, typer.Option(case_sensitive=False, help="Start this server with and without the kernels.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help=f"What it serves: a checkpoint's folder, or {', '.join(ARCHITECTURES)}. SGLang's default is the first."
        ),
    ] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, max=1024, help="Time this batch. May be repeated.")] = None,
    context: Annotated[
        list[int] | None, typer.Option(min=32, max=2**20, help="Time prompts of this length. May be repeated.")
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for the engine. May be repeated.")
    ] = None,
    team: Annotated[str | None, typer.Option(help="Whose entries. Default: the archive's own.")] = None,
    no_sandbox: NoSandboxFlag = False,
) -> None:
    """Run the kernels in a decode loop or a real server, and store the records."""
    if engine and team:
        raise InputError("a server runs the installed library, so --engine takes no --team")
    if not engine and (model is not None or batch or context or option):
        raise InputError("--model, --batch, --context and --option are for a server, so they need --engine")
    if board and board.isdecimal() and (batch or context):
        raise InputError(f"{board} follows no option; repeat the option for each value, as in --batch 1 --batch 16")
    if engine and board and find_board(board).name != SERVED_BOARD:
        raise InputError(f"a server runs all the kernels together, so --engine takes no board but {SERVED_BOARD}")
    if engine:
        request = _request(engine, model, batch or [], context or [], option or [])
        with working("Auditing the server"):
            served = integrate_in_server(request, archive_at(archive), out, seed, print_note)
        return _show_serving(*served, as_json)
    reports: list[dict[str, Any]] = []
    with working("Running the decode loops"):
        for record, kept in integrate_in_loops(archive_at(archive), board, team, out, seed, not no_sandbox):
            stop_if_interrupted(record.failure)
            shown = record.model_dump(mode="json", include={"problem", "summary", "failure"})
            reports.append(shown | {"record": str(kept.path), "not_stored": kept.not_stored})
            if not as_json:
                print_lines(f"{record.problem}: {describe_loop(record)}", kept.whereabouts, "")
    passed = all(report["summary"]["passed"] for report in reports)
    if as_json:
        print_json({"passed": passed, "boards": reports})
    finish(passed)
