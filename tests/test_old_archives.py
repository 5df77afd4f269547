"""What a release has written opens in every later one. `data/` keeps a frozen archive of each format version."""

import tarfile

import pytest

from support.archives import REPOSITORY, kernelproof
from support.signing import needs_ssh


@pytest.fixture
def first_format(tmp_path):
    with tarfile.open(REPOSITORY / "tests" / "data" / "format_1.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path / "archive"


def test_an_archive_of_format_1_is_verified_and_reported(first_format, tmp_path):
    outcome = kernelproof("verify", first_format, "--strict")
    assert outcome.status == 0 and "muse_moe_w4a16 2.771x" in outcome.out
    assert kernelproof("report", first_format, "--out", tmp_path / "page.html").status == 0


@needs_ssh
def test_its_signed_statement_still_matches_its_run(first_format, tmp_path):
    (tmp_path / "nobody").touch()
    assert (
        "1 by keys that are not on the list"
        in kernelproof("verify", first_format, "--signers", tmp_path / "nobody").out
    )


def test_an_archive_with_a_ledger_probes_and_an_integration_audit_is_still_promoted(promoted):
    outcome = kernelproof("verify", promoted, "--strict")
    assert outcome.status == 0 and "muse_moe_w4a16: promoted" in outcome.out and "2.839x" in outcome.out
