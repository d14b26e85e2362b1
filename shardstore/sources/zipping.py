"""The objects of several sides to one dict each."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ..columns.rows import cut
from ..columns.template import RowTemplate
from ..errors import SourceError
from ..tree.rebuild import materialize


class Unaligned(SourceError):
    """Sides have unequal numbers of objects or of rows."""


class _Side:
    """One side's objects, and how many rows are left of the current one."""

    def __init__(self, objects: Iterator[Any], by_rows: bool) -> None:
        self._objects, self._by_rows = objects, by_rows
        self._held: list[Any] = []
        self._template: RowTemplate | None = None
        self.left = self.taken = 0
        self.refusal: SourceError | None = None

    def advance(self) -> None:
        while not self.left:
            self._held, self._template = [], None  # gone before the next is read
            self._held = list(islice(self._objects, 1))
            if not self._held:
                return
            self.refusal = None
            try:
                self._template = RowTemplate(self._held[0]) if self._by_rows else None
            except SourceError as error:  # it may have rows beside the other sides, or after the transform
                self.refusal = error
            self.left = self._template.count if self._template else 1

    @property
    def is_whole(self) -> bool:
        return self.left > 0 and (self._template is None or self.left == self._template.count)

    def take(self, count: int, real: bool) -> Any:
        template, left = self._template, self.left
        self.left, self.taken = left - count, self.taken + count
        if template is None or count == template.count:
            return self._held.pop()
        rows = slice(template.count - left, template.count - left + count)
        part = template.fill([cut(column, rows) for column in template.columns])
        return materialize(part) if real else part

    def total(self) -> int:
        while self.left:
            self.taken, self.left = self.taken + self.left, 0
            self.advance()
        return self.taken


def zipped(objects: Mapping[Any, Iterator[Any]], by_rows: bool, real: bool) -> Iterator[dict[Any, Any]]:
    """Yield a dict of each side's next object. `by_rows`, objects are cut so that all in a dict have the same rows."""
    sides = {key: _Side(own, by_rows) for key, own in objects.items()}
    while True:
        for side in sides.values():
            side.advance()
        if not (count := min(side.left for side in sides.values())):
            break
        refusal = next((side.refusal for side in sides.values() if side.refusal), None)
        if refusal and not all(side.is_whole for side in sides.values()):
            raise refusal
        yield {key: side.take(side.left if refusal else count, real) for key, side in sides.items()}
    if any(side.left for side in sides.values()):
        counts = ", ".join(f"{key} has {side.total():,}" for key, side in sides.items())
        raise Unaligned(
            f"sources that are read side by side need equally many {'rows' if by_rows else 'objects'}, but {counts}",
            advice="Check that no file is missing."
            + ' To pair rows, pass split="rows" (--split rows).' * (not by_rows),
        )
