"""The leaves at one place of a structure to one value of each batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from ...base.values import NUMPY_HAS, Array, Path
from ...columns.assemble import Unfit
from ...columns.dtypes import common_dtype, dtype_name, has_gaps, has_nan, ragged, unified
from ...columns.field import Field
from ...columns.gather import Gather
from ...tree.leaves import MIXED, MIXED_KINDS, PLACE_DTYPES, WORDS, LeafType, carrier, decode, is_numeric
from ...tree.nodes import Node
from .cut import Cut, Numbers, Shapes
from .layout import FieldLayout

Maker = Callable[[Cut], Iterator[Any]]  # yields one value of each step's batch
_Way = Callable[[Cut, list[Field]], Iterator[Any]]


def _sort_of(leaf_type: LeafType) -> tuple[str, int]:
    """Leaves of one sort differ only in how wide their values are."""
    if leaf_type.family in ("text", "list"):
        return leaf_type.family, leaf_type.ndim
    return "number" if is_numeric(leaf_type) else carrier(leaf_type).kind, leaf_type.ndim


class Leaves:
    """Batches leaves and Nones. The samples at hand only say what sort of value it is: the rest is the `layout`'s."""

    def __init__(self, numbers: Numbers, path: Path, layout: FieldLayout) -> None:
        self._numbers, self._path, self._layout = numbers, path, layout
        self._ways: dict[frozenset[LeafType | None], _Way] = {}

    def __call__(self, cut: Cut) -> Iterator[Any]:
        fields = cut.fields(self._numbers)
        if (types := frozenset([field.type for field in fields])) not in self._ways:
            self._ways[types] = self._choose(types)
        return self._ways[types](cut, fields)

    def unchanged_dtype(self, leaf_type: LeafType) -> str | None:
        """Return torch's dtype, if stacking is all that leaves of this type need, whatever else the field holds."""
        every = {leaf_type, *self._layout.types}
        if not all(one.family in ("numpy", "scalar", "python", "torch") and is_numeric(one) for one in every):
            return None
        (name, _), *others = {(dtype_name(one), one.ndim) for one in every}
        return name if name in NUMPY_HAS and not others else None

    def _choose(self, found: frozenset[LeafType | None]) -> _Way:
        types, path = sorted(one for one in found if one), self._path
        every = sorted({*types, *self._layout.types})
        # pandas' missing text is NaN, and an int past 64 bits is stored as text.
        kinds = "".join("fi" if one.dtype == "int" else "fU" for one in every if one.family == "text")
        if kinds and all(one.family == "text" or (not one.ndim and carrier(one).kind in kinds) for one in types):
            return _listed
        sorts = set(map(_sort_of, types or every))
        alike = [one for one in every if _sort_of(one) in sorts]
        is_number = len(sorts) == 1 and all(map(is_numeric, alike))
        common = common_dtype(map(dtype_name, alike)) if is_number else ""
        if None in found and not (sorts == {("number", 0)} and has_nan(common)):
            if types:
                raise unlike([Node("leaf", one) if one else Node("none") for one in found], path)
            return lambda cut, _: repeat(None, len(cut.sizes))
        if sorts == {("list", 1)} and not is_number:
            return partial(_stack_plain_lists, path, self._layout.places)
        if is_number:
            grad, (family, ndim) = all("+grad" in one.family for one in alike), *sorts
            return partial(_stack_numbers, path, LeafType("torch", common, ndim), grad, family == "list")
        if len(sorts) == 1 and len(set(map(dtype_name, alike))) == 1:
            return partial(_stack_others, path, alike[0]._replace(family="numpy"))
        if len(sorts) == 1 and carrier(alike[0]).kind in "USmM":
            with suppress(TypeError):  # months and days
                widest = np.result_type(*map(carrier, alike))
                return partial(_stack_others, path, LeafType("numpy", widest.str, alike[0].ndim))
        raise unlike([Node("leaf", one) for one in types], path)


def stacked(cut: Cut, field: Field, path: Path) -> tuple[Gather, Shapes]:
    """Return what gives each step's values a new first axis."""
    column = field.column
    if column.shapes is None:
        return column.gather(field.rows), [(size, *(column.shape or ())) for size in cut.sizes]
    shapes = field.shapes()
    firsts = shapes[cut.bounds[:-1]]
    if (odd := (shapes != firsts[cut.step_of]).any(axis=1)).any():
        one, other = sorted([shapes[odd.argmax()].tolist(), firsts[cut.step_of[odd.argmax()]].tolist()])
        advice = " collate=shardstore.Pad() pads it." if field.type and is_numeric(field.type) else ""
        raise ragged(path, f"it has the shapes {one} and {other}", advice)
    return column.gather(field.rows), [(size, *shape) for size, shape in zip(cut.sizes, firsts.tolist())]


def item_bytes(field: Field, row: int) -> int:
    """Return the widest item in which to copy values whose rows have so many bytes.

    That may be less than a row: between the values, their column may hold others with rows of another length.
    """
    column = field.column
    if column.shapes is not None and field.rows is not None and row > column.itemsize:
        return math.gcd(row, np.gcd.reduce(column.bounds()[field.rows]))
    return row or column.itemsize


def joined(cut: Cut, field: Field, last: bool, shifts: Array | None = None) -> tuple[Gather, Shapes, Array] | None:
    """Return what joins each step's values along their first or last axis, and their lengths. None if they do not fit.

    `shifts` has a number to add to each value, or a row of such for each row of the values.
    """
    column = (field := field.direct()).column
    if column.shapes is None:
        shape = list(column.shape or (1,))
        lengths = np.array([shape.pop(-1 if last else 0)]).repeat(field.length)
    else:
        axes = [axis if field.rows is None else axis[field.rows] for axis in column.shapes.T]
        lengths = axes.pop(-1 if last else 0) if axes else np.ones(field.length, np.int64)
        if any(axis.tobytes() != axis[:1].tobytes() * len(axis) for axis in axes):
            return None
        shape = [axis.item(0) for axis in axes]
    rows = math.prod(shape)
    sums = np.add.reduceat(lengths, cut.bounds[:-1]).tolist()
    if shifts is None and not (last and rows > 1):
        gather = column.gather(field.rows, item_bytes(field, rows * column.itemsize))
    else:
        firsts = column.bounds()[slice(-1) if field.rows is None else field.rows] // column.itemsize
        samples, row = cut.by_step_and_row(rows)
        counts = lengths[samples]
        starts = firsts[samples] + row * counts
        shifts = (
            None if shifts is None else shifts.reshape(-1)[samples + row * len(lengths) * (shifts.size > len(lengths))]
        )
        gather = Gather(column.data, column.itemsize, starts, counts, counts.cumsum() - counts, shifts)
    return gather, [(*shape, size) if last else (size, *shape) for size in sums], lengths


def _stack_numbers(
    path: Path, leaf_type: LeafType, grad: bool, is_list: bool, cut: Cut, fields: list[Field]
) -> Iterator[Any]:
    gather, shapes = stacked(cut, unified(fields, leaf_type, path, cut.space), path)
    tensors = cut.tensors(gather, leaf_type.dtype, shapes, grad)
    return map(_by_place, tensors) if is_list else tensors


def _by_place(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A list stays a list: of a tensor for each place, as with torch's own collate."""
    return list(torch.from_numpy(tensor.numpy().T.copy()) if tensor.is_cpu else tensor.T.contiguous())


def _stack_others(path: Path, leaf_type: LeafType, cut: Cut, fields: list[Field]) -> Iterator[Any]:
    gather, shapes = stacked(cut, unified(fields, leaf_type, path, cut.space), path)
    return map(partial(decode, leaf_type), cut.arrays(gather, carrier(leaf_type), shapes))


def _plain(field: Field) -> Iterator[Any]:
    """Yield values that are text, lists, None or numbers, the last as Python's."""
    if field.type is None or field.type.ndim:
        return field.values()
    if field.type.family.startswith("torch"):
        return iter(decode(field.type._replace(family="torch"), field.items()).tolist())
    return iter(field.items().tolist())


def _listed(cut: Cut, fields: list[Field]) -> Iterator[Any]:
    return cut.lists(fields, list(map(_plain, fields)))


def _stack_plain_lists(path: Path, places: str, cut: Cut, fields: list[Field]) -> Iterator[Any]:
    """For lists of strings, or of numbers of several types."""
    cut.leaves_tensors = True
    if places and all(map(_has_only_numbers, fields)):
        with suppress(Unfit):  # an int that is too large for a float may be in a place of ints
            gather, shapes = stacked(cut, unified(fields, LeafType("torch", "float64", 1), path), path)
            return map(partial(_numbers_by_place, places), cut.arrays(gather, np.dtype(float), shapes))
    steps = list(_listed(cut, fields))
    for lists in steps:
        _check_lengths(lists, path)
    return map(partial(stack_lists, path, places), steps)


def _has_only_numbers(field: Field) -> bool:
    if field.type == MIXED:
        return not (field.items()["kind"] == MIXED_KINDS[type(None)]).any()
    return field.type is not None and field.type.dtype in PLACE_DTYPES.values()


def _place_dtypes(places: str) -> Iterator[str]:
    return map(PLACE_DTYPES.__getitem__, chain(places, repeat("f" if places else "b")))


def _numbers_by_place(places: str, array: Array) -> list[torch.Tensor]:
    return [torch.from_numpy(place.astype(dtype)) for place, dtype in zip(array.T, _place_dtypes(places))]


def _check_lengths(lists: list[Any], path: Path) -> None:
    if len(set(map(len, lists))) > 1:
        raise ragged(path, "its length differs between samples")


def stack_lists(path: Path, places: str, lists: list[Any]) -> list[Any]:
    """As torch's collate does, give a list of their places. `places` has each one's widest type of number."""
    _check_lengths(lists, path)
    columns = enumerate(zip(zip(*lists), _place_dtypes(places)))
    return [_stack_place(list(place), (*path, str(at)), dtype) for at, (place, dtype) in columns]


def _stack_place(values: list[Any], path: Path, least: str) -> Any:
    types = set(map(type, values))
    if str not in types and type(None) in types and least == PLACE_DTYPES["f"]:
        values, types = [np.nan if value is None else value for value in values], types - {type(None)} | {float}
    if types <= {str, type(None)}:
        return values if str in types else None
    if not types <= {bool, int, float, complex}:
        error = has_gaps if types <= {bool, int, type(None)} else ragged
        raise error(path, f"it has the types {sorted(cls.__name__ for cls in types)}")
    array = np.array(values)
    array = array.astype(np.result_type(array, least))
    inexact = array.dtype.kind in "fcOu" and any(type(value) is int and abs(value) > 2**53 for value in values)
    return values if inexact else torch.from_numpy(array)


def unlike(nodes: list[Node], path: Path) -> ValueError:
    """Return the error for nodes of different kinds."""
    one, *others = sorted(set(map(_describe, nodes)))
    leaves = [node.meta for node in nodes if node.kind != "none"]
    are_gaps = one == "None" and all(isinstance(leaf, LeafType) and _sort_of(leaf) == ("number", 0) for leaf in leaves)
    cause = f"it is {one} in some samples and {others[0] if others else 'made otherwise'} in others"
    return (has_gaps if are_gaps else ragged)(path, cause)


def _describe(node: Node) -> str:
    if node.kind == "leaf":
        family, dtype, ndim = node.meta
        is_named = family == "text" or node.meta in (WORDS, MIXED) or family.startswith("torch")
        name = dtype if is_named else carrier(node.meta)
        return {"list": f"a list of {name}", "text": f"a {name}"}.get(family, f"{name} with {ndim} axes")
    return "None" if node.kind == "none" else f"a {node.meta[0] if node.kind in ('object', 'foreign') else node.kind}"
