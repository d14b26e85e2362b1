"""Which parts of a tree `split="rows"` divides, and which go with every row."""

import copy
from array import array as PackedArray
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ..base.library import as_dataset, library_of
from ..base.sizes import MIB
from ..base.values import Foreign, Path, Undivided, WithGaps, unwrapped
from ..errors import SourceError, amended
from ..record import METHOD, Record, new_record
from ..tree.flatten import flatten
from ..tree.nodes import key_label, path_text
from ..tree.objects import MAPPINGS, is_member, lighten

_MAX_PARTS = 100_000
_MAX_DEPTH = 64
_MAX_RANGE = 10**8
_MAX_COPIES = 256 * MIB
# The sequences in these objects are no columns.
_WITHOUT_ROWS = ("functools.partial", "numpy.random.", "random.Random", "time.struct_time", METHOD)


class _Slot(NamedTuple):
    """Marks a column's place in the tree."""

    number: int


class RowTemplate:
    """The columns of a tree, and the tree with a slot in place of each."""

    def __init__(self, tree: Any) -> None:
        self._instead: dict[Path, Any] = {}
        self._divide(tree)
        for library in dict.fromkeys(library_of(foreign.kind) for _, foreign in self._foreign):
            self._instead.update(library.check_rows(self._foreign) or {})
        if self._instead:
            self._divide(tree)

    def _divide(self, tree: Any) -> None:
        self.columns: list[Any] = []
        self.masks: list[int] = []  # the columns that only say which rows have a value
        self._paths: list[Path] = []
        self._parts = 0
        self._foreign: list[tuple[Path, Foreign]] = []
        self._undivided: dict[Path, Any] | None = {}
        self._tree = self._find(tree, ())
        if self._undivided and not self.columns:  # np.savez(file, data={...}) has its rows nowhere else
            self._undivided = None
            self._tree = self._find(tree, ())
        lengths = [len(unwrapped(column)) for column in self.columns]
        if not lengths:
            raise SourceError(
                'split="rows" found no array, list or DataFrame to take rows from', advice="Try another split."
            )
        if len(set(lengths)) > 1:
            listed = [f"{path_text(path)} has {length:,} rows" for path, length in zip(self._paths, lengths)]
            odd = next(i for i, length in enumerate(lengths) if length != lengths[0])
            listed = listed if len(listed) <= 12 else [*listed[:10], listed[max(odd, 10)], "..."]
            raise SourceError(
                f'split="rows" needs one length, but {", ".join(listed)}',
                advice="Leave some out with fields= (--fields), or leave split out if each file is one sample.",
            )
        self.count = lengths[0]
        for path, content in (self._undivided or {}).items():
            _refuse_hidden_column(path, content, self.count)
        if self._paths == [()]:
            _refuse_list_of_columns(self.columns[0])

    def _find(self, value: Any, path: Path) -> Any:
        self._parts += 1
        if len(path) > _MAX_DEPTH or self._parts > _MAX_PARTS:
            raise SourceError(
                f'split="rows" cannot divide {path_text(path[:4])}: it is a cycle, or has too many parts.'
            )
        if type(value) is Undivided and self._undivided is not None:
            self._undivided[path] = value.content
            return value
        if type(value) is WithGaps:
            value = WithGaps(self._find(value.value, path), self._find(value.present, path))
            self.masks.append(value.present.number)
            return value
        if (dataset := as_dataset(value)) is not None:
            if dataset.computed and path:
                raise SourceError(
                    f'split="rows" cannot divide {path_text(path)}, a dataset, beside other values',
                    advice="Pick it out with transform= (--transform).",
                )
            return self._find(dataset.take(np.arange(dataset.size)) if dataset.size else [], path)
        try:
            value = value.tolist() if type(value) is PackedArray else lighten(value)
        except SourceError as error:
            raise amended(error, place=f"field {path_text(path)}" if path else "the rows") from error.__cause__
        if isinstance(value, Foreign):
            columns = self._instead.get(path) or library_of(value.kind).columns(value)
            if columns is None:
                raise SourceError(
                    f'split="rows" cannot divide {path_text(path) if path else "it"}: a {value.kind} has no rows',
                    advice='Use split="items" (--split items) or fields= (--fields).',
                )
            self._foreign.append((path, value))
            if type(columns) is Foreign:
                return _map_children(columns, lambda label, child: self._find(child, (*path, label)))
            return self._find(columns, path)
        if type(value) in (range, deque) or (type(value) is tuple and value and all(map(_is_plain, value))):
            value = _listed(value)  # as torch's collate gives names, and zip(*pairs) labels
        if isinstance(value, Record):
            if is_member(value) or value.__origin__.name.startswith(_WITHOUT_ROWS):
                return Undivided(value)
            value = _without_list_class(value, path)
        if type(value) is list and value and as_dataset(value[0]):
            raise SourceError(
                f"{path_text(path)} is a list of datasets, as random_split gives, and those are not rows",
                advice="Pick one with transform= (--transform), and make a store of each.",
            )
        array = unwrapped(value)
        if type(value) is list or (isinstance(array, np.ndarray) and array.ndim):
            self.columns.append(value)
            self._paths.append(path)
            return _Slot(len(self.columns) - 1)
        return _map_children(value, lambda label, child: self._find(child, (*path, label)))

    def fill(self, values: list[Any]) -> Any:
        """Return the tree with these values in its slots."""

        def visit(value: Any, row: int | None) -> Any:
            if type(value) is _Slot:
                return values[value.number] if row is None else values[value.number][row]
            if type(value) is not WithGaps:
                return _map_children(value, lambda _, child: visit(child, row))
            if np.ndim(present := values[value.present.number]):
                return [visit(value.value, at) if is_there else None for at, is_there in enumerate(present)]
            return visit(value.value, None) if present else None

        return visit(self._tree, None)


def _map_children(value: Any, change: Callable[[str, Any], Any]) -> Any:
    """Copy a container or an object with its children changed. Anything else goes with every row as it is."""
    if type(value) in MAPPINGS:
        changed = copy.copy(value)
        for key, child in value.items():
            changed[key] = change(key_label(key), child)
        return changed
    if type(value) is tuple:
        return tuple(change(str(position), child) for position, child in enumerate(value))
    if type(value) is Foreign:
        return replace(value, parts=_map_children(value.parts, change))
    if isinstance(value, Record):
        origin = copy.copy(value.__origin__)
        if origin.how == "tuple":  # a namedtuple's fields, as protocols 0 and 1 give them
            origin.args = (_map_children(origin.args[0], change),)
        else:
            origin.args = _map_children(origin.args, change)
        origin.kwargs = _map_children(origin.kwargs, change)
        origin.items = change("items", origin.items) if isinstance(origin.items, dict) else origin.items
        record = new_record(origin)
        if origin.state is value:  # after self.__dict__ = self
            origin.state = record
        elif type(origin.state) in (list, tuple):  # its fields by position, as a dataclass with slots gives them
            origin.state = type(origin.state)(_map_children(tuple(origin.state), change))
        else:
            origin.state = change("state", origin.state)
        vars(record).update(_map_children(vars(value), change))
        return record
    return value


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bytes | int | float | complex | np.generic | PurePath)


def _listed(values: Any) -> list[Any]:
    if type(values) is range and values[_MAX_RANGE:]:
        raise SourceError(
            f"a range of over {_MAX_RANGE:,} numbers holds no data", advice="Leave it out with fields= (--fields)."
        )
    return list(values)


def _without_list_class(record: Record, path: Path) -> Any:
    """Return the items of a list subclass, which are a column, and any other Record as it is."""
    origin = record.__origin__
    if origin.name == "array.array":
        return PackedArray(*origin.args).tolist()
    if not isinstance(origin.items, list):
        return record
    if not vars(record) and origin.state is None:
        return origin.items
    if origin.items:
        raise SourceError(
            f'split="rows" cannot divide {path_text(path)}, a {origin.name}: it is a list with attributes, which no '
            "row could keep",
            advice="Make it a plain list with transform= (--transform), or leave it out with fields= (--fields).",
        )
    return record


def _refuse_hidden_column(path: Path, content: Any, count: int) -> None:
    """A large value that has just as many rows was surely meant to be divided, and each row would get all of it."""
    flat = flatten(content)
    if count * flat.nbytes > _MAX_COPIES and any(leaf.shape[:1] == (count,) for leaf in flat.leaves):
        raise SourceError(
            f'split="rows" would give all of {path_text(path)} to each row, since it was saved as an array without '
            "axes",
            advice="To divide it too, pass transform=dict (--transform builtins:dict). Or use fields= (--fields).",
        )


def _refuse_list_of_columns(column: Any) -> None:
    """[X, y] reads as two rows, though it almost surely means two columns. Ask rather than guess."""
    if type(column) is not list or not 2 <= len(column) <= 8:
        return
    arrays = [unwrapped(lighten(item)) for item in column]
    if not all(isinstance(array, np.ndarray) and array.ndim for array in arrays):
        return
    lengths = {len(array) for array in arrays}
    if len(lengths) == 1 and len(arrays[0]) > len(arrays) and len({(a.shape, a.dtype) for a in arrays}) > 1:
        raise SourceError(
            f"this list holds {len(arrays)} arrays of {len(arrays[0]):,} rows each",
            advice="To take rows across them, make it a tuple (transform=tuple, or --transform builtins:tuple). For "
            'a sample per array, use split="items" (--split items).',
        )
