"""The generated figures in an archive's READMEs.

Audits regenerate this text and compare it, so its wording is part of the record format: archives
of one format version must always give the same text.
"""

import re
from collections.abc import Sequence

from kernelproof.records.result import Result
from kernelproof.records.run import Run
from kernelproof.report.tables import Table, borrowing_summary, case_table, peer_summary
from kernelproof.rules.result import UNOFFICIAL

BEGIN, END = "<!-- figures: written by `kernelproof publish` -->", "<!-- end of figures -->"
BLOCK = re.compile(f"{re.escape(BEGIN)}[ \t]*\n(.*?)\n?{re.escape(END)}", re.DOTALL)


# Only what would open a tag, a comment or a link, or is a control character, so that ordinary text stays as it was.
ACTIVE = re.compile(r"<(?=[A-Za-z/!?])|(?<=\])[(:]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_markdown(text: str) -> str:
    return ACTIVE.sub(lambda found: f"&#{ord(found[0])};" if found[0].isprintable() else "\ufffd", text)


def has_sound_markers(text: str) -> bool:
    """With one marker missing, the block would reach to the next one that is written, over the prose between."""
    return text.count(BEGIN) == text.count(END) == len(BLOCK.findall(text)) <= 1


def _trimmed(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.split("\n"))


def has_figures(text: str, figures: str) -> bool:
    """Editors add and remove spaces at the ends of lines, so those do not count."""
    return has_sound_markers(text) and BLOCK.findall(_trimmed(text)) == [_trimmed(figures)]


def with_figures(text: str, figures: str) -> str:
    block = f"{BEGIN}\n{figures}\n{END}"
    return BLOCK.sub(lambda _: block, text, count=1) if BLOCK.search(text) else f"{text.rstrip()}\n\n{block}\n"


def _markdown(table: Table) -> str:
    rule = ["---"] + ["--:"] * (len(table.header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [table.header, rule, *table.rows])


def _interval(result: Result) -> str:
    return "{:.3f} to {:.3f}".format(*result.speedup_ci95)


def _official(result: Result) -> str | None:
    return None if result.judged_by == UNOFFICIAL else f"{result.baseline_us:.1f}"


def archive_figures(results: Sequence[Result]) -> str:
    are_official = all(map(_official, results))
    header = [
        "Board",
        f"Speedup over {'SGLang' if are_official else 'the baseline'}",
        "95% interval",
        "Share of the floor",
        "Baseline, ours / official (us)",
    ]
    rows = [
        [
            f"[{result.problem}](boards/{result.problem}/README.md)",
            f"**{result.speedup:.3f}x**",
            _interval(result),
            f"{result.share_of_floor:.0%}",
            f"{result.measured_baseline_us:.1f} / {_official(result) or '-'}",
        ]
        for result in sorted(results, key=lambda result: result.problem)
    ]
    return f"{_markdown(Table(header, rows))}\n\nSelf-judged on an H200 under the challenge's protocol."


def _search(result: Result) -> str | None:
    if not (search := result.search):
        return None
    if search.runs == 1:
        return "This was the code's first full run."
    spread = f"from {search.least:.3f}x to {search.most:.3f}x, with a median of {search.median:.3f}x"
    return f"The code had had {search.runs} full runs. {search.scored} got a score, {spread}."


def board_figures(result: Result, run: Run) -> str:
    drift, official = result.measured_baseline_us / result.baseline_us - 1, _official(result)
    lines = [
        f"**{result.speedup:.3f}x** {result.baseline.name} {result.baseline.version}"
        f" (95% interval {_interval(result)}), a score of {result.score_us:.1f} us"
        f" and {result.share_of_floor:.0%} of the floor.",
        f"Self-judged on an {result.gpu} under the challenge's protocol, {result.finished_at[:10]}.",
        f"The baseline's total was {result.measured_baseline_us:.1f} us;"
        f" {f'the official one is {official} us ({drift:+.1%})' if official else 'the board has no official one'}.",
        result.baseline_note,
        _search(result),
        peer_summary(run),
        borrowing_summary(run),
    ]
    return as_markdown("\n".join(filter(None, lines)) + "\n\n" + _markdown(case_table(run)))
