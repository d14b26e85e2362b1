"""A store as a source: its samples, its parts, and what a copy may know of the files behind it."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..base.values import Array
from ..columns.assemble import Recipe
from ..columns.column import Column
from ..columns.field import Field, interleaved, places_of
from ..columns.rows import slab_of
from ..columns.slab import Slab, count_of, without_choices
from ..columns.unpack import Group, unpack, unpack_samples
from ..errors import ShardstoreError, SourceError
from ..files import Folder, Location, folder_at
from ..formats.index import SUFFIX
from ..sources.find.listing import key_of
from ..sources.find.search import Source
from ..sources.split import choose_fields
from ..store.manifest import Manifest, read_manifest
from ..store.records import Conversion, Span, digest, read_conversions
from ..store.store import Store, open, view_of
from ..store.stored import StoredCatalog
from ..store.view import View
from ..tree.fields import first_steps, lacking
from ..tree.flatten import Flat, flatten
from ..tree.leaves import LeafType
from ..tree.nodes import leaf_numbers, path_text
from ..tree.skeleton import has_loose_lists, packed_lists, skeleton

_PART_SHARDS = 2  # at least; the last of a part may be small
_MAX_PARTS = 256


def stored_view(source: Source) -> View:
    """Return the samples of a source that is a store."""
    if source.view is not None:
        return source.view
    folder = folder_at(source.location)
    return View.of(StoredCatalog([(folder, read_manifest(folder))]))


def is_whole(view: View) -> bool:
    """Whether a view is all of one store, as its path would give it."""
    is_all = view.is_whole and isinstance(view.catalog, StoredCatalog)
    return is_all and len(view.catalog.stores) == 1 and view.assembler.fields is None


def items_in(view: View, fields: list[str] | None = None) -> Iterator[Flat | Slab]:
    """Yield a view's samples as a writer takes them. Each must have all of `fields`, and keeps no others."""
    whole = (item for samples in view.scan() for item in unpack_samples(samples, view.catalog.name))
    for item in whole if fields is None and view.assembler.fields is None else _chosen_fields(view, fields):
        yield from map(packed_lists, _one_by_one(item)) if has_loose_lists(item.nodes) else [item]


def _chosen_fields(view: View, fields: list[str] | None) -> Iterator[Flat | Slab]:
    done = 0
    # What structures do not settle is left to whole samples, which also say best what is wrong.
    with contextlib.suppress(ValueError):
        narrow = view if fields is None else view_of(open(Store(view), fields=fields))
        for samples in narrow.scan() if fields is None or view.assembler.fields is None else ():
            groups = unpack(narrow.assembler, samples)
            if any(group.recipe.late or (fields and _lacks(group.recipe, fields)) for group in groups):
                break
            slabs, places = list(map(_slab, groups)), [group.samples for group in groups]
            is_in_turn = (order := places_of(places)) is None or (np.diff(order) == 1).all()
            if is_in_turn and not any(group.recipe.pooled for group in groups):
                yield from slabs
            else:
                yield from interleaved(places, list(map(_one_by_one, slabs)))
            done += samples.count
    for sample in Store(view)[done:]:
        yield flatten(choose_fields(sample, fields, None))


def _lacks(recipe: Recipe, fields: list[str]) -> bool:
    stored = {step for path in map(path_text, recipe.paths.values()) for step in (path, *first_steps(path))}
    return bool(unknown := set(fields) - stored) and bool(lacking(skeleton(recipe.nodes), list(unknown)))


def _slab(group: Group) -> Slab:
    def alternative(field: Field) -> tuple[Array, tuple[LeafType, Column] | None]:
        rows = np.empty(0) if field.samples is None else field.samples
        return rows if group.samples is None else group.samples.searchsorted(rows), (
            field.type and (field.type, field.compact())
        )

    nodes = group.recipe.nodes
    return slab_of(nodes, (list(map(alternative, group.fields(leaf))) for leaf in leaf_numbers(nodes)), group.count)


def _one_by_one(item: Flat | Slab) -> Iterator[Flat]:
    return (sample_of(run, row) for run in without_choices(item) for row in range(count_of(run)))


def sample_of(item: Flat | Slab, row: int) -> Flat:
    """Return one sample of an item without choices."""
    return item if isinstance(item, Flat) else item.sample(row)


def _taken(view: View) -> Iterator[Array]:
    """Yield, for each of a view's stores, which of its samples the view has as they are stored."""
    bounds = np.cumsum([manifest.samples for _, manifest in view.catalog.stores])
    taken = np.zeros(bounds[-1], bool)
    for numbers in view.selection.slices() if isinstance(view.catalog, StoredCatalog) else ():
        taken[numbers] = True
    yield from np.split(taken, bounds[:-1])


def stores_in(view: View) -> list[tuple[Folder, Manifest]]:
    """Return the stores of which a view may have a sample."""
    is_known = isinstance(view.catalog, StoredCatalog)
    return [store for store, taken in zip(view.catalog.stores, _taken(view)) if taken.any() or not is_known]


def spans_of(view: View, *, left_out: bool) -> Iterator[Span]:
    """Yield a span of each of a view's stores, and those behind them. That of one which is `left_out` is all of it."""
    is_known = isinstance(view.catalog, StoredCatalog)
    for (folder, manifest), taken in zip(view.catalog.stores, _taken(view)):
        if manifest.shards and (left_out or taken.any() or not is_known):
            first = manifest.shards[0]
            checksum = hashlib.sha256(folder.read(first.name + SUFFIX, 0, first.index[0])).hexdigest()[:32]
            yield Span(checksum, int(taken.argmax()), len(taken) - int(taken[::-1].argmax()))
            yield from (span for conversion in read_conversions(folder, manifest) for span in conversion.drawn_from)


def as_source(view: View) -> Source:
    """Return an open store as a source. Of several that were opened as one, it is named for the first with a sample."""
    keys = [key_of(folder.url) for folder, _ in view.catalog.stores]
    stamp = digest(view.identity, view.assembler.fields)
    part = "" if is_whole(view) else f" ({len(view):,} samples, {stamp[:8]})"
    root, _, name = next(
        (key for key, taken in zip(keys, _taken(view)) if taken.any()), keys[0] * bool(len(view))
    ).rpartition("/")
    size = sum(entry.stored for entry in view.catalog.entries) * len(view) // max(1, len(view.catalog))
    place = view.catalog.stores[0][0].url, Location(keys[0]), root, name + part, ""
    return Source(view.catalog.name + part, " + ".join(keys) + part, size, stamp, "store", *place, view=view)


class Part(NamedTuple):
    """Some consecutive samples of a store, which one task converts."""

    samples: range
    total: int
    identity: str  # of all the samples, when the tasks were planned

    def of(self, source: Source) -> Source:
        with contextlib.suppress(ShardstoreError):
            if (view := stored_view(source)).identity == self.identity:
                size = source.size * len(self.samples) // self.total
                return replace(source, view=view.subset(self.samples), size=size)
        raise SourceError("it changed while it was being read", place=source.name, advice="Convert it again.")


def parts_of(source: Source, fields: list[str] | None, shard_size: int) -> list[Part]:
    """Cut a store into parts that fill some shards each, so that workers can share it."""
    view = stored_view(source)
    if view.assembler.classes or not len(view):  # a worker may not find those
        return []
    size = sum(entry.bytes for entry in view.catalog.entries)
    if names := fields or view.assembler.fields:
        size = sum(field.nbytes for field in view.catalog.schema.fields(names).values())
    in_shard = max(1, shard_size * len(view.catalog) // max(1, size))
    step = in_shard * max(_PART_SHARDS, -(-len(view) // (in_shard * _MAX_PARTS)))
    every = range(len(view))
    return [Part(every[start : start + step], len(view), view.identity) for start in every[::step]]


def conversions_behind(view: View) -> Iterator[Conversion]:
    """Yield the conversions that made a view's stores. A source has its name only if the view has a sample of it."""
    for store, taken in zip(view.catalog.stores, _taken(view)):
        is_all = bool(taken.all())
        for conversion in (one for own in read_conversions(*store) for one in (own, *own.inherited)):
            sources = []
            for record, first in conversion.placed():
                # Long sides are named for their first files, and nothing says where those end.
                is_placed = first is not None and record.kind != "long sides"
                has_some = is_all or (is_placed and taken[first:][: record.samples].any())
                sources.append(record if record.samples and has_some else record._replace(name=""))
            yield replace(conversion, sources=sources)
