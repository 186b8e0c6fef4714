"""Chooses how the layers' kernels share out rows."""

from collections.abc import Iterable
from typing import NamedTuple

from vkattn.integers import ceil_div, next_power_of_two, previous_power_of_two
from vkattn.runtime.capabilities import Capabilities, Limits

_VECTOR_BYTES = 16
_THREADS = 128  # of a workgroup, unless one row needs more
_MOST_ROW_THREADS = 512
_VECTORS = 4  # that an invocation of a norm loads at once, while its row can take more invocations
_MOST_VALUES = 64  # that it keeps in registers; at most half of the registers that it has
_MOST_VECTORS = 16


class NormTile(NamedTuple):
    threads: int
    row_threads: int  # a power of two that divides `threads`
    vectors: int  # that each invocation holds
    width: int  # elements of a vector

    @property
    def columns(self) -> int:
        """The longest row that it holds. A longer one is cut into segments of this length."""
        return self.row_threads * self.vectors * self.width


def norm_tile(capabilities: Capabilities, columns: int, width: int) -> NormTile:
    """It does not depend on the number of rows, so a row gives the same bits alone as in a batch."""
    limits, row_vectors = capabilities.limits, columns // width
    fitting = max(bindable_columns(limits) // width, 1)
    if capabilities.type == "software":  # a few small tiles, since compiling is slow
        row_threads = 4 if row_vectors <= 4 * _VECTORS else 64
        vectors = most_vectors = _VECTORS
    else:
        # A short row still gets 4 or 8 invocations, so that each load takes 64 or 128 adjacent bytes of it.
        row_threads = next_power_of_two(max(ceil_div(row_vectors, _VECTORS), min(ceil_div(row_vectors, 2), 8)))
        registers = min(capabilities.registers, capabilities.vendor.workgroup_registers // _MOST_ROW_THREADS)
        most_values = min(_MOST_VALUES, previous_power_of_two(registers // 2))
        vectors, most_vectors = 1, min(most_values // width, _MOST_VECTORS)
    row_threads = min(row_threads, _most_threads(limits), _MOST_ROW_THREADS, previous_power_of_two(fitting))
    vectors = max(vectors, ceil_div(row_vectors, row_threads))
    if vectors > most_vectors:
        vectors = _VECTORS
    vectors = min(vectors, fitting // row_threads)
    return NormTile(max(row_threads, workgroup_threads(limits)), row_threads, vectors, width)


def workgroup_threads(limits: Limits) -> int:
    return min(_THREADS, _most_threads(limits))


def most_invocations(limits: Limits, threads: int) -> int:
    """Of one dispatch."""
    return min(limits.workgroup_count[0] * limits.workgroup_count[1] * threads, 2**30)


def bindable_columns(limits: Limits) -> int:
    """The fp32 elements that one binding is sure to reach, as a whole number of vectors of any width."""
    return max(limits.binding_reach // 32, 1) * 8


def vector_width(itemsize: int, multiples: Iterable[int]) -> int:
    """The most elements that one access can take, if each of these lengths, offsets and strides holds whole vectors."""
    bits = _VECTOR_BYTES // itemsize
    for multiple in multiples:
        bits |= multiple
    return bits & -bits


def _most_threads(limits: Limits) -> int:
    """A norm's sums take up to 16 bytes of shared memory for each."""
    return previous_power_of_two(min(limits.threads, limits.shared_bytes // 16))
