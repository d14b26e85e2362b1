"""Fixtures for the tests and for the examples in docstrings."""

import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run side by side, and torch's threads would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _scratch_folder_for_doctests(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace")["tmp_path"] = request.getfixturevalue("tmp_path")


@pytest.fixture(params=["zarr", "webdataset"])
def format(request):
    """Run a test for each shard format."""
    return request.param
