"""A library's objects to one batched object: straight from the columns where that can be done, else by the library."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np

from ...base.library import library_of
from ...base.values import Array, FindClass, Path
from ...columns.dtypes import ragged, unified
from ...columns.field import Field, interleaved
from ...columns.unpack import Cast, Group, build_nodes
from ...tree.nodes import Nodes
from .cut import Cut, Numbers


class ObjectBatcher(ABC):
    """Batches the objects at one place of a structure. The `Batcher` in a library's batch.py is one.

    `nodes` is the first group's structure, and `twins` gives each of the object's nodes in it a number in every group.
    """

    def __init__(self, structures: Sequence[Nodes], numbers: Numbers, path: Path, first: Group, cast: Cast) -> None:
        self.nodes, self.numbers, self.path, self._cast = structures[0], numbers, path, cast
        self.twins, self.classes = _twins(structures, numbers), first.assembler.classes
        for nodes, number in zip(structures, numbers):
            self.check(nodes[number].meta[0], json.loads(nodes[number].meta[1]), self.classes)
        self._by_columns = bool(self.twins) and self.prepare(
            lambda: next(build_nodes([first], copy=True, cast=cast)[0])[numbers[0]]
        )

    def __call__(self, cut: Cut) -> Iterator[Any]:
        outputs = len(cut.outputs)
        if self._by_columns and (batches := self.from_columns(cut)) is not None:
            return batches
        del cut.outputs[outputs:]
        return map(self.from_objects, cut.objects(self.numbers, self._cast))

    def field(self, cut: Cut, leaf: int) -> Field:
        """Return a leaf of all the objects, by its number in `nodes`."""
        path = cut.groups[0].recipe.paths.get(leaf, self.path)
        return unified(cut.fields(self.twins[leaf]), self.nodes[leaf].meta, path, cut.space)

    @abstractmethod
    def from_objects(self, objects: list[Any]) -> Any:
        """Return the batch of these built objects."""

    def check(self, kind: str, meta: dict[str, Any], classes: FindClass) -> None:  # noqa: B027
        """Raise if such objects can never be batched."""

    def prepare(self, example: Callable[[], Any]) -> bool:
        """Get ready for `from_columns`, and return whether it may work. All the objects are made like the example."""
        return False

    def from_columns(self, cut: Cut) -> Iterator[Any] | None:
        """Yield the same batches without building each object, or None if these values do not allow that."""
        return None

    def call(self, refusal: str, batch: Callable[[list[Any]], Any], objects: list[Any]) -> Any:
        """Run the library's own function, which may raise anything."""
        try:
            return batch(objects)
        except MemoryError:
            raise
        except Exception as error:
            said = f"{type(error).__name__}: {error}".strip().rstrip(".")
            raise ragged(self.path, f"{refusal} ({said})") from error


def listed_objects(numbers: Numbers, cast: Cast, cut: Cut) -> Iterator[list[Any]]:
    """Yield each step's list of objects that are not batched."""
    columns = list(map(_built_together, cut.groups, numbers))
    if any(column is None for column in columns):
        return cut.objects(numbers, cast)
    return map(list, map(islice, repeat(_in_order([group.samples for group in cut.groups], columns)), cut.sizes))


def _in_order(parts: list[Array | None], columns: list[Any]) -> Iterator[Any]:
    yield from interleaved(parts, [column() for column in columns])


def _built_together(group: Group, number: int) -> Callable[[], Any] | None:
    """Return what builds a node of all of a group's samples at once, if its library can."""
    nodes = group.recipe.nodes
    if (node := nodes[number]).kind == "none":
        return partial(repeat, None, group.count)
    if node.kind != "foreign" or node.meta[0] not in (library := library_of(node.meta[0])).in_columns:
        return None
    parts: dict[Any, Any] = {}
    for name, leaf in zip(node.keys, node.values):
        if nodes[leaf].kind != "leaf":
            return None
        field = group.field(leaf)
        column = field.column.take(slice(0, field.length) if field.rows is None else field.rows)
        if not nodes[leaf].meta.ndim:
            parts[name] = column.data.view(field.dtype)
        elif (shapes := field.shapes()).min() == shapes.max() and np.ptp(
            column.data.reshape(group.count, -1), 0
        ).sum() == 0:
            parts[name] = next(field._replace(column=column.part(0, 1), rows=None).values())
        else:
            return None
    return partial(library.build_column, node.meta[0], parts)


def _twins(structures: Sequence[Nodes], tops: Numbers) -> dict[int, Numbers]:
    """For each node of the first group's object, its number in every group. Empty if they are not made alike."""
    twins, queue = {tops[0]: tops}, [tops]
    for numbers in queue:
        nodes = [structure[number] for structure, number in zip(structures, numbers)]
        outlines = {
            (node.kind, node.meta, len(node.children()), tuple(key for key in node.keys if isinstance(key, str)))
            for node in nodes
        }
        if len(outlines) > 1:
            return {}
        for children in zip(*(node.children() for node in nodes)):
            if children[0] not in twins:
                twins[children[0]] = children
                queue.append(children)
            elif twins[children[0]] != children:
                return {}
    return twins
