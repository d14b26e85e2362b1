"""One source to its samples: each object goes through `transform`, then `fields`, then `split`."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from ..base.library import as_dataset
from ..base.limits import check_disk, check_memory, disk_room
from ..columns.rows import split_rows
from ..columns.slab import Slab, count_of
from ..errors import CorruptStoreError, NoStoreError, SourceError, amended
from ..sources.failures import located, raised_by
from ..sources.find.search import Source
from ..sources.job import Job, Skipped
from ..sources.read import read_objects
from ..sources.row_check import ROWS_SEEN, Outline, glance, outline_of
from ..sources.split import choose_fields, fitting_splits, items
from ..sources.zipping import zipped
from ..store.records import SPLITS
from ..store.store import Store
from ..tree.flatten import Flat, flatten
from ..tree.objects import MAPPINGS
from .store_source import items_in, stored_view

_STORE_ROWS = 64  # of a store that is one side of a mapping, at a time
_MAX_FIELDS = 32  # a dict or tuple with more entries is taken for a collection


class TransformError(SourceError):
    """A transform raised, or made what cannot be stored."""


@dataclass
class Notes:
    """What reading found besides samples."""

    skipped: list[Skipped] = field(default_factory=list)
    # The split to suggest, if any, and the samples that it makes of the first object. None until that is seen.
    fits: dict[str, int] | None = None
    outlines: dict[Outline, str] = field(default_factory=dict)  # under split="rows": with the first member of each
    member: str = ""  # of an archive, that is being read
    on_read: Callable[[int, bytes], None] | None = None
    rows: Counter[str] = field(default_factory=Counter)  # by member

    nbytes: int = 0

    def count(self, room: int | None, item: Flat | Slab) -> Flat | Slab:
        self.nbytes += (size := item.nbytes)
        check_memory(size)
        check_disk(self.nbytes, room)
        self.rows[self.member] += count_of(item)
        return item


@dataclass(frozen=True)
class Extraction:
    """The options that decide what the samples are."""

    split: str | None
    fields: list[str] | None
    transform: Callable[[Any], Any] | None
    trust: bool
    reader: Callable[[str], Any] | None = None
    free: int | None = None  # on the destination's disk

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise ValueError(f"split must be one of {list(SPLITS)}, not {self.split!r}")
        for name, function in self.functions.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")

    @property
    def functions(self) -> dict[str, Callable[[Any], Any]]:
        """The user's functions that make the samples. They may be random, or have been edited since an earlier run."""
        return {role: one for role, one in (("reader", self.reader), ("transform", self.transform)) if one is not None}

    @property
    def code(self) -> list[Callable[[Any], Any]]:
        return list(self.functions.values())

    def samples(self, source: Source, notes: Notes) -> Iterator[Flat | Slab]:
        """Yield a source's samples. Any failure is a SourceError that names the source."""
        for samples in self.by_object(source, notes):
            yield from samples

    def by_object(self, source: Source, notes: Notes) -> Generator[Iterator[Flat | Slab], None, None]:
        """Yield the samples of one object after another. An object is transformed when they are asked for."""
        if source.is_store and self.split is None and self.transform is None:
            yield self._copied(source)
            return
        with _as_source():
            for held in map(_boxed, self._objects(source, notes)):
                yield self._samples_of(held, source, notes)

    def _copied(self, source: Source) -> Iterator[Flat | Slab]:
        with _as_source():
            try:
                yield from items_in(stored_view(source), self.fields)
            except SourceError as error:
                raise amended(error, place=() if error.place else source.name) from error.__cause__

    def _samples_of(self, held: list[Any], source: Source, notes: Notes) -> Iterator[Flat | Slab]:
        room = self._room(source)
        try:
            samples, glances = map(functools.partial(notes.count, room), self._split(held, notes, room)), []
            for item in islice(samples, ROWS_SEEN if self.split == "rows" else 0):
                glances.append(glance(item))
                yield item
                del item
            yield from samples
            if glances and (outline := outline_of(glances, notes.member or source.relative)):
                notes.outlines.setdefault(outline, notes.member)
        except SourceError as error:
            kind = SourceError if self.transform is None else TransformError
            raise amended(error, place=source.name, kind=kind) from error.__cause__
        except (RecursionError, MemoryError):
            with located(source.name):
                raise

    def _objects(self, source: Source, notes: Notes) -> Iterator[Any]:
        if source.sides:
            return self._side_by_side(source, notes)
        if source.is_store:
            return iter(Store(stored_view(source)))
        job = Job(
            room=self._room(source),
            reader=self.reader,
            fields=self.fields or () if self.transform is None and self.split != "items" else (),
            trust=self.trust,
            real=self.transform is not None,
            piecewise=self.split == "rows" and self.transform is None,
            on_skip=notes.skipped.append,
            on_read=notes.on_read,
            on_member=functools.partial(setattr, notes, "member"),
        )
        return read_objects(source, job)

    def _side_by_side(self, source: Source, notes: Notes) -> Iterator[Any]:
        def objects(side: tuple[Source, ...]) -> Iterator[Any]:
            for one in side:
                found = replace(self, fields=None)._objects(one, Notes(notes.skipped))
                as_rows = one.is_store and self.split == "rows"
                yield from iter(lambda: list(islice(found, _STORE_ROWS)), []) if as_rows else found  # noqa: B023

        if self.split == "items" and self.transform is None:
            raise ValueError(
                'split="items" would part a mapping\'s sides again. split="rows" pairs the items of lists.'
            )

        try:
            sides = {key: objects(side) for key, side in source.sides}
            yield from zipped(sides, self.split == "rows", self.transform is not None)
        except SourceError as error:
            raise amended(error, place=() if error.place else source.name) from error.__cause__

    def _room(self, source: Source) -> int | None:
        return None if self.free is None else disk_room(self.free, source.size)

    def _split(self, held: list[Any], notes: Notes, room: int | None) -> Iterator[Flat | Slab]:
        """The object comes in a list, so that it is gone as soon as the next form of it exists."""
        if self.transform is not None:
            try:
                held.append(self.transform(held.pop()))
            except Exception as error:
                raise raised_by("the transform", error) from error
            if held[0] is None:
                raise SourceError("the transform returned None", advice="It must return the object to store.")
        if self.split and (dataset := as_dataset(held[0])):  # fields= is about its samples, whichever the split
            check_disk(0 if self.fields or dataset.computed else int(dataset.size * dataset.sample_bytes), room)
            for piece in dataset.pieces():
                if type(piece) is list:
                    yield from (flatten(choose_fields(sample, self.fields, None)) for sample in items(piece))
                else:
                    yield from split_rows(choose_fields(piece, self.fields, "rows"))
            return
        value = choose_fields(held.pop(), self.fields, self.split)
        if self.split == "rows":
            yield from split_rows(value, room)
        elif self.split == "items":
            yield from map(flatten, items(value, room))
        else:
            if notes.fits is None:
                notes.fits = _suggestion(value)
            yield flatten(value)


@contextlib.contextmanager
def _as_source() -> Iterator[None]:
    """A damaged store is a bad source like any other."""
    try:
        yield
    except (CorruptStoreError, NoStoreError) as error:
        raise amended(error, kind=SourceError) from None


def _suggestion(value: Any) -> dict[str, int]:
    """Return the one split that the user most likely forgot, if any."""
    fits = fitting_splits(value)
    if type(value) in (tuple, *MAPPINGS) and fits.get("items") == len(value) <= _MAX_FIELDS:
        del fits["items"]  # its entries are a sample's fields
    return next(({split: fits[split]} for split in ("items", "rows") if fits.get(split, 0) > 1), {})


def _boxed(value: Any) -> list[Any]:
    return [value]
