"""Stand-ins for objects and classes that a file names and that are never imported."""

import copy
import copyreg
import reprlib
from collections import UserDict, UserList, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from .base.library import libraries_of_class
from .errors import printable

METHOD = "types.MethodType"  # the name of a Record for a bound method, whose arguments are the object and a name


@dataclass
class Origin:
    """What pickle needs, besides the attributes, to make the real object again."""

    name: str = ""  # "module.QualifiedName"
    how: str = "new"  # "new": cls.__new__(cls, *args); "call": cls(*args); a builtin's name: base.__new__(cls, *args)
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    arg_names: tuple[str, ...] = ()  # a namedtuple's fields, where they are known
    slots: tuple[str, ...] | None = None  # the attributes that were slots
    state: Any = None  # a state that is not a set of attributes
    items: list[Any] | dict[Any, Any] | None = None  # the contents of a list or dict subclass


class Record:
    """An object whose class was not given: it has the same attributes, and `to(device)`.

    One that was a dict, UserDict, list or namedtuple can also be indexed and iterated.

    >>> Record(label=3).label
    3
    """

    __slots__ = ("__dict__", "__origin__", "__weakref__")
    __origin__: Origin

    def __init__(self, /, **attributes: Any) -> None:
        self.__origin__ = Origin("shardstore.Record")
        vars(self).update(attributes)

    def to(self, *args: Any, **kwargs: Any) -> "Record":
        """Return a copy with `.to(...)` applied to every tensor and graph in it."""
        return map_movable(self, lambda value: value.to(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        origin = self.__origin__
        if name in origin.arg_names:
            return origin.args[origin.arg_names.index(name)]
        mapping = origin.items if isinstance(origin.items, dict) else wrapped_dict(self)
        if mapping is not None and name in ("keys", "values", "items", "get"):
            return getattr(mapping, name)
        if mapping is not None and name in mapping:  # most dict subclasses exist to allow this
            return mapping[name]
        raise AttributeError(
            f"this Record stands in for {printable(origin.name)} and has no attribute {name!r} "
            f"(it has {list(vars(self))}). For methods and properties, pass the class: "
            "shardstore.open(url, classes=[...])."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A defaultdict can be copied only if its factory is callable.
        raise TypeError(
            f"this Record stands in for {printable(self.__origin__.name)}. To call it, pass its class in classes=."
        )

    def __getitem__(self, key: Any) -> Any:
        return _contents(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(_contents(self))

    def __len__(self) -> int:
        return len(_contents(self))

    def __bool__(self) -> bool:
        return self.__origin__.items is None or bool(self.__origin__.items)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        origin = self.__origin__
        unnamed = [*origin.args, *(part for part in (origin.items, origin.state) if part is not None)]
        parts = [*map(reprlib.repr, unnamed), *(f"{key}={reprlib.repr(value)}" for key, value in vars(self).items())]
        return printable(f"Record[{origin.name}]({', '.join(parts)})")


def wrapped_dict(record: Record) -> dict[Any, Any] | None:
    """Return the items of what was a UserDict. A pickle names no base classes, so this goes by its `data`."""
    data = vars(record).get("data")
    return data if isinstance(data, dict) else None


def _contents(record: Record) -> Any:
    origin = record.__origin__
    if origin.items is not None:
        return origin.items
    if origin.args:
        return origin.args[0] if origin.how == "tuple" else origin.args
    if (mapping := wrapped_dict(record)) is not None:
        return mapping
    raise TypeError(
        f"this Record stands in for {printable(origin.name)} and holds attributes, not items. "
        "For the class's own methods, pass it: shardstore.open(url, classes=[...])."
    )


def new_record(origin: Origin) -> Record:
    """Return a Record without attributes."""
    record = Record.__new__(Record)
    record.__origin__ = origin
    return record


def absorb_state(record: Record, state: Any) -> None:
    """Take in a pickled state: as attributes where it is made of names, and otherwise as it is."""

    def named(part: Any) -> bool:
        return type(part) is dict and bool(part) and all(type(key) is str for key in part)

    if named(state):
        vars(record).update(state)
    elif (
        type(state) is tuple
        and len(state) == 2
        and named(state[1])
        and (state[0] is None or (named(state[0]) and state[0].keys().isdisjoint(state[1])))
    ):
        vars(record).update(state[0] or {}, **state[1])
        record.__origin__.slots = tuple(state[1])
    else:
        record.__origin__.state = state


class Placeholder(type):
    """Stands in for a class or function that occurs as a value. `stored_name` is its dotted name."""

    stored_name: str

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"{printable(cls.stored_name)} was stored by name only. Pass it: shardstore.open(url, classes=[...])."
        )

    def __repr__(cls) -> str:
        return f"<placeholder for {printable(cls.stored_name)}>"


@lru_cache(maxsize=4096)
def placeholder(name: str) -> Placeholder:
    """Return the stand-in for the class or function with this dotted name."""
    return Placeholder("Placeholder", (), {"stored_name": name})


copyreg.pickle(Placeholder, lambda cls: (placeholder, (cls.stored_name,)))


def map_movable(tree: Any, move: Callable[[Any], Any], classes: Container[type] = ()) -> Any:
    """Copy a tree, applying `move` to whatever has a `to` method of its own, such as tensors and graphs.

    It looks into containers, Records, dataclasses, namespaces and instances of `classes`.
    """
    return _moved(move, classes, {}, tree)


def _moved(move: Callable[[Any], Any], classes: Container[type], done: dict[int, Any], value: Any) -> Any:
    cls: type = type(value)
    if id(value) in done:
        return done[id(value)]
    visit = partial(_moved, move, classes, done)  # a nested function would refer to itself, and keep the trees alive
    if cls is not Record and callable(getattr(cls, "to", None)):
        for library in libraries_of_class(cls):
            if (result := library.move(value, move, visit)) is not None:
                break
        else:
            result = move(value)
        done[id(value)] = result
    elif isinstance(value, tuple):
        moved = [visit(item) for item in value]
        make = cls if hasattr(cls, "n_sequence_fields") else partial(tuple.__new__, cls)  # as topk's result has
        result = make(moved) if any(new is not old for new, old in zip(moved, value)) else value
        result = done.setdefault(id(value), result)  # within a cycle, it has been made already
    elif isinstance(value, dict | UserDict | list | UserList | deque):
        result = done[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict | UserDict) else enumerate(value):
            result[key] = visit(item)
        if isinstance(value, dict | list) and hasattr(value, "__dict__"):  # an attribute dict has its items twice
            vars(result).update({name: visit(item) for name, item in vars(value).items()})
    elif (cls in (Record, SimpleNamespace) or is_dataclass(cls) or cls in classes) and not isinstance(value, Enum):
        result = done[id(value)] = copy.copy(value)
        state: Any = object.__getstate__(value)
        for part in state if isinstance(state, tuple) else [state]:
            for name, item in (part or {}).items():
                object.__setattr__(result, name, visit(item))
    else:
        result = value
    return result
