"""Integer rounding."""

from collections.abc import Iterator


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def next_power_of_two(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def previous_power_of_two(value: int) -> int:
    """The largest power of two that is at most `value`, and at least 1."""
    return 1 << max(value.bit_length() - 1, 0)


def spans(size: int, step: int) -> Iterator[tuple[int, int]]:
    """The (start, length) of each stretch when `size` items are taken `step` at a time."""
    return ((start, min(step, size - start)) for start in range(0, size, step))


def halves(size: int, unit: int = 1) -> tuple[tuple[int, int], tuple[int, int]]:
    """Two (start, length) ranges that cover `size`, the first a multiple of `unit` where it can be."""
    first = size // 2 // unit * unit or (unit if unit < size else size // 2)
    return (0, first), (first, size - first)


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal batches of at most `most` that cover `count`."""
    return ceil_div(count, ceil_div(count, max(most, 1)))
