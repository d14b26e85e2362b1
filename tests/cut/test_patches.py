"""Patches and tiles against slices of plain arrays."""

import json
from itertools import product

import numpy as np
import pytest
import torch
import zarr

import shardstore
from shardstore import CorruptStoreError, ShardDataset
from tests.cli.run import run
from tests.stores import assert_same, write

STORAGES = {"zarr": {}, "tar": {"format": "webdataset"}, "tiles": {"chunks": {"image": (4, 3), "inner.mask": (2, 5)}}}


def scans(rng, count=7, is_ragged=True):
    shapes = rng.integers(6, 14, (count, 2)) if is_ragged else [(9, 12)] * count
    return [
        {
            "image": rng.random((2, *shape), "f4"),
            "inner": {"mask": torch.tensor(rng.random(shape) < 0.5)},
            "id": n,
            "name": "n" * n,
        }
        for n, shape in enumerate(shapes)
    ]


def grid(samples, size, stride):
    for n, sample in enumerate(samples):
        ends = np.subtract(sample["image"].shape[-len(size) :], size)
        yield from (
            [n, *corner] for corner in product(*([*range(0, end, step), end] for end, step in zip(ends, stride)))
        )


def cut_out(sample, corner, size):
    box = (..., *(slice(start, start + length) for start, length in zip(corner, size)))
    return sample | {"image": sample["image"][box], "inner": {"mask": sample["inner"]["mask"][box]}}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("seed", range(4))
def test_patches_are_slices(tmp_path, storage, engine, seed):
    rng = np.random.default_rng(seed)
    samples = scans(rng, is_ragged=seed != 1)
    write(tmp_path, samples[:4], shard_size=2500, **STORAGES[storage])
    store = write(tmp_path, samples[4:], append=True, **{"chunks": {}} if seed == 2 else {})
    assert_same(list(store), samples)
    kept = [range(7), range(7), [0, 2, 3, 6], [5, 1, 1, 4]][seed]
    size, stride = rng.integers(1, 7, 2).tolist(), rng.integers(2, 8, 2).tolist()
    places = np.array(list(grid([samples[n] for n in kept], size, stride)))
    options = {"stride": stride} if seed < 3 else {"at": (places := rng.permutation(places))}
    patches = store.subset(kept).patches(size, of=["image", "inner.mask"], **options)
    expected = [cut_out(samples[kept[n]], corner, size) for n, *corner in places]
    assert_same(list(patches), expected)
    assert_same(patches[-1], expected[-1])
    assert (patches.indices.tolist(), patches.corners.tolist()) == (
        [kept[n] for n in places[:, 0]],
        places[:, 1:].tolist(),
    )
    assert patches.shapes("image").tolist() == [[2, *size]] * len(places)
    batches = list(ShardDataset(patches, batch_size=6, shuffle=True, with_index=True))
    assert sorted(torch.cat([index for index, _ in batches]).tolist()) == list(range(len(places)))
    for index, batch in batches:
        assert np.array_equal(batch["image"], [expected[at]["image"] for at in index])
        assert batch["name"] == [expected[at]["name"] for at in index]


@pytest.mark.parametrize("options", [{}, {"chunks": {"image": (2, 2)}}])
def test_untidy_samples_are_cut_too(tmp_path, options):
    """Their keys differ so much that each has its own structure, and the images' dtypes leave some in the pool."""
    images = [np.arange(20 + 5 * n).reshape(-1, 5).astype(["i2", "f8"][n % 2]) for n in range(4)]
    samples = [{"image": image, **{f"{n}.{key}": key for key in range(90)}} for n, image in enumerate(images)]
    patches = write(tmp_path, samples, **options).patches((3, 2), of="image", at=[(n, 1, n) for n in (3, 0, 1, 2)])
    assert_same(list(patches), [samples[n] | {"image": images[n][1:4, n : n + 2]} for n in (3, 0, 1, 2)])


def test_windows_of_patches_and_patches_of_windows(tmp_path):
    video = np.arange(6 * 4 * 4).reshape(6, 4, 4)
    store = write(tmp_path, ({"x": frame} for frame in video))
    both = shardstore.open(
        [store.windows(3).patches((2, 2), of="x"), store.patches((2, 2), of="x").windows(3, stride=4)]
    )
    assert np.array_equal(both[7]["x"], video[1:4, 2:, 2:])
    assert np.array_equal(both[-1]["x"], [video[5, :2, :2], video[5, :2, 2:], video[5, 2:, :2]])
    assert np.array_equal(both.patches(1, of="x").column("x")[[15, -1]], both.column("x")[[7, -1], ..., 1:])


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ((5, 5), {}, r"'a' of sample 1 has the shape \[4, 6\], which is smaller"),
        ((2, 2), {"of": ["a", "b"]}, r"sample 1 has 'a' of shape \[4, 6\] and 'b' of shape \[6, 6\]"),
        ((2, 2, 2), {}, "'a' of sample 0 has 2 axes"),
        ((2, 2), {"at": [(0, 4, 4), (1, 3, 0)]}, r"at\[1\] has the corner \[3, 0\], but a patch of sample 1"),
        ((2, 2), {"at": [(0, -1, 0)]}, "a patch of sample 0 must start between"),
        ((2, 2), {"at": [(2, 0, 0)]}, "names sample 2"),
        ((2, 2), {"at": [(0, 0)]}, "a row of 3 integers"),
        ((2, 2), {"at": [(0, 0, 0)], "stride": 1}, "only one of the two"),
        ((2, 2), {"stride": (1, 1, 1)}, "one for each axis"),
        ((2, 2), {"of": "c"}, "'c': sample 1 has none"),
        ((2, 2), {"of": "d"}, "has no field 'd'"),
    ],
)
def test_patches_that_cannot_be_cut_are_refused(tmp_path, size, options, message):
    square = np.zeros((6, 6))
    store = write(tmp_path, [{"a": square, "b": square + 1, "c": square + 2}, {"a": square[:4], "b": square + 1}])
    with pytest.raises(ValueError, match=message):
        store.patches(size, **{"of": "a"} | options)


def test_random_crops_of_a_huge_grid_read_their_tiles_alone(tmp_path):
    scan = np.random.default_rng(0).integers(0, 256, (256, 256, 256), np.uint8)
    store = write(tmp_path, [{"x": scan}], chunks={"x": (16, 16, 16)}, codec="none")
    grid = shardstore.open([store] * 7).patches((8, 8, 8), of="x", stride=1)
    assert len(grid) == 7 * 249**3
    data = ShardDataset(grid, batch_size=5, shuffle=True, epoch_size=20, with_index=True, memory="12MiB")
    for index, batch in data:
        for (z, y, x), crop in zip(grid.subset(index).corners, batch["x"]):
            assert np.array_equal(crop, scan[z : z + 8, y : y + 8, x : x + 8])
    assert 20 * 16**3 < data.stats["bytes_read"] < 20 * 8 * 16**3


def test_stock_zarr_reads_each_tiled_value_and_damage_is_loud(tmp_path, engine):
    samples = [*scans(np.random.default_rng(0), 3), {"image": np.zeros((2, 0, 5), "f4")}]
    write(tmp_path / "plain", samples)
    run("convert", tmp_path / "plain", tmp_path / "tiled", "--chunks", "image=4x3", "--workers", "0")
    store, (shard,) = shardstore.open(tmp_path / "tiled"), (tmp_path / "tiled/shards").glob("*.zarr")
    assert "tiles" in json.loads((tmp_path / "tiled/manifest.json").read_text())["requires"]
    assert_same(list(store), samples)
    assert store.shapes("image").tolist() == [list(sample["image"].shape) for sample in samples]
    for number, sample in enumerate(samples):
        array = zarr.open_group(shard, mode="r")[f"image/{number}"]
        assert array.chunks == (1, 4, 3)
        assert_same(array[...], sample["image"])
    store.verify()
    file = shard / "image/1/c.0.0.0"
    file.write_bytes(file.read_bytes()[:20] + b"?!" + file.read_bytes()[22:])
    for read in (store.verify, lambda: store.patches((2, 2), of="image", at=[(1, 0, 0)])[0]):
        with pytest.raises(CorruptStoreError, match=r"image/1/c\.0\.0\.0"):
            read()
    assert len(write(tmp_path / "tiled", samples[:1], overwrite=True)) == 1
    assert not shard.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": {"image": (2, 2)}, "format": "webdataset"}, 'chunks=.* format="webdataset"'),
        ({"chunks": {"imag": (2, 2)}}, "chunks= names 'imag'"),
        ({"chunks": {"image": (2, 2, 2, 2)}}, "too few axes"),
        ({"chunks": {"name": (2,)}}, "no array of numbers"),
        ({"chunks": {"image": (2, 0)}}, "at least 1"),
        ({"chunks": {"image": (4096, 4096)}}, "over 8 MiB"),
    ],
)
def test_tiles_that_cannot_be_stored_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        write(tmp_path, scans(np.random.default_rng(0), 1), **options)
    assert not (tmp_path / "manifest.json").exists()


def test_patches_of_large_values_without_tiles_get_a_warning(tmp_path):
    scan = {"image": np.zeros((1, 40, 300, 300), "f4")}
    for name, chunks in (("slices", None), ("tiles", {"image": (32, 32, 32)})):
        with shardstore.Writer(tmp_path / name, chunks=chunks) as writer:
            writer.add(scan)
    with pytest.warns(UserWarning, match=r"about 92 times its size.*chunks={'image': \(16, 16, 16\)}") as caught:
        shardstore.open(tmp_path / "slices").patches((32, 32, 32), of="image")
    assert caught[0].filename == __file__
    shardstore.open(tmp_path / "slices").patches((32, 300, 200), of="image")
    shardstore.open(tmp_path / "tiles").patches((32, 32, 32), of="image")
