"""An archive's surveys. The latest of each track counts, and an index lists the others as history."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelproof.archive.layout import INDEX, index_file, record_name, survey_folder
from kernelproof.archive.links import Link
from kernelproof.records.base import FORMAT_VERSION
from kernelproof.records.files import read_record, to_json
from kernelproof.records.index import Index
from kernelproof.records.stored import Stored, read_stored
from kernelproof.records.survey import SURVEY, Survey
from kernelproof.rules.survey import describe_survey, survey_faults


def _history(root: Path) -> list[str]:
    path = index_file(root, SURVEY)
    return read_record(Index, path).history if path.exists() else []


def read_surveys(root: Path, with_history: bool = False) -> list[Stored[Survey]]:
    unread = {INDEX, *(() if with_history else _history(root))}
    return [read_stored(Survey, path) for path in sorted(survey_folder(root).glob("*.json")) if path.name not in unread]


def latest_of(surveys: Sequence[Stored[Survey]]) -> list[Stored[Survey]]:
    """One for each track, by the track's name."""
    in_order = sorted(surveys, key=lambda own: (own.record.finished_at, own.path.name))
    by_track = {own.record.machine.track.name: own for own in in_order}
    return [by_track[track] for track in sorted(by_track)]


def index_change(root: Path) -> dict[Path, bytes | None]:
    """There is no index until a survey has been superseded."""
    present = read_surveys(root)
    superseded = {own.path.name for own in present} - {own.path.name for own in latest_of(present)}
    if not superseded:
        return {}
    index = Index(format_version=FORMAT_VERSION, programs={}, history=sorted({*_history(root), *superseded}))
    return {index_file(root, SURVEY): to_json(index.model_dump(mode="json"))}


def _faults(root: Path, surveys: Sequence[Stored[Survey]]) -> Iterator[str]:
    for own in surveys:
        if own.path.name != record_name(own.record.finished_at, own.digest):
            yield f"{own.path}: does not match the date and the digest in its name"
        yield from (f"{own.path}: {fault}" for fault in survey_faults(own.record))
    for name in sorted({own.path.name for own in latest_of(surveys)} & set(_history(root))):
        yield f"{index_file(root, SURVEY)}: calls {name} history, but it is the latest survey of its track"


def survey_links(root: Path, surveys: Sequence[Stored[Survey]]) -> Iterator[Link]:
    if surveys:
        claim = "; ".join(describe_survey(own.record) for own in latest_of(surveys))
        yield Link.from_faults(None, SURVEY, _faults(root, surveys), claim)
