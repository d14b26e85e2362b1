"""A step's samples to the batch that the user gets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from ..base.generators import GLOBALS, Generators, derived_seeds
from ..base.values import Array
from ..columns.assemble import Assembler
from .batch.collate import Collator
from .batch.loose import LooseCollator
from .batch.pad import padding_of
from .batch.variants import Variants
from .feed import StepSamples

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class BatchMaker:
    """It is sent to workers, so it holds no store. The indices of `with_index` are an array or an int."""

    assembler: Assembler
    variants: Variants
    single: bool
    sample_transform: Function | None
    collate: Function | None
    transform: Function | None
    with_index: bool
    seed: int

    @cached_property
    def stack(self) -> Collator:
        return Collator(self.assembler, self.variants, padding_of(self.collate))

    @cached_property
    def _own_collate(self) -> Function | None:
        """What batches samples that are objects, where they must be built."""
        if self.collate is not None and padding_of(self.collate) is None:
            return self.collate
        return self.sample_transform and LooseCollator(padding_of(self.collate), self.variants)

    @cached_property
    def _generators(self) -> Generators:
        return Generators(self.sample_transform)

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchMaker, tuple(getattr(self, field.name) for field in fields(self))

    def __call__(self, part: StepSamples) -> Any:
        if self.single:
            batch = self._samples(part)[0]
        elif self._own_collate is None:
            batch = self.stack(part.samples)
        else:
            batch = _call(self._own_collate, self._samples(part))
        return self._finished(batch, part.labels)

    def each(self, part: StepSamples) -> Iterator[Any]:
        """Return the batches of a part that holds several steps."""
        sizes = part.sizes or [part.samples.count]
        batches = self.stack.several(part.samples, sizes)
        if part.labels is not None:
            bounds = pairwise(accumulate(sizes, initial=0))
            return map(self._finished, batches, [part.labels[:, start:stop] for start, stop in bounds])
        return batches if self.transform is None else map(self._finished, batches)

    def _samples(self, part: StepSamples) -> list[Any]:
        rows = range(part.samples.count) if part.row is None else [part.row]
        is_first = self.sample_transform is not None and "_seeds" not in vars(self)
        copy = part.row is not None or is_first  # it may have to be built again
        built = [self.assembler.sample(part.samples, row, tensors=True, copy=copy) for row in rows]
        if self.sample_transform is None:
            return built
        assert part.labels is not None
        with self._generators.kept():
            for number, label in enumerate(part.labels.T.tolist()):
                self._generators.seed(derived_seeds(self._seeds, self.seed, part.epoch, *label))
                built[number] = _call(self.sample_transform, built[number])
        if is_first and self._generators.adopt_late():  # it has made generators on its first use, so start over
            del vars(self)["_generators"], vars(self)["_seeds"]
            return self._samples(part)
        return built

    @cached_property
    def _seeds(self) -> tuple[int | None, ...]:
        """Generators of the function's own that are in step stay so, whatever they were seeded with."""
        draws = self._generators.peek()[GLOBALS:]
        return (*range(GLOBALS), *(GLOBALS + draws.index(draw) for draw in draws))

    def _finished(self, batch: Any, labels: Array | None = None) -> Any:
        batch = batch if self.transform is None else _call(self.transform, batch)
        if not self.with_index or labels is None:
            return batch
        return int(labels[0, 0]) if self.single else labels[0].copy(), batch


def _call(function: Function, argument: Any) -> Any:
    try:
        return function(argument)
    except StopIteration as error:  # it would pass for the end of the epoch
        raise RuntimeError("the transform or collate function raised StopIteration") from error
