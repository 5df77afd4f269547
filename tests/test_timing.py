"""What every protocol shares."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from kernelproof.judge.protocols import graph, precision
from kernelproof.judge.protocols.eager import EagerTimer
from kernelproof.judge.protocols.timer import Counted, Reading, Side, time_case
from kernelproof.plugin.board import Case, Work
from kernelproof.plugin.problem import Trial
from kernelproof.records.base import Check, Overhead
from kernelproof.rules.protocols.eager import EAGER, EAGER_1
from kernelproof.rules.protocols.graph import GRAPH


class Noting(Side):
    """Notes each call and each check. It misses the bound "routing" at the calls of those numbers."""

    def __init__(self, name, log, misses=(), check="routing"):
        super().__init__()
        self.name, self.log, self.misses, self.missed_check, self.calls = name, log, misses, check, 0

    def load(self, data):
        self.data = data

    def time(self):
        self.calls += 1
        self.log.append(("call", self.name, self.data))
        return Reading(self.calls)

    def check(self, trial):
        self.log.append(("check", self.name, trial.data))
        return [Check(name=self.missed_check, error=float(self.calls in self.misses), bound=0.5)]

    def control_ns(self, data):
        raise NotImplementedError


def timer(checked_calls=0, warm_up_calls=0):
    return SimpleNamespace(
        checked_calls=checked_calls,
        warm_up_calls=warm_up_calls,
        overhead=lambda: Overhead(overhead_ns=0),
        samples=lambda side, *_: Counted([reading.ns for reading in side.readings]),
    )


def timed(sides, repetitions=4, protocol=None, redraws=True):
    problem = SimpleNamespace(draw=lambda case, seed: Trial(seed, Work(1, 1), None))
    return time_case(problem, Case("c", {}, repetitions=repetitions), 7, sides, protocol or timer(), redraws)


def test_every_repetition_has_fresh_inputs_a_swapped_order_and_a_check():
    log = []
    timed([Noting("ours", log), Noting("theirs", log)])
    calls, checks = ([entry[1:] for entry in log if entry[0] == kind] for kind in ("call", "check"))
    assert [side for side, _ in calls] == ["theirs", "ours", "ours", "theirs"] * 2
    assert len({data for _, data in calls}) == 4 and sorted(checks) == sorted(calls)


def test_eagerly_ten_calls_are_checked_ten_warm_up_and_thirty_are_timed_and_checked():
    log = []
    found = timed([Noting("ours", log)], 30, timer(EagerTimer.checked_calls, EagerTimer.warm_up_calls), redraws=False)
    assert found.runs_ns == list(range(21, 51)) and sum(entry[0] == "check" for entry in log) == 40


class Scattered(Noting):
    def __init__(self, spread, seed, misses=()):
        super().__init__("", [], misses)
        self.spread, self.random = spread, random.Random(seed)

    def time(self):
        super().time()
        return Reading(round(1e6 * self.random.lognormvariate(0, self.spread)))


def timed_for_precision(spread, repetitions=30, cases=1, protocol=EAGER, misses=()):
    problem = SimpleNamespace(draw=lambda case, seed: Trial(seed, Work(1, 1), None))
    sides, case = [Scattered(spread, 1, misses), Scattered(spread, 2)], Case("c", {}, repetitions=repetitions)
    return time_case(problem, case, 7, sides, timer(), precision=precision.Precision(protocol, cases))


def test_a_scattered_case_gets_as_many_calls_as_its_interval_needs_and_a_record_may_have_them():
    steady, among_nine, alone, hopeless = (
        timed_for_precision(spread, cases=cases) for spread, cases in ((0.01, 1), (0.2, 9), (0.2, 1), (2, 1))
    )
    assert (len(steady.runs_ns), len(hopeless.runs_ns), len(hopeless.rival_runs_ns)) == (30, 900, 900)
    # The median of n such samples has an error of 1.25 * 0.2 / sqrt(n), so a ratio needs about 400 for 3.5%. Drawing
    # both rounds and calls counts the variance twice where a host has no spells.
    assert len(among_nine.runs_ns) <= 120 and 400 <= len(alone.runs_ns) < 900
    assert len(alone.runs_ns) in EAGER.sample_counts(0)
    assert (list(EAGER_1.sample_counts(0)), list(GRAPH.sample_counts(60))) == ([30], [60])


@pytest.mark.parametrize("options", [{"repetitions": 10}, {"protocol": GRAPH}], ids=["a quick run", "a graph"])
def test_some_cases_are_never_prolonged(options):
    assert len(timed_for_precision(2, **options).runs_ns) == options.get("repetitions", 30)


def test_further_calls_end_when_their_time_is_used_up(monkeypatch):
    monkeypatch.setattr(precision, "time", SimpleNamespace(monotonic=itertools.count(1, 20).__next__))
    assert len(timed_for_precision(2).runs_ns) == 90


def test_a_wrong_output_among_the_further_calls_fails_the_case():
    assert not timed_for_precision(2, misses=(45,)).is_scorable


@pytest.mark.parametrize("own_misses", [(), (2,)], ids=["the baseline alone", "both"])
def test_inputs_on_which_the_baseline_misses_a_bound_are_drawn_again(own_misses):
    log = []
    found = timed([Noting("ours", log, own_misses), Noting("theirs", log, misses=(2,))])
    assert found.is_scorable and found.redraws == 1 and found.runs_ns == found.rival_runs_ns == [1, 3, 4, 5]
    assert len({data for _, _, data in log}) == 5


def test_a_redraw_excuses_no_other_fault_of_the_submission():
    found = timed([Noting("ours", [], misses=(2,), check="output"), Noting("theirs", [], misses=(2,))])
    assert found.redraws == 0 and not found.checks[0].holds


def test_a_baseline_that_keeps_missing_fails_after_three_redraws():
    found = timed([Noting("ours", []), Noting("theirs", [], misses=range(99))])
    assert found.redraws == 3 and not found.rival_checks[0].holds


def test_an_old_solution_that_misses_a_bound_gets_no_redraw():
    assert not timed([Noting("new", []), Noting("old", [], misses=(2,))], redraws=False).is_scorable


def test_a_graph_is_captured_again_for_a_new_scalar_but_never_on_the_tensors_that_are_timed(monkeypatch):
    captured_with = []

    def capture(call):
        data = call()
        captured_with.append((data["scale"], int(data["x"][0])))
        return SimpleNamespace(output=None)

    monkeypatch.setattr(graph, "Captured", capture)
    draws = [{"x": (torch.tensor(number),), "scale": 10 * (number // 2)} for number in range(5)]
    side = graph.LocalSide(lambda data: data, draws[0], None)
    for data in draws[1:]:
        side.load(data)
    assert captured_with == [(0, 0), (10, 1), (20, 3)] and int(side.inputs.data["x"][0]) == 4
