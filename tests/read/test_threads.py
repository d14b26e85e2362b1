"""Who decodes, while the caller has work of its own."""

import contextlib
import threading
import time

import pytest

from shardstore.read.threads import ReadThreads


def threads_used(threads, patience):
    """Count the threads that share two jobs, each of which waits for the other to begin."""
    meeting = threading.Barrier(2)

    def job(_):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(patience)
        return threading.get_ident()

    return len(set(threads.map(job, range(2))))


@pytest.mark.parametrize("borrowed", [True, False])
def test_the_callers_core_is_borrowed_only_while_it_has_to_wait(borrowed):
    threads, made, asked = ReadThreads(1, 0, borrowed=borrowed), threading.Event(), threading.Event()

    def items():
        yield "early"
        made.set()
        asked.wait()
        while stage.in_time:
            time.sleep(0.001)
        yield "late"

    stage = threads.ahead(items(), 2, lent=False)
    assert threads_used(threads, 60) == 2
    assert made.wait(60)
    assert next(stage) == "early"
    assert threads_used(threads, 0.2 if borrowed else 60) == 2 - borrowed
    asked.set()
    assert next(stage) == "late"
    assert threads_used(threads, 60) == 2
    threads.close()
