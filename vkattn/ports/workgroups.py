"""Plans the workgroups of the ports' products, and the memory that their scores may take."""

from typing import NamedTuple

from vkattn.integers import ceil_div, next_power_of_two, previous_power_of_two, round_up, spans
from vkattn.runtime.capabilities import Capabilities

# The invocations that keep one compute unit busy, where each waits for memory at every step.
_UNIT_INVOCATIONS = 1024
# The queries, of all heads, that do so in the product with the values.
_UNIT_ROWS = 60
_SCORE_BYTES_PER_UNIT = 2**20
_THREADS = 64
_SHARING_THREADS = 256
# Of an invocation, in each pass of a softmax.
_SOFTMAX_READS = 4
LEAST_SOFTMAX_SHARES = 16
# Eight slices compute 9/16 of the scores of a causal square.
_CAUSAL_SLICES = 8


class Sharing(NamedTuple):
    """The constants of shaders/include/shares.glsl."""

    threads: int
    shares: int

    @property
    def sums(self) -> int:
        """Of one workgroup."""
        return self.threads // self.shares

    @property
    def constants(self) -> dict[str, int]:
        return {"THREADS": self.threads, "SHARES": self.shares}

    @property
    def join_loops(self) -> int:
        """The loop iterations of one `join_shares`."""
        return self.shares.bit_length()


class Blocking(NamedTuple):
    """The constants of shaders/include/blocks.glsl."""

    down: int  # invocations
    across: int
    tiles_down: int  # of one invocation
    tiles_across: int
    step: int

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return 4 * self.down * self.tiles_down

    @property
    def columns(self) -> int:
        return 4 * self.across * self.tiles_across

    @property
    def shared_bytes(self) -> int:
        return 4 * self.step * (self.rows + self.columns + 8)

    @property
    def constants(self) -> dict[str, int]:
        tiles = {"TILES_DOWN": self.tiles_down, "TILES_ACROSS": self.tiles_across}
        return {"THREADS": self.threads, "ACROSS": self.across, "STEP": self.step, **tiles}

    def blocks(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def registers(self, long_sums: bool) -> int:
        """An estimate: an invocation's sums, its fetches, one term of each operand, and its addresses."""
        sums = 16 * self.tiles_down * self.tiles_across * (2 if long_sums else 1)
        fetched = self.step * (self.rows + self.columns) // self.threads
        return sums + fetched + 4 * (self.tiles_down + self.tiles_across) + 24


# Every device can run this one.
_SMALL_BLOCKING = Blocking(8, 8, 1, 1, 8)
# The largest first. With long sums, which take twice the registers, that one does not pay.
BLOCKINGS = Blocking(8, 16, 2, 2, 8), Blocking(8, 16, 2, 1, 16)


def most_threads(capabilities: Capabilities) -> int:
    """Of a workgroup whose invocations share sums."""
    limits = capabilities.limits
    wanted = _THREADS if capabilities.type == "software" else _SHARING_THREADS
    return previous_power_of_two(min(wanted, limits.threads))


def plan_sharing(capabilities: Capabilities, sums: int, most_shares: int, threads: int = _SHARING_THREADS) -> Sharing:
    """As many shares as fill the device, but with four sums left to a workgroup, whose reads are then adjacent."""
    threads = min(threads, most_threads(capabilities))
    invocations = capabilities.compute_units * (_THREADS if capabilities.type == "software" else _UNIT_INVOCATIONS)
    shares = previous_power_of_two(min(invocations // sums, most_shares, threads // 4))
    return Sharing(threads if shares > 1 else _THREADS, shares)


def plan_softmax(capabilities: Capabilities, reads: int, least_rows: int = 1) -> Sharing:
    """A row is a sum, and a pass over it takes `reads`. A workgroup has at least `least_rows`."""
    threads = most_threads(capabilities)
    shares = threads // least_rows
    if capabilities.type != "software":  # there, another pipeline costs more than idle invocations do
        shares = min(shares, max(next_power_of_two(reads // _SOFTMAX_READS), LEAST_SOFTMAX_SHARES))
    return Sharing(threads, shares)


def plan_blocking(capabilities: Capabilities, planes: int, rows: int, columns: int, *, long_sums: bool) -> Blocking:
    """The largest blocks that leave no compute unit idle, and that do not lie mostly outside the matrices."""
    limits = capabilities.limits
    for blocking in () if capabilities.type == "software" else BLOCKINGS[long_sums:]:
        blocks = blocking.blocks(rows, columns)
        if (
            blocking.threads <= limits.threads
            and blocking.shared_bytes <= limits.shared_bytes
            and blocking.registers(long_sums) <= capabilities.registers
            and planes * blocks >= capabilities.compute_units
            and 3 * rows * columns >= 2 * blocks * blocking.rows * blocking.columns
        ):
            return blocking
    return _SMALL_BLOCKING


def block_loops(terms: int) -> int:
    """The most loop iterations of `multiply_block`, in any blocking."""
    return ceil_div(terms, _SMALL_BLOCKING.step) + 1


def score_bytes(capabilities: Capabilities, least: int) -> int:
    """How much of the scores to hold at once: more on a large GPU, which few rows would leave idle."""
    limits = capabilities.limits
    wanted = capabilities.compute_units * _SCORE_BYTES_PER_UNIT if capabilities.type == "discrete" else 0
    return min(max(previous_power_of_two(wanted), least), limits.binding_reach, limits.memory_bytes // 16)


def causal_slice(capabilities: Capabilities, heads: int, q_len: int) -> int:
    """The most queries to take at once where a slice skips the keys that lie ahead of all its queries.

    Thinner slices skip more, but must still fill the device. `heads` counts those of all items.
    """
    filling = ceil_div(capabilities.compute_units * _UNIT_ROWS, heads)
    return round_up(max(ceil_div(q_len, _CAUSAL_SLICES), filling), 128)


class Slice(NamedTuple):
    """Queries that are scored at once, against the first `keys`."""

    queries: range
    keys: int  # all later ones are hidden from these queries


def cut_queries(q_len: int, step: int, kv_len: int, diagonal: int | None) -> list[Slice]:
    """The largest slice comes first, so that its scratch serves the rest. Query i sees no key past `diagonal` + i."""
    ranges = (range(start, start + count) for start, count in spans(q_len, step))
    slices = [Slice(each, kv_len if diagonal is None else min(max(diagonal + each.stop, 1), kv_len)) for each in ranges]
    return sorted(slices, key=lambda each: -len(each.queries) * each.keys)
