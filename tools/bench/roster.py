"""Who takes part in each workload, and what each one really does."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A contender. `kind` is "shardstore", "baseline", "floor" or "peer"; `data` names the folder that it reads."""

    name: str
    target: str
    kind: str
    data: str
    shuffles: str
    compressed: bool = True  # whether its data stays so while it is read
    in_ram: bool = False


_BATCHES, _ROWS = "whole pre-made batches", "chunks, then rows in a window"
_RUNS = "chunks, then runs of 256 neighbours"

OURS = Entry("shardstore", "ours:Shardstore", "shardstore", "store", "blocks, then samples in a 64 MiB window")
OURS_WHOLE = Entry("shardstore, pre-made batches", "ours:WholeBatches", "shardstore", "store-batches", _BATCHES)
_OURS_LARGE = OURS._replace(shuffles="samples")
FLOOR = Entry("floor (decode only)", "floor:Floor", "floor", "store", "nothing", in_ram=True)
INDEX_SELECT = Entry("index_select in RAM", "baselines:IndexSelect", "baseline", "legacy", "rows", False, True)
PER_ROW = Entry("per-row DataLoader in RAM", "baselines:PerRow", "baseline", "legacy", "rows", False, True)
PYG = Entry("PyG DataLoader in RAM", "baselines:PygLoader", "baseline", "legacy", "samples", False, True)
PICKLE = Entry("pickle.load", "baselines:Pickles", "baseline", "legacy", "samples", False)
PICKLE_KEPT = PICKLE._replace(name="pickle.load, malloc keeping freed memory", target="baselines:PicklesInKeptMemory")

ZARR = Entry("zarr-python", "zarr:Zarr", "peer", "zarr", _BATCHES)
ZARR_LZ4 = Entry("zarr-python, LZ4, malloc keeping freed memory", "zarr:ZarrLz4", "peer", "zarr-lz4", _BATCHES)
ZARRS = Entry("zarrs", "zarrs:Zarrs", "peer", "zarr-lz4", _BATCHES)
ZARRS_ROWS = Entry("zarrs + numpy", "zarrs:ZarrsRows", "peer", "zarr-lz4", _ROWS)
TENSORSTORE = Entry("TensorStore", "tensorstore:TensorStore", "peer", "zarr-lz4", _BATCHES)
TENSORSTORE_ROWS = Entry("TensorStore + numpy", "tensorstore:TensorStoreRows", "peer", "zarr-lz4", _ROWS)
ANNBATCH = Entry("annbatch", "annbatch:Annbatch", "peer", "annbatch", _ROWS)
ATOMPACK = Entry("atompack-db", "atompack:Atompack", "peer", "atompack", "samples", False)
ATOMPACK_LZ4 = Entry("atompack-db, LZ4", "atompack:AtompackLz4", "peer", "atompack-lz4", "samples")
LITDATA = Entry("litdata", "litdata:Litdata", "peer", "litdata", "chunks, then samples in a chunk")
MOSAIC = Entry("Mosaic streaming", "mosaic:Mosaic", "peer", "mosaic", "samples, across shards", False)
_WEBDATASET = Entry("webdataset", "webdataset:Webdataset", "peer", "webdataset", "samples (one in each shard)")
_LANCE = Entry("Lance", "lance:Lance", "peer", "lance", "samples")

NEWER_PEERS = (ZARRS, ZARRS_ROWS, ANNBATCH, ATOMPACK, ATOMPACK_LZ4)
_ZARR_READERS = (ZARR, ZARR_LZ4, ZARRS, TENSORSTORE)

# The first of each list reads the legacy files: its content is what the others must deliver.
ROSTER = {
    "table": [
        INDEX_SELECT,
        PER_ROW,
        OURS,
        OURS_WHOLE,
        FLOOR,
        ANNBATCH,
        ZARRS_ROWS,
        TENSORSTORE_ROWS,
        *_ZARR_READERS,
        *(entry._replace(shuffles=_BATCHES) for entry in (LITDATA, MOSAIC, _WEBDATASET)),
        _LANCE._replace(shuffles="whole blocks of 4,000 rows"),
    ],
    "fingerprints": [PICKLE, PICKLE_KEPT, _OURS_LARGE, FLOOR, LITDATA, MOSAIC, _WEBDATASET, _LANCE],
    "graphs": [
        PYG,
        OURS,
        FLOOR,
        LITDATA._replace(shuffles=_RUNS),
        Entry("litdata, stock PyG path", "litdata:LitdataPyg", "peer", "litdata-pyg", _RUNS),
        MOSAIC,
        _WEBDATASET._replace(name="webdataset, 2 workers", shuffles="shards only"),
        _LANCE,
    ],
    "volumes": [PICKLE, _OURS_LARGE, FLOOR, *_ZARR_READERS, LITDATA, MOSAIC, _WEBDATASET, _LANCE],
    "tokens": [INDEX_SELECT, OURS, FLOOR, ANNBATCH, ZARRS_ROWS, TENSORSTORE_ROWS],
    "images": [INDEX_SELECT, OURS, FLOOR, ZARRS_ROWS, TENSORSTORE_ROWS],
    "molecules": [PYG, OURS, FLOOR, ATOMPACK, ATOMPACK_LZ4],
}

# Who is left out of a quick run: these libraries take most of a whole one, and are far from the fastest.
SLOW = ("baselines:PerRow", "floor:", "litdata:", "mosaic:", "webdataset:", "lance:")
