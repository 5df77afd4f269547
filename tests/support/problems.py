"""Small problems in each format, each with an honest solution whose `{}` takes a factor that can spoil it."""

import json
from dataclasses import dataclass
from pathlib import Path

from support.archives import kernelproof

PLAIN = """import torch

rows, width = 8, 64


def get_inputs():
    return [torch.randn(rows, width), 0.5]


def reference(x, scale):
    return (scale * x).softmax(-1)
"""
PLAIN_SOLUTION = "def kernel_fn(x, scale):\n    return (x * scale).log_softmax(-1).exp() * {}\n"

KERNELBENCH = '''import torch
import torch.nn as nn


class Model(nn.Module):
    """A projection, a batch norm and dropout, transposed."""

    def __init__(self, features):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, 2 * features), nn.BatchNorm1d(2 * features), nn.Dropout(0.25))

    def forward(self, x):
        return self.layers(x).T


batch_size = features = 16
shape = (batch_size, features)


def get_inputs():
    return [torch.rand(shape)]


def get_init_inputs():
    return [features]
'''
KERNELBENCH_SOLUTION = """import torch
import torch.nn.functional as F


class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.renamed = torch.nn.Linear(width, 2 * features)

    def forward(self, x):
        return F.dropout(F.batch_norm(self.renamed(x), None, None, training=True), 0.25).T * {}
"""

DEFINITION = {
    "name": "scaled_rows",
    "description": "Scales rows, and sums them.",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 32},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "float32"}, "scale": {"shape": None, "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}, "sums": {"shape": ["rows"], "dtype": "float32"}},
    "reference": "def run(x, scale):\n    return x * scale, x.sum(-1)\n",
}
WORKLOAD = {
    "uuid": "a",
    "axes": {"rows": 4},
    "inputs": {"x": {"type": "random"}, "scale": {"type": "scalar", "value": 3}},
}
RETURNING = "def run(x, scale):\n    return dict(sums=x.sum(1), y=scale * x * {})\n"
WRITING = "def scale_rows(x, scale, y, sums):\n    y.copy_(scale * x * {})\n    sums += x.sum(1)\n"

TASK = {
    "doubling/task.yml": """files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "../eval.py"}
lang: "py"
description: Double a vector.
config:
  main: "eval.py"
tests:
  - {"size": 33, "seed": 1}
benchmarks:
  - {"size": 500, "seed": 2}
  - {"size": 500, "seed": 3}
""",
    "utils.py": "import torch\n\nVector = torch.Tensor\n",
    "doubling/task.py": "from utils import Vector\n\ninput_t = tuple[Vector, Vector]\n",
    "doubling/reference.py": """import torch


def generate_input(size, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    return torch.randn(size, generator=generator, device="cuda"), torch.empty(size).cuda()


def ref_kernel(data):
    return 2 * data[0]


def check_implementation(data, output):
    return torch.allclose(output, ref_kernel(data), rtol=1e-3), "not doubled"
""",
}
TASK_SOLUTION = """import torch
from task import input_t


def custom_kernel(data: input_t):
    return torch.mul(data[0], 2 * {}, out=data[1])
"""


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


def definition_folder(folder, workloads=(WORKLOAD,), **fields):
    lines = "".join(f"{json.dumps(workload)}\n" for workload in workloads)
    files = {"rows/definition.json": json.dumps(DEFINITION | fields), "rows/workload.jsonl": lines}
    return written(folder, files).parent


def solution_json(source, entry_point="kernels/rows.py::scale_rows"):
    sources = [{"path": entry_point.partition("::")[0], "content": source}]
    return json.dumps({"definition": DEFINITION["name"], "spec": {"entry_point": entry_point}, "sources": sources})


@dataclass
class Example:
    problem: Path
    solution: Path


def example(format, folder, factor=1):
    """Writes the problem and its solution into the folder."""
    if format == "plain":
        problem, solution = written(folder, {"problem.py": PLAIN}), {"mine.py": PLAIN_SOLUTION.format(factor)}
    elif format == "KernelBench":
        problem = written(folder, {"1_Linear_.py": KERNELBENCH})
        solution = {"mine.py": KERNELBENCH_SOLUTION.format(factor)}
    elif format == "SOL-ExecBench":
        problem, solution = definition_folder(folder), {"mine.json": solution_json(WRITING.format(factor))}
    elif format == "FlashInfer-Bench":
        problem, solution = definition_folder(folder, [{"workload": WORKLOAD}]), {"mine.py": RETURNING.format(factor)}
    else:
        problem, solution = written(folder, TASK).parent, {"mine.py": TASK_SOLUTION.format(factor)}
    return Example(problem, written(folder, solution))


def judged(given, *options):
    """The command's outcome, and the run if it has saved one."""
    out = given.solution.with_name("run.json")
    arguments = given.solution, "--problem", given.problem, "--device", "cpu", "--no-peer", "--out", out
    outcome = kernelproof("judge", *arguments, *options)
    return outcome, json.loads(out.read_text()) if out.exists() else None


def judged_plain(folder, problem, solution, *options):
    return judged(Example(written(folder, {"problem.py": problem}), written(folder, {"mine.py": solution})), *options)
