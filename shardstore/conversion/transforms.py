"""What a store knows of a transform: its name, and a digest of its source text, which may hold a secret."""

import ast
import functools
import inspect
import textwrap
from typing import Any

from ..store.records import digest

Identity = dict[str, str | None]


def identify(transform: Any) -> Identity | None:
    """Return a transform's `name` and `text`. The module does not count: a script's is "__main__" until imported."""
    if transform is None:
        return None
    numbers = []
    while isinstance(transform := inspect.unwrap(transform), functools.partial):
        arguments = [*enumerate(transform.args), *sorted(transform.keywords.items())]
        numbers += [(key, value) for key, value in arguments if type(value) in (bool, int, float)]
        transform = transform.func
    code = transform if hasattr(transform, "__qualname__") else type(transform)
    try:
        text = digest(_lambda_text(code) if code.__name__ == "<lambda>" else _text(code), numbers)
    except (OSError, TypeError, SyntaxError, ValueError):  # it is compiled, or was typed at a prompt
        text = None
    return {"name": code.__qualname__.rpartition("<locals>.")[2], "text": text}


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


def may_be_same(stored: Identity | None, given: Identity | None) -> bool:
    """Compare what both have."""
    if stored is None or given is None:
        return stored is given
    return all(stored[part] == given[part] for part in ("name", "text") if stored[part] and given[part])
