import functools
import gc
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from kernelproof.cli import progress
from kernelproof.judge.host import process
from kernelproof.rules.serving import SERVED_BOARD
from support.archives import MOE, REPOSITORY, edited, regenerate_checksums, renew_pages
from support.collector import collect_seldom
from support.forking import forked_subprocess

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # for workers, whose spinning threads would hold up other tests
torch.set_num_threads(1)  # the tests run in parallel themselves
collect_seldom()


def pytest_collection_modifyitems(items):
    gc.freeze()  # torch's objects, which the collector would walk again and again
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def ledger(tmp_path, monkeypatch):
    """No test reads or writes the user's."""
    monkeypatch.setenv("KERNELPROOF_LEDGER", str(path := tmp_path / "state" / "ledger.jsonl"))
    return path


@pytest.fixture(autouse=True)
def no_signs_of_life(monkeypatch):
    """On a busy machine they would add a line to what a test expects on the standard error."""
    monkeypatch.setattr(progress, "EVERY_S", 3600)


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(process, "subprocess", forked_subprocess())


@pytest.fixture(scope="session")
def present_archive(tmp_path_factory):
    """The published one without its history, which every test would copy and few would read."""
    root = tmp_path_factory.mktemp("present")
    for folder in ("boards", "results"):
        shutil.copytree(REPOSITORY / folder, root / folder)
    for file in ("SHA256SUMS", "README.md"):
        shutil.copy(REPOSITORY / file, root)
    for index in root.glob("results/*/index.json"):
        with edited(index) as document:
            while document["history"]:
                (index.parent / document["history"].pop()).unlink()
    for folder in list(root.glob("results/**/earlier")):
        shutil.rmtree(folder)
    regenerate_checksums(root)
    return root


@pytest.fixture(scope="session")
def archive_of(present_archive, tmp_path_factory):
    """Gives the present archive with only the boards named, each of which adds to the time of every audit."""

    @functools.cache
    def cut(*boards):
        root = shutil.copytree(present_archive, tmp_path_factory.mktemp("cut") / "archive")
        for folder in [*root.glob("boards/*"), *root.glob("results/*")]:
            if folder.name not in boards:
                shutil.rmtree(folder)
        renew_pages(root)
        return root

    return cut


@pytest.fixture
def whole_archive(present_archive, tmp_path):
    return shutil.copytree(present_archive, tmp_path / "archive")


@pytest.fixture
def archive(archive_of, tmp_path):
    return shutil.copytree(archive_of(MOE, "muse_bf16_proj"), tmp_path / "archive")


@pytest.fixture
def experts_archive(archive_of, tmp_path):
    return shutil.copytree(archive_of(MOE), tmp_path / "archive")


@pytest.fixture
def layer_archive(archive_of, tmp_path):
    return shutil.copytree(archive_of(SERVED_BOARD), tmp_path / "archive")


@pytest.fixture
def promoted(tmp_path):
    """A frozen archive of the experts, with a rerun and an integration audit."""
    with tarfile.open(REPOSITORY / "tests" / "data" / "format_1_promoted.tar.xz") as packed:
        packed.extractall(tmp_path / "frozen", filter="data")
    return tmp_path / "frozen" / "archive"


@pytest.fixture(scope="session")
def outside_data():
    """The challenge's official runs, which are not ours to ship."""
    folder = Path(os.environ.get("KERNELPROOF_OUTSIDE_DATA", REPOSITORY.parent / "shared" / "data"))
    if not (folder / "official_runs.json").exists():
        pytest.skip("set KERNELPROOF_OUTSIDE_DATA to a folder with official_runs.json")
    return folder


@pytest.fixture
def empty(tmp_path):
    (folder := tmp_path / "new archive").mkdir()
    return folder
