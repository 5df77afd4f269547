"""The figures in the README, the docs and the chart are written from the records, and a stale one is noticed."""

import shutil

import pytest

from support.archives import REPOSITORY, broken_links, judge_output, kernelproof, renew_pages, slow_down


@pytest.fixture
def documented(archive):
    shutil.copytree(REPOSITORY / "docs", archive / "docs")
    return archive


@pytest.mark.parametrize(
    ("name", "old", "new", "link"),
    [
        ("README.md", "1.0.1 -->**1.", "1.0.1 -->**9.", "readme"),
        ("docs/serving.md", "| Prefill | 0.", "| Prefill | 1.", "docs"),
        ("docs/integration.md", "| passed |", "| failed |", "docs"),
        ("docs/method.md", "node-cost -->1", "node-cost -->2", "docs"),
        ("docs/speedups.svg", 'width="640"', 'width="641"', "docs"),
    ],
)
def test_a_stale_figure_breaks_a_link_until_it_is_written_again(documented, name, old, new, link):
    text = (documented / name).read_text()
    (documented / name).write_text(text.replace(old, new))
    assert broken_links(documented) == {(None, link)}
    renew_pages(documented)
    assert (documented / name).read_text() == text


def test_publishing_draws_the_chart_again(documented, tmp_path):
    speedup = slow_down(run := judge_output(tmp_path), "runs_ns", 2).summary.speedup
    assert kernelproof("publish", run, "--archive", documented).status == 0
    assert f"{speedup:.2f}x" in (documented / "docs" / "speedups.svg").read_text() and not broken_links(documented)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<!-- figure: typo --><!-- /figure -->", 'no figure "typo"'),
        ("<!-- figure: node-cost -->\nProse.", "needs one"),
    ],
)
def test_a_figure_that_cannot_be_written_gets_one_line(documented, text, words):
    (documented / "docs" / "new.md").write_text(text)
    kernelproof("verify", documented).assert_one_line(2, "new.md", words)
