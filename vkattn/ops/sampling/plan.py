"""Chooses how the sampling kernels share out a row. It is the same for a row alone as in a batch."""

from typing import NamedTuple

from vkattn.integers import ceil_div, next_power_of_two, previous_power_of_two
from vkattn.runtime.capabilities import Limits

BINS = 256  # of a histogram in sample_cutoff.comp
_FEWEST_THREADS = 32
_DRAW_THREADS = 256
_SUMMARY_THREADS = 64  # few, so that one row spreads over many compute units
_CUTOFF_THREADS = 1024
_MOST_BUCKETS = 2048
_MOST_OWN_BUCKETS = 8  # whose summaries one invocation keeps in registers
_MOST_COPIES = 8
_CANDIDATE_BYTES = 16  # at most, in shared memory


class SamplingTiling(NamedTuple):
    draw_threads: int
    shares: int  # workgroups that draw from one row; at most `draw_threads`
    buckets: int
    summary_threads: int
    cutoff_threads: int
    copies: int  # of the histogram


def tiling(limits: Limits, vocabulary: int) -> SamplingTiling:
    most_threads = previous_power_of_two(limits.threads)
    wanted = max(next_power_of_two(ceil_div(vocabulary, 2)), _FEWEST_THREADS)
    draw_threads = min(
        wanted, _DRAW_THREADS, most_threads, previous_power_of_two(max(limits.shared_bytes // _CANDIDATE_BYTES, 1))
    )
    shares = min(ceil_div(vocabulary, 2 * draw_threads), draw_threads, limits.workgroup_count[0])
    # The buckets may take half of the shared memory, and the histogram's copies a quarter.
    words = previous_power_of_two(max(limits.shared_bytes // 4, 4))
    buckets = min(wanted, _MOST_BUCKETS, _MOST_OWN_BUCKETS * most_threads, words // 2)
    threads = min(buckets, most_threads)
    copies = max(min(_MOST_COPIES, words // 4 // BINS, threads // _FEWEST_THREADS), 1)
    return SamplingTiling(
        draw_threads, shares, buckets, min(threads, _SUMMARY_THREADS), min(threads, _CUTOFF_THREADS), copies
    )
