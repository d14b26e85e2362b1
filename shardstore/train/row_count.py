"""How many rows a batch has, after whatever `collate` and `transform` made of it."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

import torch

_ATOMS = (str, bytes, int, float, complex, type(None), type, ModuleType)


class Contents:
    """The arrays and lists in a batch, at any depth, and whether it holds a graph or a nested tensor."""

    def __init__(self, batch: Any) -> None:
        self.arrays: list[Any] = []
        self.lists: list[list[Any]] = []
        self.irregular = False
        queue, seen = [batch], set()
        for value in queue:
            if isinstance(value, torch.Tensor):
                self.irregular |= value.is_nested
                self.arrays.append(value)
            elif not isinstance(value, _ATOMS) and id(value) not in seen:
                seen.add(id(value))
                queue.extend(self._open(value))

    def _open(self, value: Any) -> Any:
        if type(value) is dict:
            return value.values()
        if hasattr(type(value), "num_nodes"):
            self.irregular = True
        elif isinstance(getattr(value, "shape", None), tuple):
            self.arrays.append(value)
            return ()
        if isinstance(value, list):
            self.lists.append(value)
        if isinstance(value, list | tuple | Mapping):
            return value.values() if isinstance(value, Mapping) else value
        state: Any = object.__getstate__(value)
        parts = state if isinstance(state, tuple) else [state]
        origin = getattr(value, "__origin__", None)  # a Record's arguments and items
        items = [*getattr(origin, "args", ()), getattr(origin, "items", None)]
        return items + [item for part in parts for name, item in (part or {}).items() if name != "__origin__"]


class RowCounter:
    """The default `count`: the one length that a batch's arrays have."""

    def __init__(self) -> None:
        self._rows_first = False  # whether a batch has shown that the samples do not lie along a later axis
        self._of_fields = False  # whether a batch has shown that, as a list, it is [x, y] and not one of samples

    def __call__(self, batch: Any, samples: int) -> int:
        if type(batch) is dict and self._rows_first:  # the commonest batch, and the smallest
            for value in batch.values():
                if type(value) is not torch.Tensor or value.is_nested or not value.ndim or value.shape[0] != samples:
                    break
            else:
                return samples
        contents = Contents(batch)
        if contents.irregular:
            _refuse("it holds graphs or nested tensors", "batch.num_graphs or batch.num_nodes")
        shapes = [shape for array in contents.arrays if (shape := array.shape)]
        lengths = {shape[0] for shape in shapes}
        self._rows_first = self._rows_first or any(samples not in shape[1:] for shape in shapes)
        if isinstance(batch, list) and not self._of_fields and all(hasattr(item, "shape") for item in batch):
            self._of_fields = len(batch) != samples or len({len(shape) for shape in shapes}) > 1
        if lengths == {samples}:
            return samples
        if shapes and not self._rows_first:
            _refuse(
                f"its {samples} samples may lie along a later axis of {list(shapes[0])}",
                f"x.shape[{shapes[0].index(samples, 1)}]",
            )
        for items in contents.lists:
            if not shapes or (not (items is batch and self._of_fields) and Contents(items).arrays):
                lengths.add(len(items))
        if len(lengths) != 1:
            _refuse(f"its arrays and lists have the lengths {sorted(lengths)[:8]}", 'len(batch["y"])')
        return int(lengths.pop())


def _refuse(cause: str, example: str) -> NoReturn:
    raise ValueError(
        f'reduction="mean" cannot tell how many values a batch\'s mean is over: {cause}. '
        f"Pass count=, a function of the batch that returns that number, such as {example}."
    )
