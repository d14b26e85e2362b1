"""`pytest --quick`: as many tests as fit in about a minute, with no list to keep up.

Every run notes in pytest's cache how long each test took to pass. A quick run takes the fastest tests that fit its
budget, and those that failed last time. A test that has never run is tried too, but skipped at the point where it would
start another program.
"""

import itertools
import subprocess

import pytest

BUDGET = 80  # seconds of tests, on two workers
KEY = "shardstore/seconds"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that fit in about a minute")


def pytest_configure(config):
    if hasattr(config, "cache"):
        config.pluginmanager.register(Quick(config))


class Quick:
    def __init__(self, config):
        self.config, self.seconds = config, config.cache.get(KEY, {})

    def pytest_collection_modifyitems(self, items):
        if self.config.option.quick:
            items_by_time = sorted(items, key=self._seconds_of)
            totals = itertools.accumulate(map(self._seconds_of, items_by_time))
            slow = {item for item, total in zip(items_by_time, totals) if total > BUDGET}
            self.config.hook.pytest_deselected(items=list(slow))
            items[:] = [item for item in items if item not in slow]

    def _seconds_of(self, item):
        return self.seconds.get(item.nodeid) or 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        with pytest.MonkeyPatch.context() as patch:
            if self.config.option.quick and item.nodeid not in self.seconds:
                patch.setattr(subprocess.Popen, "__init__", _skip)
            return (yield)

    def pytest_runtest_logreport(self, report):
        # Setup is left out: a shared fixture's time falls on whichever test comes first.
        if report.failed:
            self.seconds[report.nodeid] = None
        elif report.passed and report.when == "call":
            self.seconds[report.nodeid] = report.duration

    def pytest_sessionfinish(self):
        if not hasattr(self.config, "workerinput"):  # xdist's controller gets all reports
            self.config.cache.set(KEY, self.seconds)


def _skip(*_, **__):
    pytest.skip("starts another program: `make test` runs it")
