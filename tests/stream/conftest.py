import pytest

from tests.stores import numbered


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """101 numbered rows, in several shards and blocks."""
    return numbered(tmp_path_factory.mktemp("rows") / "store", 101, width=200, shard_size="30kB")
