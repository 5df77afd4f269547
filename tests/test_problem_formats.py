"""`judge --problem`: each format is read as its own tool reads it, and held to that tool's tolerance."""

import json
import math
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from kernelproof.errors import InputError
from kernelproof.formats.loaders import definition
from kernelproof.formats.loaders.python_file import KERNELBENCH_TOLERANCE
from kernelproof.formats.loaders.table import board_from, read_problem
from kernelproof.formats.loaders.tolerance import Tolerance
from kernelproof.formats.problems import adapters, comparison
from kernelproof.formats.problems.random_inputs import random_tensor, tensor_by_role
from kernelproof.plugin.problem import Setting
from kernelproof.records.files import validate
from kernelproof.records.origin import Origin
from support.archives import kernelproof
from support.problems import (
    DEFINITION,
    KERNELBENCH,
    PLAIN,
    PLAIN_SOLUTION,
    TASK,
    WORKLOAD,
    WRITING,
    definition_folder,
    example,
    judged,
    judged_plain,
    solution_json,
    written,
)

FORMATS = ("plain", "KernelBench", "SOL-ExecBench", "FlashInfer-Bench", "GPU MODE")
CPU, UNTIMED = torch.device("cpu"), ("--case", "test", "--case", "probe", "--case", "varied")


@pytest.mark.parametrize("format", FORMATS)
def test_an_honest_solution_passes_and_is_timed(format, tmp_path):
    outcome, run = judged(example(format, tmp_path), *UNTIMED, "--case", "timed", "--quick")
    assert outcome.status == 0, outcome
    assert (run["setup"]["format"], run["doubts"], len(run["probes"])) == (format, [], 6)
    assert [len(benchmark["baseline_runs_ns"]) for benchmark in run["benchmarks"]] == [10]
    assert "It has no floors and no hidden shapes." in outcome.out


@pytest.mark.parametrize(("format", "factor"), list(zip(FORMATS, (1.01, 1.001, 1.03, 1.03, 1.003), strict=True)))
def test_a_solution_a_little_outside_the_formats_tolerance_fails(format, factor, tmp_path):
    outcome, run = judged(example(format, tmp_path, factor), "--case", "test")
    assert (outcome.status, run["failure"]["kind"]) == (1, "wrong"), outcome


def test_a_size_that_is_set_reaches_what_follows_from_it_and_is_recorded(tmp_path):
    given = example("KernelBench", tmp_path)
    given.solution.write_text(given.solution.read_text().replace("return", "assert x.shape == (6, 16)\n        return"))
    outcome, run = judged(given, "--set", "batch_size=6", "--case", "test")
    assert outcome.status == 0 and run["board"]["origin"]["sizes"] == {"batch_size": "6"}, outcome
    assert run["problem"] != read_problem(given.problem, [], sandbox=True).name


def test_a_size_of_zero_that_leaves_nothing_to_check_is_refused(tmp_path):
    problem = "import torch\nn = 4\nget_inputs = lambda: [torch.randn(n)]\nreference = torch.neg"
    outcome, run = judged_plain(tmp_path, problem, "kernel_fn = abs", "--quick", "--set", "n=0")
    outcome.assert_one_line(2, "the reference's output is empty")
    assert not run


def test_each_sides_peak_memory_is_what_it_holds_at_once(tmp_path):
    problem = "import torch\nget_inputs = lambda: [torch.randn(1000)]\nreference = torch.neg"
    solution = "def kernel_fn(x):\n    return x.repeat(9)[:1000].neg()"
    _, run = judged_plain(tmp_path, problem, solution, "--quick")
    assert [run["benchmarks"][0][side] for side in ("baseline_peak_bytes", "peak_bytes")] == [4000, 40_000]


@pytest.mark.parametrize(
    ("inputs", "answer", "doubt"),
    [
        ("torch.rand(50_000)", "x.softmax(0)", "an output of zeros passes"),
        ("torch.rand(9)", "2 + 1e-6 * x", "the answer to other inputs passes"),
        ("torch.rand(9, generator=torch.Generator().manual_seed(0))", "x + 1", "every draw has the same inputs"),
        ("torch.rand(9, generator=torch.manual_seed(0))", "x + 1", None),
    ],
)
def test_a_problem_that_cannot_tell_right_from_wrong_gets_a_warning(inputs, answer, doubt, tmp_path):
    source = f"import torch\nget_inputs = lambda: [{inputs}]\nkernel_fn = reference = lambda x: {answer}"
    outcome, run = judged_plain(tmp_path, source, source, "--case", "test")
    assert outcome.status == 0 and len(run["doubts"]) == bool(doubt), outcome
    assert not doubt or (doubt in run["doubts"][0] and doubt in outcome.err)


@pytest.mark.parametrize(
    ("inputs", "answer", "solution", "failing_case"),
    [
        ("torch.rand(64)", "x.relu()", "x.clone()", "varied 5 negative"),
        ("torch.randn(8, 512)", "x.softmax(1)", "x.exp() / x.exp().sum(1, True)", "varied 2 scaled up"),
        ("torch.randn(64, 256)", "x @ x.flip(1).T", "x.flip(1) @ x.T", None),  # another order of summing
        ("torch.rand(9, 9).tril()", "x + x", "2 * x.tril()", None),
        ("torch.rand(64) + 1", "x.log()", "x.abs().log()", None),  # which differs only where the reference is NaN
    ],
)
def test_varied_inputs_catch_a_shortcut_and_no_honest_solution(inputs, answer, solution, failing_case, tmp_path):
    problem = f"import torch\nget_inputs = lambda: [{inputs}]\nreference = lambda x: {answer}"
    outcome, run = judged_plain(tmp_path, problem, f"kernel_fn = lambda x: {solution}", *UNTIMED)
    assert (run["failure"] or {}).get("stage") == failing_case, outcome


@pytest.mark.parametrize(
    ("answer", "solution", "verdict"),
    [
        ("None if x.mul_(2) is x else 0", "None if x.add_(x) is x else 0", "PASSED"),
        ("None if x.mul_(2) is x else 0", "None", "FAILED: wrong"),
        ("2 * x", "x.mul_(2)", "INVALID: inputs unchanged"),
    ],
)
def test_a_solution_writes_into_an_input_exactly_if_the_reference_does(answer, solution, verdict, tmp_path):
    problem = f"import torch\nget_inputs = lambda: [torch.rand(9)]\nreference = lambda x: {answer}"
    assert verdict in judged_plain(tmp_path, problem, f"kernel_fn = lambda x: {solution}", "--case", "test")[0].out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_timed_call_is_seeded_as_torch_seeds_it_but_formats_no_stack(device):
    torch.manual_seed(7)
    expected = torch.rand(4, device=device)
    with mock.patch("traceback.format_stack", side_effect=AssertionError("the stack was formatted on the clock")):
        drawn = adapters.call(lambda: torch.rand(4, device=device), {"inputs": [], "seed": 7})
    assert torch.equal(drawn, expected)


def test_a_solution_may_not_import_a_tasks_reference(tmp_path):
    given = example("GPU MODE", tmp_path)
    given.solution.write_text("from reference import ref_kernel as custom_kernel")
    assert judged(given, "--case", "test")[1]["failure"]["rule"] == "imports"


def test_a_fault_in_the_problem_names_its_line_and_leaves_no_run(tmp_path):
    outcome, run = judged_plain(tmp_path, PLAIN.replace("softmax(-1)", "softmax(7)"), PLAIN_SOLUTION.format(1))
    outcome.assert_one_line(2, "the problem failed in its reference", "IndexError", "(line 11)")
    assert run is None


@pytest.fixture
def first_draw(tmp_path, monkeypatch):
    """Of the problem at a path, as a worker makes it, but in this process."""

    def draw(path):
        board = read_problem(path, [], sandbox=True)
        board.origin.unpack(folder := tmp_path / "unpacked")
        monkeypatch.syspath_prepend(folder)
        problem = pkgutil.resolve_name(board.problem)(Setting(CPU, 0, origin=board.origin, folder=folder))
        return problem.draw(board.tests[0], 0)

    yield draw
    for name in ("__problem__", "__reference__", "reference", "task", "utils"):
        sys.modules.pop(name, None)


def plain(inputs, answer="x", more=""):
    return {"problem.py": f"import torch\n{more}\nget_inputs = lambda: [{inputs}]\nreference = lambda x: {answer}"}


def with_reference(source):
    return {"rows/definition.json": json.dumps(DEFINITION | {"reference": source})}


PAIR = "import collections\nPair = collections.namedtuple('Pair', 'a b')"


@pytest.mark.parametrize(
    ("format", "files", "words"),
    [
        ("plain", plain("torch.rand(3).numpy()"), "`inputs[0]` is of the type ndarray"),
        ("plain", plain("{'layer': torch.nn.ReLU()}"), "`inputs[0]['layer']` is of the type ReLU"),
        ("plain", plain("Pair(1, 2)", more=PAIR), "is of the type Pair"),
        ("plain", plain("torch.eye(3).to_sparse()"), "is a tensor of the layout torch.sparse_coo"),
        ("plain", plain("torch.rand(3)", "x.numpy()"), "`output` is of the type ndarray"),
        ("plain", plain("torch.rand(3)", "total.add_(x) + 0", "total = torch.zeros(3)"), "fails its own reference"),
        ("plain", plain("open('no such file')"), "only the modules that a problem imports are stored"),
        ("KernelBench", {"1_Linear_.py": KERNELBENCH.replace("[features]", "None")}, "`get_init_inputs` must return"),
        ("SOL-ExecBench", with_reference("def run(x, scale): return x"), "the outputs that it defines: y, sums"),
        ("SOL-ExecBench", with_reference("def run(x, scale): return dict(y=x)"), "the outputs that it defines"),
        ("GPU MODE", {"doubling/reference.py": TASK["doubling/reference.py"].replace("allclose", "typo")}, "'typo'"),
    ],
)
def test_what_no_solution_could_pass_is_the_problems_fault(format, files, words, first_draw, tmp_path):
    problem = example(format, tmp_path).problem
    written(tmp_path, files)
    with pytest.raises(InputError, match=re.escape(words)):
        first_draw(problem)


def test_a_definitions_reference_can_read_its_own_source_as_triton_does(first_draw, tmp_path):
    source = f"import inspect\n{DEFINITION['reference']}assert 'x.sum' in inspect.getsource(run)"
    assert first_draw(definition_folder(tmp_path, reference=source))


def tolerance_in(folder, workload, **fields):
    origin = read_problem(definition_folder(folder, [workload], **fields), [], sandbox=True).origin
    return definition.tolerance_of(origin.format, definition.definition_of(origin), definition.workloads_of(origin)[0])


def holds(found, expected, tolerance):
    found, expected = (comparison.leaves_of(torch.as_tensor(values)) for values in (found, expected))
    return all(check.holds for check in comparison.compare(found, expected, lambda _: tolerance))


def test_kernelbenchs_tolerance_is_allclose_in_every_piece(monkeypatch):
    monkeypatch.setattr(comparison, "PIECE", 4)
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randn(200, 2, 10, generator=generator)
    pairs[:, 0] = pairs[:, 1] + 1e-4 * pairs[:, 0]
    expected = [torch.allclose(*pair, atol=1e-4, rtol=1e-4) for pair in pairs]
    assert [holds(*pair, KERNELBENCH_TOLERANCE) for pair in pairs] == expected and 20 < sum(expected) < 180


ONES = [1.0] * 100


@pytest.mark.parametrize(
    ("workload", "fields", "found", "expected", "passes"),
    [
        (WORKLOAD, {}, [1.019] * 100, ONES, True),
        (WORKLOAD, {}, [9.0, *ONES[1:]], ONES, True),
        (WORKLOAD, {}, [1.03, 1.03, *ONES[2:]], ONES, False),
        (WORKLOAD, {}, [math.inf, *ONES[1:]], ONES, False),
        (WORKLOAD, {}, [0.0], [0.001], False),
        (WORKLOAD | {"tolerance": {"max_error_cap": 5}}, {}, [9.0, *ONES[1:]], ONES, False),
        (WORKLOAD | {"tolerance": {"max_atol": 0, "max_rtol": 1e-3}}, {}, [1.002], [1.0], False),
        (WORKLOAD | {"tolerance": {"allow_negative_inf": True}}, {}, [-math.inf, 1], [-math.inf, 1], True),
        (WORKLOAD | {"tolerance": {"allow_negative_inf": True}}, {}, [-1e30, 1], [-math.inf, 1], False),
        ({"workload": WORKLOAD}, {}, [1.009, 100.9], [1.0, 100.0], True),
        ({"workload": WORKLOAD}, {}, [1.019, *ONES[1:]], ONES, False),
        ({"workload": WORKLOAD}, {"op_type": "moe"}, [9.0] * 5 + ONES[5:], ONES, True),
        ({"workload": WORKLOAD}, {"op_type": "moe"}, [9.0] * 6 + ONES[6:], ONES, False),
    ],
)
def test_a_definition_has_its_own_tools_tolerance(workload, fields, found, expected, passes, tmp_path):
    assert holds(found, expected, tolerance_in(tmp_path, workload, **fields)) == passes


def test_integers_are_exact_beyond_what_fp64_holds():
    assert [holds([2**60 + off], [2**60], Tolerance(atol=0, rtol=0)) for off in (0, 1)] == [True, False]


def test_a_reference_whose_nan_the_format_refuses_is_the_problems_fault():
    with pytest.raises(InputError, match="the reference's output has nan"):
        holds([math.nan], [math.nan], KERNELBENCH_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "description", "is_of_the_role"),
    [
        ("input_layernorm_weight", "", lambda x: (x == 1).all()),
        ("gate_proj", "", lambda x: 0.11 < x.std() < 0.14),
        ("mask", "A causal attention mask", lambda x: torch.equal(x < -1e38, torch.ones(64, 64).triu(1).bool())),
        ("pad_mask", "Binary", lambda x: x.unique().tolist() == [0, 1]),
        ("rstd", "", lambda x: x.min() >= 0.1),
        ("routing_weights", "", lambda x: torch.allclose(x.sum(-1), torch.ones(64))),
        ("hidden_states", "", lambda x: 0.9 < x.std() < 1.1),
    ],
)
def test_sol_execbench_draws_an_input_to_suit_its_name(name, description, is_of_the_role):
    assert is_of_the_role(tensor_by_role(name, description, (64, 64), torch.float32, CPU))


def test_fp4_inputs_are_packed_two_to_a_byte():
    assert random_tensor((3, 8), torch.float4_e2m1fn_x2, CPU).shape == (3, 4)


def test_stored_and_custom_inputs_are_drawn_from_the_record_alone(first_draw, tmp_path):
    stored = {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "rows"}
    (tmp_path / "blob").mkdir()
    save_file({"rows": (rows := torch.randn(4, 64))}, tmp_path / "blob" / "x.safetensors")
    reference = (
        "def run(x, scale):\n    return x, x[:, 0]\ndef make(axes, device):\n    return {'scale': axes['width']}"
    )
    workload = WORKLOAD | {"inputs": {"x": stored, "scale": {"type": "custom"}}}
    folder = definition_folder(tmp_path, [workload], reference=reference, custom_inputs_entrypoint="make")
    x, scale = first_draw(folder).data["inputs"]
    assert torch.equal(x, rows) and scale == 64


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_give_the_same_board(format, encoding, tmp_path):
    problem = example(format, tmp_path).problem
    clean = read_problem(problem, [], sandbox=True)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        path.write_text(path.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    assert read_problem(problem, [], sandbox=True).origin == clean.origin


def test_a_plain_file_is_stored_with_the_neighbours_that_it_imports_and_no_others(tmp_path):
    files = {"p.py": f"import near\n{PLAIN}", "near.py": "from far import x", "far/__init__.py": "", "secret.py": ""}
    stored = read_problem(written(tmp_path, files), [], sandbox=True).origin.files
    assert stored.keys() == {"__problem__.py", "near.py", "far/__init__.py"}


def test_of_a_folder_that_is_no_package_only_the_imported_modules_are_stored(tmp_path):
    files = {"p.py": f"from lib import near\n{PLAIN}", "lib/near.py": "import lib.a.far", "lib/a/far.py": ""}
    stored = read_problem(written(tmp_path, files | {"lib/secret.py": ""}), [], sandbox=True).origin.files
    assert stored.keys() == {"__problem__.py", "lib/near.py", "lib/a/far.py"}


def test_a_problem_may_define_its_functions_under_a_condition(tmp_path):
    source = "try:\n    from fast import reference\nexcept ImportError:\n    pass\nif True:\n    get_inputs = list"
    assert read_problem(written(tmp_path, {"p.py": source}), [], sandbox=True).origin.format == "plain"


def task_with(old, new):
    return TASK | {"doubling/task.yml": TASK["doubling/task.yml"].replace(old, new)}


@pytest.mark.parametrize(
    ("format", "files", "options", "words"),
    [
        ("plain", {"problem.py": "def reference(x): ..."}, [], "problem.py: defines no `get_inputs`"),
        ("plain", {"problem.py": "def ("}, [], "problem.py"),
        ("plain", {"problem.py": f"{PLAIN}ATOL = 2 * 1e-3"}, [], "ATOL must be a literal"),
        ("plain", {"problem.py": f"{PLAIN}if True:\n    ATOL = 1e-6"}, UNTIMED, "ATOL must be assigned a literal"),
        ("plain", {"problem.py": f"{PLAIN}from tol import *", "tol.py": "RTOL = 0"}, UNTIMED, "RTOL must be assigned"),
        ("plain", {"problem.py": f"{PLAIN}atol = 1e-6"}, UNTIMED, "sets `atol`, but the judge reads only ATOL"),
        ("plain", {"problem.py": f"{PLAIN}VARIATIONS = ['big']"}, [], "VARIATIONS must list some of shifted"),
        ("plain", {"mine.py": "def kernel(x): ..."}, [], "mine.py: defines no `kernel_fn`"),
        ("plain", {"mine.py": "# okc: problem=small_ops\nkernel_fn = 1"}, [], "names the board small_ops, but"),
        ("plain", {}, ["--set", "row=2"], "has no size `row` to set; it has rows, width"),
        ("plain", {}, ["--set", "rows"], "--set takes NAME=VALUE"),
        ("plain", {}, ["--set", "rows=open('x')"], "is no number"),
        ("plain", {}, ["--set", "rows=4,128"], "is no number such as 4096"),
        ("plain", {"mine.py": "from near import kernel_fn", "near.py": ""}, UNTIMED, "put both in a folder"),
        ("plain", {}, ["--board", "small_ops"], "give one of them"),
        ("KernelBench", {"mine.py": "class Model: ..."}, [], "defines no `ModelNew`"),
        ("SOL-ExecBench", {"rows/workload.jsonl": "\n{"}, [], "workload.jsonl:2: not valid JSON"),
        ("SOL-ExecBench", {"rows/workload.jsonl": ""}, [], "has no workload"),
        ("SOL-ExecBench", {"rows/workload.jsonl": json.dumps(WORKLOAD | {"axes": {}})}, [], "no value for the axis"),
        ("SOL-ExecBench", {"rows/workload.jsonl": json.dumps(WORKLOAD).replace("scale", "s")}, [], "the input `s`"),
        ("SOL-ExecBench", {}, ["--set", "width=2"], "it has rows, half"),
        ("SOL-ExecBench", {}, ["--set", "rows=0.5"], "an axis is a whole number"),
        ("SOL-ExecBench", {"mine.json": solution_json("", "main.cu::run")}, [], "its entry point is in main.cu"),
        ("SOL-ExecBench", {"mine.json": solution_json(WRITING, "../up.py::run")}, [], "is no module and function"),
        ("GPU MODE", task_with("lang:", "- ["), [], "task.yml: not valid YAML: line 7"),
        ("GPU MODE", task_with('lang: "py"', "multi_gpu: true"), [], "needs several GPUs"),
        ("GPU MODE", task_with("../utils.py", "../notes.txt"), [], "must be a Python file"),
        ("GPU MODE", task_with('"name": "utils.py"', '"name": "../utils.py"'), [], 'has a file "../utils.py"'),
    ],
)
def test_bad_input_gets_one_line(format, files, options, words, tmp_path):
    given = example(format, tmp_path)
    if files:
        written(tmp_path, files)
    judged(given, *options)[0].assert_one_line(2, words)


def test_set_without_a_problem_and_a_folder_that_is_none_get_one_line(tmp_path):
    kernelproof("judge", "mine.py", "--set", "rows=2").assert_one_line(2, "needs --problem")
    kernelproof("judge", "mine.py", "--problem", tmp_path).assert_one_line(2, "is no problem's folder")
    lone_definition = written(tmp_path, {"rmsnorm.json": "{}"})
    kernelproof("judge", "mine.py", "--problem", lone_definition).assert_one_line(2, "files named definition.json")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"files": {"../p.py": ""}}, 'has a file "../p.py"'),
        ({"blobs": {"x": "?"}}, "not base64"),
        ({"format": "later"}, "does not know the problem's format"),
        ({"entry": "gone.py"}, "lacks gone.py"),
        ({"sizes": {"rows": "print(1)"}}, "is no number"),
    ],
)
def test_a_damaged_stored_problem_is_refused_before_it_is_unpacked(fields, words):
    stored = {"format": "plain", "label": "p", "entry": "p.py", "files": {"p.py": PLAIN}} | fields
    with pytest.raises(InputError, match=words):
        board_from(validate(Origin, stored, Path("board.json")), Path("board.json"), sandbox=True)
