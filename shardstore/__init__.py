"""Compressed, checked shards for PyTorch data that has outgrown RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .conversion.run import convert
    from .errors import CorruptStoreError, ShardstoreError, SourceError
    from .frameworks.transformers import TrainerMixin
    from .record import Record
    from .store.store import Store, open
    from .store.writer import Writer
    from .stream.batch.pad import Pad
    from .stream.dataset import ShardDataset
    from .train.closure import FullBatch
    from .train.gather import gather
    from .train.map import map
    from .train.moments import moments

__version__ = "0.3.0"

__all__ = [
    "CorruptStoreError",
    "FullBatch",
    "Pad",
    "Record",
    "ShardDataset",
    "ShardstoreError",
    "SourceError",
    "Store",
    "TrainerMixin",
    "Writer",
    "convert",
    "gather",
    "map",
    "moments",
    "open",
]

# Loaded on first use, so that the command line and converter workers start without torch.
_HOMES = {
    "CorruptStoreError": "errors",
    "FullBatch": "train.closure",
    "Pad": "stream.batch.pad",
    "Record": "record",
    "ShardDataset": "stream.dataset",
    "ShardstoreError": "errors",
    "SourceError": "errors",
    "Store": "store.store",
    "TrainerMixin": "frameworks.transformers",
    "Writer": "store.writer",
    "convert": "conversion.run",
    "gather": "train.gather",
    "map": "train.map",
    "moments": "train.moments",
    "open": "store.store",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardstore' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"shardstore.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
