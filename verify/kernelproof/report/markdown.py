"""Generated passages in Markdown files, and text from records in them."""

import re

from kernelproof.report.tables import Table

BEGIN, END = "<!-- figures: written by `kernelproof publish` -->", "<!-- end of figures -->"
BLOCK = re.compile(f"{re.escape(BEGIN)}[ \t]*\n(.*?)\n?{re.escape(END)}", re.DOTALL)

FIGURE_BEGIN, FIGURE_END = "<!-- figure: ", "<!-- /figure -->"
FIGURE = re.compile(f"({FIGURE_BEGIN}([^>\n]*?) -->)((?:(?!{FIGURE_BEGIN}).)*?)({FIGURE_END})", re.DOTALL)

# Only what would open a tag, a comment or a link, or is a control character, so that ordinary text stays as it was.
ACTIVE = re.compile(r"<(?=[A-Za-z/!?])|(?<=\])[(:]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_markdown(text: str) -> str:
    return ACTIVE.sub(lambda found: f"&#{ord(found[0])};" if found[0].isprintable() else "\ufffd", text)


def as_cell(text: str) -> str:
    return as_markdown(" ".join(text.split())).translate({ord(c): f"&#{ord(c)};" for c in "|\\`["})


def has_sound_markers(text: str) -> bool:
    """With one marker missing, the block would reach to the next one that is written, over the prose between."""
    return text.count(BEGIN) == text.count(END) == len(BLOCK.findall(text)) <= 1


def trimmed(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.split("\n"))


def has_figures(text: str, figures: str) -> bool:
    """Editors add and remove spaces at the ends of lines, so those do not count."""
    return has_sound_markers(text) and BLOCK.findall(trimmed(text)) == [trimmed(figures)]


def with_figures(text: str, figures: str) -> str:
    block = f"{BEGIN}\n{figures}\n{END}"
    return BLOCK.sub(lambda _: block, text, count=1) if BLOCK.search(text) else f"{text.rstrip()}\n\n{block}\n"


def markdown_table(table: Table, text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(table.header) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in [table.header, rule, *table.rows])
