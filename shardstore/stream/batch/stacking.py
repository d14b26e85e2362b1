"""One leaf's values to one value of a batch. Stacking a column is a change of view, not a copy."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from ...base.values import TORCH_CARRIERS, Array, Path
from ...columns.assemble import Unfit
from ...columns.column import Column
from ...columns.members import Members, Numbers
from ...errors import printable
from ...tree.leaves import MIXED, MIXED_KINDS, PLACE_DTYPES, WORDS, LeafType, carrier, decode, is_numeric, to_tensor
from ...tree.nodes import Node, path_text

Maker = Callable[[Members], Any]


def ragged(path: Path, cause: str) -> ValueError:
    """Return the error for samples that do not fit together."""
    return Unfit(
        f"{printable(path_text(path))} cannot be stacked into a batch: {printable(cause)}. Pass collate= to batch "
        "such samples your own way, leave the field out with open(fields=), or use batch_size=None for samples that "
        "are batches already."
    )


def tensor_maker(leaf_type: LeafType, requires_grad: bool) -> Callable[[Array], torch.Tensor]:
    """Return what turns a numeric leaf's arrays into tensors."""
    dtype = dtype_name(leaf_type)
    if dtype == carrier(leaf_type).name and not requires_grad:
        return torch.from_numpy
    return partial(to_tensor, dtype=dtype, requires_grad=requires_grad)


def split_shapes(column: Column, last: bool = False) -> tuple[Array, list[int]] | None:
    """Return each value's length along the first or last axis, and those of its other axes, if all share them."""
    if column.shapes is None:
        shape = list(column.shape or (1,))
        return np.array(shape.pop(-1 if last else 0)).repeat(column.count), shape
    shapes = column.shapes if column.shapes.shape[1] else np.ones((column.count, 1), np.int64)
    lengths, others = (shapes[:, -1], shapes[:, :-1]) if last else (shapes[:, 0], shapes[:, 1:])
    return (lengths, others[0].tolist()) if others.tobytes() == others[0].tobytes() * len(others) else None


def leaf_maker(types: list[LeafType], elsewhere: list[LeafType], numbers: Numbers, path: Path) -> Maker | None:
    """Return what stacks leaves of these types, if they can be stacked. Other batches have the types `elsewhere`."""
    first = types[0]
    if {_sort_of(one) for one in types} != {_sort_of(first)}:
        return None
    every = {one for one in (*types, *elsewhere) if _sort_of(one) == _sort_of(first)}
    if first.family == "list" and not every.isdisjoint((WORDS, MIXED)):
        return None
    grad = all("+grad" in one.family for one in types)
    if len(set(map(dtype_name, every))) == 1:
        return Stack(carrier(first), _finisher(first, grad), numbers, path)
    if is_numeric(first):
        common = common_dtype(set(map(dtype_name, every)))
        finish = _finisher(LeafType("list" if first.family == "list" else "torch", common, first.ndim), grad)
        return partial(_stack_promoted, types, partial(_cast_numbers, common), finish, numbers, path)
    if carrier(first).kind in "USmM":  # strings of several widths, or dates of several units
        try:
            widest = np.result_type(*map(carrier, every if carrier(first).kind in "mM" else types))
        except TypeError:  # months and days
            return None
        return partial(_stack_promoted, types, partial(_cast_others, widest), np.asarray, numbers, path)
    return None


def _sort_of(leaf_type: LeafType) -> tuple[str, int]:
    """Leaves of one sort differ only in how wide their values are."""
    if leaf_type.family in ("text", "list"):
        return leaf_type.family, leaf_type.ndim
    return "number" if is_numeric(leaf_type) else carrier(leaf_type).kind, leaf_type.ndim


def common_dtype(names: set[str]) -> str:
    try:
        return str(reduce(torch.promote_types, (getattr(torch, name) for name in sorted(names)))).removeprefix("torch.")
    except RuntimeError:  # torch has no rule for its wide unsigned and its 8-bit float types
        return np.result_type(*(name if TORCH_CARRIERS[name].name == name else "float32" for name in names)).name


def _cast_numbers(common: str, leaf_type: LeafType, array: Array) -> tuple[Array, Array]:
    """Return values in the carrier of another dtype, and which of them that has changed."""
    own = to_tensor(array, dtype_name(leaf_type))
    cast = own.to(getattr(torch, common))
    whole = not (own.is_floating_point() or own.is_complex())  # promotion never narrows the others
    changed = ((cast.real.to(own.dtype) != own) | cast.real.float().isinf()).numpy() if whole else np.zeros(0, bool)
    return cast.view(torch.uint8).numpy().view(TORCH_CARRIERS[common]), changed


def _cast_others(common: np.dtype[Any], leaf_type: LeafType, array: Array) -> tuple[Array, Array]:
    cast = array.astype(common)
    return cast, (cast.astype(array.dtype) != array) & (array == array)  # NaT equals nothing


class Promotion:
    """The one dtype of each field whose numbers differ in type, for objects that a library batches."""

    def __init__(self, types: dict[Path, list[LeafType]]) -> None:
        numeric = {path: {dtype_name(one) for one in own if is_numeric(one)} for path, own in types.items()}
        self._common = {path: common_dtype(names) for path, names in numeric.items() if len(names) > 1}

    def type_of(self, path: Path, stored: LeafType) -> LeafType:
        if path not in self._common or not is_numeric(stored) or stored.family == "list":
            return stored
        if stored.family.startswith("torch"):
            return stored._replace(dtype=self._common[path])
        common = self._common[path]
        return stored._replace(dtype=TORCH_CARRIERS[common].str) if TORCH_CARRIERS[common].name == common else stored

    def cast(self, path: Path, stored: LeafType, array: Array) -> Array:
        return cast_exactly(path, self._common[path], stored, array)


def cast_exactly(path: Path, common: str, stored: LeafType, array: Array) -> Array:
    """Return values in the carrier of another dtype, unless that would change one."""
    return _kept(path, array, *_cast_numbers(common, stored, array))


def _kept(path: Path, own: Array, cast: Array, changed: Array) -> Array:
    if changed.any():
        raise ragged(path, f"its dtypes differ between samples, and their common one cannot hold {own[changed][0]}")
    return cast


def stack_lists(nodes: list[Node], numbers: Numbers, path: Path, places: str, members: Members) -> list[Any]:
    """For lists of strings, or of numbers of several types. As torch's collate does, give a list of their places.

    `places` has the widest type of number that each has in any sample.
    """
    types = [node.meta if node.kind == "leaf" else None for node in nodes]
    dtypes = map(PLACE_DTYPES.__getitem__, chain(places, repeat("f" if places else "b")))
    if places and all(one and (one == MIXED or one.dtype in PLACE_DTYPES.values()) for one in types):
        parts = members.parts(numbers)
        kinds = (part.data.view(carrier(MIXED))["kind"] for part, one in zip(parts, types) if one == MIXED)
        if not any((own == MIXED_KINDS[type(None)]).any() for own in kinds):
            with suppress(Unfit):  # an int that is too large for a float may be in a place of ints
                array = _stack_promoted([node.meta for node in nodes], _cast_items, np.asarray, numbers, path, members)
                return [torch.from_numpy(place.astype(dtype)) for place, dtype in zip(array.T, dtypes)]
    lists = members.plain(nodes, numbers) if all(types) else members.values(numbers)
    if len(set(map(len, lists))) > 1:
        raise ragged(path, "its length differs between samples")
    return [_stack_place(list(place), (*path, str(at)), next(dtypes)) for at, place in enumerate(zip(*lists))]


def _cast_items(leaf_type: LeafType, array: Array) -> tuple[Array, Array]:
    return (
        (array["value"].copy(), np.zeros(0, bool)) if leaf_type == MIXED else _cast_numbers("float64", leaf_type, array)
    )


def _stack_place(values: list[Any], path: Path, least: Any) -> Any:
    types = set(map(type, values))
    if types <= {str, type(None)}:
        return values if str in types else None
    if not types <= {bool, int, float, complex}:
        raise ragged(path, f"it has the types {sorted(cls.__name__ for cls in types)}")
    array = np.array(values)
    array = array.astype(np.result_type(array, least))
    inexact = array.dtype.kind in "fcOu" and any(type(value) is int and abs(value) > 2**53 for value in values)
    return values if inexact else torch.from_numpy(array)


def dtype_name(leaf_type: LeafType) -> str:
    return carrier(leaf_type).name if is_numeric(leaf_type) and "torch" not in leaf_type.family else leaf_type.dtype


def _finisher(leaf_type: LeafType, requires_grad: bool) -> Callable[[Array], Any]:
    if not is_numeric(leaf_type):
        return partial(decode, leaf_type._replace(family="numpy"))
    if leaf_type.family == "list":  # a list stays a list: of a tensor for each place, as with torch's own collate
        return lambda array: list(torch.from_numpy(np.ascontiguousarray(array.T)))
    return tensor_maker(leaf_type, requires_grad)


def _as_one_array(column: Column, dtype: np.dtype[Any], path: Path) -> Array:
    shape = column.common_shape()
    if shape is None:
        shapes = np.unique(column.all_shapes(), axis=0)
        raise ragged(path, f"it has the shapes {shapes[0].tolist()} and {shapes[-1].tolist()}")
    return np.ndarray((column.count, *shape), dtype, column.data)


@dataclass(frozen=True, slots=True)
class Stack:
    """Stacks leaves of one dtype."""

    dtype: np.dtype[Any]
    finish: Callable[[Array], Any]
    numbers: Numbers
    path: Path

    def array(self, members: Members) -> Array:
        return _as_one_array(members.column(self.numbers), self.dtype, self.path)

    def __call__(self, members: Members) -> Any:
        return self.finish(self.array(members))


def _stack_promoted(
    types: list[LeafType],
    cast: Callable[[LeafType, Array], tuple[Array, Array]],
    finish: Callable[[Array], Any],
    numbers: Numbers,
    path: Path,
    members: Members,
) -> Any:
    parts = []
    for part, leaf_type in zip(members.parts(numbers), types):
        own = part.data.view(carrier(leaf_type))
        array = _kept(path, own, *cast(leaf_type, own))
        parts.append(Column(array.view(np.uint8), array.itemsize, part.count, part.shape, part.shapes))
    return finish(_as_one_array(members.join(parts), array.dtype, path))
