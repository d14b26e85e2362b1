"""Opening a store, and reading it sample by sample."""

import math
import operator
import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from ..base.permutations import derive_key, parts_of_permutation
from ..base.sizes import parse_shape, parse_size, whole_number
from ..base.values import Array
from ..columns.assemble import Assembler
from ..columns.schema import Field
from ..columns.unpack import build_samples, unpack
from ..errors import printable
from ..files import Location, PathLike, folder_at, not_a_path
from ..files.cache import Cache, with_cache
from ..read.buffers import Pooled
from ..tree.fields import first_steps, is_position, lacking, names_of
from ..tree.nodes import has_inner_fields, key_label
from ..tree.objects import Classes, lighten
from ..tree.skeleton import fields_are_in_values, skeleton
from .catalog import Catalog
from .cut.base import CutCatalog
from .cut.patches import Patches
from .cut.rows import Rows
from .cut.windows import Windows
from .field import owners_by, read_field
from .manifest import read_manifest
from .measure import measure, shapes
from .records import Skipped
from .stored import StoredCatalog, concatenated, damage_report
from .versions import BETWEEN_STORES, as_it_was, version_of
from .view import View, joined
from .with_fields import with_fields


class Store:
    """A snapshot of a store's samples, from `shardstore.open`. It is picklable, and a map-style torch dataset."""

    def __init__(self, view: View, within: Mapping[tuple[str, int], tuple[float, float]] | None = None) -> None:
        """`within` has, for each field and key of an earlier split, the range of hashes that this part has."""
        if not isinstance(view, View):
            raise TypeError("open a store with shardstore.open(url)")
        self._view, self._within = view, dict(within or {})

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        return printable(f"<Store {self._view.catalog.name}: {len(self):,} samples>")

    def __getitem__(self, index: int | slice) -> Any:
        """Return a sample as it went in. A slice gives a subset."""
        if isinstance(index, slice):
            return self.subset(index)
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(f"a store's index is an integer, not {index!r}. See subset() and open(fields=).") from None
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is out of range for {len(self):,} samples")
        position %= len(self)
        return next(build_samples(self._view.assembler, self._view.load_range(position, position + 1, Pooled())))

    def __iter__(self) -> Iterator[Any]:
        for samples in self._view.scan():
            yield from build_samples(self._view.assembler, samples, copy=samples.count > 1)

    @property
    def schema(self) -> dict[str, Field]:
        """Each field of the whole store by its dotted path, with its kind, dtype and shape."""
        return self._view.catalog.schema.fields(self._view.assembler.fields)

    @property
    def version(self) -> str:
        """Short text that names the store as it is now. `open(url, version=...)` gives that after any appends."""
        return version_of(self._view.catalog.stores)

    @property
    def skipped(self) -> list[Skipped]:
        """The files that conversion left out, as (source, reason). One that a later append took is not listed."""
        return StoredCatalog(self._view.catalog.stores).skipped()

    @property
    def indices(self) -> Array:
        """Each sample's position in the store that `open` returned. Of a cut sample, that of the one it starts in."""
        view = self._view
        return np.array(
            view.catalog.origins(view.selection.numbers()) if view.origin is None else view.origin.numbers()
        )

    def column(self, path: str | int) -> Array | list[Any]:
        """Return one field of every sample, by its dotted `path`: an array, or a list where shapes differ.

        Text, and a field that some samples lack, give an array of objects with None in the gaps.
        """
        return read_field(self._view, str(path))

    def sizes(self, name: str) -> Array:
        """Return each sample's size, for any `name` that `batch_limit` takes. No values are read."""
        return measure(self._view, [name], "sizes")[0]

    def shapes(self, path: str | int) -> Array:
        """Return a row for each sample, with the shape of the field at a dotted `path`. No values are read."""
        return shapes(self._view, str(path))

    def windows(self, length: int, *, stride: int = 1, by: str | int | None = None) -> "Store":
        """Return a store whose samples are `length` consecutive ones, stacked as a batch of them would be.

        A window never crosses a change in the field `by`, a gap in a subset, or the border between two stores. In each
        such run, windows start at 0, `stride`, and so on.
        """
        length, stride = whole_number(length, "length", 1), whole_number(stride, "stride", 1)
        return self._cut(Windows(self._view, length, stride, None if by is None else str(by)))

    def patches(
        self,
        size: int | Sequence[int],
        *,
        of: str | int | Iterable[str | int],
        stride: int | Sequence[int] | None = None,
        at: Any = None,
    ) -> "Store":
        """Return a store whose samples have the fields in `of` cut to `size` on their last axes, and the others whole.

        `stride`, by default `size`, gives a grid whose last patch on each axis ends at the border. In its place, `at`
        lists the patches as rows of (sample, corner...).
        """
        names = [str(name) for name in (of if isinstance(of, Iterable) and not isinstance(of, str) else [of])]
        return self._cut(Patches(self._view, parse_shape(size, "size"), names, stride, at))

    @property
    def corners(self) -> Array:
        """Of patches: a row for each, with its corner in the sample that `indices` names."""
        return self._view.catalog.corners(self._view.selection.numbers())

    def packed(
        self, length: int, *, of: str | int = "input_ids", cut: bool = False, labels: str | None = "labels"
    ) -> "Store":
        """Return a store whose samples are rows of `length` tokens from several documents, with their `position_ids`.

        Documents stay whole, unless `cut` joins them in order and cuts every `length` tokens. The field `labels` is
        -100 where a document starts and in the padding; if it is not stored, it is made from `of`.
        """
        if labels is not None and not isinstance(labels, str):
            raise TypeError(f"labels must be a field's name or None, not {labels!r}")
        return self._cut(Rows(self._view, whole_number(length, "length", 1), str(of), bool(cut), labels))

    def _cut(self, catalog: CutCatalog) -> "Store":
        return Store(View.of(catalog, catalog.fields, self._view.assembler.classes))

    def with_fields(self, fields: "Store | Mapping[str, Any]") -> "Store":
        """Return a store whose samples have these `fields` too, in place of any of the same name. Nothing is copied.

        They are the dicts of another store, such as `map` makes, or a mapping of names to arrays or lists with a value
        for each sample.
        """
        if not isinstance(fields, Store | Mapping):
            raise TypeError(f"fields must be a Store, or a dict of arrays or lists, not a {type(fields).__name__}")
        return Store(with_fields(self._view, fields._view if isinstance(fields, Store) else fields), self._within)

    def subset(self, indices: Iterable[int] | slice) -> "Store":
        """Return these samples, in this order. `indices` may also be a slice or a mask."""
        count = len(self)
        if isinstance(indices, slice):
            indices = range(count)[indices]
        if isinstance(indices, range) and indices.step == 1 and 0 <= indices.start <= indices.stop <= count:
            return Store(self._view.subset(indices), self._within)
        if isinstance(indices, range):
            indices = np.arange(indices.start, indices.stop, indices.step)
        lazy = isinstance(indices, Iterable) and not isinstance(indices, Sequence) and not hasattr(indices, "shape")
        positions = np.asarray(list(indices) if lazy else indices)
        if positions.dtype == bool and positions.shape == (count,):
            positions = np.flatnonzero(positions)
        if positions.ndim != 1 or (len(positions) and positions.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, or a mask of length {count}")
        if len(positions) and not -count <= positions.min() <= positions.max() < count:
            wrong = positions[(positions < -count) | (positions >= count)][0]
            raise IndexError(f"index {wrong} is out of range for {count:,} samples")
        return Store(self._view.subset(positions.astype(np.int64) % max(1, count)), self._within)

    def random_split(self, lengths: Sequence[float], seed: int = 0, *, by: str | int | None = None) -> list["Store"]:
        """Split at random, as `seed` decides. Each part keeps the store's order.

        `lengths` are fractions that sum to 1, or counts. With `by`, a field's path, they are fractions, and samples
        with one value of that field land in one part, which depends only on the value, `seed` and the fractions.
        """
        if self._view.catalog.is_cut:
            raise ValueError(
                "windows, patches and packed rows share data, so the parts of a random split would too. Split "
                "first, and then cut each part."
            )
        if not isinstance(lengths, Iterable):
            raise TypeError(f"lengths must give every part, as in [0.9, 0.1], not {lengths!r}")
        count, sizes = len(self), list(lengths)
        exact = by is None and all(hasattr(size, "__index__") for size in sizes) and sum(sizes) == count
        if not sizes or min(sizes) < 0 or not (exact or math.isclose(sum(sizes), 1)):
            counts = f" or counts that sum to {count}" if by is None else " when by= is given"
            raise ValueError(f"lengths must be fractions that sum to 1{counts}, not {sizes}")
        if by is not None:
            return self._split_by(str(by), sizes, derive_key("split by", whole_number(seed, "seed")))
        bounds = np.cumsum(sizes)[:-1] * (1 if exact else count)
        key, cuts = derive_key("split", whole_number(seed, "seed")), np.rint(bounds).astype(np.int64)
        return [
            Store(part, self._within) for part in self._view.divided(parts_of_permutation(count, key, cuts), len(sizes))
        ]

    def _split_by(self, path: str, fractions: list[float], key: int) -> list["Store"]:
        low, high = self._within.get((path, key), (0.0, 1.0))
        cuts = low + (high - low) * np.cumsum(fractions)[:-1]
        parts = self._view.divided(owners_by(self._view, path, cuts, key), len(fractions))
        if not all(map(len, parts)):
            raise ValueError(
                f"splitting by {path!r} gives parts of {list(map(len, parts))} samples: the field has too few values "
                f"for the fractions {fractions}. Try another seed, or choose the samples with subset() and column()."
            )
        bounds = pairwise([low, *cuts.tolist(), high])
        return [Store(part, {**self._within, (path, key): own}) for part, own in zip(parts, bounds)]

    def verify(self) -> None:
        """Check every byte of every file. One CorruptStoreError names all the bad ones."""
        if problems := list(StoredCatalog(self._view.catalog.stores).problems()):
            raise damage_report(problems)


def view_of(store: Store) -> View:
    """Return what streaming reads a store through."""
    return store._view


def field_names(fields: Iterable[Any] | str | None) -> list[str] | None:
    """Check a `fields=` argument, and return the labels that it means."""
    if fields is None:
        return None
    if not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list, such as [{fields!r}]")
    names = [key_label(fields)] if isinstance(fields, str | bytes) else [key_label(name) for name in fields]
    if isinstance(fields, set | frozenset):  # it has no order of its own, and ranks must agree on one
        names.sort(key=lambda name: (int(name) if is_position(name) else 0, name))
    if not names:
        raise ValueError("fields must name at least one field, or be None for all of them")
    if repeated := [name for name, count in Counter(names).items() if count > 1 and is_position(name)]:
        raise ValueError(f"fields names the position {repeated[0]} twice. Name it once, and copy it in a transform.")
    return list(dict.fromkeys(names))


def _check_fields(catalog: Catalog, names: list[str]) -> None:
    if catalog.schema.keys is None or not len(catalog):
        return
    keys = [
        key for key in catalog.schema.keys if not re.fullmatch(r"#\d+", key)
    ]  # those stand for keys without a label
    paths = {step for path in catalog.schema.fields() for step in (path, *first_steps(path)) if "." in step}
    if not (unknown := [name for name in names if name not in keys and name not in paths]):
        return
    # The manifest lists keys and paths. A sample shows the rest: the attributes of a graph's types, say.
    whole = View.of(catalog)
    samples = whole.load_range(0, 1)
    nodes = unpack(whole.assembler, samples)[0].recipe.nodes
    first = lighten(next(build_samples(whole.assembler, samples))) if fields_are_in_values(nodes) else skeleton(nodes)
    inner = {name for tally in catalog.schema.tallies for name in tally.path[1:3]} if has_inner_fields(nodes[0]) else ()
    if unknown := [name for name in lacking(first, unknown) if name not in inner]:
        known = list(dict.fromkeys([*keys, *names_of(first)]))[:50]
        near = [path for path in catalog.schema.fields() if first_steps(path)[:1] == [unknown[0].partition(".")[0]]]
        listed = f"Its top-level fields are {known}" + f", and it has {near[:50]}" * bool(near)
        raise ValueError(printable(f"{catalog.name} has no field {unknown[0]!r}. {listed}."))


def _listed(url: Any) -> Sequence[PathLike | Store]:
    urls = url if isinstance(url, list | tuple) else [url]
    if not urls:
        raise ValueError("the list of stores is empty")
    for one in urls:
        if isinstance(getattr(one, "dataset", None), Store):
            raise TypeError(
                f"pass the Store itself, not torch's {type(one).__name__} of it. "
                "For a part of one, use store.subset() or store.random_split()."
            )
        if not isinstance(one, str | os.PathLike | Store):
            raise not_a_path("a store is given by its path or URL, or several by a list of them", one)
    return urls


def open(
    url: PathLike | Store | Sequence[PathLike | Store],
    *,
    fields: Iterable[Any] | None = None,
    classes: Iterable[type] | Mapping[str, type] = (),
    cache_dir: PathLike | None = None,
    cache_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    version: str | None = None,
) -> Store:
    """Open a store, or a list of stores as one.

    Args:
        url: A store's folder or URL, or a list of them. The list may also hold open stores and subsets.
        fields: The fields to keep, in this order: keys, or dotted paths as in `schema`. No others are read.
        classes: Restored as pickle would, without `__init__`: a list, or a mapping from stored name to class.
            Objects of any other class come back as a `Record`.
        cache_dir: Keep what is read of the shards in this folder, compressed, for every process of this node.
        cache_size: The most that the cache may hold. By default, what its disk has room for.
        storage_options: For fsspec.
        version: A `Store.version`: the store is opened as it was then. That of a list names each of its stores.
    """
    urls, names = _listed(url), field_names(fields)
    if cache_size is not None and cache_dir is None:
        raise ValueError("cache_size needs a cache_dir")
    limit = None if cache_size is None else parse_size(cache_size, "cache_size")
    parts = [
        one._view if isinstance(one, Store) else _whole(Location(one, storage_options), own)
        for one, own in zip(urls, _versions(urls, version))
    ]
    catalog = concatenated([part.catalog for part in parts])
    if cache_dir is not None:
        cache = Cache(cache_dir, limit)
        catalog = catalog.rerouted(lambda folder: with_cache(folder.uncached(), cache))
    if names:
        _check_fields(catalog, names)
    elif others := [part for part in parts if part.assembler.fields != parts[0].assembler.fields]:
        sides = (f"{one.catalog.name} with {reprlib.repr(one.assembler.fields)}" for one in (parts[0], others[0]))
        raise ValueError(
            printable(f"the stores were opened with different fields: {', '.join(sides)}. Pass fields= for all.")
        )
    known = Classes(classes, catalog.schema.classes) or reduce(operator.or_, (p.assembler.classes for p in parts))
    view = joined(catalog, parts, Assembler(names or parts[0].assembler.fields, known, catalog.name))
    earlier = [one._within if isinstance(one, Store) else {} for one in urls]
    within = {key: own for key, own in earlier[0].items() if all(other.get(key) == own for other in earlier)}
    return Store(view if urls is url else replace(view, parts=()), within)


def _versions(urls: Sequence[PathLike | Store], version: str | None) -> Sequence[str | None]:
    if version is None:
        return [None] * len(urls)
    if not isinstance(version, str):
        raise TypeError(
            f"version must be the text that store.version gave, not {version!r}. `shardstore info` lists them."
        )
    if any(isinstance(one, Store) for one in urls):
        raise ValueError("version= needs paths or URLs, since a Store that is open has its version already")
    if len(names := version.split(BETWEEN_STORES)) != len(urls):
        raise ValueError(f"the version {version!r} is of {len(names)} store(s), and {len(urls)} were given")
    return names


def _whole(location: Location, version: str | None) -> View:
    manifest = read_manifest(folder := folder_at(location))
    return View.of(StoredCatalog([(folder, manifest if version is None else as_it_was(folder, manifest, version))]))
