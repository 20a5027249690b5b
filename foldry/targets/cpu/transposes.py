"""Vector loads and stores of neighbouring columns, when the lanes run down the rows.

Column by column that would be one scalar access a lane. Instead each row's run of columns moves as
one piece and is transposed in registers.
"""

from collections.abc import Sequence

from foldry.schedules.cpu.lowering import DENSE_STRIDE
from foldry.targets.tir.code import Array, Code, Int, Value, ramp


def _block_side(array: Array, lanes: int) -> int:
    """Shuffles are cheapest within 16 bytes."""
    return min(2 if array.dtype.itemsize == 8 else 4, lanes)


def load_columns(array: Array, first: Value, stride: Int, columns: int, lanes: int) -> list[Value]:
    """Lane `i` of vector `j` is `array[first + i * stride + j]`."""
    code, side = array.code, _block_side(array, lanes)
    if columns >= side and not (isinstance(stride, int) and 0 < stride < side):
        loaded: dict[int, Value] = {}
        for column in _block_starts(columns, side):
            rows = [array[ramp(first + stride * row + column, 1, side)] for row in range(lanes)]
            stacked = [code.shuffle(rows[row::side], range(lanes)) for row in range(side)]
            loaded.update(enumerate(_transposed(code, stacked), column))
        return [loaded[column] for column in range(columns)]
    if isinstance(stride, int) and columns <= stride <= DENSE_STRIDE:
        span = stride * (lanes - 1) + columns
        if columns == stride:
            block, skew = [array[ramp(first, 1, span)]], 0
        else:  # the last vector steps back, so as to end on the last element
            starts = _block_starts(span, lanes)
            block = [array[ramp(first + start, 1, lanes)] for start in starts]
            skew = len(starts) * lanes - span
        last = (len(block) - 1) * lanes
        picks = [range(column, span, stride) for column in range(columns)]
        return [code.shuffle(block, [n + skew * (n >= last) for n in pick]) for pick in picks]
    return [array[ramp(first + column, stride, lanes)] for column in range(columns)]


def store_columns(array: Array, first: Value, stride: Int, vectors: Sequence[Value]) -> None:
    """The inverse of `load_columns`."""
    code, columns, lanes = array.code, len(vectors), vectors[0].lanes
    side = _block_side(array, lanes)
    if columns >= side:
        for column in _block_starts(columns, side):
            stacked = _transposed(code, vectors[column : column + side])
            for row in range(lanes):
                start = row - row % side
                piece = code.shuffle([stacked[row % side]], range(start, start + side))
                array[ramp(first + stride * row + column, 1, side)] = piece
    elif isinstance(stride, int) and stride == columns:
        picks = [n % columns * lanes + n // columns for n in range(lanes * columns)]
        array[ramp(first, 1, len(picks))] = code.shuffle(vectors, picks)
    else:
        for column, vector in enumerate(vectors):
            array[ramp(first + column, stride, lanes)] = vector


def interleavings(lanes: int, block: int, run: int = 1) -> tuple[list[int], list[int]]:
    """Shuffles that take `run` lanes from two vectors in turn: of each block's two halves."""
    low = [
        n - n % block + n % block // (2 * run) * run + n % run + n // run % 2 * lanes
        for n in range(lanes)
    ]
    return low, [n + block // 2 for n in low]


def _block_starts(count: int, side: int) -> list[int]:
    """The last block overlaps the one before it rather than overrun."""
    return [min(start, count - side) for start in range(0, count, side)]


def _transposed(code: Code, vectors: Sequence[Value]) -> list[Value]:
    """Transposes each square block of the stacked vectors, by rounds of interleaving."""
    side, lanes = len(vectors), vectors[0].lanes
    half, picks = side // 2, interleavings(lanes, side)
    rows = list(vectors)
    for _ in range(side.bit_length() - 1):
        rows = [
            code.shuffle([rows[pair], rows[pair + half]], pick)
            for pair in range(half)
            for pick in picks
        ]
    return rows
