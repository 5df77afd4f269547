"""The sorting of routes for the peer of `fp4_experts`."""

import torch

from kernelproof.shipped.fp4_experts.peer_routes import sorted_routes


def sorted_into_blocks(device):
    for ids, block in (([[2, -1, 0], [2, 2, -1], [3, 2, 0]], 3), ([[-1, 1]], 8), ([[-1]], 8)):
        ids = torch.tensor(ids, dtype=torch.int32, device=device)
        order, owners, total = sorted_routes(ids, 4, block)
        due_order, due_owners = [], []
        for expert in range(4):
            routes = (ids.flatten() == expert).nonzero().flatten().tolist()
            due_order += routes + [ids.numel()] * (-len(routes) % block)
            due_owners += [expert] * -(-len(routes) // block)
        assert order[:total].tolist() == due_order and owners[: total // block].tolist() == due_owners
