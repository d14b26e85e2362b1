"""How a pass shares out the cores."""

import contextlib
import threading
import time

import pytest

from shardstore.read.threads import ReadThreads


@pytest.fixture
def threads():
    with contextlib.closing(ReadThreads(18, 1 << 20)) as threads:
        yield threads


def test_results_that_pile_up_behind_a_late_one_do_not_slow_the_next(threads):
    last_has_begun = threading.Event()

    def read(number):
        cores = threads.cores
        if number == 5:
            last_has_begun.set()
        assert number != 1 or last_has_begun.wait(30)
        return cores

    for cores in (loads := threads.read_ahead(read, iter(range(6)), 6, False)):
        assert cores >= 18 // 3  # of three readers
        loads.release()


def test_a_loop_that_never_waits_keeps_most_cores(threads):
    loads, given, deadline = (
        threads.read_ahead(lambda _: threads.cores, iter(range(99)), 4, False),
        [],
        time.time() + 30,
    )
    for _ in range(12):
        while len(loads.finished) < 4 and time.time() < deadline:
            time.sleep(0.001)
        given.append(next(loads))
        loads.release()
    assert (given[0], given[-3:]) == (18, [6, 6, 6])
