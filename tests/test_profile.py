"""`kernelproof profile`: the timeline of one replay."""

from xml.etree import ElementTree

import pytest
import torch

from kernelproof.judge.messages import KernelSpan, Traced
from kernelproof.report.timeline import steps_of, timeline_picture, timeline_table
from support.archives import REPOSITORY, kernelproof

PROJECTIONS = REPOSITORY / "boards" / "muse_bf16_proj" / "submission.py"
SLEEPY = """# okc: problem=muse_bf16_proj
import torch
def prepare(weights): return weights
def kernel_fn(data, state):
    torch.cuda._sleep(200_000)
    return torch.nn.functional.linear(data["x"], state["o"]) * {factor}
"""


def trace_of(*spans):
    kernels = [KernelSpan(name=name, start_ns=start, end_ns=end) for name, start, end in spans]
    return Traced(name="decode 1", kernels=kernels, checks=[])


def test_gaps_overlaps_and_hidden_kernels_add_up_to_the_replay():
    trace = trace_of(("late", 9500, 12000), ("first", 0, 5000), ("early", 1000, 9000), ("hidden", 2000, 3000))
    assert [(step.name, step.gap_ns, step.added_ns) for step in steps_of(trace.kernels)] == [
        ("first", 0, 5000),
        ("early", -4000, 4000),
        ("hidden", -7000, 0),
        ("late", 500, 3000),
    ]
    assert timeline_table(trace).rows[3] == ["late", "9.50", "12.00", "0.50", "3.00"]


def test_the_picture_is_to_scale_and_keeps_kernel_names_as_text():
    picture = ElementTree.fromstring(timeline_picture([trace_of(("f<a&b>\0", 0, 3000), ("g", 1000, 4000))], "H200"))
    texts = [element.text for element in picture.findall("{*}text")]
    assert "f<a&b>\ufffd" in texts and "decode 1: 4.0 us" in texts
    _, whole, alone, second, second_alone = [element.get("width") for element in picture.findall("{*}rect")]
    assert whole == alone == second and float(second_alone) == pytest.approx(float(whole) / 3, abs=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--case", "decode 2"], 'no case "decode 2"'),
        (["--case", "test 1"], "only scored cases"),
        (["--svg", PROJECTIONS], "ends in .svg"),
        (["--svg", PROJECTIONS / "a.svg"], "cannot write"),
    ],
)
def test_wrong_calls_are_refused_before_anything_runs(options, words):
    kernelproof("profile", PROJECTIONS, *options).assert_one_line(2, words)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    kernelproof("profile", PROJECTIONS).assert_one_line(2, "no CUDA GPU")


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [1, 2])
def test_any_submission_is_traced_but_only_if_it_is_right(tmp_path, factor):
    (file := tmp_path / "sleepy.py").write_text(SLEEPY.format(factor=factor))
    outcome = kernelproof("profile", file, "--case", "decode 16 o", "--svg", tmp_path / "a.svg", "--json")
    if factor == 2:
        assert (outcome.status, outcome.json()["failure"]["kind"]) == (1, "wrong") and not (tmp_path / "a.svg").exists()
    else:
        sleep, *others = outcome.json()["cases"][0]["kernels"]
        assert "spin" in sleep["name"] and 90_000 < sleep["added_ns"] < 150_000  # the cycles at 1.3 to 2.2 GHz
        assert len(others) >= 2 and (tmp_path / "a.svg").exists()
