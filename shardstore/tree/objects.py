"""Objects of any class: taken apart as pickle would, and restored when the user gives the class."""

import builtins
import copyreg
import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np

from ..base.library import libraries_of_class, library_named
from ..base.values import Foreign, TensorData, Undivided
from ..errors import SourceError
from ..record import METHOD, Origin, Placeholder, Record, absorb_state, new_record
from .plain import SPELLINGS

MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordereddict", defaultdict: "defaultdict", Counter: "counter"}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", deque: "deque"}
SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}

_LIGHT = {
    *(type(None), bool, float, complex, slice, np.ndarray, np.memmap, TensorData, Foreign, Record),
    *MAPPINGS,
    *SEQUENCES,
    *SETS,
    *SPELLINGS,
}

# Types that come back as themselves where they occur as values, as a defaultdict's factory does.
_HARMLESS = {
    f"{cls.__module__}.{cls.__qualname__}": cls
    for cls in (
        *(object, bool, float, complex, slice, np.ndarray),
        *MAPPINGS,
        *SEQUENCES,
        *SETS,
        *SPELLINGS,
        *np.sctypeDict.values(),
    )
}


def is_code(value: Any) -> bool:
    """Whether a value is a class or function, of which only the name is stored."""
    return isinstance(value, type | FunctionType | BuiltinFunctionType)


def name_of(code: Any) -> str:
    """Return the dotted name under which a class or function is stored."""
    if isinstance(code, Placeholder):
        return code.stored_name
    if not isinstance(code, type):
        bound = getattr(code, "__self__", None)
        if "<" in code.__qualname__ or not (bound is None or isinstance(bound, type(builtins))):
            raise SourceError(
                f"the function {code.__qualname__} is code, which a store never holds", advice="Leave it out."
            )
    return f"{code.__module__}.{code.__qualname__}"


def lighten(value: Any) -> Any:
    """Return a value as a builtin, an array, a TensorData, a Foreign or a Record. Its parts stay as they are."""
    cls: type = type(value)
    if cls is np.ndarray and value.dtype.hasobject and value.dtype.kind != "O":
        pass  # StringDType, or objects among its fields
    elif cls in _LIGHT or is_code(value) or isinstance(value, np.generic):
        return value
    if cls is Undivided:
        return lighten(value.content)
    if cls is EnumMember:
        return new_record(value.__origin__)
    for library in libraries_of_class(cls):
        if (light := library.take_apart(value)) is not None:
            return light
    return _to_record(value)


def is_member(record: Record) -> bool:
    """Whether a Record is made as an enum's member is: by a call with one plain value, and nothing else."""
    origin = record.__origin__
    bare = origin.how == "call" and not vars(record) and origin.state is None and origin.items is None
    return bare and len(origin.args) == 1 and _is_hashable(origin.args[0])


def _is_hashable(value: Any) -> bool:
    plain = (str, bytes, int, float, bool, type(None))
    return all(type(part) in plain for part in value) if type(value) is tuple else type(value) in plain


class EnumMember(Record):
    """A Record for an enum's member that is a key. It equals its value, or nothing could look it up."""

    __slots__ = ()

    def __init__(self, origin: Origin) -> None:
        self.__origin__ = origin

    def to(self, *args: Any, **kwargs: Any) -> Record:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return EnumMember, (self.__origin__,)  # a key needs its hash before any state is set

    def __hash__(self) -> int:
        return hash(self.__origin__.args[0])

    def __eq__(self, other: object) -> bool:
        return bool(
            self.__origin__ == other.__origin__ if type(other) is EnumMember else self.__origin__.args[0] == other
        )


def _to_record(value: Any) -> Record:
    cls = type(value)
    refusal = f"a {name_of(cls)} cannot be stored"
    advice = "Turn it into arrays or plain values first, or leave it out."
    try:
        reduced = value.__reduce_ex__(4)
    except Exception as error:
        raise SourceError(f"{refusal} ({error})", advice=advice) from error
    recipe: Any = (*reduced, None, None, None)[:5] if type(reduced) is tuple else [None] * 5
    maker, args, state, listed, mapped = recipe
    if isinstance(value, enum.Enum):
        origin = Origin(name_of(cls), "call", (value.value,))
    elif cls is MethodType:
        origin = Origin(METHOD, "call", args)
    elif maker is copyreg.__newobj__:  # type: ignore[attr-defined]
        origin = Origin(name_of(args[0]), "new", args[1:])
    elif maker is copyreg.__newobj_ex__:  # type: ignore[attr-defined]
        origin = Origin(name_of(args[0]), "new", args[1], args[2])
    elif isinstance(maker, type):
        origin = Origin(name_of(maker), "call", args)
    elif cls.__base__ and all(_is_pure_python(base) for base in cls.__mro__[:-1]):
        # Its own recipe needs a function, but all that it holds is in its attributes.
        origin, state, listed, mapped = Origin(name_of(cls)), object.__getstate__(value), None, None
    else:
        raise SourceError("only its library's code can rebuild it", place=refusal, advice=advice)
    if isinstance(value, tuple) and len(getattr(cls, "_fields", ())) == len(origin.args):
        origin.arg_names = tuple(getattr(cls, "_fields", ()))
    if listed is not None:
        origin.items = list(listed)
    elif mapped is not None:
        origin.items = dict(mapped)
    record = new_record(origin)
    absorb_state(record, state)
    return record


def _is_pure_python(cls: type) -> bool:
    members = vars(cls)
    declared = "__slots__" in members or "__dict__" in members or cls.__basicsize__ == cls.__mro__[1].__basicsize__
    return declared and not isinstance(members.get("__new__"), BuiltinFunctionType)


class Classes:
    """The classes that the user gave, by stored name. `stored` are the names that the store is known to hold."""

    def __init__(self, given: Iterable[Any] | Mapping[str, Any] = (), stored: Iterable[str] = ()) -> None:
        listed = not isinstance(given, Mapping)
        if listed and (isinstance(given, str) or not isinstance(given, Iterable)):
            raise TypeError("classes must be a list of classes, or a mapping from stored name to class")
        pairs: list[tuple[str, Any]] = [*given.items()] if isinstance(given, Mapping) else [("", cls) for cls in given]
        for name, cls in pairs:
            if not is_code(cls) or not isinstance(name, str):
                raise TypeError(f"classes must hold classes (under their stored names, in a mapping), not {cls!r}")
        self._named = {name or name_of(cls): cls for name, cls in pairs}
        # A class is often saved from __main__ and imported from elsewhere later. So one whose own name is not in
        # the store stands for the stored class of its bare name.
        stored = dict.fromkeys(stored)
        spare: dict[str, dict[Any, None]] = {}
        for name, cls in self._named.items():
            if name not in stored:
                spare.setdefault(cls.__name__ if listed else name, {})[cls] = None
        self._bare = {bare: cls for bare, (cls, *others) in spare.items() if not others}
        for bare, candidates in spare.items():
            names = [name for name in stored if name not in self._named and name.rpartition(".")[2] == bare]
            if len(names) * len(candidates) > 1:
                raise ValueError(
                    f"classes= cannot be matched by the name {bare!r}: the store has {names}, and "
                    f"{list(map(name_of, candidates))} is given. Say which is which: classes={{{names[0]!r}: {bare}}}."
                )
        if listed and len({cls for _, cls in pairs}) > len(self._named):
            raise ValueError("two of classes= have one name. Give one of them, or a mapping from stored name to class.")

    def __bool__(self) -> bool:
        return bool(self._named)

    def __or__(self, other: "Classes") -> "Classes":
        both = Classes()
        both._named, both._bare = self._named | other._named, self._bare | other._bare
        if differing := [name for name, cls in self._named.items() if both._named[name] is not cls]:
            raise ValueError(f"the stores were opened with two classes for {differing[0]!r}. Pass classes= for all.")
        return both

    def __contains__(self, cls: object) -> bool:
        return any(cls is given for given in self._named.values())

    def __call__(self, name: str) -> Any:
        """Return the class for a stored name, or None."""
        return self._named.get(name, self._bare.get(name.rpartition(".")[2]))

    def value(self, name: str) -> Any:
        """Return what a name that occurs as a value stands for, or None."""
        owner_name, _, member = name.rpartition(".")
        owner = self(owner_name)
        if isinstance(owner, enum.EnumType) and member in owner.__members__:
            return owner[member]
        found = _HARMLESS.get(name, self(name))
        return library.find_value(name) if found is None and (library := library_named(name)) else found


def imported_enum(name: str) -> Any:
    """Return the enum of this dotted name if the program has imported it, or None. Nothing is imported or called."""
    parts = name.split(".")
    for cut in range(1, len(parts)):
        found: Any = sys.modules.get(".".join(parts[:cut]))
        for part in parts[cut:]:
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, enum.EnumType):
            return found
    return None


def create(cls: Any, origin: Origin) -> Any:
    """Make an object of a given class as pickle would, without its state."""
    if origin.how == "call":
        return cls(*origin.args)
    if origin.how == "new":
        return cls.__new__(cls, *origin.args, **origin.kwargs)
    return _HARMLESS[f"builtins.{origin.how}"].__new__(cls, *origin.args)


def restore(instance: Any, origin: Origin, attributes: dict[str, Any]) -> None:
    """Give a new object its items and its state, as pickle would."""
    if isinstance(origin.items, dict):
        for key, item in origin.items.items():
            instance[key] = item
    elif origin.items:
        instance.extend(origin.items)
    state = origin.state
    if origin.slots is not None:
        slots = {name: attributes.pop(name) for name in origin.slots if name in attributes}
        state = (attributes or None, slots)
    elif attributes:
        state = attributes
    if state is None:
        return
    set_state: Callable[[Any], None] | None = getattr(type(instance), "__setstate__", None) and instance.__setstate__
    if set_state:
        set_state(state)
        return
    for part in state if type(state) is tuple else [state]:
        for name, value in (part or {}).items():
            # A class may have gained or lost its slots since the file was written.
            if isinstance(getattr(type(instance), name, None), MemberDescriptorType):
                object.__setattr__(instance, name, value)
            else:
                vars(instance)[name] = value
