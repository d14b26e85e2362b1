"""Settings and fixtures for the tests and for the examples in docstrings."""

import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.quick"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run side by side, and torch's threads would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Without bytecode files, each of the hundreds of processes that tests start would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the libraries' million objects from the garbage collector: each look at them takes a third of a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _scratch_folder_for_doctests(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace")["tmp_path"] = request.getfixturevalue("tmp_path")


@pytest.fixture(params=["zarr", "webdataset"])
def format(request):
    """Run a test for each shard format."""
    return request.param


@pytest.fixture(params=["native", "python"])
def engine(request, monkeypatch):
    """Run a test on each engine, also in the processes that it starts."""
    from shardstore.base import engines

    if request.param == "native" and not hasattr(engines, "kernels"):
        pytest.skip("the compiled module is not in use")
    monkeypatch.setattr(engines, "native", request.param == "native")
    monkeypatch.setenv("SHARDSTORE_ENGINE", request.param)
    return request.param
