"""The Markdown pages as the tests see them: their links, their headings and their code blocks.

docs/kernels.md describes the comments that mark a block, under "Testing the docs".
"""

import functools
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from support.archives import REPOSITORY, kernelproof, steadied
from support.interpreted import run_interpreted, run_python

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted(REPOSITORY.glob("docs/*.md")),
    *sorted(REPOSITORY.glob("boards/**/README.md")),
]
MARK = re.compile(r"<!-- (run|run: .+|source: .+) -->")
SETUP_PROGRAMS = ("make", "pip", ".")  # CI runs these


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    mark: str  # the comment on the line before it, such as "run", or else empty


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks_of(page):
    lines_before = ["", *page.read_text().splitlines()]
    blocks = []
    for fence in (token for token in _tokens(page) if token.type == "fence"):
        mark = MARK.fullmatch(lines_before[fence.map[0]].strip())
        blocks.append(Block(fence.info, fence.content, mark[1] if mark else ""))
    return blocks


def links_of(page):
    inline = [child for token in _tokens(page) for child in token.children or ()]
    return [child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")]


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    tokens, anchors = _tokens(page), []
    for title in (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"):
        text = "".join(child.content for child in title.children if child.type in ("text", "code_inline"))
        anchor = first = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{first}-{repeats}"
        anchors.append(anchor)
    return anchors


def commands_of(block):
    """The words of each command in a shell block, without comments or the variables that are set before it."""
    commands = []
    for line in block.text.replace("\\\n", " ").splitlines():
        commands.append([])
        for word in shlex.split(line, comments=True):
            if word in ("&&", "|"):
                commands.append([])
            elif commands[-1] or not re.match(r"[A-Z_]+=", word):
                commands[-1].append(word)
    return [words for words in commands if words]


def kernelproof_arguments(words):
    """The command's arguments and the file that takes its output, or None if it is another program's command."""
    if Path(words[0]).name != "kernelproof":
        return None
    return (words[1:-2], Path(words[-1])) if words[-2:-1] == [">"] else (words[1:], None)


def named_example(name):
    (block,) = (block for page in PAGES for block in blocks_of(page) if block.mark == f"run: {name}")
    return block


def run_command(words):
    """Runs it in the current folder, and requires it to succeed."""
    starts_server = words[:2] == ["vllm", "serve"] or "sglang.launch_server" in words  # these need a GPU
    if words[0] in SETUP_PROGRAMS or starts_server:
        return
    if words[:2] == ["python", "-c"]:
        run_python(*words[1:])
        return
    if words[0] == "mkdir":
        Path(words[1]).mkdir()
        return
    assert kernelproof_arguments(words), f"the tests cannot run `{shlex.join(words)}`"
    arguments, output_file = kernelproof_arguments(words)
    if output_file:  # such a command may write bytes, which needs a real standard output
        output_file.write_text(run_python("-m", "kernelproof", *arguments))
        return
    outcome = kernelproof(*arguments)
    # Other tests run beside this one, so no outcome may depend on a time.
    has_other_speed = "--rerun" in arguments and "against the published" in outcome.out
    assert outcome.status == 0 or (outcome.status == 1 and has_other_speed), (words, outcome)
    if arguments[0] == "judge" and arguments[-2] == "--out" and arguments[-1].endswith(".json"):
        steadied(Path(arguments[-1]))


def run_blocks(blocks):
    """Runs them in the current folder. The Python blocks come last, as one program under Triton's interpreter."""
    for block in blocks:
        assert block.language in ("sh", "toml", "python"), f"the tests cannot run a block of {block.language}"
        if block.language == "sh":
            for words in commands_of(block):
                run_command(words)
        elif block.language == "toml":
            path = Path(block.text.splitlines()[0].removeprefix("# "))
            path.parent.mkdir(exist_ok=True)
            path.write_text(block.text)
    if program := "\n".join(block.text for block in blocks if block.language == "python"):
        script = Path("example.py").absolute()
        script.write_text(program.replace('"cuda"', '"cpu"'))
        run_interpreted(str(script))
