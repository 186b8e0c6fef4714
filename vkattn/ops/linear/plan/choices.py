"""The tile sizes worth trying for each family of `linear` kernels, the expected best first."""

from collections.abc import Iterator

from vkattn.integers import ceil_div, next_power_of_two, previous_power_of_two, round_up
from vkattn.ops.linear.formats import BLOCK_FORMATS, QUAD
from vkattn.ops.linear.plan.tilings import Choice, Family, Hardware, LinearProblem, matvec_registers


def choices(hardware: Hardware, problem: LinearProblem, family: Family) -> Iterator[Choice]:
    """`problem.tokens` is a power of two. Some may not fit the device; the last of each family is the smallest."""
    if family == Family.TILED:
        return _tiled(hardware, problem)
    if family == Family.COOPMAT_SHARED:
        return _shared(hardware, problem)
    if family == Family.COOPMAT_DIRECT:
        return _direct(hardware, problem)
    if family == Family.COOPMAT_MATVEC:
        return _coopmat_matvec(hardware, problem)
    return _matvec(hardware, problem, family)


def _matvec(hardware: Hardware, problem: LinearProblem, family: Family) -> Iterator[Choice]:
    capabilities = hardware.capabilities
    tokens = min(problem.tokens, 4 if problem.bits < 32 else 2)
    if hardware.is_software and tokens > 1:
        tokens = 4  # one pipeline for them all
    while not hardware.is_software and tokens > 1 and matvec_registers(tokens) > capabilities.registers:
        tokens //= 2
    common = {"family": family, "tokens": tokens, "splits": 1}
    if not hardware.is_software:
        limits = capabilities.limits
        # An invocation holds 32 registers of each token and 4 for each bit of a code; larger workgroups would spill.
        registers = min(128 if tokens == 1 and problem.bits < 32 else 256, next_power_of_two(capabilities.registers))
        most_threads = capabilities.vendor.workgroup_registers // registers
        passes = ceil_div(problem.groups, min(most_threads, limits.threads))
        threads = round_up(ceil_div(problem.groups, passes), capabilities.subgroup_size)
        # Enough quads to a workgroup that all workgroups are resident at once.
        resident = capabilities.compute_units * max((512 if tokens == 1 else 256) // threads, 1)
        quads = min(ceil_div(ceil_div(problem.rows, QUAD), resident), 16)
        for count in (quads, 8, 4, 2, 1):
            yield common | {"threads": threads, "quads": count}
    for quads in (16 // tokens, 1):
        yield common | {"threads": 16, "quads": quads}


def _tiled_registers(quads: int, tokens: int) -> int:
    """An invocation's accumulators, a vector of each token, and the rest."""
    return (quads + 1) * QUAD * tokens + 48


def _tiled(hardware: Hardware, problem: LinearProblem) -> Iterator[Choice]:
    sizes = [(64, 32, 1, 4), (32, 32, 1, 4)]
    if not hardware.is_software:
        registers = hardware.capabilities.registers
        if registers >= _tiled_registers(2, 8):
            wide = [(256, 128, 2, 8), (128, 128, 2, 8)]
        else:
            wide = [(256, 128, 1, 8 if registers >= _tiled_registers(1, 8) else 4)]
        narrow = [(128, 128, 1, 8), (128, 64, 1, 8)] if registers >= _tiled_registers(1, 8) else []
        sizes = [*(wide if problem.tokens > 32 else []), *narrow, (128, 64, 1, 4), *sizes]
    for threads, rows, quads, tokens in sizes:
        choice = {"family": Family.TILED, "threads": threads, "rows": rows, "thread_quads": quads}
        for splits in _splits(hardware, problem, rows, threads * quads * QUAD // rows * tokens, 512 // threads):
            yield choice | {"thread_tokens": tokens, "splits": splits}


def _shared(hardware: Hardware, problem: LinearProblem) -> Iterator[Choice]:
    shape, lanes = hardware.matrix, hardware.lanes
    sizes = [(2, 1, 2), (1, 1, 1)]
    if not hardware.is_software:
        token_tiles = ceil_div(min(problem.tokens, 128), shape.n)
        tile_registers = shape.m * shape.n // lanes
        if hardware.has_many_registers:  # accumulators may take 128
            tiles = max(min(token_tiles, 64 // tile_registers), 1)
            sizes = [(4, 2, tiles), (4, 2, ceil_div(tiles, 2)), (4, 1, ceil_div(tiles, 2)), *sizes]
        else:  # they take a quarter, and more subgroups share each tile of x
            tiles = max(min(token_tiles, next_power_of_two(hardware.capabilities.registers) // 4 // tile_registers), 1)
            sizes = [(16, 1, tiles), (8, 1, tiles), (4, 1, ceil_div(tiles, 2)), *sizes]
    for subgroups, row_tiles, token_tiles in sizes:
        choice = {"family": Family.COOPMAT_SHARED, "threads": subgroups * lanes, "row_tiles": row_tiles}
        choice |= {"token_tiles": token_tiles, "step_groups": ceil_div(shape.k, 32)}
        for splits in _splits(hardware, problem, subgroups * row_tiles * shape.m, token_tiles * shape.n, 2):
            yield choice | {"splits": splits}


def _direct(hardware: Hardware, problem: LinearProblem) -> Iterator[Choice]:
    shape, row_tiles = hardware.matrix, hardware.quad_tiles
    sizes = [(2, shape.n, 2, 1)]  # subgroups, tokens, octets, and the workgroups that a compute unit's registers hold
    if not hardware.is_software:
        widest = 64 if BLOCK_FORMATS[problem.format].has_code_table else 128  # its 8-bit codes take the registers
        tokens = max(min(problem.tokens, widest), shape.n)
        octets = 2 if tokens > 64 else 4
        thin = [(4, tokens, 4, 4)] if tokens <= 16 else []
        narrower = max(tokens // 2, shape.n)
        small = _small_tiles(hardware, problem) if tokens > 64 else []
        sizes = [*thin, *small, (8, tokens, octets, 1), (4, tokens, octets // 2, 2), (8, narrower, 4, 1), *sizes]
    for subgroups, tokens, octets, per_unit in sizes:
        choice = {"family": Family.COOPMAT_DIRECT, "threads": subgroups * hardware.lanes, "row_tiles": row_tiles}
        choice |= {"token_tiles": ceil_div(tokens, shape.n), "octets": octets}
        for splits in _splits(hardware, problem, subgroups * row_tiles * shape.m, tokens, per_unit):
            yield choice | {"splits": splits}


def _small_tiles(hardware: Hardware, problem: LinearProblem) -> list[tuple[int, int, int, int]]:
    """A size for `_direct`, if its largest would fill the device only by splits too short to pay for their sum."""
    tiles = ceil_div(problem.rows, 8 * hardware.quad_tiles * hardware.matrix.m) * ceil_div(problem.tokens, 128)
    splits = hardware.capabilities.compute_units // tiles
    if splits < 2 or problem.groups // splits > 32:
        return []
    return [(8 if splits <= 3 else 4, 64, 4, 1)]


def _coopmat_matvec(hardware: Hardware, problem: LinearProblem) -> Iterator[Choice]:
    """About 16 subgroups on each compute unit keep memory busy."""
    tiles = ceil_div(problem.rows, hardware.quad_tiles * hardware.matrix.m)
    steps = ceil_div(problem.groups, hardware.step_groups)
    best = min(previous_power_of_two(hardware.capabilities.compute_units * 16 // tiles), 16)
    stored_bits = BLOCK_FORMATS[problem.format].bits
    if best == 16 and problem.tokens == 1 and stored_bits <= 6:  # registers allow more, if they share the row evenly
        best = max((count for count in (20, 24, 28) if steps % count == 0), default=best)
    most = 2 if hardware.is_software else steps
    tokens = min(problem.tokens, 2, hardware.matrix.n // hardware.step_groups)
    choice = {"family": Family.COOPMAT_MATVEC, "row_tiles": hardware.quad_tiles, "tokens": tokens, "splits": 1}
    for subgroups in (max(best, 4), 16, 8, 4, 1):
        yield choice | {"threads": min(subgroups, most) * hardware.lanes}


def _splits(hardware: Hardware, problem: LinearProblem, rows: int, tokens: int, per_unit: int) -> Iterator[int]:
    """Split-K factors with which such tiles fill the device, if a compute unit runs `per_unit` workgroups."""
    tiles = ceil_div(problem.rows, rows) * ceil_div(problem.tokens, tokens)
    most = 1 if hardware.is_software else max(problem.groups // 8, 1)
    best = max(hardware.capabilities.compute_units * per_unit // tiles, 1)
    for splits in (best, 2 * best, ceil_div(best, 2)):
        yield min(splits, most)
