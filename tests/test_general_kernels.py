import pytest
import torch

from support import odd_shapes
from support.archives import kernelproof
from support.interpreted import run_interpreted
from support.suites import BOARDS, OPEN_MODELS

OPERATIONS = ["projections", "attention", "experts"]


@pytest.mark.parametrize("board", [*BOARDS, *OPEN_MODELS])
def test_each_bundle_passes_the_scaled_down_judge(board, tmp_path):
    assert kernelproof("bundle", board, "--out", tmp_path).status == 0
    outcome = kernelproof("judge", tmp_path / f"{board}.py", "--device", "cpu", "--out", tmp_path)
    assert outcome.status == 0, outcome


@pytest.mark.parametrize("operation", OPERATIONS)
def test_odd_shapes_under_the_interpreter(operation):
    run_interpreted(f"support.odd_shapes:{operation}")


@pytest.mark.gpu
@pytest.mark.parametrize("operation", OPERATIONS)
def test_odd_shapes_on_the_gpu(operation):
    getattr(odd_shapes, operation)(torch.device("cuda", 0))
