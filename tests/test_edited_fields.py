"""Edits each field of each record as a careful forger would, who renews every digest, file name and checksum."""

import json
import random
import re

import pytest

from kernelproof.archive.audit import audit
from kernelproof.archive.layout import Entry
from kernelproof.cli.options import archive_at
from kernelproof.errors import InputError
from kernelproof.records.files import content_digest, to_json
from kernelproof.report.web_page import web_page
from kernelproof.rules.serving import SERVED_BOARD
from support.archives import MOE, REPOSITORY, edited, regenerate_checksums, renew_pages

SECTION = (REPOSITORY / "docs" / "threats.md").read_text().partition("## What an audit takes on trust")[2]
LISTED = set(re.findall(r"`([\w.]+)`", SECTION))


def one_of_each_field(value, chooser, path=()):
    """The path of every leaf, through one chosen item of each list."""
    if isinstance(value, dict):
        for key, own in value.items():
            yield from one_of_each_field(own, chooser, (*path, key))
    elif isinstance(value, list) and value:
        index = chooser.randrange(len(value))
        yield from one_of_each_field(value[index], chooser, (*path, index))
    else:
        yield path


def changed(value):
    if isinstance(value, bool | int | float):
        return not value if isinstance(value, bool) else type(value)(value * 1.5 + 1)
    if isinstance(value, str):
        return (
            re.sub(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), value, count=1)
            if re.search(r"\d", value)
            else value + "x"
        )
    return "x"


def write(entry, kind, document):
    if kind == "RESULT":
        entry.result.write_bytes(to_json(document))
    elif kind == "run":
        entry.run.write_bytes(to_json(document))
        with edited(entry.result) as result:
            result["run_digest"] = content_digest(document)
    else:
        (old,) = entry.records(kind)
        old.unlink()
        entry.record(kind, str(document["finished_at"]), content_digest(document)).write_bytes(to_json(document))
    regenerate_checksums(entry.root)


def shown(root):
    """The page, which has every figure and status, or None if the edit was noticed."""
    try:
        found = audit(archive_at(root))
    except InputError:
        return None
    return web_page(found) if found.verified else None


@pytest.fixture
def served(layer_archive):
    """The layer's run, with one serving audit that passed and no other evidence. Muse Spark's is the shortest."""
    entry = Entry(layer_archive, SERVED_BOARD)
    servings = {path: json.loads(path.read_text()) for path in sorted(entry.records("serving"))}
    *_, kept = (
        path
        for path, serving in servings.items()
        if serving["summary"]["passed"] and serving.get("model", {}).get("model_type") == "muse_spark"
    )
    for record in (*servings.keys() - {kept}, *entry.records("reruns"), *entry.records("integration")):
        record.unlink()
    renew_pages(layer_archive)
    return layer_archive


@pytest.mark.parametrize("kind", ["RESULT", "run", "reruns", "integration", "serving"])
def test_no_edit_changes_what_is_shown_unnoticed_unless_the_threats_list_its_field(request, kind):
    fixture, board = ("served", SERVED_BOARD) if kind == "serving" else ("promoted", MOE)
    root = request.getfixturevalue(fixture)
    entry, before, unnoticed = Entry(root, board), shown(root), set()
    files = {"RESULT": entry.result, "run": entry.run}
    text = (files.get(kind) or entry.records(kind)[0]).read_text()
    paths = list(one_of_each_field(json.loads(text), random.Random(0)))
    for *parents, leaf in paths:
        holder = document = json.loads(text)
        for key in parents:
            holder = holder[key]
        holder[leaf] = changed(holder[leaf])
        write(entry, kind, document)
        names = [key for key in (*parents, leaf) if isinstance(key, str)]
        prefixes = {".".join(names[: length + 1]) for length in range(len(names))} | {f"{kind}.{names[0]}"}
        if shown(root) not in (None, before) and not prefixes & LISTED:
            unnoticed.add(".".join(names))
    assert before and len(paths) > 25
    assert not sorted(unnoticed)
