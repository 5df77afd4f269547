"""Generated passages in Markdown files, and text from records in them."""

import re

from kernelproof.report.tables import Table

BEGIN, END = "<!-- figures: written by `kernelproof publish` -->", "<!-- end of figures -->"
BLOCK = re.compile(f"{re.escape(BEGIN)}[ \t]*\n(.*?)\n?{re.escape(END)}", re.DOTALL)

FIGURE_BEGIN, FIGURE_END = "<!-- figure: ", "<!-- /figure -->"
FIGURE = re.compile(f"({FIGURE_BEGIN}([^>\n]*?) -->)((?:(?!{FIGURE_BEGIN}).)*?)({FIGURE_END})", re.DOTALL)

# Whatever could open or close markup. An underscore within a word cannot, and board names are full of those.
ACTIVE = re.compile(r"[\\`*\[\]<>|&#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def as_markdown(text: str) -> str:
    """Text from a record, on one line, that shows as it is. It must not start a line."""
    printable = " ".join(text.split())
    if not printable.isprintable():
        printable = "".join(character if character.isprintable() else "\ufffd" for character in printable)
    return ACTIVE.sub(lambda found: f"&#{ord(found[0])};", printable)


def has_sound_markers(text: str) -> bool:
    """With one marker missing, the block would reach to the next one that is written, over the prose between."""
    return text.count(BEGIN) == text.count(END) == len(BLOCK.findall(text)) <= 1


def with_figures(text: str, figures: str) -> str:
    block = f"{BEGIN}\n{figures}\n{END}"
    return BLOCK.sub(lambda _: block, text, count=1) if BLOCK.search(text) else f"{text.rstrip()}\n\n{block}\n"


def markdown_table(table: Table, text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(table.header) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in [table.header, rule, *table.rows])


def text_table(table: Table, text_columns: int = 1) -> str:
    """Of cells that are text, and not Markdown."""
    header, *rows = ([as_markdown(cell) for cell in row] for row in (table.header, *table.rows))
    return markdown_table(Table(header, rows), text_columns)
