"""Every scored case compiles for sm_90, here with no GPU."""

import importlib.util
import sys

import pytest
import torch

from kernelproof.archive.bundle import bundle
from kernelproof.problems.registry import BOARDS
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from muse_kernels.projections.skinny import SkinnyTiling
from muse_kernels.projections.tilings import LINEAR_TILINGS
from support.empty_cases import arguments
from support.sm90 import compiling


@pytest.mark.parametrize("board", BOARDS)
def test_scored_cases_compile_without_spills_and_fit_an_sm(board, tmp_path, monkeypatch):
    (tmp_path / "submission.py").write_bytes(bundle(BOARDS[board]))
    spec = importlib.util.spec_from_file_location("submission", tmp_path / "submission.py")
    kernels = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "submission", kernels)
    spec.loader.exec_module(kernels)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight: x.new_empty(len(x), len(weight)))

    launches = []
    with compiling(launches.append):
        for case in BOARDS[board].scored:
            kernels.kernel_fn(*arguments(board, kernels, case.params))
    assert len(launches) >= 6
    for launch in {launch.compiled.hash: launch for launch in launches}.values():
        assert launch.registers_and_spills()[1] == 0, (launch.compiled.name, launch.arguments.get("plan"))
        assert launch.compiled.metadata.shared <= MOST_SHARED_BYTES


def test_skinny_tilings_cover_their_matrix_and_ctas_that_wait_for_each_other_fit_at_once():
    for (n, k, parts), tilings in LINEAR_TILINGS.items():
        for tiling in (tiling for tiling in tilings.values() if isinstance(tiling, SkinnyTiling)):
            bands, rest = divmod(n * parts, 16 * tiling.strips)
            assert rest == 0 and k % (64 * tiling.warps * tiling.splits) == 0 and tiling.strips <= 4
            assert tiling.splits == 1 or bands * tiling.splits <= H200_SMS
