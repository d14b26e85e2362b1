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


_BATCHES = "whole pre-made batches"

OURS = Entry("shardstore", "ours:Shardstore", "shardstore", "store", "blocks, then samples in a 64 MiB window")
FLOOR = Entry("floor (decode only)", "floor:Floor", "floor", "store", "nothing", in_ram=True)
INDEX_SELECT = Entry("index_select in RAM", "baselines:IndexSelect", "baseline", "legacy", "rows", False, True)
PER_ROW = Entry("per-row DataLoader in RAM", "baselines:PerRow", "baseline", "legacy", "rows", False, True)
PYG = Entry("PyG DataLoader in RAM", "baselines:PygLoader", "baseline", "legacy", "samples", False, True)
PICKLE = Entry("pickle.load", "baselines:Pickles", "baseline", "legacy", "samples", False)
PICKLE_KEPT = PICKLE._replace(name="pickle.load, malloc keeping freed memory", target="baselines:PicklesInKeptMemory")
ZARR = Entry("zarr-python", "zarr:Zarr", "peer", "zarr", "samples")
LITDATA = Entry("litdata", "litdata:Litdata", "peer", "litdata", "chunks, then samples in a chunk")
MOSAIC = Entry("Mosaic streaming", "mosaic:Mosaic", "peer", "mosaic", "samples, across shards", False)
_TENSORSTORE = Entry("TensorStore", "tensorstore:TensorStore", "peer", "tensorstore", "samples")
_WEBDATASET = Entry("webdataset", "webdataset:Webdataset", "peer", "webdataset", "samples (one in each shard)")
_LANCE = Entry("Lance", "lance:Lance", "peer", "lance", "samples")
_OURS_LARGE = OURS._replace(shuffles="samples")
OURS_WHOLE = Entry("shardstore, pre-made batches", "ours:WholeBatches", "shardstore", "store-batches", _BATCHES)
PEER_ROWS = Entry(
    "TensorStore + numpy", "tensorstore:ShuffledRows", "peer", "tensorstore", "chunks, then rows in a window"
)
_RUNS = "chunks, then runs of 256 neighbours"

# The first of each list reads the legacy files: its content is what the others must deliver.
ROSTER = {
    "table": [
        INDEX_SELECT,
        PER_ROW,
        OURS,
        OURS_WHOLE,
        FLOOR,
        PEER_ROWS,
        *(entry._replace(shuffles=_BATCHES) for entry in (ZARR, _TENSORSTORE, LITDATA, MOSAIC, _WEBDATASET)),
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
    "volumes": [PICKLE, _OURS_LARGE, FLOOR, ZARR, _TENSORSTORE, LITDATA, MOSAIC, _WEBDATASET, _LANCE],
}
