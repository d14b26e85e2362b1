"""What a sample is made of. Views, orders, the budget and the cut know samples only through a `Catalog`."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from ..base.sizes import MIB
from ..base.values import Array
from ..base.workspace import PLAIN, Workspace
from ..columns.boxes import Boxes
from ..columns.gather import expand_runs, running_total
from ..columns.layout import Layout
from ..columns.schema import Schema
from ..columns.table import Samples, Table, interleave_samples, join_samples
from ..files import Folder
from ..formats.entry import ShardEntry
from ..read.load import Choice
from .manifest import Manifest

GROUP_BYTES = 4 * MIB  # scattered samples are picked from about this much at a time

Stores = Sequence[tuple[Folder, Manifest]]
Reroute = Callable[[Folder], Folder]


def identity_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class Catalog(ABC):
    """Numbered samples, and how to load them. It is picklable, and never changes but in what it has `borrowed`."""

    is_cut = False  # its samples are pieces of stored ones, and may share data

    def __init__(self, stores: Stores, entries: Sequence[ShardEntry], schema: Schema) -> None:
        """`stores` are all that it reads. Each entry describes the next samples: their blocks, and their sizes."""
        self.stores, self.entries, self.schema = list(stores), list(entries), schema
        self.bounds = running_total(np.array([entry.samples for entry in self.entries], np.int64))
        self.block = np.array([entry.block for entry in self.entries], np.int64)

    @property
    @abstractmethod
    def identity(self) -> str:
        """Equal for catalogs of the same samples in the same blocks, wherever they are. Saved states hold it."""

    @abstractmethod
    def load(self, starts: Array, stops: Array, choose: Choice, space: Workspace) -> Samples:
        """Return the samples of these runs, in order, in memory that nothing else refers to."""

    @abstractmethod
    def crop(self, starts: Array, stops: Array, boxes: Boxes, choose: Choice, space: Workspace) -> Samples:
        """Like `load`, but with some fields cut to a box for each sample. It reads little more than that."""

    @abstractmethod
    def rerouted(self, reroute: Reroute) -> "Catalog":
        """Return the same samples, read through other folders."""

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def name(self) -> str:
        named = len(self.stores) if len(self.stores) <= 4 else 3
        rest = f" + {len(self.stores) - named:,} more stores" if named < len(self.stores) else ""
        return " + ".join(folder.url for folder, _ in self.stores[:named]) + rest

    @property
    def concurrency(self) -> int:
        return max(folder.concurrency for folder, _ in self.stores)

    @property
    def seams(self) -> Array:
        """The samples at which another store of a list begins."""
        return np.empty(0, np.int64)

    def origins(self, samples: Array) -> Array:
        """Return what `Store.indices` says of these samples."""
        return samples

    def corners(self, samples: Array) -> Array:
        """Return what `Store.corners` says of these samples."""
        raise AttributeError("only what Store.patches() returned has corners")

    def borrowed(self) -> list[Array]:
        """Return the bytes of the fields in memory that it draws on. They are the user's, and so may change."""
        return []

    def layout_at(self, sample: int) -> Layout:
        table = self.load(np.array([sample]), np.array([sample + 1]), lambda _: ((), ()), PLAIN)
        return table.layout if isinstance(table, Table) else table.tables[table.which[0]].layout

    def block_around(self, samples: Array) -> tuple[Array, Array]:
        """Return where the block of each of these samples starts and stops."""
        shards = self.bounds.searchsorted(samples, "right") - 1
        starts = samples - (samples - self.bounds[shards]) % self.block[shards]
        return starts, np.minimum(starts + self.block[shards], self.bounds[shards + 1])

    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples:
        """Load any samples, in any order. Each block is read once, and only what is wanted of it is kept."""
        order = None if (samples[1:] >= samples[:-1]).all() else np.argsort(samples, kind="stable")
        wanted = samples if order is None else samples[order]
        firsts, parts = self._block_starts(wanted), []
        blocks = 1 + GROUP_BYTES // max(1, *(entry.block_bytes for entry in self.entries))
        is_final = len(firsts) <= blocks + 1 and order is None
        for bounds in (firsts[first : first + blocks + 1] for first in range(0, len(firsts) - 1, blocks)):
            starts, stops = wanted[bounds[:-1]], wanted[bounds[1:] - 1] + 1
            rows = wanted[bounds[0] : bounds[-1]] + ((stops - starts).cumsum() - stops).repeat(np.diff(bounds))
            is_whole = rows[-1] + 1 == len(rows) and bool((np.diff(rows) == 1).all())
            loaded = self.load(starts, stops, choose, space if is_final and is_whole else space.scratch)
            parts.append(loaded if is_whole else loaded.take(rows, space if is_final else space.scratch))
        joined = join_samples(parts, space if order is None else space.scratch)
        if order is None:
            return joined
        parts.clear()
        places = np.empty(len(order), np.int64)
        places[order] = np.arange(len(order))
        return joined.take(places, space)

    def _block_starts(self, samples: Array) -> Array:
        """Return where each block begins among sorted samples, and where the last ends. Few samples are looked at."""
        is_first = np.zeros(len(samples) + 1, bool)
        is_first[[0, -1]], probes = True, np.arange(0, len(samples), 32)
        while len(probes):
            found = samples.searchsorted(self.block_around(samples[probes])[1])
            probes = np.unique(found[~is_first[found]])
            is_first[probes] = True
        return is_first.nonzero()[0]


class Concatenation(Catalog):
    """Catalogs of any kinds, end to end."""

    def __init__(self, parts: Sequence[Catalog]) -> None:
        # Each part loads a table of its own, so their layouts count as different.
        entries = [
            replace(entry, layout=entry.layout and f"{number}:{entry.layout}")
            for number, part in enumerate(parts)
            for entry in part.entries
        ]
        stores = [store for part in parts for store in part.stores]
        super().__init__(stores, entries, reduce(add, (part.schema for part in parts)))
        self._parts, self._firsts = list(parts), np.cumsum([0, *map(len, parts)])
        self.is_cut = any(part.is_cut for part in parts)

    @property
    def identity(self) -> str:
        return identity_of(*(part.identity for part in self._parts))

    @property
    def seams(self) -> Array:
        return np.concatenate([np.append(0, part.seams) + first for part, first in zip(self._parts, self._firsts)])

    def corners(self, samples: Array) -> Array:
        owners = self._firsts.searchsorted(samples, "right") - 1
        parts = [part.corners(samples[owners == n] - self._firsts[n]) for n, part in enumerate(self._parts)]
        return np.concatenate(parts)[owners.argsort(kind="stable").argsort()]

    def borrowed(self) -> list[Array]:
        return [array for part in self._parts for array in part.borrowed()]

    def rerouted(self, reroute: Reroute) -> Catalog:
        return Concatenation([part.rerouted(reroute) for part in self._parts])

    def load(self, starts: Array, stops: Array, choose: Choice, space: Workspace) -> Samples:
        return self._by_part(starts, stops, lambda part, lows, highs, _: part.load(lows, highs, choose, space))

    def crop(self, starts: Array, stops: Array, boxes: Boxes, choose: Choice, space: Workspace) -> Samples:
        return self._by_part(starts, stops, lambda part, a, b, own: part.crop(a, b, boxes.at(own), choose, space))

    def _by_part(self, starts: Array, stops: Array, load: Callable[[Catalog, Array, Array, Array], Samples]) -> Samples:
        """`load` gets a part, its runs, and which of all the samples those are."""
        first, last = self._firsts.searchsorted([starts, stops - 1], "right") - 1
        owners = expand_runs(first, counts := (last - first + 1) * (stops > starts))
        lows = np.maximum(starts.repeat(counts) - self._firsts[owners], 0)
        highs = np.minimum(stops.repeat(counts), self._firsts[owners + 1]) - self._firsts[owners]
        owners, lows, highs = (one[highs > lows] for one in (owners, lows, highs))  # a part may be empty
        used, which = np.unique(owners, return_inverse=True)
        each = which.repeat(highs - lows)
        parts = [load(self._parts[n], lows[which == k], highs[which == k], each == k) for k, n in enumerate(used)]
        return interleave_samples(parts, each)

    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples:
        owners = self._firsts.searchsorted(samples, "right") - 1
        used, which = np.unique(owners, return_inverse=True)
        parts = [self._parts[n].pick(samples[owners == n] - self._firsts[n], choose, space) for n in used.tolist()]
        return interleave_samples(parts, which)
