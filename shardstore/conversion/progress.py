"""The files in which unfinished work lists its finished shards, for a later run to go on from."""

import json
from typing import Any

from ..base.lru import Lru
from ..columns.schema import Schema
from ..errors import CorruptStoreError
from ..files import Folder, writing
from ..formats.entry import ShardEntry
from ..formats.shard import Shard
from ..store.manifest import MAX_BYTES, is_sealed, seal
from ..store.sink import Written


def save_progress(folder: Folder, name: str, fingerprint: str, written: Written, **more: Any) -> None:
    """Save some shards, with a `fingerprint` of the work that they are for."""
    shards = {"shards": [shard.to_json() for shard in written.shards], "schema": written.schema.to_json()}
    with writing(folder):
        folder.publish(name, seal({"fingerprint": fingerprint, **shards, **more}))


def read_progress(folder: Folder, name: str) -> dict[str, Any]:
    """Return what was saved, or nothing if that is missing or damaged."""
    try:
        data = folder.read_latest(name, MAX_BYTES)
    except FileNotFoundError:
        return {}
    return dict(json.loads(data)) if is_sealed(data) else {}


def written_in(progress: dict[str, Any]) -> Written:
    return Written(list(map(ShardEntry.from_json, progress["shards"])), Schema.from_json(progress["schema"]))


def is_sound(folder: Folder, written: Written, format: str) -> bool:
    """Whether every byte of some shards is still there."""
    try:
        return not any(any(Shard(folder, entry, format, Lru(0)).problems()) for entry in written.shards)
    except CorruptStoreError:
        return False
