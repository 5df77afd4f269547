"""Three launches, and no FP32 logits in memory.

The first keeps each tile of logits as BF16 `exp(logit - the tile's highest)`, with four FP32 statistics of the tile.
The second turns those into the loss's slopes and multiplies them by the weight, with the vocabulary split among its
programs. The third adds up the splits, and the rows' losses.

All FP32 values between them share one allocation, `sums`: a record for each row, with its tiles' statistics and its
loss, and then the splits' partial gradients.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.tiles import load_tile, store_tile, tile_range

STATISTICS = tl.constexpr(4)  # the highest logit, the sum of the exponentials, that of the logits, and the target's
LOWEST_FP32 = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)


@triton.constexpr_function
def record_size(tiles: int) -> int:
    """The loss is padded, so that records are aligned."""
    return STATISTICS.value * tiles + 4


@triton.jit
def _partials(sums: tl.tensor, rows: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return sums + tl.cast(rows, tl.int64) * record_size(TILES)


@triton.jit
def vocab_logits_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    exponentials: tl.tensor,
    sums: tl.tensor,
    logit_scale: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    HIDDEN_STRIDES: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, word = tile_range(tl.program_id(0), ROWS), tile_range(tl.program_id(1), WORDS)
    has_row, has_word = row < rows, word < VOCABULARY
    total = tl.zeros([ROWS, WORDS], tl.float32)
    grid_dependency_sync()
    for step in range((WIDTH + DEPTH - 1) // DEPTH):
        k = tile_range(step, DEPTH)
        values = load_tile(hidden, row, k, has_row, k < WIDTH, HIDDEN_STRIDES[0], HIDDEN_STRIDES[1])
        weights = load_tile(weight, k, word, k < WIDTH, has_word, WEIGHT_STRIDES[1], WEIGHT_STRIDES[0])
        total = tl.dot(values, weights, total)
    logits = logit_scale * (total + tl.load(bias + word * BIAS_STRIDE, has_word, 0.0).to(tl.float32)[None, :])
    is_target = word[None, :] == tl.load(targets + row, has_row, -1).to(tl.int32)[:, None]
    places = sums + row.to(tl.int64) * record_size(TILES) + tl.program_id(1)
    tl.store(places + 2 * TILES, tl.sum(logits, 1), has_row)
    tl.store(places + 3 * TILES, tl.sum(tl.where(is_target, logits, 0), 1), has_row)
    logits = tl.where(has_word[None, :], logits, float("-inf"))
    highest = tl.maximum(tl.max(logits, 1), LOWEST_FP32)  # a bias of -inf may rule out the whole tile
    relative = tl.exp(logits - highest[:, None])
    tl.store(places, highest, has_row)
    tl.store(places + TILES, tl.sum(relative, 1), has_row)
    store_tile(exponentials, row, word, has_row, relative, TILES * WORDS)


@triton.jit
def _row_statistics(
    places: tl.tensor, TILES: tl.constexpr, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's log-sum-exp, the sum of its logits, and its target's logit."""
    highest = tl.load(places)
    exponentials, logits, target = tl.zeros_like(highest), tl.zeros_like(highest), tl.zeros_like(highest)
    for step in range((TILES + STEP - 1) // STEP):
        tile = tile_range(step, STEP)[None, :]
        own, has_tile = places[:, None] + tile, tile < TILES
        highests = tl.load(own, has_tile, float("-inf"))
        higher = tl.maximum(highest, tl.max(highests, 1))
        added = tl.sum(tl.load(own + TILES, has_tile, 0.0) * tl.exp(highests - higher[:, None]), 1)
        highest, exponentials = higher, exponentials * tl.exp(highest - higher) + added
        logits += tl.sum(tl.load(own + 2 * TILES, has_tile, 0.0), 1)
        target += tl.sum(tl.load(own + 3 * TILES, has_tile, 0.0), 1)
    return highest + tl.log(exponentials), logits, target


@triton.jit(do_not_specialize=["tiles_per_split"])
def vocab_slopes_kernel(
    exponentials: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    kept_slopes: tl.tensor,
    smoothing: tl.tensor,
    z_scale: tl.tensor,
    rows: tl.tensor,
    tiles_per_split: tl.tensor,
    IGNORE_INDEX: tl.constexpr,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILES_AT_ONCE: tl.constexpr,
) -> None:
    """The slopes lack the factor `logit_scale / kept rows`, which the last launch applies."""
    row, column, split = tile_range(tl.program_id(0), ROWS), tile_range(tl.program_id(1), COLUMNS), tl.program_id(2)
    has_row, known_row, is_first = row < rows, tl.minimum(row, rows - 1).to(tl.int64), tl.program_id(1) == 0
    places = sums + known_row * record_size(TILES)
    grid_dependency_sync()
    target = tl.load(targets + known_row)
    is_kept, target_word = target != IGNORE_INDEX, target.to(tl.int32)
    lse, logit_sum, target_logit = _row_statistics(places, TILES, TILES_AT_ONCE)
    logit_sum = tl.where(smoothing == 0, 0, logit_sum)  # it may be -inf, which a factor of 0 would turn into NaN
    loss = lse - (1 - smoothing) * target_logit - smoothing * logit_sum / VOCABULARY + z_scale * lse * lse
    tl.store(places + STATISTICS * TILES, tl.where(is_kept, loss, 0), has_row & is_first & (split == 0))

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    STEPS: tl.constexpr = WORDS // DEPTH  # of a tile
    first, end = split * tiles_per_split, tl.minimum((split + 1) * tiles_per_split, TILES)
    for step in tl.range(first * STEPS, end * STEPS, num_stages=3):  # which loads the statistics ahead too
        word = tile_range(step, DEPTH)
        factor = (1 + 2 * z_scale * lse) * tl.exp(tl.load(places + step // STEPS) - lse)
        relative = tl.load(exponentials + known_row[:, None] * (TILES * WORDS) + word[None, :])
        slopes = relative.to(tl.float32) * factor[:, None] - smoothing / VOCABULARY
        slopes -= tl.where(word[None, :] == target_word[:, None], 1 - smoothing, 0)
        rounded = tl.where(is_kept[:, None], slopes, 0).to(tl.bfloat16)
        if kept_slopes is not None:
            store_tile(kept_slopes, row, word, has_row & is_first, rounded, VOCABULARY)
        weights = load_tile(
            weight, word, column, word < VOCABULARY, column < WIDTH, WEIGHT_STRIDES[0], WEIGHT_STRIDES[1]
        )
        total = tl.dot(rounded, weights, total)
    store_tile(_partials(sums, rows, TILES), split * rows + row, column, has_row, total, WIDTH)


@triton.jit(do_not_specialize=["splits"])
def vocab_summing_kernel(
    sums: tl.tensor,
    targets: tl.tensor,
    loss: tl.tensor,
    gradient: tl.tensor,
    logit_scale: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    IGNORE_INDEX: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 512
    row, column = tl.program_id(0).to(tl.int64), tile_range(tl.program_id(1), COLUMNS)
    is_first = row + tl.program_id(1) == 0
    kept, loss_sum = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.float32)
    grid_dependency_sync()
    for step in range(tl.cdiv(rows, STEP)):
        other = tile_range(step, STEP)
        kept += (tl.load(targets + other, other < rows, IGNORE_INDEX) != IGNORE_INDEX).to(tl.int32)
        loss_sum += tl.load(
            sums + other.to(tl.int64) * record_size(TILES) + STATISTICS * TILES, (other < rows) & is_first, 0.0
        )
    share = 1 / tl.maximum(tl.sum(kept), 1).to(tl.float32)
    tl.store(loss, tl.sum(loss_sum) * share, is_first)

    partials, total = _partials(sums, rows, TILES), tl.zeros([SPLITS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(splits, SPLITS)):
        split = tile_range(step, SPLITS)
        total += load_tile(partials, split * rows + row, column, split < splits, column < WIDTH, WIDTH, 1)
    tl.store(
        gradient + row * WIDTH + column, (tl.sum(total, 0) * (logit_scale * share)).to(tl.bfloat16), column < WIDTH
    )
