"""Takes over any model's 4-bit experts from a server, if the tuned kernels can serve them."""

from muse_kernels.api.expert_weights import ExpertWeights, check_weights
from muse_kernels.api.serving.experts import ServedExperts, scales_obstacle

MOST_PADDING = 1.15  # times the weights, in memory and in every read of them


def repacked(weights: ExpertWeights, top_k: int) -> ServedExperts | str:
    """The experts in our layout, or else the reason why they must stay the server's."""
    try:
        check_weights(weights)
        return scales_obstacle(weights) or ServedExperts(weights, top_k=top_k)
    except (TypeError, ValueError) as error:
        return str(error)
