"""The tilings that could serve a product, each with an estimate of its time.

The estimates are in microseconds, and are fitted to an H200's times on a cold L2 at open models' sizes. They only have
to rank the tilings.
"""

from collections.abc import Iterator
from typing import NamedTuple

from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N
from muse_kernels.projections.gemm.plan import GEMM_CTA_N, GEMM_N_TILES, ROUND_BLOCKS, GemmTiling
from muse_kernels.projections.skinny.plan import SkinnyTiling

LAUNCH_US, CLUSTER_US = 2.8, 0.46
BYTES_PER_US = 4.15e6
STEP_LATENCY_US, SHALLOW_STEP_LATENCY_US = 0.24, 0.29  # the second is with a ring of four stages
DECODE_US, DECODE_TOKEN_US = 0.106, 0.0006  # of an SM for one block, where its decode is the limit
PRODUCT_TOKEN_US = 0.00121  # and where the tensor cores are
SUM_TOKEN_US = 0.0099  # for a warpgroup's sums to pass through the inbox
STORE_TOKEN_US, POST_TOKEN_US, COLLECT_TOKEN_US, FLAG_US = 0.0102, 0.005, 0.005, 0.8  # of the GEMM's tile
SOFTNESS = 6  # Memory and arithmetic overlap imperfectly, so their times combine as this norm and not as the maximum.

# A cluster's CTAs -> the SMs of 132 that such clusters can fill, since each must lie within one GPC.
FILLED_SMS = {1: 132, 2: 132, 3: 108, 4: 112, 6: 96, 8: 96}
GEMM_HEIGHTS = (64, 96, 128, 160, 192, 224, 256)
MOST_LEADING_PARTS = 6
MOST_LIGHT_TOKENS = 32  # whose products are too short to hide a decode behind


class Product(NamedTuple):
    tokens: int
    rows: int
    k: int


class SkinnyCta(NamedTuple):
    n_tiles: int
    k_slices: int
    stages: int
    overlaps: bool
    of_an_sm: int  # how many of them an SM has room for
    most_tokens: int = 128


LIGHT_CTAS = (
    SkinnyCta(n_tiles=1, k_slices=1, stages=5, overlaps=True, of_an_sm=3),
    SkinnyCta(n_tiles=1, k_slices=2, stages=6, overlaps=False, of_an_sm=1),
    SkinnyCta(n_tiles=1, k_slices=2, stages=4, overlaps=False, of_an_sm=2),
    SkinnyCta(n_tiles=2, k_slices=1, stages=6, overlaps=False, of_an_sm=1),
    SkinnyCta(n_tiles=3, k_slices=1, stages=6, overlaps=False, of_an_sm=1),
)
HEAVY_CTAS = (
    SkinnyCta(n_tiles=1, k_slices=1, stages=4, overlaps=True, of_an_sm=2, most_tokens=96),
    SkinnyCta(n_tiles=1, k_slices=1, stages=8, overlaps=True, of_an_sm=1),
    SkinnyCta(n_tiles=1, k_slices=2, stages=8, overlaps=True, of_an_sm=1),
    SkinnyCta(n_tiles=2, k_slices=1, stages=8, overlaps=True, of_an_sm=1),
    SkinnyCta(n_tiles=3, k_slices=1, stages=8, overlaps=True, of_an_sm=1, most_tokens=96),
)


def _ceiling(count: int, each: int) -> int:
    """Ten times as quick as `triton.cdiv`, which matters over hundreds of tilings."""
    return -(-count // each)


def _block_us(tokens: int) -> float:
    return max(DECODE_US + DECODE_TOKEN_US * tokens, PRODUCT_TOKEN_US * tokens)


def _with_memory(product: Product, mainloop_us: float) -> float:
    moved = 1.5 * product.rows * product.k + 2 * product.tokens * (product.rows + product.k)
    return (mainloop_us**SOFTNESS + (moved / BYTES_PER_US) ** SOFTNESS) ** (1 / SOFTNESS)


def _skinny_us(product: Product, tiling: SkinnyTiling, of_an_sm: int, sms: int) -> float | None:
    """None if a CTA would have no round, or if its clusters would not all fit at once."""
    ctas = _ceiling(product.tokens, tiling.tokens) * _ceiling(product.rows, tiling.n_tiles * BLOCK_N.value)
    ctas_of_an_sm = _ceiling(ctas * tiling.splits * H200_SMS, FILLED_SMS[tiling.splits] * sms)
    rounds = _ceiling(product.k, tiling.round_steps * tiling.k_slices * BLOCK_K.value)
    if rounds < tiling.splits or (tiling.splits > 1 and ctas_of_an_sm > of_an_sm):
        return None
    warpgroups = ctas_of_an_sm * tiling.n_tiles * tiling.k_slices
    latency_us = _ceiling(ctas_of_an_sm, of_an_sm) * (STEP_LATENCY_US if tiling.stages > 4 else SHALLOW_STEP_LATENCY_US)
    steps = tiling.round_steps * _ceiling(rounds, tiling.splits)
    mainloop_us = steps * max(latency_us, warpgroups * _block_us(tiling.tokens))
    sums_us = CLUSTER_US * (tiling.splits > 1) + SUM_TOKEN_US * tiling.tokens * warpgroups
    return LAUNCH_US + _with_memory(product, mainloop_us) + sums_us


def skinny_estimates(product: Product, sms: int) -> Iterator[tuple[float, SkinnyTiling]]:
    if product.tokens <= MOST_LIGHT_TOKENS:
        shapes = [(16 if product.tokens <= 16 else 32, cta) for cta in LIGHT_CTAS]
    else:
        shapes = [(tokens, cta) for tokens in (64, 96, 128) for cta in HEAVY_CTAS if tokens <= cta.most_tokens]
    for tokens, cta in shapes:
        for splits in FILLED_SMS:
            tiling = SkinnyTiling(tokens, splits, cta.n_tiles, cta.k_slices, cta.stages, cta.overlaps, any_shape=True)
            if estimate := _skinny_us(product, tiling, cta.of_an_sm, sms):
                yield estimate, tiling


def _splits(last_tiles: int, rounds: int, sms: int) -> Iterator[tuple[int, int]]:
    """The ways to split the last wave's tiles, each as its leading parts and their rounds."""
    most_parts = sms // last_tiles
    for parts in range(2, min(most_parts, MOST_LEADING_PARTS) + 1):
        if (parts - 1) * _ceiling(rounds, parts) < rounds:
            yield parts, _ceiling(rounds, parts)
    if most_parts <= MOST_LEADING_PARTS and (spare_ctas := sms % last_tiles):
        tails = _ceiling(last_tiles, spare_ctas)  # of a spare CTA, each of which costs it about a round to post
        part_rounds = _ceiling(tails * (rounds + 1), 1 + tails * most_parts)
        if most_parts * part_rounds < rounds:
            yield most_parts, part_rounds


def gemm_estimates(product: Product, sms: int) -> Iterator[tuple[float, GemmTiling]]:
    rounds = _ceiling(product.k, ROUND_BLOCKS.value * BLOCK_K.value)
    for height in GEMM_HEIGHTS:
        waves, last_tiles = divmod(_ceiling(product.tokens, height) * _ceiling(product.rows, GEMM_CTA_N.value), sms)
        round_us = ROUND_BLOCKS.value * GEMM_N_TILES.value * _block_us(height)
        fixed_us = LAUNCH_US + STORE_TOKEN_US * height * (waves + (last_tiles > 0))
        yield fixed_us + _with_memory(product, (waves + (last_tiles > 0)) * rounds * round_us), GemmTiling((height,))
        for parts, part_rounds in _splits(last_tiles, rounds, sms) if last_tiles else ():
            collect_us = COLLECT_TOKEN_US * height * (parts - 1 + (parts * part_rounds < rounds))
            wait_us = 0 if waves else POST_TOKEN_US * height + FLAG_US
            mainloop_us = _with_memory(product, (waves * rounds + part_rounds) * round_us)
            yield fixed_us + mainloop_us + collect_us + wait_us, GemmTiling((height,), parts, part_rounds)
