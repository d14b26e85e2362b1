"""Samples that are Python objects to a batch. They go through columns, and so by the same rules as stored ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...base.lru import Lru
from ...base.values import Path
from ...columns.assemble import Assembler, Unfit
from ...columns.builder import TableBuilder
from ...columns.schema import Schema
from ...columns.table import Table
from ...errors import SourceError
from ...record import Record
from ...tree.flatten import flatten
from ...tree.nodes import path_text
from ...tree.objects import Classes, name_of
from .alike import as_slab
from .batcher import Batcher
from .layout import BatchLayout
from .padding import Padding

RaggedAxes = dict[Path, frozenset[int]]

_SLAB_FROM = 4  # samples


class SampleStacker:
    """Stacks or pads samples. Without `ragged`, each call's samples say which axes are.

    Where a batch has only gaps or empty lists, the field of that name in the `stored` samples says what they are of.
    """

    def __init__(
        self, padding: Padding | None, ragged: RaggedAxes | None = None, stored: BatchLayout | None = None
    ) -> None:
        self._padding, self._ragged, self._batchers = padding, ragged, Lru(16)
        self._with_gaps = {path: own for path, own in (stored.fields if stored else {}).items() if own.is_rare}

    def __call__(self, samples: Sequence[Any]) -> Any:
        table, schema = _as_table(samples)
        layout = BatchLayout.of(schema.tallies, len(samples))
        ragged = ragged_axes([layout], [schema], self._padding, {}) if self._ragged is None else self._ragged
        fields = self._with_gaps | layout.fields
        layout.fields = {path: own._replace(ragged=ragged.get(path, frozenset())) for path, own in fields.items()}

        def batcher() -> tuple[Batcher, int]:
            classes = {name_of(type(part)): type(part) for part in _parts(samples) if type(part) is not Record}
            return Batcher("batch", Assembler(None, Classes(classes, classes), "a sample"), layout, self._padding), 1

        return self._batchers.get((tuple(layout.fields.items()), schema.classes), batcher)(table)


def ragged_in(samples: Iterator[Any], padding: Padding, stored: BatchLayout) -> RaggedAxes:
    """Return the axes to pad in what a function makes of stored samples, going by some of its results."""
    schemas = [_as_table([sample])[1] for sample in samples]
    layout = BatchLayout.of(sum(schemas, Schema()).tallies, len(schemas))
    return ragged_axes([layout, stored], schemas, padding, stored.fields)


def ragged_axes(layouts: list[BatchLayout], schemas: list[Schema], padding: Padding | None, stored: Any) -> RaggedAxes:
    """An axis is ragged where it varies. A new field's first is as that of a field of its length, or else if named."""
    ragged: RaggedAxes = {}
    for layout in layouts if padding else ():
        ragged |= {path: own.ragged | ragged.get(path, frozenset()) for path, own in layout.fields.items()}
    lengths: dict[Path, list[int | None]] = {}
    for tally in (one for schema in schemas for one in schema.tallies if one.shape and one.type.family != "text"):
        lengths.setdefault(tally.path, []).append(tally.shape[0])
    even = [path for path in lengths if padding and not ragged.get(path)]
    new = [path for path in even if not (path in stored and stored[path].is_sequence)]
    fixed = [lengths[path] for path in even if path not in new]
    named = [path for path in new if padding and path_text(path) in padding.named and lengths[path] not in fixed]
    padded = [own for path, own in lengths.items() if path in named or 0 in ragged.get(path, ())]
    return ragged | {path: frozenset({0}) for path in new if lengths[path] in padded}


def _as_table(samples: Sequence[Any]) -> tuple[Table, Schema]:
    builder = TableBuilder()
    try:
        if len(samples) >= _SLAB_FROM and (slab := as_slab(samples)):
            builder.add_rows(slab, 0, slab.count, borrow=True)
        else:
            for sample in samples:
                builder.add(flatten(sample))
    except SourceError as error:
        raise Unfit(f"a sample cannot be stacked into a batch: {error.place}: {error.cause}. Pass collate=.") from None
    if any("+grad" in one.family for one in builder.leaf_types) and any(map(_is_linked, _parts(samples))):
        raise Unfit(
            "a sample has a tensor that a gradient should flow back through, and stacking would cut that off. "
            "Compute it in transform= or in the model, pass collate=, or detach() it."
        )
    return builder.finish()[:2]


def _is_linked(part: Any) -> bool:
    return isinstance(part, torch.nn.Parameter) or (isinstance(part, torch.Tensor) and part.grad_fn is not None)


def _parts(samples: Sequence[Any]) -> Iterator[Any]:
    queue, seen = list(samples), set()
    for part in queue:
        if id(part) not in seen and not isinstance(part, type):
            seen.add(id(part))
            yield part
            queue += part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else ()
            state: Any = object.__getstate__(part) if hasattr(part, "__dict__") or hasattr(part, "__slots__") else None
            queue += (one for own in (state if isinstance(state, tuple) else [state]) for one in (own or {}).values())
