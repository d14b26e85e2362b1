"""A pass under forks, Ctrl-C and the end of its process."""

import contextlib
import gc
import itertools
import sys
import threading

import pytest

import shardstore
from tests import launch
from tests.stores import numbered
from tools import servers

pytestmark = pytest.mark.usefixtures("engine")

FORKS_AND_THREADS = """
import multiprocessing, sys, threading, torch, shardstore

def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0

def rows(batches):
    return sum(len(batch["id"]) for batch in batches)

def go_on():
    try:
        rows(begun)
    except RuntimeError as error:
        print("refused" * ("forked" in str(error)), rows(data), flush=True)

def after_the_main_thread():
    threading.main_thread().join()
    print("late", rows(data))

torch.set_num_threads(2)
data = shardstore.ShardDataset(sys.argv[1], batch_size=1000, shuffle=True, shuffle_window="1MB")
rows(data)
in_child(lambda: [rows(data), torch.ones(10**6).sum()])  # it hangs if streaming has started torch's own threads
begun = iter(data)
next(begun)
in_child(go_on)
print("parent", rows(begun))
threading.Thread(target=after_the_main_thread).start()
"""

LEFT_WHILE_RETRYING = """
import pathlib, sys, threading, shardstore
from shardstore.files import connection
from tools import servers

connection.FIRST_PAUSE = 1000
front, failing = servers.Front(pathlib.Path(sys.argv[1])).__enter__(), threading.Semaphore(0)
data = shardstore.ShardDataset(front.url, batch_size=1000, shuffle=True)
front.fault = lambda request: (failing.release() or 503) if ".zarr" in request.path else None
threading.Thread(target=lambda: list(data), daemon=True).start()
assert failing.acquire() and failing.acquire()
"""


COLLECTED_DURING_THE_EXIT = """
import gc, sys, threading, shardstore

def collect_and_join(thread, *arguments, join=threading.Thread.join):
    gc.collect()  # as one of the pass's threads may do while the exit waits for it
    join(thread, *arguments)

threading.Thread.join = collect_and_join
gc.disable()
holder = [iter(shardstore.ShardDataset(sys.argv[1], batch_size=1000, shuffle=True, shuffle_window="100kB"))]
next(holder[0])
holder.append(holder)
del holder
"""


def test_a_pass_belongs_to_its_process_and_to_any_of_its_threads(tmp_path):
    numbered(tmp_path, 100_000)
    said = launch.python("-c", FORKS_AND_THREADS, tmp_path, env={"OMP_NUM_THREADS": "2"})
    assert said.stdout.splitlines() == ["refused 100000", "parent 99000", "late 100000"], said.stderr


def test_the_exit_does_not_wait_for_retries(tmp_path):
    numbered(tmp_path, 100_000)
    assert launch.python("-c", LEFT_WHILE_RETRYING, tmp_path, env=servers.ENVIRONMENT, timeout=90).stderr == ""


def test_an_iterator_in_a_cycle_may_be_collected_while_the_exit_ends_its_pass(tmp_path):
    numbered(tmp_path, 100_000)
    assert launch.python("-c", COLLECTED_DURING_THE_EXIT, tmp_path, warm=launch.TORCH).stderr == ""


def test_ctrl_c_after_any_call_leaves_no_thread(tmp_path):
    """Python raises KeyboardInterrupt where a function starts and where a built-in one has returned."""
    store = numbered(tmp_path, 20_000)
    before = set(threading.enumerate())
    for strike in itertools.count():
        data, calls = shardstore.ShardDataset(store, batch_size=10_000, shuffle=True), itertools.count()

        def interrupt(frame, event, _, strike=strike, calls=calls):
            threaded = frame.f_code.co_filename.endswith(("threads.py", "threading.py", "buffers.py"))
            if threaded and event in ("call", "c_return") and next(calls) == strike:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), unraisable_ignored():
            sys.setprofile(interrupt)
            try:
                assert sum(len(batch["id"]) for batch in data) == 20_000
            finally:
                sys.setprofile(None)
        if next(calls) <= strike:
            break
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before
    assert strike > 30


@contextlib.contextmanager
def unraisable_ignored():
    """An interrupt within a finalizer is only reported."""
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        yield
    finally:
        sys.unraisablehook = hook
