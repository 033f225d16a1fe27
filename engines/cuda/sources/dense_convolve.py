"""3x3 convolutions of fp32 models on fp16 operands, which have as many significant bits as cuDNN's TF32.

A feature map is stored as planes of 32 channels, so concatenating maps is appending planes. If the last plane has at
most 16 channels, its upper half is neither computed nor read.

Each channel has a power-of-two scale and a measured peak. A layer's weights absorb the scales of its input, and the
peaks bound its output before it is computed. Inputs are thus below 256 and weights below 2, and a run of 32 terms
cannot overflow fp16.
"""

import triton
import triton.language as tl

from .declare import Float, Floats, Halves, Int, Stride, kernel, variants
from .geglu import gelu
from .to_half import power_of_two_above

ROWS, PLANE = tl.constexpr(128), tl.constexpr(32)
_LARGEST_INPUT, _LARGEST_WEIGHT = tl.constexpr(256.0), tl.constexpr(2.0)


@triton.jit
def _finite_magnitude(x, mask):
    return tl.where(mask & (tl.abs(x) < float("inf")), tl.abs(x), 0.0)


@kernel(variants(STORES=(False, True)), targets=(80,))
def planes_to_half(
    x: Floats, out: Halves, scales: Floats, peaks: Floats, plane: Stride, pixels: Int, channels: Int,
    STORES: tl.constexpr,
):  # fmt: skip
    """Updates `peaks` with the per-channel absmax of the channels-last `x`, or with `STORES` converts `x` to fp16."""
    planes, lane = tl.cdiv(channels, PLANE), tl.arange(0, PLANE)
    first, step = tl.program_id(0) // planes * ROWS, tl.num_programs(0) // planes * ROWS
    channel, peak = tl.program_id(0) % planes * PLANE + lane, tl.zeros((ROWS, PLANE), tl.float32)
    if STORES:
        scale = power_of_two_above(tl.load(peaks + channel)) / _LARGEST_INPUT
        tl.store(scales + channel, scale, first == 0)
    for start in range(first, pixels, step):
        pixel = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        value = tl.load(x + pixel * channels + channel[None, :], (pixel < pixels) & (channel < channels)[None, :], 0.0)
        if STORES:
            at = tl.program_id(0) % planes * plane + pixel * PLANE + lane[None, :]
            tl.store(out + at, value * (1.0 / scale)[None, :], pixel < pixels)
        else:
            peak = tl.maximum(peak, _finite_magnitude(value, True))
    if not STORES:
        tl.atomic_max(peaks + channel, tl.max(peak, 0), sem="relaxed")


@kernel(variants(BLOCK=128), targets=(80,))
def prepare_layer(
    weight: Floats, bias: Floats, slopes: Floats, x_scales: Floats, x_peaks: Floats, first_peaks: Floats,
    second_peaks: Floats, halves: Halves, columns: Floats, out_scales: Floats, outputs: Int, channels: Int,
    has_bias: Int, slope_count: Int, slope: Float, residuals: Int, first_gain: Float, second_gain: Float,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Converts one output channel's weights. `columns` gets its weight scale, bias, slope and output factor."""
    output, tap, padded = tl.program_id(0), tl.arange(0, 16)[:, None], tl.cdiv(channels, PLANE) * PLANE
    is_output, weight = output < outputs, weight + output * channels * 9 + tap
    largest, bounds = tl.zeros((16, BLOCK), tl.float32), tl.zeros((16, BLOCK), tl.float32)
    for start in range(0, padded, BLOCK):
        channel = start + tl.arange(0, BLOCK)[None, :]
        value = tl.abs(tl.load(weight + channel * 9, is_output & (tap < 9) & (channel < channels), 0.0))
        peak = tl.load(x_peaks + channel, channel < channels, 0.0)
        largest = tl.maximum(largest, value * tl.load(x_scales + channel, peak > 0, 0.0))
        bounds += value * peak
    scale = power_of_two_above(tl.max(largest)) / _LARGEST_WEIGHT
    halves += output // PLANE * padded * 9 * PLANE + (tap * PLANE + output % PLANE) * PLANE
    for start in range(0, padded, BLOCK):
        channel = start + tl.arange(0, BLOCK)[None, :]
        value = tl.load(weight + channel * 9, is_output & (tap < 9) & (channel < channels), 0.0)
        value *= tl.load(x_scales + channel, tl.load(x_peaks + channel, channel < channels, 0.0) > 0, 0.0)
        at = channel // PLANE * 9 * PLANE * PLANE + channel % PLANE
        tl.store(halves + at, value * (1.0 / scale), (tap < 9) & (channel < padded))
    offset = tl.load(bias + output, is_output & (has_bias != 0), 0.0)
    slope = tl.load(slopes + tl.minimum(output, slope_count - 1), slope_count > 0, slope)
    bound = (tl.sum(bounds) + tl.abs(offset)) * tl.maximum(1.0, tl.abs(slope))
    bound = bound * tl.abs(first_gain) + tl.load(first_peaks + output, residuals > 0, 0.0)
    bound = bound * tl.abs(second_gain) + tl.load(second_peaks + output, residuals > 1, 0.0)
    out_scale = power_of_two_above(bound) / _LARGEST_INPUT
    tl.store(out_scales + output, out_scale)
    columns += output // PLANE * 4 * PLANE + output % PLANE
    tl.store(columns, scale)
    tl.store(columns + PLANE, offset)
    tl.store(columns + 2 * PLANE, slope)
    tl.store(columns + 3 * PLANE, 1.0 / out_scale)


@triton.jit
def _activated(x, activation, slope):
    """Applies the activation whose index in the launcher's `ACTIVATIONS` is `activation`."""
    if activation == 0:
        x = tl.where(x < 0, x * slope, x)
    elif activation == 1:
        x = tl.fdiv(x, 1 + tl.exp(-x))
    elif activation == 2:
        growth = tl.exp(tl.minimum(x, 20.0))
        growth *= growth + 2
        x *= growth / (growth + 2)
    else:
        x = gelu(x)
    return x


@triton.jit
def _quarters(x, COLUMNS: tl.constexpr):
    """Splits a tile into the four pixels of each group, which the MMA layout keeps in one thread."""
    even, odd = x.reshape(2, 4, 2, 8, COLUMNS).permute(1, 3, 4, 0, 2).reshape(32, COLUMNS, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _sum_of_taps(left, middle, right, position, width, COLUMNS: tl.constexpr):
    """Adds each pixel's own sum, its left neighbour's `left` and its right neighbour's `right`."""
    l0, l1, l2, l3 = _quarters(tl.where((position < width - 1)[:, None], left, 0.0), COLUMNS)
    r0, r1, r2, r3 = _quarters(tl.where((position > 0)[:, None], right, 0.0), COLUMNS)
    # A flat gather is one pass through shared memory, whereas a 2D one would change the layout of the whole epilogue.
    edges, at = tl.join(l3, r0).permute(1, 0, 2).ravel(), tl.arange(0, 64 * COLUMNS)
    edges = tl.gather(edges, at // 64 * 64 + (at + at % 2 * 4 + 62) % 64, 0)
    before, after = edges.reshape(COLUMNS, 32, 2).permute(1, 0, 2).split()
    sides = tl.join(tl.join(before + r1, l1 + r3), tl.join(l0 + r2, l2 + after))
    return middle + sides.reshape(4, 8, COLUMNS, 2, 2).permute(3, 0, 4, 1, 2).reshape(ROWS, COLUMNS)


@triton.jit
def _accumulated(total, terms, weight, IN_HALF: tl.constexpr):
    if IN_HALF:
        total += tl.dot(terms, tl.load(weight), out_dtype=tl.float16).to(tl.float32)
    else:
        total = tl.dot(terms, tl.load(weight), total)
    return total


@triton.jit
def _accumulate_planes(
    left, middle, right, x, weight, x_plane, line, position, height, width, doubles, start, stop,
    DEPTH: tl.constexpr, IN_HALF: tl.constexpr,
):  # fmt: skip
    """Accumulates the first `DEPTH` channels of the planes from `start` to `stop`, one row of taps at a time."""
    y, lane = line % height, tl.arange(0, DEPTH)
    x, weight = x + lane[None, :], weight + lane[:, None]
    for step in range(3 * start, 3 * stop):
        down, taps = step % 3 - 1, weight + step * 3 * PLANE * PLANE
        source = ((line + down) >> doubles) * (width >> doubles) + (position >> doubles)
        inside = (y + down >= 0) & (y + down < height)
        terms = tl.load(x + step // 3 * x_plane + source[:, None] * PLANE, inside[:, None], 0.0)
        left = _accumulated(left, terms, taps, IN_HALF)
        middle = _accumulated(middle, terms, taps + PLANE * PLANE, IN_HALF)
        right = _accumulated(right, terms, taps + 2 * PLANE * PLANE, IN_HALF)
    return left, middle, right


@kernel(
    variants(COLUMNS=32, HAS_TAIL=(False, True), IN_HALF=False, maxnreg=168),
    variants(COLUMNS=32, HAS_TAIL=(False, True), IN_HALF=True, maxnreg=255),
    variants(COLUMNS=16, HAS_TAIL=(False, True), IN_HALF=False, maxnreg=128),
    variants(COLUMNS=16, HAS_TAIL=(False, True), IN_HALF=True, maxnreg=168),
    targets=(80,),
)
def dense_convolve(
    x: Halves, weight: Halves, columns: Floats, first: Floats, second: Floats, out: Floats, halves: Halves,
    scales: Floats, peaks: Floats, x_plane: Stride, out_plane: Stride, pixels: Int, height: Int, width: Int,
    planes: Int, quads: Int, doubles: Int, activation: Int,
    residuals: Int, first_gain: Float, second_gain: Float, stores_floats: Int, stores_halves: Int,
    COLUMNS: tl.constexpr, HAS_TAIL: tl.constexpr, IN_HALF: tl.constexpr,
):  # fmt: skip
    """Computes one full plane, or with 16 `COLUMNS` the half-empty last one, for `ROWS - 2` pixels.

    fp32 tensors have `4 * quads` channels, `doubles` upsamples `x`, and with `HAS_TAIL` its last plane is half empty.
    A plane is too narrow to pay for loading its input nine times. So each tile of `x` is multiplied by the weights of
    all three horizontal taps, and the three sums are shifted into place at the end.
    """
    across, row, lane = tl.cdiv(quads, 4) // 2, tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    offset = (row % 64 // 16 * 8 + row % 8) * 4 + row // 64 * 2 + row // 8 % 2
    if COLUMNS == PLANE:
        tile, strip = tl.program_id(0) % across, tl.program_id(0) // across
    else:
        tile, strip = across, tl.program_id(0)
    pixel = strip * (ROWS - 2) - 1 + offset
    wrapped = tl.where(pixel < 0, pixels - 1, tl.where(pixel < pixels, pixel, 0)).to(tl.uint32)
    line, position = (wrapped // width.to(tl.uint32)).to(tl.int32), (wrapped % width.to(tl.uint32)).to(tl.int32)
    weight += tile * planes * 9 * PLANE * PLANE + lane[None, :] * PLANE
    zeros, full = tl.zeros((ROWS, COLUMNS), tl.float32), planes - 1 if HAS_TAIL else planes
    left, middle, right = _accumulate_planes(
        zeros, zeros, zeros, x, weight, x_plane, line, position, height, width, doubles, 0, full, PLANE, IN_HALF
    )
    if HAS_TAIL:
        left, middle, right = _accumulate_planes(
            left, middle, right, x, weight, x_plane, line, position, height, width, doubles, full, planes,
            PLANE // 2, IN_HALF,
        )  # fmt: skip
    column, columns = tile * PLANE + lane, columns + tile * 4 * PLANE + lane[None, :]
    scale, bias, slope, factor = tl.load(columns), tl.load(columns + 32), tl.load(columns + 64), tl.load(columns + 96)
    total = _activated(_sum_of_taps(left, middle, right, position, width, COLUMNS) * scale + bias, activation, slope)
    is_row = ((offset > 0) & (offset < ROWS - 1) & (pixel < pixels))[:, None]
    at, inside = pixel[:, None].to(tl.int64) * quads * 4 + column[None, :], is_row & (column < 4 * quads)[None, :]
    if residuals > 0:
        total = total * first_gain + tl.load(first + at, inside, 0.0)
    if residuals > 1:
        total = total * second_gain + tl.load(second + at, inside, 0.0)
    if stores_floats:
        tl.store(out + at, total, inside)
    if stores_halves:
        total *= factor
        tl.store(halves + tile * out_plane + pixel[:, None] * PLANE + lane[None, :], total, is_row)
        peak = tl.minimum(tl.max(tl.where(is_row, tl.abs(total), 0.0)), _LARGEST_INPUT) * tl.load(scales + column)
        tl.atomic_max(peaks.to(tl.pointer_type(tl.int32)) + column, peak.to(tl.int32, bitcast=True), sem="relaxed")
