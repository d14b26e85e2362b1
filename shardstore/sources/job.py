"""The options and the running totals of reading one source."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tree.rebuild import materialize
from .limits import Budget


class Skipped(NamedTuple):
    """A file or an archive member that was left out."""

    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"


@dataclass
class Survey:
    """What `peek` learns on the way. The dicts are ordered sets."""

    kinds: dict[str, None] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)
    refused: dict[str, None] = field(default_factory=dict)  # the names that only trust=True would run


@dataclass
class Job:
    """With a `survey`, what needs the file's code becomes a stand-in, and large arrays are only outlined."""

    budget: Budget
    trust: bool = False
    piecewise: bool = False
    on_skip: Callable[[Skipped], None] | None = None
    survey: Survey | None = None
    real: bool = False
    on_read: Callable[[int, bytes], None] | None = None
    on_member: Callable[[str], None] | None = None
    is_real: bool = False  # whether the value that was just loaded has nothing light in it

    def finish(self, value: Any) -> Any:
        """Return the value that was just loaded, as it is wanted: light or real."""
        is_real, self.is_real = self.is_real, False
        # Rebuilding what the file's own code loaded would turn its objects into Records.
        return materialize(value) if self.real and not is_real else value

    def note(self, kind: str) -> None:
        if self.survey:
            self.survey.kinds[kind] = None

    def enter(self, *members: str) -> None:
        if self.on_member:
            self.on_member(": ".join(members))

    def skip(self, source: str, reason: str) -> None:
        if self.on_skip:
            self.on_skip(Skipped(source, reason))
