"""Samples to shards of a given size."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.sizes import parse_shape, parse_size
from ..columns.builder import TableBuilder
from ..columns.schema import Schema
from ..columns.slab import Slab
from ..errors import printable
from ..files import Folder, writing
from ..formats.base import Codec
from ..formats.entry import ShardEntry
from ..formats.index import check_name
from ..formats.registry import parse_codec
from ..formats.write import Chunks, Facts, write_shard
from ..tree.flatten import Flat
from .manifest import MAX_BYTES, SHARDS, Manifest
from .records import read_conversion


class _Default(str):
    """A default that can be told from the same text given on purpose."""


DEFAULT_FORMAT: str = _Default("zarr")
DEFAULT_SHARD_SIZE = "128MiB"


class ShardOptions(NamedTuple):
    """How shards are written."""

    format: str
    codec: Codec
    shard_size: int
    chunks: Chunks = ()

    @classmethod
    def of(
        cls,
        format: str,
        codec: str | None,
        shard_size: int | str,
        chunks: Mapping[str, Sequence[int]] | None = None,
        base: Manifest | None = None,
        kept: str | None = None,
    ) -> "ShardOptions":
        """Check the user's arguments. An append takes its store's format and tiles. `kept` is the default codec."""
        if base is not None and base.format != format:
            if not isinstance(format, _Default):
                raise ValueError(f"the store has the format {base.format!r}, so {format!r} cannot be appended to it")
            format = base.format
        parsed = parse_codec(codec, format)
        if codec is None:
            with contextlib.suppress(ValueError):  # it is one of the other format
                parsed = parse_codec(kept, format)
        tiles = base.chunks if chunks is None and base is not None else _parse_chunks(chunks or {})
        if tiles and format != "zarr":
            raise ValueError(f'chunks= stores tiles as Zarr arrays, so it does not go with format="{format}"')
        return cls(str(format), parsed, parse_size(shard_size, "shard_size"), tiles)

    def check_fields(self, schema: Schema) -> None:
        """Raise if `chunks` names a field that a whole store lacks."""
        known = schema.fields()
        if known and schema.complete and (unknown := [name for name, _ in self.chunks if name not in known]):
            raise ValueError(printable(f"chunks= names {unknown[0]!r}, but the fields are {list(known)[:50]}"))


def _parse_chunks(chunks: Mapping[str, Sequence[int]]) -> Chunks:
    if not isinstance(chunks, Mapping):
        raise TypeError(f'chunks must give each field its tile, as in {{"image": (32, 32, 32)}}, not {chunks!r}')
    return tuple(sorted((str(name), parse_shape(tile, f"chunks[{name!r}]")) for name, tile in chunks.items()))


def codec_of(folder: Folder, manifest: Manifest) -> str | None:
    """Return the codec that a store was last written with. The manifests of 0.1.0 and 0.2.0 do not name it."""
    if manifest.codec or not manifest.shards:
        return manifest.codec
    if manifest.records:
        return str(read_conversion(folder, manifest.records[-1]).options.get("codec"))
    if manifest.format == "zarr":  # a Writer made it
        with contextlib.suppress(OSError, ValueError, LookupError):
            group = f"{manifest.shards[-1].name}.zarr"
            array = json.loads(folder.read_latest(f"{group}/zarr.json", MAX_BYTES))["attributes"]["columns"][0]
            codecs = json.loads(folder.read_latest(f"{group}/{check_name(array)}/zarr.json", MAX_BYTES))["codecs"]
            blosc = codecs[0]["configuration"]["codecs"][1]["configuration"]
            return f"{blosc['cname']}:{blosc['clevel']}" if blosc["clevel"] else "none"
    return None


@dataclass
class Written:
    """Finished shards."""

    shards: list[ShardEntry]
    schema: Schema

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)


class ShardSink:
    """Collects samples, and writes a shard whenever there are enough. `on_shard` is called after each."""

    def __init__(
        self,
        folder: Folder,
        prefix: str,
        options: ShardOptions,
        appends: bool,
        written: Written | None = None,
        on_shard: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder, self.prefix, self.options, self.on_shard = folder, prefix, options, on_shard
        self.appends = appends
        self.block = 0  # samples in a block of the next shards; 0 leaves that to their size
        self.written = written or Written([], Schema())
        self._builder = TableBuilder()

    def add(self, item: Flat | Slab, start: int = 0) -> None:
        """Add a sample, or a slab's rows from `start` on."""
        if isinstance(item, Flat):
            alone = self._make_room(item.nbytes)
            self._builder.add(item, borrow=alone)
            if alone:
                self.flush()
            return
        row_bytes = max(1, item.nbytes // item.count)
        while start < item.count:
            alone = self._make_room(row_bytes)
            stop = min(item.count, start + max(1, (self.options.shard_size - self._builder.nbytes) // row_bytes))
            self._builder.add_rows(item, start, stop, borrow=alone)
            start = stop
            if alone:
                self.flush()

    def _make_room(self, size: int) -> bool:
        """Return whether a sample fills a shard on its own. It is then written at once, so it needs no copy."""
        alone = 2 * size > self.options.shard_size
        if alone or self._builder.nbytes + size > self.options.shard_size:
            self.flush()
        return alone

    def flush(self) -> None:
        """Write what has been collected."""
        if not self._builder.count:
            return
        table, schema, nodes = self._builder.finish(dict(self.options.chunks))
        facts = Facts(nodes, self._builder.leaf_types, self.appends, self.block)
        self._builder = TableBuilder()
        name = f"{SHARDS}/{self.prefix}-{len(self.written.shards):04d}"
        with writing(self.folder):
            self.written.shards.append(
                write_shard(self.folder, name, table, facts, *self.options[:2], self.options.chunks)
            )
            self.written.schema += schema
            self.on_shard()
