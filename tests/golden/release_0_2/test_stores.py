"""Stores that 0.2.0 wrote, with each format, codec and encoding."""

from types import SimpleNamespace

import pytest

import shardstore
from tests.golden.release_0_2 import stores
from tests.golden.release_0_2.states import FILES
from tests.stores import assert_same

pytestmark = pytest.mark.usefixtures("engine")


def assert_whole(name, samples):
    store = shardstore.open(FILES / "stores" / name, classes=[SimpleNamespace])
    store.verify()
    assert_same(list(store), samples)
    assert_same(store[len(samples) - 1], samples[-1])


def test_each_codec_is_read(format):
    for codec in stores.CODECS[format]:
        assert_whole(f"{format}-{codec.replace(':', '')}", stores.table())


@pytest.mark.parametrize("name", stores.ENCODINGS)
def test_each_encoding_is_read(format, name):
    assert_whole(f"{format}-{name}", stores.ENCODINGS[name]())


def test_an_appended_store_has_all_its_commits(format):
    assert_whole(f"{format}-appended", [sample for make in stores.APPENDED for sample in make()])
