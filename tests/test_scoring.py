import json

import numpy as np
import pytest

from kernelproof.scoring.score import Samples, score, score_case
from support.archives import kernelproof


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
    assert score(noisy, 5) == first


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
        ([9, 9], [8, float("nan")], "NaN is not a number"),
    ],
)
def test_samples_that_cannot_be_scored_are_named(tmp_path, baseline, runs, words):
    case = {"case": {"load": "decode 16", "weight": 1}, "replay_overhead": {"overhead_ns": 2}}
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"benchmarks": [case | {"baseline_runs_ns": baseline, "runs_ns": runs}]}))
    kernelproof("score", path).assert_one_line(2, path, words)
