"""Samples that are Python objects to a batch, by the same rules as stored ones: they go through columns too."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...base.lru import Lru
from ...columns.assemble import Assembler, Unfit
from ...columns.builder import TableBuilder
from ...errors import SourceError
from ...record import Record
from ...tree.flatten import flatten
from ...tree.objects import Classes, name_of
from .collate import Collator
from .padding import Padding
from .variants import Variants


class LooseCollator:
    """`stored` describes the samples that these were made from. What is ragged there is padded in every batch."""

    def __init__(self, padding: Padding | None, stored: Variants | None = None) -> None:
        self._padding, self._stored, self._collators = padding, stored, Lru(16)

    def __call__(self, samples: Sequence[Any]) -> Any:
        builder = TableBuilder()
        try:
            for sample in samples:
                builder.add(flatten(sample))
        except SourceError as error:
            raise Unfit(
                f"a sample cannot be stacked into a batch: {error.place}: {error.cause}. Pass collate=."
            ) from None
        if any("+grad" in one.family for one in builder.leaf_types) and any(map(_is_linked, _parts(samples))):
            raise Unfit(
                "a sample has a tensor that a gradient should flow back through, and stacking would cut that off. "
                "Compute it in transform= or in the model, pass collate=, or detach() it."
            )
        table, schema, _ = builder.finish()

        def collator() -> tuple[Collator, int]:
            classes = {name_of(type(part)): type(part) for part in _parts(samples) if type(part) is not Record}
            assembler = Assembler(None, Classes(classes, classes), "a sample")
            return Collator(assembler, Variants.of_schema(schema, self._stored), self._padding), 1

        kinds = tuple(
            (one.path, one.type, one.places, tuple(size is None for size in one.shape)) for one in schema.tallies
        )
        return self._collators.get((kinds, schema.classes), collator)(table)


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
