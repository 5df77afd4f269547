"""What every protocol shares, and the worker's check of a graph's reported times."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kernelproof.judge.guards.clock import Counted, cost_of_the_marks, held_against_the_marks
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.link.marks import ENDED, STARTED, Reading
from kernelproof.judge.protocols import graph, replay
from kernelproof.judge.protocols.eager import EagerTimer
from kernelproof.judge.protocols.timer import Side, time_case
from kernelproof.judge.runner import state
from kernelproof.plugin.board import Case, Work
from kernelproof.plugin.problem import Trial
from kernelproof.records.base import Check, Overhead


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
        return Reading(self.calls, 0, 0)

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


FIXED_NS, MARKS_NS = 2000, 4300


def replays(true_ns, reported_shares=(1,), look_ns=750):
    """Sixty of a graph that takes that long, of which the runner reports those shares in turn."""
    between = FIXED_NS + true_ns + MARKS_NS
    reported = [FIXED_NS + round(true_ns * reported_shares[n % len(reported_shares)]) for n in range(60)]
    return [Reading(ns, between - look_ns // 2, between + look_ns // 2) for ns in reported]


def counted(readings):
    return held_against_the_marks(readings, cost_of_the_marks(replays(1400)), FIXED_NS)


@pytest.mark.parametrize("true_ns", [8000, 20_000, 500_000])
@pytest.mark.parametrize("shares", [(0.85,), (0.7, 1), (1, 0.5), (2,)], ids=str)
def test_times_that_are_clearly_false_break_a_rule(true_ns, shares):
    with pytest.raises(Violation) as raised:
        counted(replays(true_ns, shares))
    assert raised.value.rule == "parent's clock"


def test_a_tenth_that_is_hidden_from_the_shortest_kernel_is_put_back():
    found = counted(replays(4000, (0.9,)))
    assert found.is_charged and found.runs_ns == [FIXED_NS + 4000] * 60


def test_true_times_pass_although_the_host_lost_its_core_in_some_replays():
    stalled = [own._replace(most_ns=own.most_ns + 3_000_000) for own in replays(4000)[:10]]
    assert counted(stalled + replays(4000)[10:]) == Counted([FIXED_NS + 4000] * 60, 0)


def test_a_host_that_is_too_busy_to_see_accuses_nobody():
    assert "too busy" in counted(replays(4000, (0.5,), look_ns=50_000)).noise


def test_a_replay_is_not_reported_before_a_gpu_that_lags_has_written_its_second_mark(monkeypatch):
    """The stream stands for a GPU that is shared: it does what is queued only as far as somebody waits for it."""
    queued, written = [], []

    class Event:
        def __init__(self, enable_timing=False):
            pass

        def record(self):
            queued.append(self)

        def synchronize(self):
            written.extend(mark for mark in queued[: queued.index(self)] if isinstance(mark, int))

        def elapsed_time(self, _):
            return 1

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(replay, "release_persisting_lines", mock.Mock())
    monkeypatch.setattr(replay.driver, "call", lambda _name, _stream, _word, mark, _flags: queued.append(mark))
    replay.ColdTimer._launch(mock.Mock(), mock.Mock(), STARTED, ENDED)()
    assert written == [STARTED, ENDED]


def test_a_runner_asks_for_room_only_when_the_gpu_has_written_its_marks(monkeypatch):
    happened = mock.Mock()
    monkeypatch.setattr(torch._C, "_cuda_synchronize", happened.synchronize, raising=False)
    runner = state.Runner(mock.Mock(send_bytes=happened.ask, recv_bytes=lambda: b"64"))
    runner.device = torch.device("cuda")
    monkeypatch.setattr(state, "map_block", lambda _, name, *__: runner.blocks.update({name: torch.empty(64)}))
    runner._outbox("cuda", 64)
    assert [call[0] for call in happened.mock_calls] == ["synchronize", "ask"]
