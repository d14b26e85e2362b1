"""What the pickle instructions that name, call or change something mean when no code may run."""

import _compat_pickle
import inspect
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...base.limits import (
    MAX_COLLISIONS,
    MAX_GLOBALS,
    MAX_KEY_DEPTH,
    MAX_KEY_PARTS,
    MAX_NAME,
    MAX_REPEATS,
    past_limit,
    watch_memory,
)
from ...errors import SourceError
from ...record import Origin, Placeholder, Record, absorb_state, new_record, placeholder
from ...tree.objects import MAPPINGS
from ..bytestream import Stream
from ..failures import NeedsCode, damaged, exactly, needs_code, summary
from ..job import Job
from ..walk import walk
from .allowed import allowed
from .by_value import is_code
from .standins import Internal, Load
from .stdlib import PASSIVE

_TEXT: set[type] = {str, bytes}
_ITEM_BYTES: dict[type, int] = {str: 1, bytes: 1, bytearray: 1, list: 16, tuple: 16, dict: 16, set: 16, frozenset: 16}


class Calls(ABC):
    """The state of one pickle. Constructors get it as their first argument."""

    def __init__(self, stream: Stream, job: Job, persistent: Callable[[Any], Any] | None = None) -> None:
        self.stream, self.job, self._allowed = stream, job, allowed()
        self.persistent = persistent or (lambda _: self.refuse("the persistent_load of its own Unpickler"))
        self.protocol = 0
        # Pickle makes an object and fills it in later. Most light values can only be made whole, so they
        # replace a stand-in. By id: the stand-in, and what replaced it.
        self.moved: dict[int, tuple[Any, Any]] = {}
        self.notes: dict[int, tuple[Any, Any]] = {}  # by id: a value, and what a later constructor must know of it
        self._names: set[str] = set()
        self._given: dict[int, Any] = {}  # the large values that constructors have had, by id
        self._repeated = 0
        self.may_share = False  # whether a value that can be large has been mentioned twice
        self._hashes: dict[int, list[Any]] = {}

    @abstractmethod
    def another(self, stream: Stream, persistent: Callable[[Any], Any] | None = None, dry: bool = False) -> Load:
        """Return an unpickler for a separate pickle of the same source. A dry one builds nothing."""

    @abstractmethod
    def load(self) -> Any:
        """Return the pickle's value, checked."""

    @abstractmethod
    def run(self) -> Any:
        """Return the pickle's value, which may still hold stand-ins."""

    def current(self, value: Any) -> Any:
        """Return what has replaced a value, or the value."""
        return self.moved[id(value)][1] if id(value) in self.moved else value

    def _count_shared(self, values: Iterable[Any], depth: int = 2) -> None:
        """Note what a constructor is about to go through. A file can hand it one large value any number of times."""
        for value in values if self.may_share else ():
            if (cls := type(value)) in _ITEM_BYTES:
                if len(value) > 64:
                    self._count_again(value, len(value) * _ITEM_BYTES[cls])
                elif depth and (cls is tuple or cls is dict):
                    self._count_shared(value if cls is tuple else value.values(), depth - 1)
            elif cls is np.ndarray and value.nbytes > 4096:  # many sparse matrices may share their indices
                self._count_again(value, value.nbytes // 64)

    def _count_again(self, value: Any, size: int) -> None:
        watch_memory()
        if id(value) in self._given:
            self._repeated += size
            if self._repeated > MAX_REPEATS:
                raise past_limit("the walk of shared parts: its pickle builds from the same values again and again")
        self._given[id(value)] = value

    def _construct(self, name: str, constructor: Callable[..., Any], *args: Any) -> Any:
        """Run one of our constructors. Each checks its values' types, and leaves their number and range to Python."""
        if self.may_share:
            self._count_shared(args)
        try:
            return constructor(self, *args)
        except (ValueError, LookupError, ArithmeticError) as error:
            raise _misfit(name, summary(error)) from error
        except TypeError:
            try:
                inspect.signature(constructor).bind(self, *args)
            except TypeError as error:
                raise _misfit(name, str(error)) from None
            raise

    def named(self, name: str) -> Placeholder:
        """Return the stand-in for a class or function."""
        if name not in self._names:
            self._names.add(name)
            if len(name) > MAX_NAME or len(self._names) > MAX_GLOBALS:
                raise past_limit(f"globals, {MAX_GLOBALS:,} of up to {MAX_NAME:,} characters each")
        return placeholder(name)

    def find(self, module: str, name: str) -> Any:
        """Return what a global stands for. Nothing is imported."""
        if self.protocol < 3:  # written with Python 2's names
            renamed = _compat_pickle.NAME_MAPPING.get((module, name))
            module, name = renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
        name = f"{module}.{name}"
        found = self.named(name)
        if self.job.survey:
            self.job.survey.names[name] = None
        return self._allowed.constants[name]() if name in self._allowed.constants else found

    def refuse(self, name: str, args: tuple[Any, ...] = (), error: NeedsCode | None = None) -> Record:
        """Stop at what needs the file's code. A survey goes on, with a stand-in."""
        if not self.job.survey:
            if not name.isprintable():  # trust=True would not help
                raise damaged("it names a function that no Python has")
            raise error or needs_code(name)
        self.job.survey.refused[name] = None
        return new_record(Origin(name, "call", args))

    def call(self, function: Any, args: Any) -> Any:
        """Stand in for `function(*args)`."""
        if type(args) is not tuple:
            raise damaged("a call's arguments are not a tuple")
        if type(function) is not Placeholder:
            name = _name_of(function)
            maker = self._allowed.instance_makers.get(name)
            return self._construct(name, maker, function, *args) if maker else self.refuse(name, args)
        name = function.stored_name
        maker = self._allowed.maker(name)
        if maker:
            try:
                return self._construct(name, maker, *args)
            except NeedsCode as error:
                return self.refuse(name, args, error)
        if name in PASSIVE or _is_foreign_class(name):
            return self.record(name, "call", args)
        return self.refuse(name, args)

    def record(self, name: str, how: str, args: tuple[Any, ...]) -> Record:
        return new_record(Origin(name, how, args))

    def new(self, cls: Any, args: Any, kwargs: Any = None) -> Any:
        """Stand in for `cls.__new__(cls, *args, **kwargs)`."""
        if type(cls) is not Placeholder:
            return self.refuse(_name_of(cls), exactly(args, tuple))
        record = self.record(cls.stored_name, "new", exactly(args, tuple))
        if kwargs is not None:
            self._count_shared([exactly(kwargs, dict)], 0)
            record.__origin__.kwargs = {exactly(name, str): value for name, value in kwargs.items()}
        return record

    def build(self, target: Any, state: Any) -> Any:
        """Give an object its state, and return it or what replaces it."""
        cls = type(target)
        if cls is Internal and target.finish:
            finish = target.finish
        elif cls is Record:
            finish = self._allowed.finisher(target.__origin__.name, state)
            if not finish:
                self._count_shared(state if type(state) is tuple and len(state) == 2 else [state], 0)
                absorb_state(target, state)
                return target
        elif cls is OrderedDict and type(state) is dict:  # a state_dict's _metadata
            self._count_shared([state], 0)
            if any(hasattr(OrderedDict, exactly(name, str)) for name in state):
                raise damaged("an attribute of an OrderedDict hides one of its methods")
            vars(target).update(state)
            return target
        elif is_code(target) or state is None or (type(state) is dict and not state):
            return target
        else:
            raise damaged(f"it sets attributes on {_name_of(target)}")
        try:
            result = self._construct(_name_of(target), finish, target, state)
        except NeedsCode as error:
            result = self.refuse(_name_of(target), (), error)
            absorb_state(result, state)
        if result is not target:
            self.moved[id(target)] = (target, result)
        return result

    def keys(self, keys: Iterable[Any]) -> list[Any]:
        """Check values that are about to be hashed and compared."""
        keys = list(keys)
        for key in keys:
            cls = type(key)
            if cls not in _TEXT and (cls is not int or key.bit_length() > 60):
                if (parts := _key_parts(key)) > 64:
                    self._count_again(key, 16 * parts)
                try:
                    alike = self._hashes.setdefault(hash(key), [])
                except TypeError:
                    raise damaged(f"found {cls.__name__} where a key belongs") from None
                if key not in alike:
                    alike.append(key)
                if len(alike) > MAX_COLLISIONS:
                    raise past_limit(f"keys that share one hash, {MAX_COLLISIONS:,}")
        return keys

    def set_items(self, target: Any, flat: list[Any]) -> Any:
        """Add keys and values, given by turns, to a mapping, and return it."""
        mapping = target
        if type(target) is Record:
            mapping = self._items(target, dict)
        elif type(target) not in MAPPINGS:
            if is_code(target):
                return target
            raise damaged(f"it sets items of {_name_of(target)}")
        if len(flat) % 2:
            raise damaged("a key has no value")
        items = dict(zip(self.keys(flat[::2]), flat[1::2]))
        for key, value in items.items():
            mapping[key] = value
        if len(items) != len(flat) // 2 and type(target) is not Record:  # a multidict does give a key twice
            raise reused_pickler("a dict in it has a key twice")
        return target

    def add_members(self, target: set[Any], members: list[Any]) -> set[Any]:
        """Add to a set, and return it."""
        expected = len(target) + len(members)
        target.update(self.keys(members))
        if len(target) != expected:
            raise reused_pickler("a set in it has a member twice")
        return target

    def extend(self, target: Any, items: list[Any]) -> None:
        if type(target) is Record:
            target = self._items(target, list)
        elif type(target) not in (list, deque):
            raise damaged(f"it appends to {_name_of(target)}")
        target.extend(items)

    def _items(self, record: Record, cls: type) -> Any:
        if record.__origin__.items is None:
            record.__origin__.items = cls()
        return exactly(record.__origin__.items, cls)

    def settle(self, value: Any) -> Any:
        """Check a finished value: no stand-in is left in it."""
        value = self.current(value)
        found = walk(value, watch=self.moved)
        while found.watched and not self.job.survey:
            # A cycle reached a stand-in before it was replaced.
            if not sum(self._repoint(container) for container in found.containers):
                raise SourceError(
                    "an array, frame or graph in it holds itself through a tuple or a key", advice="Break that cycle."
                )
            found = walk(value, watch=self.moved)
            self._count_again(value, 16 * found.steps)
        for other in found.others:
            if type(other) is Internal:
                self.refuse(other.name)
        return value

    def _repoint(self, container: Any) -> int:
        if type(container) is np.ndarray:
            places: Iterable[tuple[Any, Any]] = np.ndenumerate(container)
        elif type(container) in (list, deque):
            places = enumerate(container)
        elif type(container) in MAPPINGS:
            places = container.items()
        else:
            return 0
        stale = [(place, value) for place, value in places if id(value) in self.moved]
        for place, value in stale:
            container[place] = self.current(value)
        return len(stale)


class DryCalls(Calls):
    """Makes nothing, so that a pickle can be scanned for its persistent ids and its end."""

    def call(self, function: Any, args: Any) -> Any:
        return None

    def new(self, cls: Any, args: Any, kwargs: Any = None) -> Any:
        return None

    def build(self, target: Any, state: Any) -> Any:
        return None

    def set_items(self, target: Any, flat: list[Any]) -> Any:
        return None

    def add_members(self, target: set[Any], members: list[Any]) -> set[Any]:
        return target

    def extend(self, target: Any, items: list[Any]) -> None:
        pass


def reused_pickler(sign: str) -> SourceError:
    """Return the error for what a pickle does when it takes its own values for those of an earlier one."""
    return SourceError(
        sign,
        advice="Either it is damaged, or one Pickler was reused for several dumps, which is not supported: load "
        "those with one Unpickler, and save each with pickle.dump.",
    )


def _name_of(value: Any) -> str:
    if type(value) is Record:
        return value.__origin__.name
    if type(value) is Placeholder:
        return value.stored_name
    return value.name if type(value) is Internal else f"a {type(value).__name__}"


def _is_foreign_class(name: str) -> bool:
    """A class's arguments are its data. A function's are not, and the standard library's classes do things."""
    return name.rpartition(".")[2].lstrip("_")[:1].isupper() and name.partition(".")[0] not in sys.stdlib_module_names


def _misfit(name: str, cause: str) -> SourceError:
    return SourceError(
        f"it is damaged, or from a version of its library that shardstore does not know: what it gives {name} does "
        f"not fit ({cause})",
        advice="Copy it again, or load it with that library and save its contents anew.",
    )


def _key_parts(key: Any) -> int:
    level, parts = [key], 0
    for _ in range(MAX_KEY_DEPTH):
        inner: list[Any] = []
        for part in level:
            cls = type(part)
            if cls is tuple or cls is frozenset:
                parts += len(part)
                if parts > MAX_KEY_PARTS:
                    raise past_limit(f"a dict key or set member, {MAX_KEY_PARTS:,} parts")
                inner += part
            elif cls is slice:
                inner.append((part.start, part.stop, part.step))
        if not inner:
            return parts
        level = inner
    raise past_limit(f"nesting in a dict key or set member, {MAX_KEY_DEPTH} levels deep")
