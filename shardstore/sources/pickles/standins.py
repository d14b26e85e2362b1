"""What the unpickler's constructors have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...record import Placeholder
from ..failures import exactly, needs_code

# Stands for a global that is called: takes the unpickler, then the call's arguments.
Maker = Callable[..., Any]
# Takes the unpickler, a new Record and its state, and returns what replaces the Record.
Finisher = Callable[[Any, Any, Any], Any]


@dataclass(eq=False, slots=True)
class Internal:
    """A step on the way to a value, such as a storage. One that is left in the result needs the library's code."""

    name: str  # the global that it came from
    content: Any = None
    finish: Callable[[Any, "Internal", Any], Any] | None = None  # takes its state, and returns what replaces it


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
