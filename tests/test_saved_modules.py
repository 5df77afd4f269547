"""What any release has saved loads, and a file that is something else gets an error that names it."""

import tarfile
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from muse_kernels import Linear, Nvfp4Experts
from muse_kernels.api.prepared import FILE_FORMATS, RECORDS
from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.moe.problem import Widths
from support.archives import REPOSITORY
from support.modules import assert_same
from support.saved_modules import saved_modules


@pytest.fixture(scope="module")
def fresh():
    """With the padding and the choice of path of the releases that wrote the files."""

    def widths(hidden, inner, _activation):
        return Widths(*(rounded_up(width, 1024) for width in (hidden, inner, hidden)))

    with mock.patch.multiple("muse_kernels.moe.stream.weights", stream_widths=widths, MOST_STREAM_TOP_K=8):
        return saved_modules()


@pytest.mark.parametrize("version", FILE_FORMATS)
def test_the_files_of_each_format_load_as_the_modules_that_were_saved(version, fresh, tmp_path):
    with tarfile.open(REPOSITORY / "tests" / "data" / f"saved_{version}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    for name, module in fresh.items():
        with safe_open(tmp_path / name, "pt") as file:
            assert file.metadata()["muse_kernels"] == version
        assert_same(type(module).load(tmp_path / name, "cpu"), module)


def test_a_saved_file_names_no_class_of_ours_and_has_a_dense_matrix_as_it_was_given(fresh, tmp_path):
    for name, module in fresh.items():
        module.save(tmp_path / name)
        with safe_open(tmp_path / name, "pt") as file:
            names = repr((file.metadata(), file.keys()))
        assert not any(record.__name__ in names for record in RECORDS)
        assert_same(type(module).load(tmp_path / name, "cpu"), module)
    Linear(weight := torch.randn(512, 4096).bfloat16()).save(tmp_path / "dense")
    torch.testing.assert_close(load_file(tmp_path / "dense"), {"weight": weight}, atol=0, rtol=0)


def test_a_file_that_is_not_this_modules_is_named(tmp_path):
    Linear(torch.ones(4, 4)).save(path := tmp_path / "saved")
    with safe_open(path, "pt") as file:
        about, tensors = file.metadata(), load_file(path)
    save_file(tensors, tmp_path / "foreign")
    save_file(tensors, tmp_path / "newer", about | {"muse_kernels": "99"})
    save_file({"weight": torch.ones(1)}, tmp_path / "damaged", about)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    causes = {
        "foreign": "not written by",
        "newer": "has format 99",
        "damaged": "is damaged",
        "cut": "not a safetensors",
    }
    for name, cause in (causes | {"absent": "no such file"}).items():
        with pytest.raises((ValueError, FileNotFoundError), match=f"{name}: .*{cause}"):
            Linear.load(tmp_path / name, "cpu")
    with pytest.raises(ValueError, match="holds the module Linear, not Nvfp4Experts"):
        Nvfp4Experts.load(path, "cpu")


@pytest.mark.parametrize(
    ("n", "dtype", "shares"),
    [(1280, torch.bfloat16, (0.77, 1.77)), (256, torch.bfloat16, (1, 1.77)), (256, torch.float32, (1, 2))],
)
def test_a_tuned_linear_holds_one_copy_unless_it_is_told_to_keep_its_rows(n, dtype, shares, tmp_path):
    weight = torch.randn(n, 8192, generator=torch.Generator().manual_seed(0)).to(dtype)
    for keep_rows in (False, True):
        Linear(weight, keep_rows=keep_rows).save(tmp_path / str(keep_rows))
        for module in (Linear(weight, keep_rows=keep_rows), Linear.load(tmp_path / str(keep_rows), "cpu")):
            held = sum(buffer.untyped_storage().nbytes() for buffer in module.buffers())
            assert held / weight.nbytes == pytest.approx(shares[keep_rows], abs=0.02)
    torch.testing.assert_close(load_file(tmp_path / "False"), load_file(tmp_path / "True"), atol=0, rtol=0)


def test_a_tuned_linear_that_stays_in_rows_does_not_see_a_later_change_to_the_original():
    module = Linear(weight := torch.ones(256, 8192, dtype=torch.bfloat16))
    weight.zero_()
    assert module.packed_0.shape == (256, 1, 8192) and module.packed_0.eq(1).all()
