"""The operators by their public names."""

from kernelproof.judge.audits.survey.operators import experts, gqa, int4_experts, linear, muse, pipelines
from kernelproof.judge.audits.survey.operators.comparison import Operator
from kernelproof.judge.audits.survey.plan import PIPELINES

OPERATORS: dict[str, type[Operator]] = {
    **dict.fromkeys(PIPELINES, pipelines.Pipeline),
    "vocab_loss": pipelines.VocabLoss,
    "vocab_loss_grad": pipelines.VocabLoss,
    "Linear": linear.Linear,
    "Nvfp4Experts": experts.Experts,
    "Int4Experts": int4_experts.Int4Experts,
    "paged_gqa": gqa.Gqa,
    "PagedAttention": muse.Attention,
    "DecoderLayer": muse.DecoderLayer,
}
