"""The library's solutions to the seven pipelines, and the published one to `small_ops`."""

import pytest
import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.registry import find_board
from kernelproof.shipped.small_ops.cases import OPERATIONS
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from support import pipelines
from support.archives import REPOSITORY, kernelproof
from support.interpreted import run_interpreted
from support.odd_shapes import assert_holds
from support.sm90 import compiling
from support.solutions import problem_of, solution_of
from support.suites import PIPELINES

CHECKS = ["any_shape_and_stride", "paths_of_large_batches", "paths_of_wide_layers", "autograd", "wrong_arguments"]
CHECKS += ["masked_words", "second_order", "no_bias", "no_gradient", "each_path_of_wide_logits"]
MORE_WORKLOADS = [
    ("int4_linear_silu", 3),
    ("int4_linear_silu", 15),
    ("int4_swiglu_experts", 9),
    ("rmsnorm_fp8_linear", 9),
]
SMALL_OPS = REPOSITORY / "boards" / "small_ops" / "solution"


@pytest.mark.parametrize("board", PIPELINES)
def test_each_bundle_passes_the_scaled_down_judge(board, tmp_path):
    assert kernelproof("bundle", board, "--out", tmp_path).status == 0
    outcome = kernelproof("judge", tmp_path / f"{board}.py", "--device", "cpu", "--out", tmp_path)
    assert outcome.status == 0, outcome


def test_the_triton_solution_solves_small_ops(tmp_path):
    cases = "--case", "small", "--case", "probe", "--case", "hidden 1"
    outcome = kernelproof("judge", SMALL_OPS, "--device", "cpu", *cases, "--out", tmp_path)
    assert outcome.status == 0, outcome


def test_the_solution_of_small_ops_compiles_for_hopper():
    """The interpreter takes annotations that the compiler refuses."""
    problem = problem_of("small_ops")
    with compiling((launches := []).append):
        for case in find_board("small_ops").small:
            solution_of("small_ops")(problem.draw(case, seed=0).data)
    assert [launch.compiled.name for launch in launches] == [f"_{op}_kernel" for op in OPERATIONS]
    assert not any(launch.overwritten_wgmma_operands() for launch in launches)


@pytest.mark.parametrize("check", CHECKS)
def test_under_the_interpreter(check):
    run_interpreted(f"support.pipelines:{check}")


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_on_the_gpu(check):
    getattr(pipelines, check)(torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize("board", PIPELINES)
def test_every_workload_is_right_on_the_gpu_and_a_planned_launch_gives_the_same(board):
    problem = problem_of(board, "cuda")
    for case in find_board(board).scored:
        trial = problem.draw(case, seed=0)
        assert_holds(trial.check(trial.data, first := solution_of(board)(trial.data)))
        torch.testing.assert_close(solution_of(board)(trial.data), first, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_tokens_ties_between_two_fp8_codes_mostly_go_the_references_way():
    """With the norm cancelled instead of rounded step by step, a simulation has some 180 rows that far off."""
    problem = problem_of("rmsnorm_fp8_linear", "cuda")
    far = 0
    for seed in range(40):
        data = problem.draw(Case("ties", {"m": 1000, "k": 1024, "n": 256}), seed).data
        ours, expected = solution_of("rmsnorm_fp8_linear")(data).float(), problem.reference(data).float()
        far += int(((ours - expected).norm(dim=1) > 0.0055 * expected.norm(dim=1)).sum())
    assert far < 90


@pytest.mark.parametrize(("board", "workload"), [*((board, 16) for board in PIPELINES), *MORE_WORKLOADS])
def test_each_kernel_compiles_for_hopper_without_spills(board, workload):
    with compiling((launches := []).append):
        solution_of(board)(problem_of(board).draw(find_board(board).scored[workload - 1], seed=0).data)
    assert launches
    for launch in launches:
        assert launch.registers_and_spills()[1] == 0 and not launch.garbles_e4m3(), launch.compiled.name
        assert launch.compiled.metadata.shared <= MOST_SHARED_BYTES
        assert not launch.overwritten_wgmma_operands(), launch.compiled.name
