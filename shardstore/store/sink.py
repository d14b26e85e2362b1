"""Samples to shards of a given size."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..base.sizes import parse_size
from ..columns.builder import TableBuilder
from ..columns.schema import Schema
from ..columns.slab import Slab
from ..files import Folder, writing
from ..formats.base import Codec
from ..formats.entry import ShardEntry
from ..formats.registry import parse_codec
from ..formats.write import Facts, write_shard
from ..tree.flatten import Flat
from .manifest import SHARDS, Manifest


class _Default(str):
    """A default that can be told from the same text given on purpose."""


DEFAULT_FORMAT: str = _Default("zarr")
DEFAULT_SHARD_SIZE = "128MiB"


class ShardOptions(NamedTuple):
    """How shards are written."""

    format: str
    codec: Codec
    shard_size: int

    @classmethod
    def of(cls, format: str, codec: str | None, shard_size: int | str, base: Manifest | None = None) -> "ShardOptions":
        """Check the user's arguments. An append takes the format of its store."""
        if base is not None and base.format != format:
            if not isinstance(format, _Default):
                raise ValueError(f"the store has the format {base.format!r}, so {format!r} cannot be appended to it")
            format = base.format
        return cls(str(format), parse_codec(codec, format), parse_size(shard_size, "shard_size"))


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
        table, schema, nodes = self._builder.finish()
        facts = Facts(nodes, self._builder.leaf_types, self.appends)
        self._builder = TableBuilder()
        name = f"{SHARDS}/{self.prefix}-{len(self.written.shards):04d}"
        with writing(self.folder):
            self.written.shards.append(write_shard(self.folder, name, table, facts, *self.options[:2]))
            self.written.schema += schema
            self.on_shard()
