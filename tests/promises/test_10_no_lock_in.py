"""Promise 10: stock zarr-python, TensorStore and webdataset read every array, bit for bit."""

import numpy as np
import pytest
import tensorstore
import torch
import webdataset
import zarr

from tests.stores import write

from .samples import kinds

KINDS = kinds()


def raw(value):
    """Return a value's bytes, numbers in little-endian order."""
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, torch.Tensor):
        return value.detach().contiguous().view(torch.uint8).numpy().tobytes()
    array = np.asarray(value)
    if array.dtype.names:
        return array.view(f"V{array.itemsize}").tobytes()
    return (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes()


def unpadded(value):
    """numpy's loader leaves the gaps between fields undefined."""
    names = getattr(getattr(value, "dtype", None), "names", None)
    return b"".join(raw(value[name]) for name in names) if names == ("a", "größe") else raw(value)


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [] if value is None else [value]


def read_group(path):
    """Return a shard's arrays by name, on which both libraries agree, and their attributes."""
    group, arrays = zarr.open_group(path, mode="r"), {}
    for name, array in group.arrays():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / name)}}
        other = tensorstore.open(spec).result().read().result()
        arrays[name] = (array[...], dict(array.attrs))
        assert (other.dtype, other.shape, other.tobytes()) == (array.dtype, array.shape, arrays[name][0].tobytes())
    assert set(arrays) - {"_extents"} == set(group.attrs["columns"])
    return arrays


@pytest.mark.parametrize("kind", KINDS)
def test_zarr_readers_find_every_value(tmp_path, kind):
    samples = KINDS[kind]
    write(tmp_path, samples)
    (shard,) = tmp_path.glob("shards/*.zarr")
    arrays = read_group(shard).values()
    fixed = [array for array, facts in arrays if facts.get("ragged") is False]
    flat = [array.tobytes() for array, facts in arrays if facts.get("ragged")]
    for row, sample in enumerate(samples):
        own = {array[row : row + 1].tobytes() for array in fixed}
        assert all(raw(leaf) in own or any(raw(leaf) in data for data in flat) for leaf in leaves(sample))


@pytest.mark.parametrize("codec", ["lz4", "lz4hc:9", "blosclz", "zlib", "zstd:1", "none"])
def test_a_fixed_top_level_field_is_an_array_of_its_name(tmp_path, codec):
    x = np.random.default_rng(0).integers(0, 9, (301, 2, 5)).astype("f4")
    assert np.array_equal(write(tmp_path, ({"Features": row} for row in x), codec=codec)[300]["Features"], x[300])
    array, _ = read_group(next(tmp_path.glob("shards/*.zarr")))["Features"]
    assert array.dtype == x.dtype
    assert np.array_equal(array, x)


def stock_samples(path):
    shards = [str(shard) for shard in sorted(path.glob("shards/*.tar"))]
    return list(webdataset.WebDataset(shards, shardshuffle=False).decode())


@pytest.mark.parametrize("kind", KINDS)
def test_stock_webdataset_decodes_every_value(tmp_path, kind):
    samples = KINDS[kind]
    write(tmp_path, samples, format="webdataset")
    decoded = [{key: value for key, value in one.items() if key[:2] != "__"} for one in stock_samples(tmp_path)]
    assert not any(isinstance(value, bytes) for one in decoded for value in one.values())
    if len(decoded) < len(samples):  # tiny rows, in blocks
        decoded = [
            {key: value[row] if isinstance(value, list) else value[row : row + 1] for key, value in block.items()}
            for block in decoded
            for row in range(min(len(value) for key, value in block.items() if key != "name.npy.gz"))
        ]
    for one, sample in zip(decoded, samples, strict=True):
        assert set(map(unpadded, leaves(sample))) <= set(map(unpadded, leaves(one)))


@pytest.mark.parametrize("codec", ["gzip", "gzip:9", "none"])
def test_webdataset_members_keep_their_name_dtype_and_shape(tmp_path, codec):
    samples = [{"image": np.full((n, 400), n, "f4"), "caption": f"no. {n}"} for n in range(1, 6)]
    write(tmp_path, samples, format="webdataset", codec=codec, shard_size=10_000)
    decoded = stock_samples(tmp_path)
    assert len({one["__key__"] for one in decoded}) == len(samples)
    for one, sample in zip(decoded, samples):
        np.testing.assert_array_equal(one["image.npy.gz"], sample["image"], strict=True)
        assert one["caption.txt.gz"] == sample["caption"]
