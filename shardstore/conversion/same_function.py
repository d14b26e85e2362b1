"""Whether a transform or a reader is the one that made a store. `RULES` decides it."""

import dis
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..base.function_settings import Setting, Settings
from ..base.function_text import closure_of, text_of
from ..store.records import digest

ROLES = ("reader", "transform")

Identity = dict[str, Any]  # as a record has it: `name`, `text`, `settings` and `state`


class Function(NamedTuple):
    """A function as it is at the start of a call."""

    name: str  # without its module: a script's is "__main__" until it is imported
    text: str | None
    settings: Setting
    first_settings: str | None  # what a record without `state` would have

    @classmethod
    def of(cls, function: Any, settings: Settings) -> "Function":
        bound: list[tuple[Any, Any]] = []
        while isinstance(function := inspect.unwrap(function), functools.partial):
            bound += [*enumerate(function.args), *sorted(function.keywords.items())]
            function = function.func
        code = function if hasattr(function, "__qualname__") else type(function)
        text = text_of(code)
        text = text and digest(text, [(key, value) for key, value in bound if type(value) in (bool, int, float)])
        name = code.__qualname__.rpartition("<locals>.")[2]
        return cls(name, text, settings.first, _first_settings(function, dict(bound)))

    def identity(self, state: Collection[str] | None) -> Identity:
        """Return what a record holds, if the parts at the paths `state` are no settings."""
        if state is None:
            return {"name": self.name, "text": self.text, "settings": self.first_settings, "state": None}
        settings = _slow_digest(self.settings.without(state).whole)
        return {"name": self.name, "text": self.text, "settings": settings, "state": sorted(state)}


@functools.lru_cache(64)
def _slow_digest(text: str) -> str:
    """A setting may be a password, and stores get published, so each guess must cost."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"shardstore settings", 50_000).hex()[:16]


def _first_settings(function: Any, found: dict[Any, Any]) -> str | None:
    """Return the digest that 0.2.0 recorded: of short, plain values whose names are not those of secrets."""

    def is_plain(value: Any) -> bool:
        if type(value) is tuple:
            return all(map(is_plain, value))
        return value is None or isinstance(value, bool | int | float) or (type(value) is str and len(value) <= 16)

    owner = getattr(function, "__self__", function)
    if inspect.isfunction(function):
        assigned = {one.argval for one in dis.get_instructions(function) if one.opname == "STORE_DEREF"}
        found |= {name: value for name, value in closure_of(function).items() if name not in assigned}
    elif inspect.isfunction(constructor := type(owner).__init__):
        names = inspect.signature(constructor).parameters
        found |= {name: value for name, value in getattr(owner, "__dict__", {}).items() if name.lstrip("_") in names}
    secret = re.compile("key|secret|token|pass|auth|pin", re.IGNORECASE)
    plain = [(name, value) for name, value in found.items() if is_plain(value) and not secret.search(str(name))]
    return digest(plain) if plain else None


class Difference(NamedTuple):
    """Why a call does not fit a store, and a way out that only this cause has."""

    cause: str
    advice: str = ""


class _Pair(NamedTuple):
    """A store's transform or reader, and the call's."""

    stored: Identity
    given: Identity
    other_values: Callable[[], str | None]  # runs the functions again, and names a source for which values differ

    def differs(self, part: str) -> bool:
        """What one of them lacks, as a compiled function does a text, counts as equal."""
        old, new = self.stored.get(part), self.given.get(part)
        return bool(old and new) and old != new


class _Rule(NamedTuple):
    is_waived: bool  # by same_functions=True
    holds: Callable[[_Pair], Any]
    cause: str


# The first that holds is why the two are not the same.
RULES = (
    _Rule(False, lambda pair: pair.given and not pair.stored, "it was made without a {role}"),
    _Rule(False, lambda pair: pair.stored and not pair.given, "it was made with {called}"),
    _Rule(
        False, lambda pair: pair.differs("input"), "its {role} got {old[input]}, and this one would get {new[input]}"
    ),
    _Rule(True, lambda pair: pair.differs("name"), "it was made with {called}"),
    _Rule(True, lambda pair: pair.differs("text"), "it was made with {called}, whose source text was another"),
    _Rule(True, lambda pair: pair.other_values(), "its {roles} gave other values for {found} than this one does"),
    _Rule(
        True,
        lambda pair: pair.stored["state"] == pair.given["state"] and pair.differs("settings"),
        "its {role} had other settings, or other helper functions",
    ),
)
_WAIVER = "If it does what it did, as after a new password or name, pass same_functions=True (--same-functions)."


def function_difference(
    stored: Mapping[str, Any], given: Mapping[str, Any], other_values: Callable[[], str | None], same_functions: bool
) -> Difference | None:
    """Say how the functions in two sets of options differ. Those `given` are a `Function` each, or a record's."""
    pairs = {}
    for role in ROLES:
        old, new = stored.get(role) or {}, given.get(role) or {}
        new = new.identity(old.get("state")) if isinstance(new, Function) else new
        if role == "transform" and old and new:
            old, new = old | {"input": stored.get("input")}, new | {"input": given.get("input")}
        if role in given and (old or new):
            pairs[role] = _Pair(old, new, other_values)
    for rule in RULES:
        for role, pair in () if rule.is_waived and same_functions else pairs.items():
            if found := rule.holds(pair):
                called = f"the {role} {pair.stored['name']}" if pair.stored.get("name") else f"a {role}"
                words = {"role": role, "roles": " or ".join(pairs), "called": called, "found": found}
                return Difference(rule.cause.format(**words, old=pair.stored, new=pair.given), _WAIVER * rule.is_waived)
    return None
