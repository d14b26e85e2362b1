"""A store as it was. An append only adds shards, so each earlier version is a start of the manifest's list."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..base.sizes import MIB
from ..base.workspace import PLAIN
from ..columns.assemble import Assembler
from ..columns.field import Field
from ..columns.layout import Layout
from ..columns.schema import Schema, Tally
from ..columns.unpack import unpack
from ..errors import printable
from ..files import Folder
from ..formats.entry import ShardEntry
from ..tree.leaves import MIXED, widest_by_place
from ..tree.nodes import class_names, top_level_fields
from ..tree.objects import Classes
from .catalog import Catalog, Stores
from .manifest import Manifest
from .ownership import generation_of
from .stored import StoredCatalog

BETWEEN_STORES = "+"

_STEP_BYTES = 16 * MIB
_LISTED = 10
_MOST_TRIED = 100_000  # combinations of the versions of several stores


class Version(NamedTuple):
    """A store after one commit. Its `name` is the identity of its samples, by which states know it too."""

    name: str
    samples: int
    shards: int


def _digests(manifest: Manifest, before: Any = None) -> Iterator[tuple[Any, int, int]]:
    """Yield after each commit the digest of all shards so far, with the samples and shards of this store."""
    digest, samples, count = before.copy() if before else None, 0, 0
    for _, shards in groupby(manifest.shards, lambda shard: generation_of(shard.name)):
        for shard in shards:
            text = repr((shard.samples, shard.index.header_crc)).encode()
            digest = digest or hashlib.sha256()
            digest.update((b", " if before or count else b"[") + text)
            samples, count = samples + shard.samples, count + 1
        yield digest and digest.copy(), samples, count
    if not count:
        yield before, 0, 0


def _name(digest: Any) -> str:
    closed = digest.copy() if digest else hashlib.sha256(b"[")
    closed.update(b"]")
    return closed.hexdigest()[:16]


def versions_of(manifest: Manifest) -> list[Version]:
    """Return a store's versions, the oldest first."""
    return [Version(_name(digest), samples, shards) for digest, samples, shards in _digests(manifest)]


def version_of(stores: Stores) -> str:
    """Return the text that names some stores as they are."""
    return BETWEEN_STORES.join(versions_of(manifest)[-1].name for _, manifest in stores)


def earlier_version(stores: Stores, identity: str) -> str | None:
    """Return the version in which the first of these stores had the samples that an identity starts with.

    That is None if they still have them. Any later stores hold added fields.
    """
    tried, queue = 0, list[tuple[tuple[int, ...], Any]]([((), None)])
    while queue and (tried := tried + 1) < _MOST_TRIED:
        counts, digest = queue.pop()
        if counts and identity.startswith(_name(digest)):
            cut = [(folder, replace(one, shards=one.shards[:count])) for (folder, one), count in zip(stores, counts)]
            return version_of(cut) if version_of(cut) != version_of(stores[: len(cut)]) else None
        if len(counts) < len(stores):
            queue += [((*counts, shards), own) for own, _, shards in _digests(stores[len(counts)][1], digest)]
    return None


def as_it_was(folder: Folder, manifest: Manifest, name: str) -> Manifest:
    """Return the manifest that a store had in a version."""
    versions = versions_of(manifest)
    counts = {version.name: version.shards for version in versions}
    if manifest.shards and generation_of(manifest.shards[0].name) > 1:  # it may have begun without samples
        counts[_name(None)] = 0
    if name not in counts:
        listed = ", ".join(f"{version.name} ({version.samples:,} samples)" for version in versions[-_LISTED:])
        raise ValueError(
            printable(
                f"{folder.url} has no version {name[:60]!r}: that is of another store, or this one was overwritten. "
                f"Its {'latest ' * (len(versions) > _LISTED)}versions are {listed}. `shardstore info` lists them all."
            )
        )
    shards, later = manifest.shards[: counts[name]], manifest.shards[counts[name] :]
    if not later:
        return manifest
    last = generation_of(later[0].name) - 1
    records = tuple(record for record in manifest.records if generation_of(record.name) <= last)
    cut = replace(manifest, generation=last, shards=shards, records=records)
    return replace(cut, schema=_recounted(StoredCatalog([(folder, cut)])))


def _recounted(catalog: Catalog) -> Schema:
    """Return the schema of a catalog's own shards. Later ones must have no say in the types and shapes of a batch."""
    whole, schema = catalog.schema, Schema()
    is_fixed = whole.complete and not any(None in tally.shape for tally in whole.tallies)
    rows: dict[str, Schema] = {}  # of one sample of each layout, where that stands for all
    for entry, start in zip(catalog.entries, catalog.bounds.tolist()):
        if is_fixed and entry.layout and not entry.requires:
            row = rows[entry.layout] = rows.get(entry.layout) or _counted(catalog, start, start + 1)
            count = entry.samples
            tallies = (replace(one, samples=one.samples * count, nbytes=one.nbytes * count) for one in row.tallies)
            schema += replace(row, tallies=tuple(tallies))
        else:
            for first in range(start, start + entry.samples, step := _step(entry)):
                schema += _counted(catalog, first, min(first + step, start + entry.samples))
    places = {(tally.path, tally.type): place for place, tally in enumerate(whole.tallies)}
    ordered = sorted(schema.tallies, key=lambda tally: places.get((tally.path, tally.type), len(places)))
    keys = schema.keys and tuple(filter(set(schema.keys).__contains__, whole.keys or schema.keys))
    return replace(schema, tallies=tuple(ordered), keys=keys, common_bytes=whole.common_bytes)


def _step(entry: ShardEntry) -> int:
    is_plain = entry.layout and "lists" not in entry.requires
    return entry.block * max(
        1, _STEP_BYTES // max(1, 16 * entry.nodes * entry.block if is_plain else entry.block_bytes)
    )


def _counted(catalog: Catalog, start: int, stop: int) -> Schema:
    def choose(layout: Layout) -> tuple[list[int], list[int]]:
        shapes = [n for n, spec in enumerate(layout.columns) if spec.role == "field" and spec.type != MIXED]
        return sorted(set(range(len(layout.columns))).difference(shapes)), shapes

    samples = catalog.load(np.array([start]), np.array([stop]), choose, PLAIN)
    groups = unpack(Assembler(None, Classes(), catalog.name), samples)
    return Schema.of(
        (
            _tally(group.recipe.paths.get(leaf, ()), field)
            for group in groups
            for leaf in group.recipe.builder.inputs
            for field in group.fields(leaf)
            if field.type
        ),
        (key for group in groups for key in top_level_fields(group.recipe.nodes)),
        (name for group in groups for name in class_names(group.recipe.nodes)),
        0,
    )


def _tally(path: tuple[str, ...], field: Field) -> Tally:
    assert field.type is not None
    shapes = field.shapes()
    sizes = shapes.prod(axis=1) * field.column.itemsize
    shape = tuple(low if low == high else None for low, high in zip(shapes.min(0).tolist(), shapes.max(0).tolist()))
    places = widest_by_place(field.items(), shapes[:, 0]) if field.type == MIXED else ""
    return Tally(path, field.type, shape, field.length, int(sizes.sum()), int(sizes.max()), places)
