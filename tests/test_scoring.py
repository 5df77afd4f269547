import json

import numpy as np
import pytest

from kernelproof.records.timings import Samples
from kernelproof.rules.protocols.graph import score, score_case
from support.archives import edited, judge_output, kernelproof


def steady(load, weight, baseline, submission):
    return Samples(load, weight, [baseline + 4000] * 4, [submission + 4000] * 4, 4000)


def test_the_protocols_worked_value():
    baseline = [1056032, 1053760, 1107296, 1008928, 1077728, 1074080]
    submission = [489472, 491744, 509984, 474880, 493664, 486976]
    assert score_case(Samples("a", 1, baseline, submission, 3968)).speedup == pytest.approx(2.159564, abs=1e-6)


def test_cases_add_by_weight_within_a_load_and_loads_multiply():
    scored = score([steady("a", 3, 100, 50), steady("a", 1, 500, 50), steady("b", 7, 900, 100)], 0)
    assert scored.speedup == pytest.approx((800 / 200 * 9) ** 0.5)
    assert scored.baseline_total_us == pytest.approx((800 * 6300) ** 0.5 / 1000)


def test_an_advantage_for_whoever_goes_first_cancels():
    assert score_case(Samples("a", 1, [110, 100] * 3, [100, 110] * 3, 0)).speedup == pytest.approx(1)


def test_the_interval_is_never_narrower_than_one_and_a_half_percent():
    assert score([steady("a", 1, 200, 100)], 0).interval == pytest.approx((1.97, 2.03))


def test_noise_widens_the_interval_and_the_seed_repeats_it():
    noisy = [Samples("a", 1, [200] * 40, np.random.RandomState(0).uniform(60, 140, 40), 0)]
    first = score(noisy, 5)
    assert first.interval[1] - first.interval[0] > 0.1 * first.speedup
    assert score(noisy, 5).interval == first.interval


def test_score_reproduces_every_official_run(outside_data, tmp_path):
    runs = json.loads((outside_data / "official_runs.json").read_text())["runs"]
    assert runs
    for run in runs:
        shapes = [shape | {"replay_overhead": {"overhead_ns": shape["overhead_ns"]}} for shape in run["shapes"]]
        (tmp_path / "run.json").write_text(json.dumps({"benchmarks": shapes}))
        found = kernelproof("score", tmp_path / "run.json", "--json").json()
        assert found["speedup"] == pytest.approx(run["official"]["speedup"], rel=1e-7)
        assert found["speedup_ci95"] == pytest.approx(run["official"]["speedup_ci"], rel=0.01)
        for case, shape in zip(found["cases"], shapes, strict=True):
            assert {key: case[key] for key in shape["official"]} == pytest.approx(shape["official"], rel=1e-6)


@pytest.mark.parametrize(
    ("baseline", "runs", "words"),
    [
        ([9, 9, 9], [8, 8], 'case "decode 16" has 2 samples, the baseline 3'),
        ([9], [8], "at least one pair"),
        ([9, 9], [8, 2], "fixed cost"),
        ([9, 9], [8, 0], "fixed cost"),
        ([9, 9], [8, 10**40], "more than a day"),
        ([9, 9], [8, float("nan")], "NaN is not a number"),
    ],
)
def test_samples_that_cannot_be_scored_are_named(tmp_path, baseline, runs, words):
    case = {"case": {"load": "decode 16", "weight": 1}, "replay_overhead": {"overhead_ns": 2}}
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"benchmarks": [case | {"baseline_runs_ns": baseline, "runs_ns": runs}]}))
    kernelproof("score", path).assert_one_line(2, path, words)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda run: run.update(failure={"kind": "invalid", "stage": "test 1", "message": "a thread"}), 1, "a thread"),
        (lambda run: run["summary"].update(passed=False), 1, "did not pass"),
        (lambda run: run["summary"].update(speedup=9), 1, "claims a speedup of 9"),
        (lambda run: run["benchmarks"][0].update(speedup=9), 1, 'case "decode 1" claims'),
        (lambda run: run["benchmarks"].append(run["benchmarks"][0]), 2, "appears twice"),
    ],
)
def test_score_does_not_bless_a_run_that_does_not_hold(tmp_path, change, status, words):
    path = judge_output(tmp_path)
    assert kernelproof("score", path).status == 0
    with edited(path) as run:
        change(run)
    kernelproof("score", path).assert_one_line(status, path, words)


@pytest.mark.parametrize("command", ["score", "compare"])
@pytest.mark.parametrize("sample", ["0", "1e400", "1" + "0" * 400, "-1"])
def test_an_impossible_sample_is_one_line(tmp_path, command, sample):
    with edited(path := judge_output(tmp_path)) as run:
        run["benchmarks"][0]["runs_ns"][0] = "SAMPLE"
    path.write_text(path.read_text().replace('"SAMPLE"', sample))
    kernelproof(command, *[path] * (1 + (command == "compare"))).assert_one_line(2, path)


def test_compare_reads_the_challenges_runs_beside_ours(tmp_path):
    ours = json.loads((path := judge_output(tmp_path)).read_text())
    kept = ("case", "baseline_runs_ns", "runs_ns", "replay_overhead")
    (theirs := tmp_path / "theirs.json").write_text(
        json.dumps({"benchmarks": [{key: case[key] for key in kept} for case in ours["benchmarks"]]})
    )
    cases = kernelproof("compare", path, theirs, "--json").json()["cases"]
    assert [case["b_over_a"] for case in cases] == pytest.approx([1] * 6)
