"""The tilings that could serve a product, each with an estimate of its time.

The estimates are in microseconds, and are fitted to an H200's times on a cold L2 at open models' sizes. They only have
to rank the tilings, so their constants are not the hardware's.
"""

from collections.abc import Iterator
from typing import NamedTuple

from muse_kernels.hopper.clusters import FILLED_SMS
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N, ESCAPES_AT
from muse_kernels.projections.gemm.plan import GEMM_CTA_N, GEMM_N_TILES, ROUND_BLOCKS, GemmTiling
from muse_kernels.projections.skinny.plan import BLOCK_ROW_BYTES, SkinnyTiling

LAUNCH_US = 3.2
MEMORY_BYTES_PER_US = 5.35e6
L2_BYTES_PER_US = 12.2e6
STEP_LATENCY_US = 0.244
SHALLOW_STEP_LATENCY_US = 0.285  # with a ring of four stages
EMPTY_TOKEN_US = 0.00225  # for TMA to fill in the zeros of one block of a token past the end of x
# An SM's time for one block is that of its decode, or that of its products. Both grow with the tokens.
DECODE_US = 0.0855
DECODE_TOKEN_US = 0.00079
PRODUCT_TOKEN_US = 0.0012
# For each token: a warpgroup's sums pass through the inbox, and cost more where they go to another CTA.
SUM_TOKEN_US = 0.0018
SEND_TOKEN_US = 0.0134
# For each token of the GEMM's tile: storing the output, and posting or collecting the sums of a part.
STORE_TOKEN_US = 0.0102
POST_TOKEN_US = 0.0174
COLLECT_TOKEN_US = 0.002
FLAG_US = 0.82
SOFTNESS = 6  # Loads and arithmetic overlap imperfectly, so their times combine as this norm and not as the maximum.

GEMM_HEIGHTS = range(64, 257, 16)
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
    most_splits: int = 8


LIGHT_CTAS = (
    SkinnyCta(n_tiles=1, k_slices=1, stages=5, overlaps=True, of_an_sm=3),
    SkinnyCta(n_tiles=1, k_slices=2, stages=6, overlaps=False, of_an_sm=1),
    SkinnyCta(n_tiles=1, k_slices=2, stages=4, overlaps=False, of_an_sm=2),
    SkinnyCta(n_tiles=2, k_slices=1, stages=6, overlaps=False, of_an_sm=1),
    SkinnyCta(n_tiles=3, k_slices=1, stages=6, overlaps=False, of_an_sm=1, most_splits=3),
)
HEAVY_CTAS = (
    SkinnyCta(n_tiles=1, k_slices=1, stages=4, overlaps=True, of_an_sm=2, most_tokens=96),
    SkinnyCta(n_tiles=1, k_slices=1, stages=8, overlaps=True, of_an_sm=1),
    SkinnyCta(n_tiles=1, k_slices=2, stages=8, overlaps=True, of_an_sm=1),
    SkinnyCta(n_tiles=2, k_slices=1, stages=8, overlaps=True, of_an_sm=1),
    SkinnyCta(n_tiles=3, k_slices=1, stages=8, overlaps=True, of_an_sm=1, most_tokens=96, most_splits=3),
)


def _ceiling(count: int, each: int) -> int:
    """Divides and rounds up, ten times as quickly as `triton.cdiv`. That matters over hundreds of tilings."""
    return -(-count // each)


def _block_us(tokens: int) -> float:
    return max(DECODE_US + DECODE_TOKEN_US * tokens, PRODUCT_TOKEN_US * tokens)


def _filling_us(product: Product, height: int) -> float:
    """Returns what each block costs the last CTAs along the tokens."""
    return EMPTY_TOKEN_US * (-product.tokens % height)


def _staged_bytes(tokens: int, n_tiles: int) -> int:
    """Counts the bytes that a CTA reads for one block of K."""
    return tokens * BLOCK_ROW_BYTES.value + n_tiles * ESCAPES_AT.value


def _wave_us(product: Product, share: float, l2_us: float, arithmetic_us: float) -> float:
    """Returns the time of the CTAs that run together, and that do that share of the product."""
    memory_bytes = share * (1.5 * product.rows * product.k + 2 * product.tokens * (product.rows + product.k))
    times = memory_bytes / MEMORY_BYTES_PER_US, l2_us, arithmetic_us
    return sum(time**SOFTNESS for time in times) ** (1 / SOFTNESS)


def _skinny_us(product: Product, tiling: SkinnyTiling, of_an_sm: int, sms: int) -> float | None:
    """Returns None if a CTA would have no round, or if its clusters would not all fit at once."""
    clusters = _ceiling(product.tokens, tiling.tokens) * _ceiling(product.rows, tiling.n_tiles * BLOCK_N.value)
    ctas, filled_sms = clusters * tiling.splits, FILLED_SMS[tiling.splits] * sms // H200_SMS
    rounds = _ceiling(product.k, tiling.round_steps * tiling.k_slices * BLOCK_K.value)
    if rounds < tiling.splits or (tiling.splits > 1 and ctas > of_an_sm * filled_sms):
        return None
    steps = tiling.round_steps * _ceiling(rounds, tiling.splits)
    cta_l2_us = steps * tiling.k_slices * _staged_bytes(tiling.tokens, tiling.n_tiles) / L2_BYTES_PER_US
    latency_us = STEP_LATENCY_US if tiling.stages > 4 else SHALLOW_STEP_LATENCY_US
    latency_us += tiling.k_slices * _filling_us(product, tiling.tokens)
    sums_us = tiling.tokens * (SUM_TOKEN_US + SEND_TOKEN_US * (1 - 1 / tiling.splits))

    def wave_us(wave_ctas: int) -> float:
        warpgroups = _ceiling(wave_ctas, filled_sms) * tiling.n_tiles * tiling.k_slices  # of the busiest SM
        arithmetic_us = steps * max(latency_us, warpgroups * _block_us(tiling.tokens))
        return _wave_us(product, wave_ctas / ctas, wave_ctas * cta_l2_us, arithmetic_us) + warpgroups * sums_us

    waves, last_ctas = divmod(ctas, wave_ctas := of_an_sm * filled_sms)
    waves_us = waves * wave_us(wave_ctas) + (wave_us(last_ctas) if last_ctas else 0)
    return LAUNCH_US + waves_us


def skinny_estimates(product: Product, sms: int) -> Iterator[tuple[float, SkinnyTiling]]:
    if product.tokens <= MOST_LIGHT_TOKENS:
        shapes = [(16 if product.tokens <= 16 else 32, cta) for cta in LIGHT_CTAS]
    else:
        shapes = [(tokens, cta) for tokens in (64, 96, 128) for cta in HEAVY_CTAS if tokens <= cta.most_tokens]
    for tokens, cta in shapes:
        for splits in FILLED_SMS:
            tiling = SkinnyTiling(tokens, splits, cta.n_tiles, cta.k_slices, cta.stages, cta.overlaps, any_shape=True)
            if splits <= cta.most_splits and (estimate := _skinny_us(product, tiling, cta.of_an_sm, sms)):
                yield estimate, tiling


def _gemm_rounds(product: Product) -> int:
    return _ceiling(product.k, ROUND_BLOCKS.value * BLOCK_K.value)


def _gemm_tiles(product: Product, height: int) -> int:
    return _ceiling(product.tokens, height) * _ceiling(product.rows, GEMM_CTA_N.value)


def _splits(last_tiles: int, rounds: int, sms: int) -> Iterator[tuple[int, int]]:
    """Yields the ways to split the last wave's tiles, each as its leading parts and their rounds."""
    most_parts = sms // last_tiles
    for parts in range(2, min(most_parts, MOST_LEADING_PARTS) + 1):
        if (parts - 1) * _ceiling(rounds, parts) < rounds:
            yield parts, _ceiling(rounds, parts)
    if most_parts <= MOST_LEADING_PARTS and (spare_ctas := sms % last_tiles):
        tails = _ceiling(last_tiles, spare_ctas)  # of a spare CTA, each of which costs it a round or more to post
        part_rounds = _ceiling(tails * (rounds + 1), 1 + tails * most_parts)
        if most_parts * part_rounds < rounds:
            yield most_parts, part_rounds


def _gemm_us(product: Product, tiling: GemmTiling, sms: int) -> float:
    (height,), rounds = tiling.heights, _gemm_rounds(product)
    waves, last_tiles = divmod(tiles := _gemm_tiles(product, height), sms)
    round_us = ROUND_BLOCKS.value * GEMM_N_TILES.value * _block_us(height)
    tile_l2_us = rounds * ROUND_BLOCKS.value * _staged_bytes(height, GEMM_N_TILES.value) / L2_BYTES_PER_US

    def wave_us(wave_tiles: int, arithmetic_us: float) -> float:
        return _wave_us(product, wave_tiles / tiles, wave_tiles * tile_l2_us, arithmetic_us) + STORE_TOKEN_US * height

    whole_waves_us = LAUNCH_US + waves * wave_us(sms, rounds * round_us)
    filling_us = _filling_us(product, height) if product.tokens < height else 0  # or else the last tile moves back
    round_us = max(round_us, ROUND_BLOCKS.value * (STEP_LATENCY_US + filling_us))  # from here on
    if not tiling.leading_parts:
        return whole_waves_us + (wave_us(last_tiles, rounds * round_us) if last_tiles else 0)
    # After a whole wave, the other leading parts have long been posted.
    post_us, others = POST_TOKEN_US * height, tiling.leading_parts - 1
    longest_us = tiling.part_rounds * round_us + (post_us if others and not waves else 0)
    if (tail_rounds := rounds - tiling.leading_parts * tiling.part_rounds) > 0:
        tails = _ceiling(last_tiles, sms - tiling.leading_parts * last_tiles)
        longest_us, others = max(longest_us, tails * (tail_rounds * round_us + post_us)), others + 1
    return whole_waves_us + wave_us(last_tiles, longest_us) + others * (FLAG_US + COLLECT_TOKEN_US * height)


def gemm_estimates(product: Product, sms: int) -> Iterator[tuple[float, GemmTiling]]:
    for height in GEMM_HEIGHTS:
        last_tiles = _gemm_tiles(product, height) % sms
        for split in ((0, 0), *(_splits(last_tiles, _gemm_rounds(product), sms) if last_tiles else ())):
            tiling = GemmTiling((height,), *split)
            yield _gemm_us(product, tiling, sms), tiling
