"""The figures in the README, the docs and the chart are written from the records, and a stale one is noticed."""

import json
import re
import shutil

import pytest

from kernelproof.archive.audit import audit
from kernelproof.cli.options import archive_at
from kernelproof.report.overview import chart
from kernelproof.report.readme import Order, archive_figures
from support.archives import MOE, REPOSITORY, broken_links, judge_output, kernelproof, renew_pages, slow_down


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
    summary = slow_down(run := judge_output(tmp_path), "runs_ns", 2).summary
    cautious = summary.speedup**2 * summary.score_us / summary.measured_baseline_us
    assert kernelproof("publish", run, "--archive", documented).status == 0
    assert f"{cautious:.2f}x" in (documented / "docs" / "speedups.svg").read_text() and not broken_links(documented)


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


def test_a_far_larger_speedup_leaves_the_challenges_bars_their_scale_and_a_chart_of_one_scale_still_holds(documented):
    def widest_rival(svg):
        return max(map(float, re.findall(r'width="([\d.]+)" height="12" fill="#b9bec6"', svg)))

    drawn = documented / "docs" / "speedups.svg"
    assert widest_rival(drawn.read_text()) == 400 and "paged_sparse_gqa (smaller scale)" in drawn.read_text()
    drawn.write_bytes(chart(audit(archive_at(documented)), one_scale=True))
    assert widest_rival(drawn.read_text()) < 200 and not broken_links(documented)


def test_the_challenges_boards_come_first_and_apart_and_a_readme_in_an_earlier_order_still_holds(documented):
    for folder in ("boards", "results"):  # its name alone would put the challenge's protocol first
        shutil.rmtree(documented / folder / "fp4_experts")
    renew_pages(documented)
    readme, evidence = documented / "README.md", audit(archive_at(documented)).evidence
    text, now, mixed, by_name = readme.read_text(), *(archive_figures(evidence, True, order) for order in Order)
    assert now in text and set(re.findall(r"\[(\w+?)_", now.split("\n\n")[0])) == {"muse"}
    assert "paged_gqa" in mixed.split("\n\n")[0] and by_name.index("int4_") < by_name.index("muse_")
    for earlier in (mixed, by_name):
        readme.write_text(text.replace(now, earlier))
        assert not broken_links(documented)


def test_the_cautious_score_leads_wherever_an_official_one_stands_beside_it(tmp_path):
    result = json.loads((REPOSITORY / "boards" / MOE / "RESULT.json").read_text())
    our_time_us = result["measured_baseline_us"] / result["speedup"]
    cautious, nominal = f"{result['baseline_us'] / our_time_us:.2f}x", f"{result['speedup']:.3f}"
    assert kernelproof("report", REPOSITORY, "--out", tmp_path / "page.html").status == 0
    assert f"**{cautious}** | {nominal}x (" in (REPOSITORY / "README.md").read_text()
    assert f">{cautious}<" in (REPOSITORY / "docs" / "speedups.svg").read_text()
    assert re.search(f"<b>{cautious}</b></div>\n<small>\\w+: nominal {nominal}", (tmp_path / "page.html").read_text())


def test_a_baseline_that_is_quicker_than_the_official_one_raises_no_score(archive, tmp_path):
    speedup = slow_down(run := judge_output(tmp_path), "baseline_runs_ns", 0.9).summary.speedup
    assert kernelproof("publish", run, "--archive", archive).status == 0
    assert f"**{speedup:.2f}x** | {speedup:.3f}x" in (archive / "README.md").read_text()
