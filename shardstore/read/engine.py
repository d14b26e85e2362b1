"""Running a plan: a ranged read, the checksums, then decoding in place. It is the same for all formats and disks.

Each read and each decoding passes the interpreter lock around, which costs more than a small one takes. So adjacent
chunks are read together, and decoded together where they can be.
"""

import mmap
import threading
from contextlib import nullcontext
from functools import partial

import numpy as np

from ..base.sizes import MIB
from ..base.values import Array
from ..base.workspace import Workspace
from ..formats.base import DECODED, LENGTH, OFFSET, SPARE_BYTES, Decode
from ..formats.damage import checking
from .plan import AT, COUNT, FILE, TARGET, ReadPlan

_JOB_BYTES = 2 * MIB  # decoded
_RUN_CHUNKS = 64  # the most that are decoded together
_scratch = threading.local()

Request = list[list[int]]  # rows of a plan, for adjacent chunks of one file


def execute(plan: ReadPlan, space: Workspace) -> None:
    """Fill a plan's targets. A chunk that is not what was written is a CorruptStoreError."""
    space.map(partial(_run_job, plan), _jobs(plan))


def _jobs(plan: ReadPlan) -> list[list[Request]]:
    """Group the rows into requests, and those into a thread's jobs. Each request to a server is a job of its own."""
    jobs: list[list[Request]] = []
    file = start = last = end = in_job = -1
    for row in plan.rows.tolist():
        offset, stop, folder = row[OFFSET], row[OFFSET] + row[LENGTH], plan.files[row[FILE]].folder
        if row[FILE] != file or (offset, stop) != (last, end):  # or it is one more part of the same chunk
            same_job = row[FILE] == file and in_job < _JOB_BYTES
            if not same_job or offset != end or stop - start > folder.request_bytes:
                if not same_job or folder.concurrency:
                    jobs.append([])
                    in_job = 0
                jobs[-1].append([])
                start = offset
            file, last, end, in_job = row[FILE], offset, stop, in_job + row[DECODED]
        jobs[-1][-1].append(row)
    return jobs


def _run_job(plan: ReadPlan, requests: list[Request]) -> None:
    folder, file, decode, _ = plan.files[requests[0][0][FILE]]
    with checking(folder, file.name), folder.holding(file) if len(requests) > 1 else nullcontext():
        for rows in requests:
            start = rows[0][OFFSET]
            data = _buffer("stored", SPARE_BYTES + rows[-1][OFFSET] + rows[-1][LENGTH] - start)
            folder.fetch(file, start, data.data[SPARE_BYTES:], partial(_decode, plan, decode, rows, data))


def _decode(plan: ReadPlan, decode: Decode, rows: Request, data: Array) -> None:
    shift, number, at_hand = SPARE_BYTES - rows[0][OFFSET], 0, None
    while number < len(rows):
        offset, _, _, _, size, file, begin, count, target, at = rows[number]
        out, last = plan.targets[target], number + 1
        if count == size:  # straight into its place, with the whole chunks that follow it there
            most = min(len(rows), number + _RUN_CHUNKS)
            while last < most and _is_whole_at(rows[last], size, target, at + (last - number) * size):
                last += 1
            decode(data, shift, rows[number:last], out[at : at + (last - number) * size])
            whole, at_hand = out[at : at + size], None
        else:
            if (offset, size) != at_hand:
                whole, at_hand = _buffer("decoded", size), (offset, size)
                decode(data, shift, rows[number:last], whole)
            out.data[at : at + count] = whole.data[begin : begin + count]
        if plan.keepers and (keep := plan.keepers.pop((file, offset), None)):
            keep(whole.tobytes())
        number = last


def _is_whole_at(row: list[int], size: int, target: int, at: int) -> bool:
    return row[COUNT] == row[DECODED] == size and row[AT] == at and row[TARGET] == target


def _buffer(purpose: str, size: int) -> Array:
    """Return this thread's reusable memory. It is mapped, so that it goes back to the system with the thread."""
    buffer = getattr(_scratch, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = np.frombuffer(mmap.mmap(-1, size + size // 4 + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
        setattr(_scratch, purpose, buffer)
    return buffer[:size]
