"""The kernels compile for sm_90, and are interpreted, under the oldest and the newest Triton that a server may have."""

import sys
from pathlib import Path

import pytest

from muse_kernels.api import TRITON_RELEASES
from support.interpreted import run_python

TUNED = {"_window_kernel", "_decode_kernel", "_verify_kernel", "_stream_kernel", "_one_token_kernel"}
TUNED |= {"_direct_kernel", "_skinny_kernel", "_tiled_kernel", "_packed_gemm_kernel"}
TUNED |= {"stage_token_kernel", "place_routes_kernel", "grouped_gemm_kernel", "sum_routes_kernel", "_select_kernel"}
TUNED |= {"_gqa_kernel", "_joined_kernel"}


each_release = pytest.mark.parametrize("release", [TRITON_RELEASES[0], TRITON_RELEASES[-1]])


def folder_of(release):
    if not (folder := Path(sys.prefix, f"triton-{release}")).is_dir():
        pytest.skip(f"needs Triton {release}; `make test` installs it")
    return folder


@each_release
def test_each_tuned_kernel_compiles_without_spills_and_with_its_products_overlapped(release):
    folder = folder_of(release)
    version, *names = run_python("-m", "support.served_kernels", path=[folder], CUDA_VISIBLE_DEVICES="").split()
    assert version.startswith(f"{release}.") and set(names) >= TUNED


@each_release
@pytest.mark.parametrize("check", ["bf16_operations:check", "odd_shapes:attention"])
def test_the_interpreter_has_the_gpus_arithmetic(release, check):
    """Some of attention's masks compare scalars. The check is made in the child, whose failure fails this."""
    run_python("-m", "support.interpreted", f"support.{check}", path=[folder_of(release)])
