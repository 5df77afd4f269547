"""The operators by their public names."""

from kernelproof.judge.audits.survey.operators import experts, gqa, linear, muse, pipelines
from kernelproof.judge.audits.survey.operators.comparison import Operator
from kernelproof.judge.audits.survey.plan import PIPELINES

OPERATORS: dict[str, type[Operator]] = {
    **dict.fromkeys(PIPELINES, pipelines.Pipeline),
    "vocab_loss": pipelines.VocabLoss,
    "vocab_loss_grad": pipelines.VocabLoss,
    "Linear": linear.Linear,
    "Nvfp4Experts": experts.Experts,
    "paged_gqa": gqa.Gqa,
    "PagedAttention": muse.Attention,
    "DecoderLayer": muse.DecoderLayer,
}
