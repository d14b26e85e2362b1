"""torch's dataset objects, light or live, as the samples that they would give."""

from collections.abc import Sequence
from operator import length_hint
from typing import Any

import numpy as np

from ...base.library import OnlyCodeKnows, library_of
from ...base.library import as_dataset as any_dataset
from ...base.values import Array, Dataset, Foreign, TensorData, unwrapped
from ...errors import SourceError
from ...record import Record
from ...tree.objects import lighten, name_of

_TORCH = "torch.utils.data.dataset."
_STOCK = {_TORCH + name for name in ("TensorDataset", "StackDataset", "ConcatDataset", "Subset")}
_ITEM_BYTES = 4096  # assumed of a list's items
_MAX_PARTS = 100_000
_MAX_DEPTH = 64


def _is_dataset(value: Any) -> bool:
    """Whether this is one of torch's datasets, or a class of the user's that picks from other datasets as they do."""
    fields = getattr(value, "__dict__", None)
    if type(fields) is not dict:
        return False
    picks = "dataset" in fields and "indices" in fields and _picks_from(fields["dataset"], fields)
    if fields.keys() == {"tensors"} and type(fields["tensors"]) is tuple:  # a subclass of TensorDataset
        return True
    return picks or ("datasets" in fields and "cumulative_sizes" in fields) or _class_of(value) in _STOCK


def _picks_from(source: Any, fields: dict[str, Any]) -> bool:
    """A batch may have these two fields as well, with a name or a number for each of its rows."""
    if type(source) is not list and not hasattr(unwrapped(source), "ndim"):
        return hasattr(source, "__dict__") and hasattr(type(source), "__getitem__")
    length = length_hint(unwrapped(source))
    return length > 0 and (len(fields) == 2 or length != length_hint(unwrapped(fields["indices"])))


def _class_of(value: Any) -> str:
    return value.__origin__.name if type(value) is Record else name_of(type(value))


def as_dataset(value: Any) -> Dataset | None:
    """Return the samples of a dataset object, or None for any other value."""
    return _Reading().dataset(value, 0) if _is_dataset(value) else None


class _Reading:
    """One walk through nested datasets, which may share parts or hold themselves."""

    def __init__(self) -> None:
        self._parts = 0

    def dataset(self, value: Any, depth: int) -> Dataset:
        self._parts += 1
        if depth > _MAX_DEPTH or self._parts > _MAX_PARTS:
            raise SourceError("this dataset holds itself, or has too many parts", advice="Save it in a flatter form.")
        name = _class_of(value)
        if name not in _STOCK:
            return self._sequence(value)
        try:
            if name.endswith(".Subset"):
                return self._subset(self.dataset(value.dataset, depth + 1), value.indices)
            parts = value.tensors if name.endswith(".TensorDataset") else value.datasets
            keys = list(parts) if type(parts) is dict else None
            inner = [self.dataset(part, depth + 1) for part in (parts.values() if keys else parts)]
            if name.endswith(".ConcatDataset"):
                return _chained(inner, list(value.cumulative_sizes))
            return _side_by_side(inner, keys)
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise SourceError(
                f"its {name} is not as torch makes one ({error!r:.200})", advice="Make it again."
            ) from None

    def _sequence(self, value: Any) -> Dataset:
        if type(value) in (list, tuple, range, dict):
            return Dataset(len(value), lambda at: samples_at(value, at), _ITEM_BYTES)
        light = lighten(value) if hasattr(value, "dtype") else value
        array = unwrapped(light)
        if type(array) in (np.ndarray, np.memmap) and array.ndim:
            if array.dtype.kind == "O":
                return Dataset(len(array), lambda at: samples_at(array, at), array[:1].nbytes)
            return Dataset(len(array), lambda at: _like(light, array[at]), array[:1].nbytes)
        if not _is_dataset(value) and (other := any_dataset(value)):
            return other
        if type(value) in (Record, Foreign) or not hasattr(value, "__len__") or not hasattr(value, "__getitem__"):
            raise OnlyCodeKnows(
                f"only the code of {value.kind if type(value) is Foreign else _class_of(value)} can tell this "
                "dataset's samples",
                advice="Pass trust=True (--trust) where that class can be imported. Or rebuild the dataset from its "
                "arrays with transform= (--transform), as Subset(TensorDataset(s.dataset.x), s.indices) does for a "
                "Subset s.",
            )
        return Dataset(len(value), lambda at: samples_at(value, at), 0, computed=True)

    def _subset(self, whole: Dataset, indices: Any) -> Dataset:
        if type(indices) is range and indices[whole.size * 2 :]:
            raise ValueError("it has more indices than samples")
        if type(light := lighten(indices)) is Foreign and light.kind.endswith((".index", ".range")):  # of a table
            indices = library_of(light.kind).columns(light)
        if type(indices) in (list, tuple):
            indices = [index if type(index) is int else _index(index) for index in indices]
        chosen = np.asarray(indices if type(indices) in (list, range) else unwrapped(lighten(indices)))
        if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
            raise ValueError("its indices are not a list of integers")
        if len(chosen) and not -whole.size <= int(chosen.min()) <= int(chosen.max()) < whole.size:
            raise ValueError(f"an index is outside its dataset of {whole.size:,} samples")
        positions = chosen.astype(np.int64) % max(1, whole.size)
        return whole._replace(size=len(positions), take=lambda at: whole.take(positions[at]))


def _index(value: Any) -> Any:
    """An index may be a numpy integer or a tensor without axes."""
    array = unwrapped(lighten(value))
    if not isinstance(array, np.ndarray | np.generic) or array.ndim or array.dtype.kind not in "iu":
        raise ValueError("its indices are not a list of integers")
    return array.item()


def samples_at(values: Any, positions: Array) -> list[Any]:
    """Index what may be an object of the user's class."""
    samples = []
    for position in positions.tolist():
        try:
            samples.append(values[position])
        except Exception as error:  # the user's class may raise anything
            raise SourceError(f"sample {position} of its {type(values).__name__} raised {error!r:.200}.") from error
    return samples


def _like(column: Any, array: Array) -> Any:
    return column.with_array(array) if type(column) is TensorData else array


def _packed(parts: Sequence[Any], keys: list[Any] | None) -> Any:
    return tuple(parts) if keys is None else dict(zip(keys, parts))


def _side_by_side(parts: list[Dataset], keys: list[Any] | None) -> Dataset:
    if len({part.size for part in parts}) != 1:
        raise ValueError("its parts differ in length")

    def take(at: Array) -> Any:
        columns = [part.take(at) for part in parts]
        if any(type(column) is list for column in columns):
            return [_packed(row, keys) for row in zip(*map(_listed, columns))]
        return _packed(columns, keys)

    return Dataset(parts[0].size, take, sum(part.sample_bytes for part in parts), any(part.computed for part in parts))


def _chained(parts: list[Dataset], ends: list[int]) -> Dataset:
    bounds = np.cumsum([0, *(part.size for part in parts)])
    if not parts or bounds[1:].tolist() != ends:
        raise ValueError("its parts have changed in length since they were joined")

    def take(at: Array) -> Any:
        owners = np.searchsorted(bounds, at, "right") - 1
        order = np.argsort(owners, kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        taken = [parts[n].take(own - bounds[n]) for n, own in zip(numbers.tolist(), np.split(at[order], firsts[1:]))]
        if len(taken) == 1:
            return taken[0]
        back = np.argsort(order)
        if (columns := _joined(taken, back)) is not None:
            return columns
        samples = [sample for some in taken for sample in _listed(some)]
        return [samples[position] for position in back.tolist()]

    size = int(bounds[-1])
    total = sum(part.size * part.sample_bytes for part in parts)
    return Dataset(size, take, total / max(1, size), any(part.computed for part in parts))


def _joined(taken: Sequence[Any], order: Array) -> Any:
    """Return the rows of several columns in this order, or None if they are not all alike."""
    first = taken[0]
    if type(first) in (list, dict) or any(type(other) is not type(first) for other in taken):
        return None
    if type(first) is tuple:
        if len(set(map(len, taken))) > 1:
            return None
        columns = tuple(_joined(parts, order) for parts in zip(*taken))
        return None if any(column is None for column in columns) else columns
    arrays = [unwrapped(column) for column in taken]
    kinds = {(one.dtype, getattr(one, "requires_grad", False), array.shape[1:]) for one, array in zip(taken, arrays)}
    if len(kinds) > 1 or any(array.dtype.names or array.dtype.metadata for array in arrays):
        return None
    return _like(first, np.concatenate(arrays, dtype=arrays[0].dtype)[order])


def _listed(samples: Any) -> list[Any]:
    if type(samples) is tuple:
        return list(zip(*map(_listed, samples)))
    if type(samples) is dict:
        return [dict(zip(samples, row)) for row in zip(*map(_listed, samples.values()))]
    if type(samples) is TensorData:
        return [_like(samples, samples.array[row, ...]) for row in range(len(samples.array))]
    return list(samples)
