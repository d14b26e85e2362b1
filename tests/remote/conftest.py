import os
import uuid
from types import SimpleNamespace

import pytest

from shardstore.files import Location, connection
from tools import servers

os.environ.update(servers.ENVIRONMENT)


@pytest.fixture(scope="session")
def endpoint():
    """moto's server, or the one that SHARDSTORE_TEST_S3 names: it needs a bucket called "bucket"."""
    if given := os.environ.get("SHARDSTORE_TEST_S3"):
        yield given
    else:
        with servers.s3_server("bucket") as url:
            yield url


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_PAUSE", 0.002)


@pytest.fixture
def s3(endpoint):
    """An unused URL behind a proxy that can inject faults."""
    with servers.Front(endpoint) as front:
        options = servers.s3_options(front.url)
        fs, _ = connection.connect(Location("s3://bucket", servers.s3_options(endpoint)))
        yield SimpleNamespace(url=f"s3://bucket/{uuid.uuid4().hex} [v1]", front=front, options=options, fs=fs)


@pytest.fixture
def web(tmp_path):
    """A folder that a web server serves."""
    folder = tmp_path / "www"
    folder.mkdir()
    with servers.Front(folder) as front:
        yield SimpleNamespace(url=f"{front.url}/my [v1].store", path=folder / "my [v1].store", front=front, options={})
