"""Samples that are rows of tokens from several documents. docs/order.md specifies which documents share a row."""

import warnings
from typing import NamedTuple

import numpy as np

from ...base.values import Array, Path
from ...base.workspace import Workspace
from ...columns.boxes import Boxes
from ...columns.column import UNREAD, Column
from ...columns.dtypes import common_dtype, dtype_name, unified
from ...columns.field import Field
from ...columns.gather import expand_runs, running_total
from ...columns.pieces import Pieces
from ...columns.table import Samples, Table
from ...errors import printable
from ...read.load import Choice
from ...tree.leaves import LeafType, carrier, is_numeric
from ...tree.nodes import Node, path_text
from ..measure import first_structure, shapes
from ..view import View
from .base import CutCatalog, entry_of, form_of, nbytes

MASK, POSITIONS = "attention_mask", "position_ids"
IGNORED = np.int64(-100)
_FAULTS = {  # of stored fields that a row does not keep
    MASK: f"has zeros in its {MASK!r}, so its padding would become tokens. Store the documents without padding.",
    POSITIONS: f"has {POSITIONS!r} that restart, so it is packed already, and its documents would attend to one "
    "another. Pack the documents themselves, or leave the field out with open(fields=).",
}

# The rows and the shuffle's windows depend on the next three, so they must never change.
_GROUP_ROWS = 64  # the last row of a group is half empty on average, and a group is read as a whole
_CHUNK_TOKENS = 1 << 17  # a larger block is stored in several chunks
_PIECE_BYTES = 256  # of the numbers that a load holds for each piece of a document

_DOCUMENTS_AT_ONCE = 1 << 20
_LOAD_BLOCKS, _MANY_TIMES = 64, 3  # a load has about so many stored blocks' worth of documents


class _Parts(NamedTuple):
    """The pieces of some rows, row by row."""

    counts: Array  # of pieces in each row
    documents: Array
    offsets: Array  # of the first token in its document
    lengths: Array


class _Joined:
    """Documents end to end, cut every `length` tokens."""

    def __init__(self, lengths: Array, length: int) -> None:
        self._bounds, self._length = running_total(lengths), length
        self.rows = -(-self._bounds.item(-1) // length)

    def borders(self, tokens: int) -> Array:
        return np.append(np.arange(0, self.rows, -(-tokens // self._length)), self.rows)

    def documents_before(self, borders: Array) -> Array:
        return self._bounds.searchsorted(borders * self._length, "right") - 1

    def firsts(self, rows: Array) -> Array:
        return self.documents_before(rows)

    def parts(self, rows: Array) -> _Parts:
        bounds, lows = self._bounds, rows * self._length
        highs, firsts = np.minimum(lows + self._length, bounds[-1]), self.firsts(rows)
        counts = bounds.searchsorted(highs) - firsts
        documents = expand_runs(firsts, counts)
        starts = np.maximum(bounds[documents], lows.repeat(counts))
        lengths = np.minimum(bounds[documents + 1], highs.repeat(counts)) - starts
        counts, kept = np.add.reduceat(lengths > 0, running_total(counts)[:-1], dtype=np.int64), lengths > 0
        return _Parts(counts, documents[kept], (starts - bounds[documents])[kept], lengths[kept])


class _Fitted:
    """Whole documents. Within each group of neighbours, the longest goes first, into the first row that has room."""

    def __init__(self, lengths: Array, length: int) -> None:
        self._lengths, self._tokens = lengths, _GROUP_ROWS * length - length // 2
        bounds = running_total(lengths)
        self._groups = np.append(bounds.searchsorted(np.arange(0, bounds[-1], self._tokens)), len(lengths))
        self._row = np.empty(len(lengths), np.uint8)  # in its group. Only one row of a group is at most half full.
        del bounds
        sizes = np.diff(self._groups)
        step = max(1, _DOCUMENTS_AT_ONCE // sizes.max(initial=1))
        rows = [self._fit(self._groups[first : first + step + 1], length) for first in range(0, len(sizes), step)]
        self._before = running_total(np.concatenate([np.empty(0, np.int64), *rows]))
        self.rows = self._before.item(-1)

    def _fit(self, groups: Array, length: int) -> Array:
        """Place the documents of some groups side by side, and return each group's number of rows."""
        sizes, every = np.diff(groups), np.arange(len(groups) - 1)
        has = np.arange(sizes.max()) < sizes[:, None]
        lengths = np.zeros(has.shape, self._lengths.dtype)
        lengths[has] = self._lengths[groups[0] : groups[-1]]
        order = np.argsort(length - lengths, axis=1, kind="stable")
        free, chosen = np.full((len(sizes), 2 * _GROUP_ROWS + 3), length, lengths.dtype), np.empty(has.shape, np.uint8)
        for places, own in zip(order.T, np.take_along_axis(lengths, order, axis=1).T.copy()):
            chosen[every, places] = rows = (free >= own[:, None]).argmax(axis=1)
            free[every, rows] -= own
        self._row[groups[0] : groups[-1]] = chosen[has]
        return np.count_nonzero(free < length, axis=1)

    def borders(self, tokens: int) -> Array:
        return np.unique(np.append(self._before[:: -(-tokens // self._tokens)], self.rows))

    def documents_before(self, borders: Array) -> Array:
        return self._groups[self._before.searchsorted(borders)]

    def firsts(self, rows: Array) -> Array:
        found = [self.parts(rows[at : at + _GROUP_ROWS**2]) for at in range(0, len(rows), _GROUP_ROWS**2)]
        return np.concatenate([parts.documents[running_total(parts.counts)[:-1]] for parts in found])

    def parts(self, rows: Array) -> _Parts:
        groups = np.unique(self._before.searchsorted(rows, "right") - 1)
        sizes = self._groups[groups + 1] - self._groups[groups]
        documents = expand_runs(self._groups[groups], sizes)
        homes = np.where(self._lengths[documents] > 0, self._before[groups].repeat(sizes) + self._row[documents], -1)
        order = homes.argsort(kind="stable")
        firsts, lasts = homes[order].searchsorted([rows, rows + 1])
        documents = documents[order[expand_runs(firsts, lasts - firsts)]]
        return _Parts(lasts - firsts, documents, np.zeros_like(documents), self._lengths[documents].astype(np.int64))


class Rows(CutCatalog):
    def __init__(self, base: View, length: int, of: str, cut: bool, labels: str | None) -> None:
        super().__init__(base, length, of, cut, labels, base.assembler.fields)
        self._length, self._labels = length, labels
        if len({of, labels, MASK, POSITIONS}) < 4:
            raise ValueError(f"of={of!r} and labels={labels!r} must differ, and be neither {MASK!r} nor {POSITIONS!r}")
        if not len(base):
            return
        lengths = self._lengths(of)
        if not lengths.any():
            return
        self._find_fields(of, lengths)
        if not cut and (count := np.count_nonzero(lengths > length)):
            raise self.refusal(
                f"{count:,} documents are longer than {length:,} tokens, up to {lengths.max():,}. Pass cut=True or a "
                f"greater length, or leave them out: store.subset(store.sizes({of!r}) <= {length})."
            )
        self._plan = _Joined(lengths, length) if cut else _Fitted(lengths.astype(np.min_scalar_type(length)), length)
        self._describe_rows(int(lengths.sum()))
        if (times := base.rereading(_LOAD_BLOCKS * base.catalog.block.max().item())) > _MANY_TIMES:
            message = (
                f"this subset's indices are not sorted, so each pass over its rows reads the blocks of {self.name} "
                f"about {times:,.0f} times. Sort the indices, or copy the subset with shardstore.convert(subset, ...)."
            )
            warnings.warn(printable(message), stacklevel=3)

    def _lengths(self, name: str) -> Array:
        """Return each document's number of values in a field."""
        parts, count = [], len(self.base)
        for start in range(0, count, _DOCUMENTS_AT_ONCE):
            found = shapes(self.base.subset(range(start, min(count, start + _DOCUMENTS_AT_ONCE))), name, start)
            if not found.shape[1]:
                raise self._not_for_tokens(name)
            parts.append(found[:, 0].astype(np.min_scalar_type(found[:, 0].max())))
        return np.concatenate(parts)

    def _not_for_tokens(self, name: str, where: str = "") -> ValueError:
        return self.refusal(f"{name!r} has not one number for each token{where}. Leave it out with open(fields=).")

    def _find_fields(self, of: str, lengths: Array) -> None:
        """Note for each key of a row the stored field that it is made of, its type, and the shape for one token."""
        first = self.base.subset(np.array([(lengths > 0).argmax()]))
        if shapes(first, of).shape[1] > 1 and lengths.max() == 1:
            raise self.refusal(
                f"{of!r} has the shape {shapes(first, of)[0].tolist()}, so each document would be one token. Store it "
                'without that first axis, which a tokenizer adds for return_tensors="pt".'
            )
        self._fields: dict[str, tuple[Path, LeafType, tuple[int, ...]]] = {}
        known = self.base.catalog.schema.fields()
        for path, types in self.base_types(first_structure(first, self.base.assembler.fields)).items():
            name = path_text(path)
            if not all(one.ndim and is_numeric(one) for one in types) or len({one.ndim for one in types}) != 1:
                raise self._not_for_tokens(name)
            if name != of and (wrong := self._lengths(name) != lengths).any():
                raise self._not_for_tokens(name, f" of sample {wrong.argmax()}")
            rest, dtype = tuple(shapes(first, name)[0, 1:].tolist()), common_dtype(map(dtype_name, types))
            if name in known and known[name].shape[1:] != rest:
                raise self._not_for_tokens(name)
            if name in (of, self._labels):
                if not dtype.startswith(("int", "uint")):
                    raise self.refusal(f"{name!r} has the dtype {dtype}, and tokens and labels are integers")
                dtype = "int64"
            is_torch = any(one.family.startswith("torch") for one in types)
            leaf_type = LeafType("torch", dtype, 0) if is_torch else LeafType("numpy", np.dtype(dtype).str, 0)
            self._fields[name] = path, leaf_type._replace(ndim=1 + len(rest)), rest
        if of not in self._fields:
            raise self._not_for_tokens(of)
        self._stored = {path for path, _, _ in self._fields.values()}
        self._checked = {name: self._fields[name][0] for name in _FAULTS if name in self._fields}
        self._fields.pop(MASK, None)
        self._fields[POSITIONS] = (), self._fields[of][1]._replace(ndim=1), ()
        if self._labels is not None:
            self._fields.setdefault(self._labels, self._fields[of])

    def _describe_rows(self, tokens: int) -> None:
        length, plan, fields, catalog = self._length, self._plan, self._fields, self.base.catalog
        nodes = (Node("dict", keys=tuple(fields), values=tuple(range(1, len(fields) + 1))),)
        nodes += tuple(Node("leaf", leaf_type) for _, leaf_type, _ in fields.values())  # type: ignore[assignment]
        sizes = [length * nbytes(leaf_type, rest) for _, leaf_type, rest in fields.values()]
        self._layout, schema = form_of(nodes, [(length, *rest) for *_, rest in fields.values()], sizes, plan.rows)
        # A load holds each stored field as it is read and as it is cast, and makes the others in the cut.
        read = {path: size for (name, (path, *_)), size in zip(fields.items(), sizes) if name != POSITIONS}
        held = sum(read.values()) * (2 if self.has_one_layout() else 3) + 8 * length * len(self._checked)
        # Each end of a block reads a part of a stored chunk in vain.
        borders = plan.borders(2 * min(_CHUNK_TOKENS, -(-catalog.block.max().item() * tokens // len(self.base))))
        pieces = np.diff(plan.documents_before(borders)) + np.diff(borders)
        each = _PIECE_BYTES + catalog.schema.common_bytes
        most = (np.diff(borders) * held + pieces * each).max().item()
        size = max(sum(sizes), held + each * -(-pieces // np.diff(borders)).max().item())
        self.describe(schema, entry_of(((size, plan.rows),), len(nodes), self.identity, borders, most))

    def starts_at(self, samples: Array) -> Array:
        return self._plan.firsts(samples)

    def pick(self, samples: Array, choose: Choice, space: Workspace) -> Samples:
        """Read the tokens in stored order. The cut puts the rows together, and makes their positions and labels."""
        (values, others), fields, length = choose(self._layout), list(self._fields.items()), self._length
        table = Table(self._layout, len(samples), {})
        for number in others:
            _, (_, leaf_type, rest) = fields[number]
            table.columns[number] = Column(UNREAD, carrier(leaf_type).itemsize, len(samples), (length, *rest))
        if not values:
            return table
        parts = self._plan.parts(samples)
        paths = {path: leaf_type for name, (path, leaf_type, _) in map(fields.__getitem__, values) if name != POSITIONS}
        tokens, starts = self._read_tokens(parts, paths, space)
        # Each row gets one more piece, for its padding. It has no tokens, but it has positions.
        ends = parts.counts.cumsum()
        firsts, before = np.append(0, ends + np.arange(1, len(ends) + 1)), running_total(parts.lengths)
        starts, counts = np.insert(starts, ends, 0), np.insert(parts.lengths, ends, 0)
        spans = np.insert(parts.lengths, ends, length - before[ends] + before[ends - parts.counts])
        places = spans.cumsum() - spans - np.arange(len(ends)).repeat(parts.counts + 1) * length
        for number in values:
            name, (path, leaf_type, rest) = fields[number]
            data, own, fill = tokens.get(path), (starts, counts, places), b"\0"
            if name == POSITIONS:
                data, own, fill = space.allocate(8 * length), (np.zeros_like(starts), spans, places), b""
                data.view(np.int64)[:] = np.arange(length)
            elif name == self._labels:
                skip = np.minimum(counts, 1)
                own, fill = (starts + skip, counts - skip, places + skip), IGNORED.tobytes()
            assert data is not None
            table.columns[number] = Pieces(
                data, carrier(leaf_type).itemsize, len(samples), (length, *rest), unit=nbytes(leaf_type, rest) or 1,
                firsts=firsts, starts=own[0], counts=own[1], places=own[2], fill=fill,
            )  # fmt: skip
        return table

    def _read_tokens(
        self, parts: _Parts, types: dict[Path, LeafType], space: Workspace
    ) -> tuple[dict[Path, Array], Array]:
        """Return the bytes of some fields in these types, and the token at which each piece starts in them."""
        order, starts = np.lexsort((parts.offsets, parts.documents)), np.empty(len(parts.lengths), np.int64)
        documents, lengths = parts.documents[order], parts.lengths[order]
        starts[order] = lengths.cumsum() - lengths
        paths = frozenset([*types, *self._checked.values()])
        boxes = Boxes(paths, parts.offsets[order, None], lengths[:, None], is_leading=True)
        fields = self.read(*self.runs_at(documents), paths, space.scratch, boxes)
        if extra := [path for path, own in fields.items() if path not in self._stored and any(one.type for one in own)]:
            raise self._not_for_tokens(path_text(extra[0]))
        for name, field in ((name, field) for name, path in self._checked.items() for field in fields[path]):
            items, bounds = field.items(), running_total(field.shapes().prod(axis=1))
            wrong = np.flatnonzero(items == 0) if name == MASK else _restarts(items, bounds)
            if len(wrong):
                at = bounds.searchsorted(wrong[0], "right") - 1
                sample = documents[at if field.samples is None else field.samples[at]]
                raise self.refusal(f"sample {sample} {_FAULTS[name]}")
        return {path: _flat(fields[path], leaf_type, path, space) for path, leaf_type in types.items()}, starts


def _restarts(positions: Array, bounds: Array) -> Array:
    """Return where positions fall, but for the starts of documents."""
    return np.setdiff1d(np.flatnonzero(positions[1:] < positions[:-1]) + 1, bounds)


def _flat(fields: list[Field], leaf_type: LeafType, path: Path, space: Workspace) -> Array:
    """Return the bytes of all values in one type, end to end."""
    is_widened = len(fields) == 1 and fields[0].dtype.kind in "iu" and dtype_name(leaf_type) == "int64"
    items = (
        fields[0] if is_widened and np.can_cast(fields[0].dtype, np.int64) else unified(fields, leaf_type, path)
    ).items()
    data = space.allocate(len(items) * carrier(leaf_type).itemsize)
    data.view(carrier(leaf_type))[:] = items
    return data
