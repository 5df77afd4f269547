import base64
import contextlib
import gzip
import io
import json
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from kernelproof.archive import checksums
from kernelproof.archive.transaction import exclusive
from kernelproof.archive.update import write_what_follows
from kernelproof.cli.app import main
from kernelproof.cli.options import archive_at
from kernelproof.plugin.description import describe
from kernelproof.plugin.registry import find_board
from kernelproof.records.board import BoardRecord
from kernelproof.records.files import content_digest, sha256
from kernelproof.records.run import Run
from kernelproof.rules.contest import Contest

REPOSITORY = Path(__file__).resolve().parents[2]
MOE = "muse_moe_w4a16"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)

    def assert_one_line(self, status, *words):
        assert (self.status, self.err.count("\n")) == (status, 1), self
        assert all(str(word) in self.err for word in words), self.err


def kernelproof(*arguments):
    out, err = io.StringIO(), io.StringIO()
    handler = signal.getsignal(signal.SIGTERM)
    argv = mock.patch("sys.argv", ["kernelproof", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code or 0, out.getvalue(), err.getvalue())
        finally:
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def edited(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def regenerate_checksums(root):
    (root / "SHA256SUMS").write_bytes(checksums.render(checksums.on_disk(root)))


def broken_links(root):
    outcome = kernelproof("verify", root, "--json")
    broken = {(link["board"], link["link"]) for link in outcome.json()["links"] if link["status"] == "broken"}
    assert outcome.status == (bool(broken) or any(own["status"] == "disputed" for own in outcome.json()["boards"]))
    return broken


def judge_output(folder, board=MOE, root=REPOSITORY):
    """The published run, as `kernelproof judge` wrote it."""
    results = root / "results" / board
    document = json.loads((results / "run.json").read_text())
    document["judged"] = base64.b64encode((results / "judged.py.gz").read_bytes()).decode()
    if digest := document.get("board_digest"):
        document["board"] = json.loads((results / "boards" / f"{digest[:16]}.json").read_text())
    path = folder / f"{board}.json"
    path.write_text(json.dumps(document))
    return path


def snapshot(root):
    return {path.relative_to(root): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def last_rerun(archive):
    return max((archive / "results" / MOE / "reruns").glob("*.json"))


def slow_down(path, side, factor):
    """A consistent run in which one side took longer."""
    record = Run.model_validate_json(path.read_text())
    contest = Contest.of(BoardRecord.model_validate(record.board or board_document(record.problem)), record)
    for benchmark in record.benchmarks:
        setattr(benchmark, side, [round(ns * factor) for ns in getattr(benchmark, side)])
        vars(benchmark).update(vars(contest.protocol.score_case(benchmark.samples())))
    record.summary = contest.summarise(record.benchmarks, record.bootstrap_seed)
    path.write_text(record.model_dump_json())
    return record


def with_ending(run, ending):
    """The same run, of a file that goes on with those bytes."""
    with edited(run) as document:
        source = gzip.decompress(base64.b64decode(document["judged"])) + ending
        document |= {"judged": base64.b64encode(gzip.compress(source)).decode(), "submission_sha256": sha256(source)}
    return source


def renew_pages(root):
    """As a write does, but whatever has happened to the evidence."""
    with exclusive(root):
        write_what_follows(archive_at(root), [])


def steadied(path):
    """The same run as a quiet machine would have timed it, where other tests have been running beside it."""
    record = Run.model_validate_json(path.read_text())
    for benchmark in record.benchmarks:
        benchmark.noise = None
        for samples in (benchmark.runs_ns, benchmark.baseline_runs_ns):
            samples[:] = [min(samples)] * len(samples)
    path.write_text(record.model_dump_json())
    slow_down(path, "runs_ns", 1)
    return path


def board_document(name):
    return describe(find_board(name)).model_dump(mode="json")


def cpu_run(folder, board=None, name="run.json", **fields):
    """The published run of `small_ops` on a CPU, as today's judge would write it under that record of its board."""
    results = REPOSITORY / "results" / "small_ops" / "entries" / "cpu" / "kernelproof"
    board = board or board_document("small_ops")
    document = json.loads((results / "run.json").read_text()) | {
        "format_version": 3,
        "judged": base64.b64encode((results / "judged.tar.gz").read_bytes()).decode(),
        "board": board,
        "board_digest": content_digest(board),
    }
    (path := folder / name).write_text(json.dumps(document | fields))
    return path


def links_of(root, *options):
    """By name, for an archive of one entry."""
    return {link["link"]: link for link in kernelproof("verify", root, "--json", *options).json()["links"]}
