import pytest

from .legacy import batches


@pytest.fixture
def sources(tmp_path):
    return batches(tmp_path / "batches", range(6))


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "out.store"


@pytest.fixture
def log(tmp_path, monkeypatch):
    """The file that the `watched` transform writes to."""
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    return tmp_path / "log"
