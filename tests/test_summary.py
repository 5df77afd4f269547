"""What a reader sees in a terminal and in the README."""

import importlib.metadata
import json
import queue
import re
import shutil
import statistics

import pytest
from markdown_it import MarkdownIt

from kernelproof.cli import progress
from kernelproof.cli.app import COMMANDS
from support.archives import MOE, REPOSITORY, kernelproof, last_rerun, slow_down


@pytest.fixture(scope="module")
def summary():
    return kernelproof("verify", REPOSITORY).out.splitlines()


def test_our_audit_fits_thirty_lines_of_120_columns(summary):
    assert len(summary) <= 30 and max(map(len, summary)) <= 120


def test_it_names_the_archive_first_and_gives_one_verdict_last(summary):
    assert summary[0].startswith("Archive: ") and str(REPOSITORY) in summary[0]
    assert summary[-1].startswith("CONSISTENT: ")


def test_the_cautious_figure_leads_in_the_terminal_the_readmes_and_the_chart(summary):
    result = json.loads((REPOSITORY / "boards" / MOE / "RESULT.json").read_text())
    cautious = f"{result['baseline_us'] / (result['measured_baseline_us'] / result['speedup']):.2f}x"
    first_figures = [
        next(line for line in summary if line.startswith(MOE)),
        re.search(rf"{MOE}/README.md\).*", (REPOSITORY / "README.md").read_text())[0],
        (REPOSITORY / "boards" / MOE / "README.md").read_text().partition("<!-- figures")[2],
        (REPOSITORY / "docs" / "speedups.svg").read_text().partition(MOE)[2],
    ]
    assert {re.search(r"\d\.\d+x", text)[0] for text in first_figures} == {cautious}


def test_the_peers_ratio_is_that_of_the_two_sides_times(summary):
    run = json.loads((REPOSITORY / "results" / MOE / "run.json").read_text())
    ratios = [
        (statistics.median(case["peer"]["runs_ns"]) - case["peer"]["replay_overhead"]["overhead_ns"])
        / case["median_ns"]
        for case in run["benchmarks"]
    ]
    shown = re.search(r"([\d.]+)x SGLang 1", next(line for line in summary if line.startswith(MOE)))[1]
    assert float(shown) == pytest.approx(statistics.geometric_mean(ratios), abs=0.02)


def test_in_another_folder_it_says_that_the_archive_is_not_that_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert re.match("Archive: kernelproof's own, in .*not the current folder", kernelproof("verify").out)


def test_a_board_can_be_chosen_without_a_rerun_and_another_ones_break_is_still_shown(archive):
    (archive / "boards" / "muse_bf16_proj" / "submission.py").write_text("X = 1\n")
    outcome = kernelproof("verify", archive, "--board", MOE)
    assert [line.split()[0] for line in outcome.out.splitlines() if line.startswith("muse_")] == [MOE]
    assert outcome.status == 1 and "BROKEN: muse_bf16_proj: equivalence" in outcome.out


def test_a_rerun_that_did_not_reproduce_is_an_exception(promoted, tmp_path):
    slow_down(rerun := shutil.copy(last_rerun(promoted), tmp_path / "quick.json"), "runs_ns", 0.8)
    kernelproof("publish", "--rerun", rerun, "--archive", promoted)
    outcome = kernelproof("verify", promoted)
    assert outcome.status == 0 and f"Not reproduced: {MOE}: " in outcome.out


def test_the_chain_is_shown_only_on_request(experts_archive):
    plain, verbose = (kernelproof("verify", experts_archive, *flags).out for flags in ([], ["--verbose"]))
    assert "judged bytes" in verbose and "judged bytes" not in plain
    assert max(map(len, verbose.splitlines()[1:])) <= 120


def test_the_help_groups_every_command_and_cuts_no_sentence_short():
    text = kernelproof("--help").out
    assert all(re.search(rf"^  {name.replace('_', '-')} ", text, re.MULTILINE) for name in COMMANDS)
    assert "Reading an archive:" in text and "..." not in text.partition("Options:")[2]


def test_the_version_is_the_packages():
    assert kernelproof("--version").out.startswith(f"kernelproof {importlib.metadata.version('kernelproof')} ")


def test_long_work_gives_signs_of_life_until_it_ends(monkeypatch):
    monkeypatch.setattr(progress, "EVERY_S", 0.001)
    monkeypatch.setattr(progress, "print_note", (notes := queue.SimpleQueue()).put)
    with progress.working("Auditing"):
        assert notes.get(timeout=30).startswith("Auditing: ")


@pytest.mark.parametrize("page", [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")], ids=lambda page: page.name)
def test_no_figures_mark_turns_its_line_into_raw_html(page):
    blocks = (token.content for token in MarkdownIt().parse(page.read_text()) if token.type == "html_block")
    assert not [block for block in blocks if re.sub(r"<!--.*?-->", "", block, flags=re.DOTALL).strip()]
