"""The README and the manual: their links lead somewhere, their commands exist, and their examples run."""

import re
import textwrap
from urllib.parse import unquote, urlsplit

import pytest
import typer

from kernelproof.cli.app import _app
from support.archives import REPOSITORY
from support.manual import (
    MARK,
    PAGES,
    Block,
    anchors_of,
    blocks_of,
    commands_of,
    kernelproof_arguments,
    links_of,
    run_blocks,
)


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def marked(page, kind):
    return [block for block in blocks_of(page) if block.mark.startswith(kind)]


def examples_of(page):
    return [block for block in blocks_of(page) if block.mark == "run"]


def dead_links(page):
    for link in links_of(page):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if not parts.scheme and not (target.exists() and (not parts.fragment or parts.fragment in anchors_of(target))):
            yield link


def parse(arguments):
    """Raises if the CLI has no such command or option. As in a usage line, square brackets mean "optional"."""
    arguments = [word.strip("[]") for word in arguments]
    group = typer.main.get_command(_app(arguments))
    if arguments[0].startswith("-"):
        assert arguments[0] in ("--help", *(name for option in group.params for name in option.opts))
    elif "--help" in arguments:
        assert arguments[0] in group.commands
    else:
        # A name in capitals, such as SEED, stands for any value, so it is given one that every option takes.
        group.commands[arguments[0]].make_context(arguments[0], [re.sub("^[A-Z]+$", "2", w) for w in arguments[1:]])


def test_every_relative_link_and_anchor_resolves():
    assert [(name_of(page), link) for page in PAGES for link in dead_links(page)] == []


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text("# A `b`'s c\n[1](#a-bs-c) [2](#d) [3](gone.md) [4](page.md#a-bs-c)")
    assert list(dead_links(page)) == ["#d", "gone.md"]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
def test_every_command_and_option_exists(page):
    for words in (words for block in blocks_of(page) if block.language == "sh" for words in commands_of(block)):
        if found := kernelproof_arguments(words):
            parse(found[0])
        elif words[0] == "python" and words[1].endswith(".py"):
            assert (REPOSITORY / words[1]).is_file()


@pytest.mark.parametrize("line", ["kernelproof jugde a.py", "A=1 kernelproof judge a.py [--quik]", "kernelproof score"])
def test_a_wrong_command_line_is_found(line):
    (words,) = commands_of(Block("sh", line, ""))
    with pytest.raises(Exception, match=r"jugde|--quik|[Mm]issing"):
        parse(kernelproof_arguments(words)[0])


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=name_of)
def test_the_examples_run(page, whole_archive, monkeypatch):
    monkeypatch.chdir(whole_archive)
    run_blocks(examples_of(page))


def test_every_mark_stands_directly_before_a_block():
    for page in PAGES:
        marks = [line for line in page.read_text().splitlines() if MARK.fullmatch(line.strip())]
        assert len(marks) == len([block for block in blocks_of(page) if block.mark]), name_of(page)


def test_some_test_runs_each_named_example():
    tests = "".join(path.read_text() for path in REPOSITORY.glob("tests/test_*.py"))
    names = [block.mark.removeprefix("run: ") for page in PAGES for block in marked(page, "run: ")]
    assert [name for name in names if f'named_example("{name}")' not in tests] == []


def test_quoted_code_is_still_in_its_file():
    for block in (block for page in PAGES for block in marked(page, "source: ")):
        source = (REPOSITORY / block.mark.removeprefix("source: ")).read_text()
        assert any(f"\n{textwrap.indent(block.text, ' ' * depth)}" in source for depth in (0, 4, 8)), block.text


def test_the_walk_through_a_kernel_leaves_out_no_line_of_it():
    path = "kernels/muse_kernels/moe/grouped/permute.py"
    body = (REPOSITORY / path).read_text().partition("def stage_token_kernel")[2].partition("\n\n\n")[0].split('"""')[2]
    quoted = "".join(block.text for block in marked(REPOSITORY / "docs" / "gluon.md", f"source: {path}"))
    assert quoted.split() == re.sub("#.*", "", body).split()
