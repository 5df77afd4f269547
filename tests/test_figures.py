"""The figures in the README, the docs and the chart are written from the records, and a stale one is noticed."""

import re
import shutil

import pytest

from kernelproof.report.markdown import END, FIGURE_END
from support.archives import MOE, REPOSITORY, broken_links, judge_output, kernelproof, renew_pages, slow_down


@pytest.fixture
def documented(whole_archive):
    shutil.copytree(REPOSITORY / "docs", whole_archive / "docs")
    return whole_archive


@pytest.mark.parametrize(
    ("name", "old", "new", "link"),
    [
        ("README.md", "gpt-oss-20b -->**", "gpt-oss-20b -->**9", "readme"),
        ("docs/serving.md", "on gpt-oss-20b | ", "on gpt-oss-20b | 9", "docs"),
        ("docs/serving.md", "| Prefill | 0.", "| Prefill | 1.", "docs"),
        ("docs/integration.md", "| passed |", "| failed |", "docs"),
        ("docs/method.md", "node-cost -->", "node-cost -->9", "docs"),
        ("docs/speedups.svg", "x</text>", "9x</text>", "docs"),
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


@pytest.mark.parametrize(
    ("subject", "headings"),
    [("1.0.1", ["SGLang 1.0.1"]), ("vLLM 0.36.0 on gpt-oss-20b", ["vLLM 0.36.0 on gpt-oss-20b"]), ("9.9", [])],
)
def test_a_page_can_ask_for_one_serving_audits_tables(documented, subject, headings):
    (page := documented / "docs" / "new.md").write_text(f"<!-- figure: serving-tables {subject} --><!-- /figure -->")
    renew_pages(documented)
    assert re.findall(r"^\| (.*) \| Stock \|", page.read_text(), re.MULTILINE) == headings


def test_renewing_names_each_figure_that_no_record_gives(documented):
    pages = "docs/new.md", "README.md"
    requests = [f"{figure} vLLM 0.36.0 on gpt-oss-20B" for figure in ("serving-speedup", "serving-tables")]
    for page in pages:
        with (documented / page).open("a") as file:
            file.writelines(f"<!-- figure: {request} --><!-- /figure -->\n" for request in requests)
    printed = kernelproof("renew", documented).out
    assert all(f'{page}: no record gives the figure "{request}"' in printed for page in pages for request in requests)
    assert kernelproof("renew", documented, "--json").json()["unanswered"] == dict.fromkeys(pages, requests)
    assert not broken_links(documented)


def reworded(readme):
    """With a sentence more inside the first generated passage."""
    readme.write_text(re.sub(f"({END}|{FIGURE_END})", r"Thanks for reading.\n\1", readme.read_text(), count=1))
    return readme.read_text()


@pytest.mark.parametrize("name", ["README.md", f"boards/{MOE}/README.md"])
def test_any_words_may_stand_round_true_figures(archive, name):
    reworded(archive / name)
    assert kernelproof("verify", archive, "--strict").status == 0


@pytest.mark.parametrize(("name", "board"), [("README.md", None), (f"boards/{MOE}/README.md", MOE)])
def test_no_figure_can_change_in_a_reworded_passage(experts_archive, name, board):
    text = reworded(readme := experts_archive / name)
    start, end = text.index("<!-- figure"), text.index("Thanks for")
    figures = [
        found
        for found in re.finditer(r"(?<![.\d])\d+\.\d+x?(?![.\d])|\d+%(?! interval)", text)
        if start < found.start() < end
    ]
    assert len(figures) > 3
    for figure in figures[:: 1 + len(figures) // 12]:
        readme.write_text(f"{text[: figure.start()]}77{text[figure.start() :]}")
        assert broken_links(experts_archive) == {(board, "readme")}, figure


def test_another_entrys_true_figure_is_no_figure_of_this_one(archive):
    text = reworded(readme := archive / "README.md")
    ours, theirs = (re.search(rf"{board}/README.*?\*\*(.*?)\*\*", text)[1] for board in ("muse_bf16_proj", MOE))
    readme.write_text(text.replace(f"**{ours}**", f"**{theirs}**"))
    assert broken_links(archive) == {(None, "readme")}


def test_prose_is_not_evidence(experts_archive):
    with (experts_archive / "boards" / MOE / "README.md").open("a") as readme:
        readme.write("\nA new paragraph, about 9.99x of something else.\n")
    (experts_archive / "boards" / MOE / "diagram.svg").write_text("<svg/>")
    (experts_archive / "README.md").unlink()
    assert kernelproof("verify", experts_archive, "--strict").status == 0
    assert ".md" not in (experts_archive / "SHA256SUMS").read_text()


def test_a_baseline_that_is_quicker_than_the_official_one_raises_no_score(archive, tmp_path):
    speedup = slow_down(run := judge_output(tmp_path), "baseline_runs_ns", 0.9).summary.speedup
    assert kernelproof("publish", run, "--archive", archive).status == 0
    assert f"| **{speedup:.2f}x** |" in (archive / "README.md").read_text()
