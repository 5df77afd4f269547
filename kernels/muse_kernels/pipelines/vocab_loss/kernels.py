"""The loss from tiles of logits.

One of three kernels keeps four FP32 statistics of each tile of logits and, for a gradient, the tile as BF16
`exp(logit - the tile's highest)`. From there:

- `vocab_rows_kernel` and `vocab_mean_kernel` give the loss, and `vocab_backward_kernel` its slopes, for cuBLAS.
- For a narrow layer's loss and gradient at once, `vocab_slopes_kernel` multiplies the slopes by the weight itself, with
  the vocabulary split among its programs. `vocab_summing_kernel` adds up the splits, and the rows' losses.

All FP32 values between launches share one allocation, `sums`: a record for each row, with its tiles' statistics, its
loss and its log-sum-exp, and then the splits' partial gradients.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.split_k import split_steps
from muse_kernels.pipelines.tiles import load_tile, store_tile, tile_in_bands, tile_range

STATISTICS = tl.constexpr(4)  # the highest logit, the sum of the exponentials, that of the logits, and the target's
LOWEST_FP32 = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)


@triton.constexpr_function
def record_size(tiles: int) -> int:
    """The loss and the log-sum-exp are padded, so that records are aligned."""
    return STATISTICS.value * tiles + 4


@triton.jit
def _partials(sums: tl.tensor, rows: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return sums + tl.cast(rows, tl.int64) * record_size(TILES)


@triton.jit
def _store_logit_tile(
    total: tl.tensor,
    row: tl.tensor,
    word_tile: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    exponentials: tl.tensor,
    sums: tl.tensor,
    logit_scale: tl.tensor,
    rows: tl.tensor,
    VOCABULARY: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """From a tile's products, which are zero past the vocabulary, to its statistics and its exponentials."""
    WORDS: tl.constexpr = total.shape[1]
    word = tile_range(word_tile, WORDS)
    has_row, has_word = row < rows, word < VOCABULARY
    biases = logit_scale * tl.load(bias + word * BIAS_STRIDE, has_word, 0.0).to(tl.float32)
    logits = logit_scale * total + biases[None, :]
    target = tl.load(targets + row, has_row, -1).to(tl.int32) - word_tile * WORDS
    is_target = tl.arange(0, WORDS)[None, :] == target[:, None]
    places = sums + row.to(tl.int64) * record_size(TILES) + word_tile
    logit_sum, target_logit = tl.sum(logits, 1), tl.sum(tl.where(is_target, logits, 0), 1)
    if TILES * WORDS > VOCABULARY:
        logits = tl.where(has_word[None, :], logits, float("-inf"))
    highest = tl.maximum(tl.max(logits, 1), LOWEST_FP32)  # a bias of -inf may rule out the whole tile
    relative = tl.exp(logits - highest[:, None])
    tl.store(places, highest, has_row)
    tl.store(places + TILES, tl.sum(relative, 1), has_row)
    tl.store(places + 2 * TILES, logit_sum, has_row)
    tl.store(places + 3 * TILES, target_logit, has_row)
    if exponentials is not None:
        store_tile(exponentials, row, word, has_row, relative, TILES * WORDS)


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
    row, word_tile = tile_range(tl.program_id(0), ROWS), tl.program_id(1)
    word, total = tile_range(word_tile, WORDS), tl.zeros([ROWS, WORDS], tl.float32)
    grid_dependency_sync()
    for step in range((WIDTH + DEPTH - 1) // DEPTH):
        k = tile_range(step, DEPTH)
        values = load_tile(hidden, row, k, row < rows, k < WIDTH, HIDDEN_STRIDES[0], HIDDEN_STRIDES[1])
        weights = load_tile(weight, k, word, k < WIDTH, word < VOCABULARY, WEIGHT_STRIDES[1], WEIGHT_STRIDES[0])
        total = tl.dot(values, weights, total)
    _store_logit_tile(
        total, row, word_tile, bias, targets, exponentials, sums, logit_scale, rows, VOCABULARY, BIAS_STRIDE, TILES
    )


@triton.jit
def vocab_persistent_kernel(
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
    BIAS_STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """`hidden` and `weight` are tensor descriptors. A program loads its next tile's first steps while it stores one."""
    grid_dependency_sync()
    row_tiles = tl.cdiv(rows, ROWS)
    for index in tl.range(tl.program_id(0), row_tiles * TILES, tl.num_programs(0), flatten=True):
        row_tile, word_tile = tile_in_bands(index, row_tiles, TILES, BAND)
        total = tl.zeros([ROWS, WORDS], tl.float32)
        for step in range((WIDTH + DEPTH - 1) // DEPTH):
            values = hidden.load([row_tile * ROWS, step * DEPTH])
            total = tl.dot(values, weight.load([word_tile * WORDS, step * DEPTH]).T, total)
        row = tile_range(row_tile, ROWS)
        _store_logit_tile(
            total, row, word_tile, bias, targets, exponentials, sums, logit_scale, rows, VOCABULARY, BIAS_STRIDE, TILES
        )


@triton.jit
def vocab_products_kernel(
    products: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    exponentials: tl.tensor,
    sums: tl.tensor,
    logit_scale: tl.tensor,
    rows: tl.tensor,
    VOCABULARY: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """`products` is `hidden @ weight.T` in FP32, from cuBLAS."""
    grid_dependency_sync()
    row, word_tile = tile_range(tl.program_id(0), ROWS), tl.program_id(1)
    word = tile_range(word_tile, WORDS)
    total = load_tile(products, row, word, row < rows, word < VOCABULARY, VOCABULARY, 1)
    _store_logit_tile(
        total, row, word_tile, bias, targets, exponentials, sums, logit_scale, rows, VOCABULARY, BIAS_STRIDE, TILES
    )


@triton.jit
def _row_statistics(
    places: tl.tensor, TILES: tl.constexpr, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's log-sum-exp, the sum of its logits, and its target's logit."""
    highest = tl.load(places)
    exponentials, logits, target = tl.zeros_like(highest), tl.zeros_like(highest), tl.zeros_like(highest)
    for step in range((TILES + STEP - 1) // STEP):
        tile = tile_range(step, STEP)[None, :]
        tile_sums, has_tile = places[:, None] + tile, tile < TILES
        highests = tl.load(tile_sums, has_tile, float("-inf"))
        higher = tl.maximum(highest, tl.max(highests, 1))
        added = tl.sum(tl.load(tile_sums + TILES, has_tile, 0.0) * tl.exp(highests - higher[:, None]), 1)
        highest, exponentials = higher, exponentials * tl.exp(highest - higher) + added
        logits += tl.sum(tl.load(tile_sums + 2 * TILES, has_tile, 0.0), 1)
        target += tl.sum(tl.load(tile_sums + 3 * TILES, has_tile, 0.0), 1)
    return highest + tl.log(exponentials), logits, target


@triton.jit
def _row_losses(
    places: tl.tensor,
    smoothing: tl.tensor,
    z_scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILES: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's log-sum-exp, and its loss."""
    lse, logit_sum, target_logit = _row_statistics(places, TILES, STEP)
    logit_sum = tl.where(smoothing == 0, 0, logit_sum)  # it may be -inf, which a factor of 0 would turn into NaN
    return lse, lse - (1 - smoothing) * target_logit - smoothing * logit_sum / VOCABULARY + z_scale * lse * lse


@triton.jit
def _slopes(
    relative: tl.tensor,
    highest: tl.tensor,
    lse: tl.tensor,
    word: tl.tensor,
    target_word: tl.tensor,
    smoothing: tl.tensor,
    z_scale: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """The gradient of each row's loss by these words' logits, whose exponentials are `relative` to `highest`."""
    factor = (1 + 2 * z_scale * lse) * tl.exp(highest - lse)
    slopes = relative.to(tl.float32) * factor[:, None] - smoothing / VOCABULARY
    return slopes - tl.where(word[None, :] == target_word[:, None], 1 - smoothing, 0)


@triton.jit(do_not_specialize=["tiles_per_split"])
def vocab_slopes_kernel(
    exponentials: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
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
    STAGES: tl.constexpr,
) -> None:
    """The slopes lack the factor `logit_scale / kept rows`, which the last launch applies."""
    row, column, split = tile_range(tl.program_id(0), ROWS), tile_range(tl.program_id(1), COLUMNS), tl.program_id(2)
    has_row, known_row, is_first = row < rows, tl.minimum(row, rows - 1).to(tl.int64), tl.program_id(1) == 0
    places = sums + known_row * record_size(TILES)
    grid_dependency_sync()
    target = tl.load(targets + known_row)
    is_kept, target_word = target != IGNORE_INDEX, target.to(tl.int32)
    lse, loss = _row_losses(places, smoothing, z_scale, VOCABULARY, TILES, TILES_AT_ONCE)
    tl.store(places + STATISTICS * TILES, tl.where(is_kept, loss, 0), has_row & is_first & (split == 0))

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    STEPS: tl.constexpr = WORDS // DEPTH  # of a tile
    first, end = split * tiles_per_split, tl.minimum((split + 1) * tiles_per_split, TILES)
    for step in tl.range(first * STEPS, end * STEPS, num_stages=STAGES):  # which loads the statistics ahead too
        word = tile_range(step, DEPTH)
        highest = tl.load(places + step // STEPS)
        relative = tl.load(exponentials + known_row[:, None] * (TILES * WORDS) + word[None, :])
        slopes = _slopes(relative, highest, lse, word, target_word, smoothing, z_scale, VOCABULARY)
        rounded = tl.where(is_kept[:, None], slopes, 0).to(tl.bfloat16)
        weights = load_tile(
            weight, word, column, word < VOCABULARY, column < WIDTH, WEIGHT_STRIDES[0], WEIGHT_STRIDES[1]
        )
        total = tl.dot(rounded, weights, total)
    store_tile(_partials(sums, rows, TILES), split * rows + row, column, has_row, total, WIDTH)


@triton.jit
def _store_mean(
    sums: tl.tensor,
    targets: tl.tensor,
    loss: tl.tensor,
    stores: tl.tensor,
    rows: tl.tensor,
    IGNORE_INDEX: tl.constexpr,
    TILES: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Gives the share of each row that is kept, in the programs that store nothing too."""
    kept, loss_sum = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.float32)
    for step in range(tl.cdiv(rows, STEP)):
        row = tile_range(step, STEP)
        kept += (tl.load(targets + row, row < rows, IGNORE_INDEX) != IGNORE_INDEX).to(tl.int32)
        places = sums + row.to(tl.int64) * record_size(TILES)
        loss_sum += tl.load(places + STATISTICS * TILES, (row < rows) & stores, 0.0)
    share = 1 / tl.maximum(tl.sum(kept), 1).to(tl.float32)
    tl.store(loss, tl.sum(loss_sum) * share, stores)
    return share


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
    row, column = tl.program_id(0).to(tl.int64), tile_range(tl.program_id(1), COLUMNS)
    grid_dependency_sync()
    share = _store_mean(sums, targets, loss, row + tl.program_id(1) == 0, rows, IGNORE_INDEX, TILES, 512)

    partials, total = _partials(sums, rows, TILES), tl.zeros([SPLITS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(splits, SPLITS)):
        split = tile_range(step, SPLITS)
        total += load_tile(partials, split * rows + row, column, split < splits, column < WIDTH, WIDTH, 1)
    tl.store(
        gradient + row * WIDTH + column, (tl.sum(total, 0) * (logit_scale * share)).to(tl.bfloat16), column < WIDTH
    )


@triton.jit
def vocab_rows_kernel(
    sums: tl.tensor,
    targets: tl.tensor,
    smoothing: tl.tensor,
    z_scale: tl.tensor,
    IGNORE_INDEX: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILES: tl.constexpr,
    TILES_AT_ONCE: tl.constexpr,
) -> None:
    """Ends a row's record with its loss and its log-sum-exp."""
    row = tile_range(tl.program_id(0), 1).to(tl.int64)
    places = sums + row * record_size(TILES)
    grid_dependency_sync()
    is_kept = tl.load(targets + row) != IGNORE_INDEX
    lse, loss = _row_losses(places, smoothing, z_scale, VOCABULARY, TILES, TILES_AT_ONCE)
    tl.store(places + STATISTICS * TILES, tl.where(is_kept, loss, 0))
    tl.store(places + STATISTICS * TILES + 1, lse)


@triton.jit
def vocab_mean_kernel(
    sums: tl.tensor,
    targets: tl.tensor,
    loss: tl.tensor,
    share: tl.tensor,
    rows: tl.tensor,
    IGNORE_INDEX: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    grid_dependency_sync()
    tl.store(share, _store_mean(sums, targets, loss, tl.program_id(0) == 0, rows, IGNORE_INDEX, TILES, 2048))


@triton.jit
def vocab_backward_kernel(
    exponentials: tl.tensor,
    sums: tl.tensor,
    share: tl.tensor,
    targets: tl.tensor,
    upstream: tl.tensor,
    slopes: tl.tensor,
    bias_sums: tl.tensor,
    smoothing: tl.tensor,
    logit_scale: tl.tensor,
    z_scale: tl.tensor,
    rows: tl.tensor,
    IGNORE_INDEX: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """The gradient by the unscaled logits, and its sum over each split of the rows."""
    word, total = tile_range(tl.program_id(0), WORDS), tl.zeros([ROWS, WORDS], tl.float32)
    first, end = split_steps(tl.cdiv(rows, ROWS))
    grid_dependency_sync()
    factor = logit_scale * tl.load(share)
    if upstream is not None:
        factor *= tl.load(upstream)
    for step in range(first, end):
        row = tile_range(step, ROWS)
        known_row = tl.minimum(row, rows - 1).to(tl.int64)
        places, target = sums + known_row * record_size(TILES), tl.load(targets + known_row)
        highest, lse = tl.load(places + tl.program_id(0)), tl.load(places + STATISTICS * TILES + 1)
        relative = tl.load(exponentials + known_row[:, None] * (TILES * WORDS) + word[None, :])
        values = factor * _slopes(relative, highest, lse, word, target.to(tl.int32), smoothing, z_scale, VOCABULARY)
        values = tl.where(((target != IGNORE_INDEX) & (row < rows))[:, None], values, 0)
        store_tile(slopes, row, word, row < rows, values, TILES * WORDS)
        total += values
    if bias_sums is not None:
        places = bias_sums + tl.program_id(2).to(tl.int64) * VOCABULARY + word
        tl.store(places, tl.sum(total, 0).to(bias_sums.dtype.element_ty), word < VOCABULARY)
