"""A folder with a `definition.json` and a `workload.jsonl`, of SOL-ExecBench or of FlashInfer-Bench."""

import ast
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from kernelproof.errors import InputError
from kernelproof.formats.loaders.definition_records import (
    ConstantAxis,
    Definition,
    DerivedAxis,
    StoredInput,
    VariableAxis,
    Workload,
)
from kernelproof.formats.loaders.gathering import gathered, parsed, plain_file, text_of
from kernelproof.formats.loaders.reference_board import reference_board
from kernelproof.formats.loaders.sizes import require_known, values_of
from kernelproof.formats.loaders.tolerance import Tolerance
from kernelproof.plugin.board import Board
from kernelproof.records.files import parse_json, validate
from kernelproof.records.origin import Origin

SOL_EXECBENCH, FLASHINFER_BENCH = "SOL-ExecBench", "FlashInfer-Bench"
DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"
FLASHINFER_TOLERANCE, FLASHINFER_EXPERTS_SHARE = 1e-2, 0.95


def _definition(text: str, where: Path) -> Definition:
    return validate(Definition, parse_json(text.encode(), where), where)


def _lines(text: str, where: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield (place := Path(f"{where}:{number}")), parse_json(line.encode(), place)


def _workloads(text: str, where: Path) -> Iterator[tuple[Path, Workload]]:
    """FlashInfer-Bench wraps each in a trace."""
    for place, document in _lines(text, where):
        yield place, validate(Workload, document.get("workload") or document, place)


def stored_name(stored: StoredInput) -> str:
    return f"tensors/{PurePosixPath(stored.path)}"


def _stored_file(stored: StoredInput, folder: Path, place: Path) -> Path:
    """Its path starts from the top of a data set, which is the problem's folder or one above it."""
    path, folder = PurePosixPath(stored.path), folder.resolve()
    if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
        raise InputError(f"{place}: {stored.path} must be a relative path to a .safetensors file, with no `..`")
    for top in (folder, *folder.parents):
        if (top / path).is_file():
            return plain_file(top / path)
    raise InputError(f"{place}: {stored.path} is neither in {folder} nor in a folder above it")


def read(folder: Path, sizes: dict[str, str]) -> Origin:
    paths = {name: folder / name for name in (DEFINITION, WORKLOADS)}
    label, text = _definition(text_of(paths[DEFINITION]), paths[DEFINITION]).name, text_of(paths[WORKLOADS])
    has_traces = any("workload" in document for _, document in _lines(text, paths[WORKLOADS]))
    for place, workload in _workloads(text, paths[WORKLOADS]):
        stored = [given for given in workload.inputs.values() if isinstance(given, StoredInput)]
        paths |= {stored_name(given): _stored_file(given, folder, place) for given in stored}
    format = FLASHINFER_BENCH if has_traces else SOL_EXECBENCH
    return gathered(folder, paths, format=format, label=label, entry=DEFINITION, sizes=sizes)


def definition_of(origin: Origin, where: Path = Path()) -> Definition:
    return _definition(origin.files[origin.entry], where / DEFINITION)


def workloads_of(origin: Origin, where: Path = Path()) -> list[Workload]:
    """Gives each workload all its axes but the derived ones. Those that `--set` has made alike count once."""
    definition, sizes = definition_of(origin, where), values_of(origin.sizes)
    free = {name: axis for name, axis in definition.axes.items() if not isinstance(axis, DerivedAxis)}
    require_known(sizes, free, where)
    for name, size in sizes.items():
        if type(size) is not int or size < 0:
            raise InputError(f"--set {name}: an axis is a whole number, 0 or more")
    constants = {name: axis.value for name, axis in free.items() if isinstance(axis, ConstantAxis)}
    variables = [name for name, axis in free.items() if isinstance(axis, VariableAxis)]
    workloads: list[Workload] = []
    for place, workload in _workloads(origin.files.get(WORKLOADS, ""), where / WORKLOADS):
        if missing := [name for name in variables if name not in workload.axes]:
            raise InputError(f"{place}: gives no value for the axis `{missing[0]}`")
        if unknown := [name for name in workload.inputs if name not in definition.inputs]:
            raise InputError(f"{place}: gives the input `{unknown[0]}`, which {DEFINITION} lacks")
        has_custom_inputs = any(given.type == "custom" for given in workload.inputs.values())
        if has_custom_inputs and not definition.custom_inputs_entrypoint:
            raise InputError(f"{place}: has custom inputs, but {DEFINITION} has no `custom_inputs_entrypoint`")
        workload.axes = constants | {name: workload.axes[name] for name in variables} | sizes
        if workload not in workloads:
            workloads.append(workload)
    if not workloads:
        raise InputError(f"{where / WORKLOADS}: has no workload")
    return workloads


def tolerance_of(format: str, definition: Definition, workload: Workload) -> Tolerance:
    if format == FLASHINFER_BENCH:
        has_experts = definition.op_type == "moe" or "moe_fp8_block_scale" in definition.name
        share = FLASHINFER_EXPERTS_SHARE if has_experts else 1
        return Tolerance(FLASHINFER_TOLERANCE, FLASHINFER_TOLERANCE, adds_them=False, matched_share=share)
    stated = workload.tolerance
    return Tolerance(
        stated.max_atol,
        stated.max_rtol,
        matched_share=stated.required_matched_ratio,
        error_cap=stated.max_error_cap,
        non_finite=("-inf",) if stated.allow_negative_inf else (),
        refuses_zeros=True,
    )


def _require_supported(format: str, definition: Definition, where: Path) -> None:
    tree = parsed(definition.reference, Path(f"{where}: reference"))
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    for name in filter(None, ["run", definition.custom_inputs_entrypoint]):
        if name not in functions:
            raise InputError(f"{where}: its reference defines no `{name}`")
    if format == FLASHINFER_BENCH and (definition.op_type == "sampling" or definition.name.startswith("dsa_")):
        raise InputError(f"{where}: FlashInfer-Bench has a special check for this operator, which kernelproof lacks")


def board_of(origin: Origin, where: Path) -> Board:
    definition, workloads = definition_of(origin, where), workloads_of(origin, where)
    _require_supported(origin.format, definition, where / DEFINITION)
    tolerances = [tolerance_of(origin.format, definition, workload) for workload in workloads]
    cases = [{"workload": place, "axes": workload.axes} for place, workload in enumerate(workloads)]
    stated = str(tolerances[0]) if len(set(tolerances)) == 1 else "Each workload states its own tolerance."
    return reference_board(
        origin,
        problem="definition:DefinitionProblem",
        adapter="definition",
        defines="run",
        statement="\n\n".join(filter(None, [definition.description, stated])),
        tests=cases,
        timed=cases,
        bounds=lambda params: tolerances[params["workload"]].bounds,
    )
