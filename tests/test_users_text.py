"""Users' text stays text in Markdown and in a terminal."""

import pytest
from markdown_it import MarkdownIt

from support.archives import cpu_run, edited, kernelproof

MARKUP = ["a]b](http://localhost)", "**bold** _slanted_ `code`", "one\n\n# two\n- three", "a | b", "<b>&amp;\\"]


def rendered(path):
    """The kinds of its elements, and its text."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(path.read_text())
    tokens += [child for token in tokens for child in token.children or ()]
    return [token.type for token in tokens if token.type != "text"], "".join(
        t.content for t in tokens if t.type == "text"
    )


def readmes(folder, text):
    folder.mkdir()
    with edited(run := cpu_run(folder.parent, baseline={"name": text, "version": "1"})) as document:
        document["baseline_modules_used"] = [text]
    assert kernelproof("publish", run, "--archive", folder, "--team", text, "--baseline-note", text).status == 0
    assert kernelproof("verify", folder, "--strict").status == 0
    return [rendered(path) for path in (folder / "README.md", *folder.glob("boards/**/README.md"))]


@pytest.mark.parametrize("text", MARKUP)
def test_a_team_a_note_and_a_baselines_name_add_no_markup(tmp_path, text):
    for (plain_kinds, _), (kinds, shown) in zip(
        readmes(tmp_path / "a", "x"), readmes(tmp_path / "b", text), strict=True
    ):
        assert kinds == plain_kinds
        assert " ".join(text.split()) in shown


@pytest.mark.parametrize("flag", ["--team", "--baseline-note"])
def test_an_argument_that_is_not_utf_8_gets_one_line(tmp_path, empty, flag):
    outcome = kernelproof("publish", cpu_run(tmp_path), "--archive", empty, flag, "caf\udce9")
    outcome.assert_one_line(2, flag, "UTF-8")


def test_a_files_name_reaches_the_terminal_without_its_escapes(tmp_path, empty):
    name = "\x1b[2Jx"
    run = cpu_run(tmp_path, name=f"{name}.json")
    (source := tmp_path / f"{name}.py").write_text("x = 1\n")
    (other := tmp_path / "other.py").write_text("x = 2\n")
    for arguments in (
        ("publish", run, "--archive", empty),
        ("report", empty, "--out", tmp_path / f"{name}.html"),
        ("score", run),
        ("compare", run, run),
        ("equivalent", source, other),
        ("bundle", "vocab_loss_grad", "--out", tmp_path / name),
        ("new-board", "fresh_one", "--out", tmp_path / f"{name} board"),
        ("export-harbor", "small_ops", "--out", tmp_path / f"{name} task"),
    ):
        outcome = kernelproof(*arguments)
        assert outcome.status < 2 and "\x1b" not in outcome.out + outcome.err, arguments
