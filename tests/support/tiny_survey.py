"""Subjects that Triton's interpreter can run. As a script, a survey's worker with two planted faults."""

import os
from dataclasses import replace

from kernelproof.judge.audits.survey import worker
from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.judge.worker import interpreter

EXPERTS = {"hidden": 64, "inner": 32, "total": 4, "top_k": 2}
HEADS = {"q_heads": 4, "kv_heads": 2, "dim": 32}
GQA = HEADS | {"window": 0, "has_sinks": False, "is_fp8": False}
ROUTED = {"experts": 3, "width": 32, "inner": 32, "top_k": 2}
VOCABULARY = {"vocabulary": 48, "width": 32}


def subject(operator, sizes, load=None, title="tiny"):
    return Subject(operator, title, sizes, (load or Load(3),))


DECODE = Load(2, context=20)
FAULTS = {  # by a subject's title
    "fatal": lambda own: replace(own, peers=own.peers | {"fatal": lambda: os._exit(3)}),
    "wrong": lambda own: replace(own, ours=lambda: lambda: 2 * own.ours()()),
}
SUBJECTS = [
    subject("Linear", {"n": 32, "k": 64}, Load(20)),
    subject("Nvfp4Experts", EXPERTS | {"local": 2, "is_gpt_oss": True}, Load(1)),
    subject("paged_gqa", GQA | {"window": 8}, Load(4, context=20, drafts=2)),
    subject("paged_gqa", GQA | {"is_fp8": True, "has_sinks": True}, Load(2, True, 70), "fp8"),
    subject("PagedAttention", {"layer": "sliding"}, Load(1, context=9)),
    subject("int4_linear_silu", {"n": 32, "k": 128}),
    subject("rmsnorm_fp8_linear", {"n": 32, "k": 64}),
    subject("gated_causal_conv", {"width": 32, "outputs": 32}),
    subject("paged_sparse_gqa", HEADS | {"entries": 20, "longest": 64}, Load(2)),
    subject("int4_swiglu_experts", ROUTED),
    subject("variable_route_experts", ROUTED),
    subject("vocab_loss_grad", VOCABULARY),
    subject("vocab_loss", VOCABULARY),
    subject("vocab_loss", VOCABULARY | {"is_forward_only": True}, title="forward"),
]


if __name__ == "__main__":
    interpreter.enable()
    from kernelproof.judge.audits.survey import session, stopwatch
    from kernelproof.judge.audits.survey.operators.linear import Linear

    class FaultyLinear(Linear):
        def __init__(self, subject, device, seed):
            super().__init__(subject, device, seed)
            self.spoil = FAULTS.get(subject.title, lambda own: own)

        def draw(self, load, seed):
            return self.spoil(super().draw(load, seed))

    session.OPERATORS["Linear"], stopwatch.FEWEST_SAMPLES = FaultyLinear, 1
    worker.main()
