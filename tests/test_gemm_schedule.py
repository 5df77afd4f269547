"""The GEMM's schedule is plain integer arithmetic, so its own code runs here as Python, for one CTA after another."""

import collections
from random import Random
from types import SimpleNamespace

import pytest
import torch
import triton

from kernelproof.plugin.board import log_uniform
from muse_kernels.projections.estimates import Product, gemm_estimates
from muse_kernels.projections.gemm import kernel, schedule
from muse_kernels.projections.gemm.plan import GemmProblem


@pytest.fixture
def grid(monkeypatch):
    grid = SimpleNamespace(cta=0, ctas=0)
    language = SimpleNamespace(
        program_id=lambda _: grid.cta,
        num_programs=lambda _: grid.ctas,
        cdiv=lambda count, each: -(-count // each),
        where=lambda condition, one, other: one if condition else other,
        minimum=min,
        maximum=max,
        to_tensor=int,
    )
    for name, value in list(vars(schedule).items()):
        if isinstance(value, triton.JITFunction):
            monkeypatch.setattr(schedule, name, value.fn)
        elif isinstance(value, triton.language.constexpr):
            monkeypatch.setattr(schedule, name, value.value)
    monkeypatch.setattr(schedule, "gl", language)
    monkeypatch.setattr(kernel, "sm_count", lambda _: grid.ctas)
    return grid


def pieces_by_tile(grid, problem):
    tiles = collections.defaultdict(list)
    for cta in range(grid.ctas):
        grid.cta = cta
        share = schedule.gemm_share(problem)
        for turn in range(share.whole_tiles + share.parts):
            piece = schedule.gemm_piece(turn, share, problem)
            tiles[piece.first_token, piece.first_n_tile].append((piece, cta))
    return {origin: sorted(pieces) for origin, pieces in tiles.items()}


@pytest.mark.parametrize("sms", [132, 114, 7])
def test_every_round_is_multiplied_once_and_a_tiles_first_part_collects_the_others_from_earlier_ctas(grid, sms):
    random, grid.ctas, tails = Random(sms), sms, 0
    for _ in range(5):
        m, n, blocks = log_uniform(random, 33, 1500), 2 * log_uniform(random, 300, 6000), log_uniform(random, 8, 200)
        for _, tiling in gemm_estimates(Product(m, n, 64 * blocks), sms):
            split = kernel.split_tiles_of(torch.empty(m, 64 * blocks, device="meta"), n, tiling)
            tiles = pieces_by_tile(grid, GemmProblem(None, None, None, m, n, blocks, tiling.heights[0], split))
            assert set(tiles) == {
                (token, row // 64) for token in range(0, m, *tiling.heights) for row in range(0, n, 128)
            }
            for pieces in tiles.values():
                (first, collector), *others = pieces
                rounds = [number for piece, _ in pieces for number in range(piece.first_round, piece.end_round)]
                assert rounds == list(range(-(-blocks // 2)))
                assert all(piece.first_round < piece.end_round for piece, _ in pieces)
                if others:
                    posted = [piece.part - split.tiles for piece, _ in others]
                    assert posted == list(range(first.part, split.slots, split.tiles))
                    assert all(cta < collector for _, cta in others)
                    tails += len(pieces) > tiling.leading_parts
    assert tails
