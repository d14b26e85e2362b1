"""Samples that are Python objects to a batch, by the same rules as stored ones: they go through columns too."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...base.lru import Lru
from ...base.values import Path
from ...columns.assemble import Assembler, Unfit
from ...columns.builder import TableBuilder
from ...columns.schema import Tally
from ...errors import SourceError
from ...record import Record
from ...tree.flatten import flatten
from ...tree.nodes import path_text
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
        ragged = self._ragged(schema.tallies)

        def collator() -> tuple[Collator, int]:
            classes = {name_of(type(part)): type(part) for part in _parts(samples) if type(part) is not Record}
            assembler = Assembler(None, Classes(classes, classes), "a sample")
            variants = Variants(schema.tallies)
            variants.ragged = ragged
            return Collator(assembler, variants, self._padding), 1

        kinds = tuple((one.path, one.type, one.places, frozenset(ragged[one.path])) for one in schema.tallies)
        return self._collators.get((kinds, schema.classes), collator)(table)

    def _ragged(self, tallies: Sequence[Tally]) -> dict[Path, set[int]]:
        """Return the axes to pad. A new field that is as long as a padded one is taken to go with it."""
        known, named = self._stored.ragged if self._stored else {}, self._padding.named if self._padding else ()
        ragged = {one.path: set(known.get(one.path, ())) for one in tallies}
        arrays = [one for one in tallies if one.shape and one.type.family != "text"]
        lengths = {one.shape[0] for one in arrays if 0 in ragged[one.path] or path_text(one.path) in named}
        for one in arrays:
            ragged[one.path] |= {axis for axis, size in enumerate(one.shape) if size is None}
            ragged[one.path] |= (
                {0} if one.path not in known and one.shape[0] in lengths and not ragged[one.path] else set()
            )
        return ragged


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
