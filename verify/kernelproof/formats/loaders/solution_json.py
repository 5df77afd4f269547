"""A solution in SOL-ExecBench's or FlashInfer-Bench's JSON, which is judged and stored as a folder."""

from pathlib import Path, PurePosixPath

from kernelproof.errors import InputError
from kernelproof.formats.loaders.definition import FLASHINFER_BENCH, SOL_EXECBENCH, definition_of
from kernelproof.formats.loaders.definition_records import SolutionRecord
from kernelproof.plugin.board import Board
from kernelproof.records.files import read_record
from kernelproof.solution.sources import MANIFEST, Solution, is_source, solution_of_folder

ENTRY = "solution_entry.py"
ENTRY_SOURCE = '''"""Written by kernelproof from the solution's JSON, to call its entry point as `run`."""

from {module} import {function} as entry_point


def run({parameters}):
    return entry_point({parameters})
'''


def read(path: Path, board: Board) -> Solution:
    if not board.origin or board.origin.format not in (SOL_EXECBENCH, FLASHINFER_BENCH):
        raise InputError(f"{path}: a solution in JSON needs a problem of {SOL_EXECBENCH} or {FLASHINFER_BENCH}")
    record, definition = read_record(SolutionRecord, path), definition_of(board.origin)
    if record.definition != definition.name:
        raise InputError(f"{path}: solves {record.definition}, but the problem is {definition.name}")
    file, _, function = record.spec.entry_point.partition("::")
    entry = PurePosixPath(file)
    if entry.suffix != ".py":
        raise InputError(f"{path}: its entry point is in {file}; call C++ from a Python file, as `load_inline` does")
    modules = entry.with_suffix("").parts
    if not all(name.isidentifier() for name in (*modules, function)):
        raise InputError(f"{path}: the entry point {record.spec.entry_point} is no module and function of Python's")

    files = {str(PurePosixPath(source.path)): source.content.encode() for source in record.sources}
    if str(entry) not in files:
        raise InputError(f"{path}: its sources lack {file}")
    if len(files) < len(record.sources) or files.keys() & {ENTRY, MANIFEST}:
        raise InputError(f"{path}: its sources must have distinct paths, other than {ENTRY} and {MANIFEST}")
    parameters = [f"input_{number}" for number, _ in enumerate(definition.inputs, 1)]
    if record.spec.destination_passing_style:
        parameters += [f"output_{number}" for number, _ in enumerate(definition.outputs, 1)]
    source = ENTRY_SOURCE.format(module=".".join(modules), function=function, parameters=", ".join(parameters))
    files = {name: content for name, content in files.items() if name != "." and is_source(PurePosixPath(name))}
    return solution_of_folder(path, files | {ENTRY: source.encode(), MANIFEST: f'entry = "{ENTRY}"\n'.encode()})
