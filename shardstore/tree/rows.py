"""A tree of columns to its rows, without Python work per row where the columns are arrays."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from .. import adapters
from ..errors import SourceError
from ..record import Record, new_record
from ..sizes import MIB
from ..values import Foreign, TensorData
from .column import Column
from .flatten import Flat, flatten
from .leaves import Leaf, LeafType, carrier, encode
from .nodes import Nodes, Path, key_label, path_text
from .objects import MAPPINGS, lighten

_SLAB_BYTES = 8 * MIB
_MAX_PARTS = 100_000
_MAX_DEPTH = 64
_MAX_RANGE = 10**8


@dataclass(eq=False, slots=True)
class Slab:
    """Consecutive rows of one structure, with a column for each of its leaves."""

    nodes: Nodes
    columns: list[Column]
    count: int

    @property
    def nbytes(self) -> int:
        return sum(len(column.data) + (0 if column.shapes is None else column.shapes.nbytes) for column in self.columns)


class _Slot(NamedTuple):
    """Marks a column's place in the tree."""

    number: int


def count_of(item: Flat | Slab) -> int:
    """Return how many samples an item is."""
    return item.count if isinstance(item, Slab) else 1


def count_rows(tree: Any) -> int:
    """Return how many rows a tree has. A SourceError says why it has none."""
    return _Columns(tree).count


def split_rows(tree: Any) -> Iterator[Slab | Flat]:
    """Yield a tree's rows: many at once where every column has one type, and otherwise one by one."""
    found = _Columns(tree)
    row_bytes = sum(_row_bytes(column) for column in found.columns)
    step = max(1, _SLAB_BYTES // max(1, row_bytes))
    for start in range(0, found.count, step):
        stop = min(start + step, found.count)
        slab = found.slab(start, stop)
        if slab is not None:
            yield slab
        else:
            for row in range(start, stop):
                yield flatten(found.fill([_cut(column, row) for column in found.columns]))


def _unwrapped(value: Any) -> Any:
    """Return a tensor's array, and any other value as it is."""
    return value.array if isinstance(value, TensorData) else value


def _row_bytes(column: Any) -> int:
    array = _unwrapped(column)
    return array[:1].nbytes if isinstance(array, np.ndarray) else 64


def _cut(column: Any, index: int | slice) -> Any:
    if isinstance(column, TensorData):
        return TensorData(column.array[index, ...], column.dtype, column.requires_grad)
    return column[index]


def _as_column(values: Any) -> tuple[LeafType, Column] | None:
    """Return values of one type as a column, or None if they need a look each."""
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        if values.ndim > 1:
            return None
        values = values.tolist()
    if isinstance(values, list) and all(type(value) is str for value in values):
        texts = [value.encode("utf-8", "surrogatepass") for value in values]
        lengths = np.array([len(text) for text in texts], np.int64)[:, None]
        return LeafType("text", "str", 1), Column(
            np.frombuffer(b"".join(texts), np.uint8), 1, len(texts), None, lengths
        )
    leaf = encode(values)
    if leaf is None:
        return None
    family, dtype, ndim = leaf.type
    family = "python" if family == "list" else "scalar" if (family, ndim) == ("numpy", 1) else family
    row_type = LeafType(family, dtype, ndim - 1)
    return row_type, Column(
        np.frombuffer(leaf.raw(), np.uint8), carrier(row_type).itemsize, leaf.shape[0], leaf.shape[1:]
    )


class _Columns:
    """The columns of a tree, and the tree with a slot in place of each."""

    def __init__(self, tree: Any) -> None:
        self.columns: list[Any] = []
        self.paths: list[Path] = []
        self.parts = 0
        self.indexes: list[tuple[Path, Foreign]] = []  # frames and series whose index is not the default
        self.template = self._find(tree, ())
        lengths = [len(_unwrapped(column)) for column in self.columns]
        if not lengths:
            raise SourceError('split="rows" found no array, list or DataFrame to take rows from. Try another split.')
        if len(set(lengths)) > 1:
            listed = [f"{path_text(path)} has {length:,} rows" for path, length in zip(self.paths, lengths)]
            odd = next(i for i, length in enumerate(lengths) if length != lengths[0])
            listed = listed if len(listed) <= 12 else [*listed[:10], listed[max(odd, 10)], "..."]
            raise SourceError(f'split="rows" needs one length, but {", ".join(listed)}. Use fields= to leave some out.')
        self.count = lengths[0]
        _refuse_lost_index(self.indexes)
        if self.paths == [()]:
            _refuse_list_of_columns(self.columns[0])

    def _find(self, value: Any, path: Path) -> Any:
        self.parts += 1
        if len(path) > _MAX_DEPTH or self.parts > _MAX_PARTS:
            raise SourceError(
                f'split="rows" cannot divide {path_text(path[:4])}: it is a cycle, or has too many parts.'
            )
        value = lighten(value)
        if isinstance(value, Foreign):
            columns = adapters.columns(value)
            if columns is None:
                raise SourceError(
                    f'split="rows" cannot divide {path_text(path)}, a {value.kind}. Use split="items" or fields=.'
                )
            if "__index__" in value.parts:
                self.indexes.append((path, value))
            return self._find(columns, path)
        if type(value) in (range, deque) or (type(value) is tuple and value and all(map(_is_plain, value))):
            value = _listed(value)  # as torch's collate gives names, and zip(*pairs) labels
        if isinstance(value, Record) and isinstance(value.__origin__.items, list) and not vars(value):
            value = value.__origin__.items
        array = _unwrapped(value)
        if type(value) is list or (isinstance(array, np.ndarray) and array.ndim):
            self.columns.append(value)
            self.paths.append(path)
            return _Slot(len(self.columns) - 1)
        return _map_children(value, lambda label, child: self._find(child, (*path, label)))

    def fill(self, values: list[Any]) -> Any:
        """Return the tree with these values in its slots."""

        def visit(_: str, value: Any) -> Any:
            return values[value.number] if type(value) is _Slot else _map_children(value, visit)

        return visit("", self.template)

    def slab(self, start: int, stop: int) -> Slab | None:
        markers, columns = [], {}
        for source in self.columns:
            typed = _as_column(_cut(source, slice(start, stop)))
            if typed is None:
                return None
            markers.append(Leaf(typed[0], (), b""))
            columns[id(markers[-1])] = typed[1]
        flat = flatten(self.fill(markers))
        count = stop - start
        return Slab(flat.nodes, [columns.get(id(leaf)) or _repeated(leaf, count) for leaf in flat.leaves], count)


def _repeated(leaf: Leaf, count: int) -> Column:
    return Column(np.frombuffer(bytes(leaf.raw()) * count, np.uint8), carrier(leaf.type).itemsize, count, leaf.shape)


def _map_children(value: Any, change: Callable[[str, Any], Any]) -> Any:
    """Copy a dict, tuple or Record with its children changed. Anything else goes with every row as it is."""
    if type(value) in MAPPINGS:
        changed = copy.copy(value)
        for key, child in value.items():
            changed[key] = change(key_label(key), child)
        return changed
    if type(value) is tuple:
        return tuple(change(str(position), child) for position, child in enumerate(value))
    if isinstance(value, Record):
        origin = copy.copy(value.__origin__)
        origin.args = _map_children(origin.args, change)
        origin.items = change("items", origin.items) if isinstance(origin.items, dict) else origin.items
        record = new_record(origin)
        origin.state = record if origin.state is value else change("state", origin.state)  # after self.__dict__ = self
        vars(record).update(_map_children(vars(value), change))
        return record
    return value


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bytes | int | float | complex | np.generic | PurePath)


def _listed(values: Any) -> list[Any]:
    if type(values) is range and values[_MAX_RANGE:]:
        raise SourceError(f"a range of over {_MAX_RANGE:,} numbers holds no data. Leave it out with fields=.")
    return list(values)


def _refuse_lost_index(indexed: list[tuple[Path, Foreign]]) -> None:
    """A Series gives only its values, so its index must be that of a frame, which keeps it as a column."""

    def content(foreign: Foreign) -> Any:
        flat = flatten(foreign.parts["__index__"])
        return flat.nodes, [bytes(leaf.raw()) for leaf in flat.leaves]

    for path, series in indexed:
        frames = (content(frame) for _, frame in indexed if frame.kind == "pandas.frame")
        if series.kind != "pandas.frame" and content(series) not in frames:
            raise SourceError(
                f'split="rows" would lose the index of the Series {path_text(path)}. In a transform, keep it with '
                "reset_index(), or drop it with to_numpy()."
            )


def _refuse_list_of_columns(column: Any) -> None:
    """[X, y] reads as two rows, though it almost surely means two columns. Ask rather than guess."""
    if type(column) is not list or not 2 <= len(column) <= 8:
        return
    arrays = [_unwrapped(lighten(item)) for item in column]
    if not all(isinstance(array, np.ndarray) and array.ndim for array in arrays):
        return
    lengths = {len(array) for array in arrays}
    if len(lengths) == 1 and len(arrays[0]) > len(arrays) and len({(a.shape, a.dtype) for a in arrays}) > 1:
        raise SourceError(
            f"this list holds {len(arrays)} arrays of {len(arrays[0]):,} rows each. To take rows across them, make it "
            'a tuple (transform=tuple, or --transform builtins:tuple). For a sample per array, use split="items".'
        )
