"""Running a plan: ranged reads, the checksums, then decoding in place. It is the same for all formats and disks.

The compiled kernel only says which rows it has done. Python runs the others, and so has every error in its own words.
"""

import mmap
import threading
from functools import partial
from itertools import pairwise

import numpy as np

from ..base import engines
from ..base.sizes import KIB, MIB
from ..base.values import Array, array_over
from ..base.workspace import PLAIN, Workspace
from ..formats.base import DECODED, LENGTH, OFFSET
from ..formats.damage import checking
from .plan import FILE, TARGET, ReadPlan

_READ_BYTES = 256 * KIB  # the kernel reads adjacent chunks together up to this
_SHARED_BYTES = MIB  # less is not worth another thread
_ROOM_BYTES = 24 * MIB  # for the scratch space of all threads, with Blosc's own
_LANES = 4  # threads that each keep a share of the requests to a server under way
_CALL_BYTES = 256 * MIB  # Ctrl-C waits for a call on the main thread

_scratch = threading.local()

Files = tuple[tuple[bytes | Array, int, int, bool], ...]


def execute(plan: ReadPlan, space: Workspace) -> None:
    """Fill a plan's targets. A chunk that is not what was written is a CorruptStoreError."""
    rows = plan.rows
    if engines.native:
        files = [(one.path if one.kept is None else one.kept, 0, one.file.size, one.is_deflated) for one in plan.files]
        if not [source for source, *_ in files if source is None]:
            rows = _natively(rows, tuple(files), plan.targets, space)  # type: ignore[arg-type]
        elif space.requests and len(rows):
            requests = _requests(plan, rows)
            lanes = min(_LANES, space.requests, len(requests))
            shares = [requests[lane::lanes] for lane in range(lanes)]
            rows = np.concatenate(space.map(partial(_fetch_together, plan, space, space.requests // lanes), shares))
    if len(rows):
        space.count_read(sum(space.map(partial(_fetch, plan), _requests(plan, rows))))


def _natively(rows: Array, files: Files, targets: tuple[Array, ...], space: Workspace) -> Array:
    """Return the rows that were not done."""
    largest, done = np.maximum.reduce(rows).tolist(), np.zeros(len(rows), bool)
    stored, decoded = max(_READ_BYTES, largest[LENGTH]), largest[DECODED]
    fitting = _ROOM_BYTES // space.readers // (stored + 2 * decoded)
    threads = max(1, min(space.cores, len(rows) * decoded // _SHARED_BYTES, fitting))
    room, step = thread_buffer("room", threads * (stored + decoded)), max(1, _CALL_BYTES // max(1, decoded))
    firsts = [0]
    if len(rows) > step:  # a call ends with a chunk, or the next would read that again
        firsts = np.flatnonzero(np.diff(rows[:, [FILE, OFFSET]], axis=0, prepend=-1).any(axis=1))[::step].tolist()
    for part in map(slice, firsts, [*firsts[1:], None]):
        read = engines.kernels.read_rows(rows[part], files, targets, done[part], room, stored, decoded, space.stop)
        space.count_read(read)
    return rows[:0] if 0 not in done.tobytes() else rows[~done]


def _requests(plan: ReadPlan, rows: Array) -> list[Array]:
    """Group the rows of adjacent chunks."""
    firsts: list[int] = []
    file = start = last = end = -1
    for number, (own, offset, length) in enumerate(rows[:, [FILE, OFFSET, LENGTH]].tolist()):
        is_same_chunk = (offset, offset + length) == (last, end)
        is_next_chunk = offset == end and offset + length - start <= plan.files[own].folder.request_bytes
        if own != file or not (is_same_chunk or is_next_chunk):
            firsts.append(number)
            start = offset
        file, last, end = own, offset, offset + length
    return [rows[first:last] for first, last in pairwise([*firsts, len(rows)])]


def _fetch_together(plan: ReadPlan, space: Workspace, at_once: int, requests: list[Array]) -> Array:
    """Fetch as many requests as their budget holds, decode them in one call, and so on. Return the rows left."""
    left, done = [requests[0][:0]], 0
    while done < len(requests) and not space.stop[0]:
        folder, ranges, files = plan.files[requests[done].item(0, FILE)].folder, [], []
        free = thread_buffer("stored", at_once * folder.request_bytes)
        for rows in requests[done:]:
            one, start = plan.files[rows.item(0, FILE)], rows.item(0, OFFSET)
            length = rows.item(-1, OFFSET) + rows.item(-1, LENGTH) - start
            if one.kept is not None:
                files.append((one.kept, 0, one.file.size, one.is_deflated))
                continue
            if one.folder is not folder or length > len(free):
                break
            data, free = free[:length], free[length:]
            ranges.append((one.file.name, start, data.data))
            files.append((data, start, one.file.size, one.is_deflated))
        if not files or (ranges and not folder.read_many(ranges, at_once)):
            break
        space.count_read(sum(len(out) for _, _, out in ranges))
        fetched = requests[done : (done := done + len(files))]
        rows = np.concatenate(fetched)
        rows[:, FILE] = np.repeat(range(len(fetched)), list(map(len, fetched)))
        if len(_natively(rows, tuple(files), plan.targets, PLAIN)):
            left += fetched
    return np.concatenate([*left, *requests[done:]])


def _fetch(plan: ReadPlan, rows: Array) -> int:
    """Run one request, and return its length."""
    folder, file, *_, kept = plan.files[rows.item(0, FILE)]
    start = rows.item(0, OFFSET)
    with checking(folder, file.name):
        if kept is not None:
            _decode(plan, rows, kept, 0)
            return 0
        data = thread_buffer("stored", rows.item(-1, OFFSET) + rows.item(-1, LENGTH) - start)
        folder.fetch(file, start, data.data, partial(_decode, plan, rows, data, start))
    return len(data)


def _decode(plan: ReadPlan, rows: Array, data: Array, start: int) -> None:
    _, file, decode, _, is_deflated, *_ = plan.files[rows.item(0, FILE)]
    if engines.native:
        rows, used = rows.copy(), rows[:, TARGET].tolist()
        rows[:, FILE], rows[:, TARGET] = 0, range(len(rows))
        plan = plan._replace(targets=tuple(plan.targets[number] for number in used))
        rows = _natively(rows, ((data, start, file.size, is_deflated),), plan.targets, PLAIN)
    at_hand = None
    for offset, length, crc, skip, size, _, begin, count, target, at, *axes in rows.tolist():
        stored, out = data[offset - start :][:length], plan.targets[target][at : at + count]
        if count == size:
            decode(stored, crc, skip, out)
            continue
        if (offset, size) != at_hand:
            whole, at_hand = thread_buffer("room", size), (offset, size)
            decode(stored, crc, skip, whole)
        if axes:  # a row counts as one item, which numpy copies in a third of the time
            box = partial(array_over, axes[::3], np.dtype((np.void, count)))
            box(plan.targets[target], at, axes[2::3])[...] = box(whole, begin, axes[1::3])
        else:
            out.data[:] = whole.data[begin : begin + count]


def thread_buffer(purpose: str, size: int) -> Array:
    """Return this thread's reusable memory. It is mapped, so that it goes back to the system with the thread."""
    buffer = getattr(_scratch, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = np.frombuffer(mmap.mmap(-1, size + size // 4 + 1, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
        setattr(_scratch, purpose, buffer)
    return buffer[:size]
