"""A folder with one of GPU MODE's tasks: a `task.yml` that names its files, its tests and its benchmarks."""

from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, JsonValue

from kernelproof.errors import InputError
from kernelproof.formats.loaders.gathering import gathered, plain_file, text_of
from kernelproof.formats.loaders.reference_board import distinct, reference_board
from kernelproof.formats.loaders.sizes import require_known, values_of
from kernelproof.formats.loaders.tolerance import OWN_CHECK
from kernelproof.plugin.board import Board
from kernelproof.records.base import Record
from kernelproof.records.files import nested_too_deeply, require_within_limits, validate
from kernelproof.records.origin import Origin

GPU_MODE, TASK, REFERENCE = "GPU MODE", "task.yml", "reference.py"
SUBMISSION = "@SUBMISSION@"
Arguments = Annotated[list[dict[str, JsonValue]], Field(min_length=1)]  # of `generate_input`, for each case


class TaskFile(Record):
    name: str
    source: str


class Harness(Record):
    main: str = "eval.py"


class Task(Record):
    files: list[TaskFile]
    description: str = ""
    config: Harness = Harness()
    multi_gpu: bool = False
    tests: Arguments
    benchmarks: Arguments


def _task(text: str, where: Path) -> Task:
    try:
        document = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{where}: not valid YAML: line {error.problem_mark.line + 1}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise nested_too_deeply(where) from None
    require_within_limits(document, where)
    if not isinstance(document, dict):
        raise InputError(f"{where}: expected a mapping with `files`, `tests` and `benchmarks`")
    task = validate(Task, document, where)
    if task.multi_gpu:
        raise InputError(f"{where}: the task needs several GPUs, and the judge times one")
    return task


def _source_of(file: TaskFile, folder: Path) -> Path:
    """Tasks share files, which lie up to two folders above them."""
    path = folder / file.source
    if "\0" in file.source or path.suffix != ".py" or not path.resolve().is_relative_to((folder / "../..").resolve()):
        raise InputError(f"{folder / TASK}: {file.source} must be a Python file, at most two folders above the task")
    return plain_file(path)


def read(folder: Path, sizes: dict[str, str]) -> Origin:
    task = _task(text_of(folder / TASK), folder / TASK)
    files = [file for file in task.files if file.source != SUBMISSION and file.name != task.config.main]
    paths = {file.name: _source_of(file, folder) for file in files} | {TASK: folder / TASK}
    return gathered(folder, paths, format=GPU_MODE, label=folder.resolve().name, entry=REFERENCE, sizes=sizes)


def _cases(listed: list[dict[str, Any]], sizes: dict[str, Any]) -> list[dict[str, Any]]:
    """The judge gives every call a seed of its own, so cases that differ only in theirs count once."""
    cases = []
    for given in listed:
        arguments = {name: sizes.get(name, value) for name, value in given.items() if name != "seed"}
        cases.append({"arguments": arguments, "takes_a_seed": "seed" in given})
    return distinct(cases)


def board_of(origin: Origin, where: Path) -> Board:
    task, sizes = _task(origin.files.get(TASK, ""), where / TASK), values_of(origin.sizes)
    names = dict.fromkeys(name for given in (*task.tests, *task.benchmarks) for name in given if name != "seed")
    require_known(sizes, names, where)
    return reference_board(
        origin,
        problem="gpu_mode:GpuModeProblem",
        adapter="gpu_mode",
        defines="custom_kernel",
        statement=f"{task.description.strip()}\n\nThe task's own `check_implementation` checks an output.".strip(),
        tests=_cases(task.tests, sizes),
        timed=_cases(task.benchmarks, sizes),
        bounds=lambda _: {OWN_CHECK: 0},
        private_modules=(Path(REFERENCE).stem,),
    )
