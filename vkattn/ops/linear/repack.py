"""Moves weights between GGUF's blocks and the layout that the kernels read."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import UINT32, HostArray
from vkattn.integers import ceil_div, spans
from vkattn.ops.linear.formats import GROUP, QUAD, BlockFormat
from vkattn.ops.linear.packed import PackedRows
from vkattn.runtime.device import Device
from vkattn.runtime.rehearsal import Rehearsal

_THREADS = 32
_UPLOAD_BYTES = 1 << 24  # of blocks at a time, so that a weight is never on the device twice
_WORK_PER_WEIGHT = 8
_SCAN_THREADS = 4
_THREADED_SCAN_BYTES = 1 << 20


def empty_rows(device: Device, format: BlockFormat, rows: int, depth: int, band_rows: int) -> PackedRows:
    records = Tensor.empty(device, (ceil_div(rows, QUAD), format.record_bytes(depth) // 4), UINT32, lasting=True)
    return PackedRows(records, format, rows, depth, band_rows, 1.0)


def rows_among(parts: Sequence[HostArray], first: int, count: int) -> list[HostArray]:
    """Views of some rows of the matrix that `parts` would make if they were concatenated."""
    starts = itertools.accumulate(map(len, parts), initial=-first)
    views = (part[max(-start, 0) : max(count - start, 0)] for part, start in zip(parts, starts, strict=False))
    return [view for view in views if len(view)]


def repack(parts: Sequence[HostArray], target: PackedRows) -> PackedRows:
    """Fill `target` from `parts`, each uint8 [rows, bytes of a row], and return it with its `prescale`."""
    device, format = target.records.device, target.format
    row_bytes = format.row_bytes(target.depth)
    most_rows = min(
        _UPLOAD_BYTES // row_bytes, device.capabilities.limits.submission_work // (target.depth * _WORK_PER_WEIGHT)
    )
    step = max(most_rows // target.band_rows, 1) * target.band_rows
    uploads = {span: rows_among(parts, *span) for span in spans(target.rows, step)}
    bounds = [_start_scan(device, format, view) for views in uploads.values() for view in views]
    for (first_row, rows), views in uploads.items():
        source, offset = Tensor.empty(device, (rows * row_bytes,), views[0].dtype), 0
        for view in views:
            device.upload(source.buffer, offset, view.ravel(), view.dtype)
            offset += view.size
        _launch_repack(source, target.narrow(first_row, rows))
    bound = max(wait() for wait in bounds)
    exponent = 0 if format.name == "F16" else 15 - math.frexp(bound)[1]
    return target._replace(prescale=math.ldexp(1, min(exponent, 126)))


def rehearse_repack(target: PackedRows) -> None:
    """Have a `precompile()` that is under way compile what loads rows like these."""
    device = target.records.device
    if isinstance(device.capturing, Rehearsal):
        with device.operation():
            _launch_repack(Tensor.empty(device, (1,), UINT32), target.narrow(0, min(target.rows, target.band_rows)))


def _start_scan(device: Device, format: BlockFormat, blocks: HostArray) -> Callable[[], float]:
    """Returns what gives their `magnitude_bound`. On one core that takes longer than their upload."""

    def scan() -> float:
        return format.magnitude_bound(blocks.ravel())

    if blocks.size >= _THREADED_SCAN_BYTES:
        threads = device.memo("scanning threads", functools.partial(ThreadPoolExecutor, _SCAN_THREADS, "vkattn-scan"))
        with contextlib.suppress(RuntimeError):  # no thread starts at exit, or under a tight memory cap
            return threads.submit(scan).result
    return scan


def _launch_repack(blocks: Tensor, target: PackedRows) -> None:
    device, format = blocks.device, target.format
    most_x, most_y, _ = device.capabilities.limits.workgroup_count
    kernel = specialize("linear_repack", {"THREADS": _THREADS, **target.layout_constants})
    bindings = {"weights": target.records, "blocks": blocks}
    sizes = {"rows": target.rows, "groups": target.groups}
    sizes |= {"row_bytes": format.row_bytes(target.depth), "block_bytes": format.block_bytes}
    for first_quad, quads in spans(ceil_div(target.rows, QUAD), most_y):
        for first_group, groups in spans(target.groups, most_x * _THREADS):
            push = sizes | {"first_quad": first_quad, "first_group": first_group}
            work = quads * QUAD * groups * GROUP * _WORK_PER_WEIGHT
            launch(device, kernel, (ceil_div(groups, _THREADS), quads, 1), bindings, push, loops=1024, work=work)


def restore_q5_k(piece: PackedRows, first_row: int, rows: int) -> Tensor:
    """The GGUF blocks that these rows came from, as uint32 [rows, blocks, 44]."""
    device, format = piece.records.device, piece.format
    most_x, most_y, _ = device.capabilities.limits.workgroup_count
    row_blocks = piece.depth // format.block_weights
    blocks = Tensor.empty(device, (rows, row_blocks, format.block_bytes // 4), UINT32)
    kernel = specialize("linear_restore_q5_k", {"THREADS": _THREADS, **piece.layout_constants})
    sizes = {"rows": piece.rows, "groups": piece.groups, "zero": 0}
    for start, height in spans(rows, most_y):
        bindings = {"weights": piece.records, "blocks": blocks.narrow(0, start, height)}
        for first_block, width in spans(row_blocks, most_x * _THREADS):
            push = sizes | {"first_row": first_row + start, "first_block": first_block}
            work = height * width * format.block_weights * _WORK_PER_WEIGHT
            launch(device, kernel, (ceil_div(width, _THREADS), height, 1), bindings, push, loops=2048, work=work)
    return blocks
