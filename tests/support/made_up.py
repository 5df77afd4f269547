"""What a GPU would report of a board's starter, for tests of the steps that come after it."""

from random import Random

from kernelproof.judge.host.verdict import Verdict
from kernelproof.judge.messages import Timed
from kernelproof.judge.plan import Plan
from kernelproof.plugin.board import numbered
from kernelproof.plugin.description import bounds_of
from kernelproof.records import run as records
from kernelproof.records.base import Baseline, Check, Overhead
from kernelproof.records.files import content_digest, sha256
from kernelproof.solution.packed import embed
from kernelproof.solution.sources import read_solution
from support.archives import judge_output


def passed(board, case):
    bounds = bounds_of(board, case.identity) or {"error": 1}
    return [Check(name=name, error=0, bound=bound) for name, bound in bounds.items()]


def made_up_run(board, folder, format_version):
    hidden = numbered("hidden", *(board.draw_hidden(Random(seed), False) for seed in range(6)))
    probes = [*board.probes, *board.varied_cases(on_cpu=False)]
    plan = Plan("full", list(board.tests), list(hidden), probes, list(board.scored))
    verdict = Verdict(board, plan)
    for case in (*plan.tests, *plan.hidden, *plan.probes):
        checks = passed(board, case)
        verdict.add_test(records.Test(name=case.name, case=case.identity, checks=checks, baseline_checks=checks))
    for case in plan.scored:
        count, checks = verdict.contest.protocol.repetitions or case.repetitions, passed(board, case)
        times = {"runs_ns": [200_000] * count, "rival_runs_ns": [300_000] * count}
        rest = {"seed": 0, "checks": checks, "rival_checks": checks, "overhead": Overhead(overhead_ns=0)}
        verdict.add_timing(Timed(name=case.name, **times, **rest, **vars(board.least_work(case))))
    run = records.Run.model_validate_json(judge_output(folder).read_bytes())
    stored = verdict.board_record.model_dump(mode="json") if format_version >= 3 else None
    fields = {
        "format_version": format_version,
        "problem": board.name,
        "board": stored,
        "board_digest": stored and content_digest(stored),
        "submission_sha256": sha256(board.starter.read_bytes()),
        "judged": embed(read_solution(board.starter)),
        "protocol": verdict.contest.protocol.id,
        "baseline": Baseline(name="PyTorch", version="2"),
        "summary": verdict.contest.summarise(verdict.benchmarks, run.bootstrap_seed),
        "earlier_attempts": [],
    }
    fields |= {group: getattr(verdict, group) for group in ("tests", "hidden", "probes", "benchmarks")}
    (folder / "run.json").write_text(run.model_copy(update=fields).model_dump_json())
    return folder / "run.json"
