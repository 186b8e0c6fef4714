"""Tiles for the two kernels that need no optional feature: `portable` and `decode`."""

from collections.abc import Iterator

from vkattn.dtypes import FLOAT32
from vkattn.integers import ceil_div, even_share, next_power_of_two, previous_power_of_two, round_up
from vkattn.ops.attention.plan.tiling import AttentionTiling, Heads
from vkattn.runtime.capabilities import Capabilities

# The registers with which `portable` holds 8 × 8 and 4 × 8 results an invocation, by the compilers of `make vendors`.
_LARGE_TILE_REGISTERS, _MEDIUM_TILE_REGISTERS = 255, 128
# Those that `decode` takes for a chunk of a row, with its accumulator; and for all but rows and keys.
_ROW_REGISTERS, _OTHER_REGISTERS = 16, 36


def portable_tiling(
    heads: Heads,
    threads: int,
    threads_per_row: int,
    thread_rows: int,
    keys: int,
    most_columns: int,
    depth: int,
    step_keys: int,
) -> AttentionTiling:
    depth = min(depth, round_up(heads.head_dim, 8))
    return AttentionTiling(
        shader="portable",
        threads=threads,
        rows=threads // threads_per_row * thread_rows,
        keys=keys,
        columns=round_up(even_share(heads.value_dim, most_columns), max(8, 4 * threads_per_row)),
        own_constants={"THREADS_PER_ROW": threads_per_row, "STEP_DEPTH": depth, "STEP_KEYS": step_keys},
        loops_per_tile=2 * (ceil_div(heads.head_dim, depth) + keys // step_keys + 3),
        resident=max(1, 256 // threads),
    )


def portable_tilings(capabilities: Capabilities, heads: Heads) -> Iterator[AttentionTiling]:
    """Best first. They may not all fit the device."""
    if capabilities.type == "software":  # compile time grows with the unrolled code
        yield portable_tiling(heads, 32, 8, 4, 32, 64, 8, 4)
        return
    if capabilities.registers < _MEDIUM_TILE_REGISTERS:  # each invocation sums 4 × 4 scores, and as many results
        threads_per_row = 32 if heads.value_dim > 64 else 16
        for threads in (256, 128):
            if threads // threads_per_row * 4 <= heads.rows:
                yield portable_tiling(heads, threads, threads_per_row, 4, 4 * threads_per_row, 128, 16, 8)
        yield portable_tiling(heads, 64, 16, 4, 32, 64, 16, 8)
        return
    if heads.rows > 32 and capabilities.type == "discrete" and capabilities.registers >= _LARGE_TILE_REGISTERS:
        yield portable_tiling(heads, 256, 16, 8, 128, 128, 16 if heads.head_dim % 32 else 32, 16)
        yield portable_tiling(heads, 128, 16, 8, 128, 128, 16, 16)
    yield portable_tiling(heads, 128, 16, 4, 64, 128, 16, 8)
    yield portable_tiling(heads, 64, 8, 4, 32, 64, 16, 8)


def decode_tiling(heads: Heads, threads: int, thread_keys: int, rows: int, resident: int = 4) -> AttentionTiling:
    threads_per_key = min(max(next_power_of_two(ceil_div(max(heads.head_dim, heads.value_dim), 8)), 4), 32, threads)
    columns = round_up(heads.value_dim, 8 * threads_per_key)
    return AttentionTiling(
        shader="decode",
        threads=threads,
        rows=rows,
        keys=threads // threads_per_key * thread_keys,
        columns=columns,
        own_constants={"THREADS_PER_KEY": threads_per_key},
        loops_per_tile=4,
        resident=resident,
        deals_splits=True,
    )


def decode_tilings(capabilities: Capabilities, heads: Heads) -> Iterator[AttentionTiling]:
    """Best first. They may not all fit the device."""
    thread_chunks = ceil_div(max(heads.head_dim, heads.value_dim), 256)
    rows = min(heads.rows, 8 if thread_chunks == 1 else 4)
    if capabilities.type == "software":
        yield decode_tiling(heads, 32, 2, min(rows, 4))
        return
    spare = (capabilities.registers - _OTHER_REGISTERS) // thread_chunks
    rows = min(rows, previous_power_of_two(max((spare - 8) // _ROW_REGISTERS, 1)))
    key_registers = 16 if heads.kv_dtype == FLOAT32 else 8  # for a chunk of K and one of V
    in_flight = min(32 // next_power_of_two(thread_chunks), spare - rows * _ROW_REGISTERS) // key_registers
    in_flight = previous_power_of_two(max(in_flight, 1))
    for threads in (128, 256, 64):
        for thread_keys in dict.fromkeys((in_flight, max(in_flight // 2, 1), 1)):
            yield decode_tiling(heads, threads, thread_keys, rows)
