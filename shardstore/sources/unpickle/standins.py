"""What the unpickler's constructors have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from ...record import Placeholder, Record
from ..bytestream import Stream
from ..failures import exactly, needs_code
from ..job import Job


class Load(Protocol):
    """What a constructor may ask of the unpickler. `Calls` and `Unpickler` describe each."""

    stream: Stream
    job: Job
    notes: dict[int, tuple[Any, Any]]

    def another(self, stream: Stream, persistent: Callable[[Any], Any] | None = ..., dry: bool = ...) -> "Load": ...
    def load(self) -> Any: ...
    def run(self) -> Any: ...
    def named(self, name: str) -> Placeholder: ...
    def refuse(self, name: str, args: tuple[Any, ...] = ...) -> Record: ...
    def record(self, name: str, how: str, args: tuple[Any, ...]) -> Record: ...
    def call(self, function: Any, args: Any) -> Any: ...
    def new(self, cls: Any, args: Any, kwargs: Any = ...) -> Any: ...
    def build(self, target: Any, state: Any) -> Any: ...
    def keys(self, keys: Iterable[Any]) -> list[Any]: ...
    def set_items(self, target: Any, flat: list[Any]) -> Any: ...


# Stands for a global that is called: takes the unpickler, then the call's arguments.
Maker = Callable[..., Any]
# Takes the unpickler, a new Record and its state, and returns what replaces the Record.
Finisher = Callable[[Load, Any, Any], Any]


@dataclass(eq=False, slots=True)
class Internal:
    """A step on the way to a value, such as a storage. One that is left in the result needs the library's code."""

    name: str  # the global that it came from
    content: Any = None
    finish: Finisher | None = None  # takes its state, and returns what replaces it


def class_name(value: Any) -> str:
    """Return the name of a class or function that is given as an argument."""
    if type(value) is Internal:
        raise needs_code(value.name)
    return exactly(value, Placeholder).stored_name


def as_bytes(value: Any) -> bytes | bytearray:
    """Return raw data, which Python 2 wrote as a str."""
    if type(value) is str:
        return value.encode("latin-1")
    return value if type(value) is bytearray else exactly(value, bytes)


def under(modules: str, makers: dict[str, Any]) -> dict[str, Any]:
    """Return a table with its names in each of these modules: libraries move things between versions."""
    return {f"{module}.{name}": maker for module in modules.split() for name, maker in makers.items()}
