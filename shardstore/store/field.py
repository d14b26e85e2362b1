"""One field of all samples, from the arrays that hold it alone."""

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from ..base.permutations import derive_key, hashes
from ..base.sizes import MIB
from ..base.values import Array
from ..columns.assemble import Assembler
from ..columns.field import Field, interleaved, nones, places_of
from ..columns.layout import Layout
from ..columns.unpack import Group, build_nodes, unpack
from ..errors import printable
from ..record import Record
from ..tree.leaves import WORDS, LeafType, as_array, decode
from ..tree.nodes import find_named, path_text
from .view import View

_STEP_BYTES, _STEP_SAMPLES = 16 * MIB, 1 << 18
_INTEGER = re.compile(r"-?[0-9]{1,19}")

Values = Array | list[Any]


def read_field(view: View, name: str) -> Values:
    """Return a field of every sample."""
    parts = list(_parts(view.sorted(), name))
    values = _joined(parts) if parts else np.empty(0)
    if view.ascending:
        return values
    places = np.empty(len(view), np.int64)
    places[view.selection.numbers().argsort()] = np.arange(len(view))  # equal numbers have equal values
    return _taken(values, places)


def _taken(values: Values, places: Array) -> Values:
    return values[places] if isinstance(values, np.ndarray) else [values[place] for place in places.tolist()]


def owners_by(view: View, name: str, cuts: Array, key: int) -> Iterator[tuple[int, Array]]:
    """Yield the part that each sample's value falls in, from some position on. `cuts` are between 0 and 1."""
    start = 0
    for values in _parts(view, name) if view.ascending else [read_field(view, name)]:
        yield start, cuts.searchsorted((_hashes(values, name, key) >> np.uint64(11)) / 2**53, "right")
        start += len(values)


def changes_of(view: View, name: str) -> Iterator[Array]:
    """Yield the positions at which a field differs from the sample before. It need not be among the view's `fields`."""
    start, last = 0, None
    for values in _parts(replace(view, assembler=Assembler(None, view.assembler.classes, view.catalog.name)), name):
        if isinstance(values, np.ndarray) and values.dtype.kind != "V":
            now, before = values[1:], values[:-1]
            differs = (now != before) & ((now == now) | (before == before))  # NaN follows NaN
            inside = differs.any(axis=tuple(range(1, values.ndim)))
        else:
            inside = np.array(list(map(_differ, values[1:], values[:-1])), bool)
        yield start + np.flatnonzero(np.append(start and _differ(values[0], last), inside))
        start, last = start + len(values), values[-1]


def _differ(one: Any, other: Any) -> bool:
    one, other = np.asarray(one), np.asarray(other)
    return one.shape != other.shape or bool(((one != other) & ((one == one) | (other == other))).any())


def _hashes(values: Values, name: str, key: int) -> Array:
    """A value has one hash whatever its type, as files differ in that: 1, 1.0, "1" and b"1" are one."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biu" and values.size == len(values):
        return hashes(values.reshape(-1).astype(np.uint64), key)
    known: dict[Any, int] = {}

    def hashed(value: Any) -> int:
        if value is None or value != value:
            raise ValueError(
                f"some samples have no value of {name!r}, so there is no telling which belong together. Leave them out "
                "with subset() first."
            )
        if isinstance(value, int | float) and -(2**63) <= value < 2**64 and value == int(value):
            return int(hashes(np.array([int(value) % 2**64], np.uint64), key)[0])
        return derive_key(key, ascii(str(value)))

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "M":
            value = value.astype("M8[us]")
        if isinstance(value, np.ndarray | np.generic):
            value = value.reshape(-1).tolist()
        if isinstance(value, bytes):
            value = value.decode("utf-8", "surrogateescape")
        if isinstance(value, str) and _INTEGER.fullmatch(value):
            value = int(value)
        if type(value) is datetime.date:
            value = datetime.datetime.combine(value, datetime.time())
        if isinstance(value, dict | set | Record) or (" at 0x" in repr(value) and not isinstance(value, str)):
            raise ValueError(f"by={name!r} must name a number, text or date, not a {type(value).__name__}")
        return (
            (plain(value[0]) if len(value) == 1 else tuple(map(plain, value)))
            if isinstance(value, list | tuple)
            else value
        )

    every = values.tolist() if isinstance(values, np.ndarray) and values.dtype.kind in "fU" else values
    if set(map(type, every)) <= {str, bytes, float}:  # each of which needs only one look
        known = {one: hashed(plain(one)) for one in set(every)}
        return np.fromiter(map(known.__getitem__, every), np.uint64, len(every))
    return np.array([known.get(one) or known.setdefault(one, hashed(one)) for one in map(plain, every)], np.uint64)


def _parts(view: View, name: str) -> Iterator[Values]:
    schema, fields = view.catalog.schema, view.assembler.fields
    tallies = [one for one in schema.selected(fields) if f"{path_text(one.path)}.".startswith(f"{name}.")]
    if not tallies and schema.complete and name not in (schema.keys or ()) and len(view):
        raise _unknown(view, name)
    mean = sum(tally.nbytes for tally in tallies) // max(1, len(view.catalog))
    if not tallies or not all(entry.layout or "choices" in entry.requires for entry in view.catalog.entries):
        mean = max((entry.bytes // entry.samples for entry in view.catalog.entries), default=0)
    step, is_found = max(1, min(_STEP_SAMPLES, _STEP_BYTES // max(1, mean))), False
    assembler = Assembler(None, view.assembler.classes, view.catalog.name)
    for start in range(0, len(view), step):
        run = np.array([start]), np.array([min(start + step, len(view))])
        groups = unpack(assembler, view.load(*run, choose=partial(_columns, name)))
        numbers = [find_named(group.recipe.nodes, name) for group in groups]
        is_found |= numbers.count(None) < len(numbers)
        if all(n is None or group.recipe.nodes[n].kind in ("leaf", "none") for group, n in zip(groups, numbers)):
            yield _leaves(groups, numbers)
        else:
            yield _built(unpack(assembler, view.load(*run, choose=lambda one: (range(len(one.columns)), ()))), name)
    if len(view) and not (is_found or tallies):
        raise _unknown(view, name)


def _unknown(view: View, name: str) -> ValueError:
    known = list(view.catalog.schema.fields(view.assembler.fields))[:50]
    return ValueError(printable(f"{view.catalog.name} has no field {name!r}. Its fields are {known}."))


def _columns(name: str, layout: Layout) -> tuple[Sequence[int], Sequence[int]]:
    own = [n for n, spec in enumerate(layout.columns) if spec.role == "field" and path_text(spec.path) == name]
    is_elsewhere = not own or layout.form is None  # in the pool, perhaps
    if is_elsewhere and layout.linked:  # or under another of its names
        return range(len(layout.columns)), ()
    return own + [
        n for n in (layout.choices, layout.structure, layout.pool if is_elsewhere else None) if n is not None
    ], ()


def _leaves(groups: list[Group], numbers: list[int | None]) -> Values:
    fields = [
        field
        for group, number in zip(groups, numbers)
        for field in ([nones(group.count, group.samples)] if number is None else group.fields(number))
    ]
    places, joined = places_of([field.samples for field in fields]), _joined(list(map(_values, fields)))
    return joined if places is None else _taken(joined, places)


def _values(field: Field) -> Values:
    if field.type is None or field.type.family == "text":
        return _objects(_texts(field))
    column = field.compact()
    if field.type.dtype not in ("str", "mixed") and (shape := column.common_shape()) is not None:
        return _as_numpy(field.type, as_array(field.type, (column.count, *shape), column.data))
    convert = decode if field.type.family == "list" else _as_numpy
    return [convert(field.type, array) for array in field._replace(column=column, rows=None).arrays()]


def _texts(field: Field) -> list[Any]:
    """Strings without a NUL are decoded in one call, with a NUL between them."""
    if field.type and field.type.dtype == "str" and field.length and (column := field.compact()).data.all():
        return list(decode(WORDS, np.insert(column.data, column.bounds()[1:-1], 0)))
    return list(field.values())


def _as_numpy(leaf_type: LeafType, array: Array) -> Array:
    if not leaf_type.family.startswith("torch") or leaf_type.dtype == array.dtype.name:
        return array
    tensor = decode(leaf_type._replace(family="torch"), array)  # of a dtype that numpy lacks
    return np.asarray(tensor.cfloat() if tensor.is_complex() else tensor.float())


def _built(groups: list[Group], name: str) -> Values:
    """The slow way, for a field that has parts of its own."""
    parts = [
        repeat(None, group.count)
        if (number := find_named(group.recipe.nodes, name)) is None
        else map(itemgetter(number), nodes)
        for group, nodes in zip(groups, build_nodes(groups, copy=True))
    ]
    values = list(interleaved([group.samples for group in groups], parts))
    return values if any(isinstance(value, list | tuple | dict) for value in values) else _objects(values)


def _objects(values: list[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def _have_one_unit(times: list[Array]) -> bool:
    try:
        common = np.result_type(*times)
        return all(np.array_equal(one.astype(common).astype(one.dtype), one, True) for one in times)
    except OverflowError:  # before numpy 2.5, they wrap around
        return False


def _joined(parts: list[Values]) -> Values:
    """Arrays join as numpy promotes them, unless that would change a value."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts) or len({array.shape[1:] for array in arrays}) > 1:
        return [value for part in parts for value in part]
    if len({array.dtype for array in arrays}) == 1:
        return np.concatenate(arrays)
    kinds = {array.dtype.kind for array in arrays}
    is_exact = all(array.dtype.kind not in "iu" or abs(array.astype(float)).max(initial=0) < 2**53 for array in arrays)
    if kinds <= set("mM") and len(kinds) == 1:  # a finer unit has a shorter range
        kinds = kinds if _have_one_unit(arrays) else {"M", "O"}
    if len(kinds) == 1 or kinds <= set("bi") or (kinds <= set("biufc") and is_exact):
        return np.concatenate(arrays)
    return _objects([value for array in arrays for value in (array if array.dtype.kind in "mM" else array.tolist())])
