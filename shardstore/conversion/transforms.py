"""What a store knows of a transform: its name, and a digest of its source text, which may hold a secret."""

import ast
import contextlib
import dis
import functools
import inspect
import re
import textwrap
from typing import Any

from ..store.records import digest

Identity = dict[str, str | None]

_SECRET = re.compile("key|secret|token|pass|auth|pin", re.IGNORECASE)


def identify(transform: Any) -> Identity | None:
    """Return a transform's `name`, `text` and `settings`. Not its module: a script's is "__main__" until imported."""
    if transform is None:
        return None
    numbers = []
    settings: dict[Any, Any] = {}
    while isinstance(transform := inspect.unwrap(transform), functools.partial):
        arguments = [*enumerate(transform.args), *sorted(transform.keywords.items())]
        numbers += [(key, value) for key, value in arguments if type(value) in (bool, int, float)]
        settings |= dict(arguments)
        transform = transform.func
    code = transform if hasattr(transform, "__qualname__") else type(transform)
    try:
        text = digest(_lambda_text(code) if code.__name__ == "<lambda>" else _text(code), numbers)
    except (OSError, TypeError, SyntaxError, ValueError):  # it is compiled, or was typed at a prompt
        text = None
    return {
        "name": code.__qualname__.rpartition("<locals>.")[2],
        "text": text,
        "settings": _settings(transform, settings),
    }


def _settings(transform: Any, given: dict[Any, Any]) -> str | None:
    """Return a digest of the plain values that a transform was made with. One that may be a secret is left out."""
    owner = getattr(transform, "__self__", transform)
    if inspect.isfunction(transform):
        changed = {one.argval for one in dis.get_instructions(transform) if one.opname == "STORE_DEREF"}
        for name, cell in zip(transform.__code__.co_freevars, transform.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is empty
                given |= {} if name in changed else {name: cell.cell_contents}
    elif inspect.isfunction(constructor := type(owner).__init__):
        # Other attributes are its state, such as a count of calls.
        names = inspect.signature(constructor).parameters
        given |= {name: value for name, value in getattr(owner, "__dict__", {}).items() if name.lstrip("_") in names}
    plain = [(name, value) for name, value in given.items() if _is_plain(value) and not _SECRET.search(str(name))]
    return digest(plain) if plain else None


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float) or (type(value) is str and len(value) <= 16)


def _text(code: Any) -> str:
    return textwrap.dedent(inspect.getsource(code))


def _lambda_text(function: Any) -> str:
    """The rest of its line is the call of `convert`, which differs between a first run and an append."""
    code, text = function.__code__, "".join(inspect.findsource(function)[0])
    starts = {(line, start) for line, _, start, end in code.co_positions() if line and start is not None and end}

    def rank(node: ast.Lambda) -> tuple[int, int]:
        first, last = (node.body.lineno, node.body.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
        return sum(first <= start < last for start in starts), node.col_offset

    lambdas = [
        one for one in ast.walk(ast.parse(text)) if type(one) is ast.Lambda and one.lineno == code.co_firstlineno
    ]
    return " ".join(str(ast.get_source_segment(text, max(lambdas, key=rank))).split())


def may_be_same(stored: Identity | None, given: Identity | None, *also: str) -> bool:
    """Compare what both have."""
    if stored is None or given is None:
        return stored is given
    return all(stored[part] == given[part] for part in ("name", "text", *also) if stored[part] and given[part])
