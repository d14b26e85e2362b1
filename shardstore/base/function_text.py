"""A function's source text, and the values outside of it that the text names."""

import ast
import contextlib
import functools
import inspect
import os
import textwrap
from types import CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda

_NOT_USERS = ("<frozen", os.path.dirname(os.__file__) + "/", os.path.dirname(os.path.dirname(__file__)) + "/")


@functools.lru_cache(16)
def _definitions(text: str) -> list[Definition]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Definition)]


@functools.lru_cache(1024)  # also so that an edit during a conversion changes nothing
def _find(code: CodeType, _file: str) -> tuple[str, Definition] | None:
    """Return the file's text and a function's place in it. None for one that was typed at a prompt."""
    starts = {(line, start) for line, _, start, end in code.co_positions() if line and start is not None and end}

    def rank(node: Definition) -> tuple[int, int]:  # among the lambdas of one line
        body = node.body if isinstance(node, ast.Lambda) else node
        first, last = (body.lineno, body.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
        return sum(first <= start < last for start in starts), node.col_offset

    def is_here(node: Definition) -> bool:
        first = [*getattr(node, "decorator_list", ()), node][0]
        return (first.lineno, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name)

    try:
        text = "".join(inspect.findsource(code)[0])
        return text, max(filter(is_here, _definitions(text)), key=rank)
    except (OSError, SyntaxError, ValueError):
        return None


def definition_of(function: FunctionType) -> Definition | None:
    """Return a function's syntax tree."""
    found = _find(function.__code__, function.__code__.co_filename)
    return found and found[1]


def text_of(code: Any) -> str | None:
    """Return a function's or a class's text. Of a lambda, not its line: that is the call of `convert`."""
    if code.__name__ == "<lambda>":
        found = _find(code.__code__, code.__code__.co_filename)
        return found and " ".join(str(ast.get_source_segment(*found)).split())
    try:
        return textwrap.dedent(inspect.getsource(code))
    except (OSError, TypeError, SyntaxError, ValueError):  # it is compiled, or was typed at a prompt
        return None


def syntax(node: Any) -> Any:
    """Return a tree as plain values. Unlike `ast.dump`, it leaves out the empty fields that each Python adds."""
    if isinstance(node, ast.AST):
        fields = ast.iter_fields(node)
        return type(node).__name__, [(name, syntax(part)) for name, part in fields if part not in (None, [])]
    return list(map(syntax, node)) if type(node) is list else node


class Picked(dict[str, Any]):
    """The attributes or entries of a value that a function names, where it never names the whole."""


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function has of the functions around it."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            cells[name] = cell.cell_contents
    return cells


def named_values(function: FunctionType) -> dict[str, Any]:
    """Return the outer variables that a function reads. Of `args.limit` or `config["limit"]`, only that part."""
    if (definition := definition_of(function)) is None:  # as in a worker, which gets no text
        return _with_names(set(_names_in(function.__code__)), function.__globals__, ()) | closure_of(function)
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    nodes = [node for statement in body for node in ast.walk(statement)]
    assigned = {node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)}
    assigned |= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    around = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    visible, found = function.__globals__ | closure_of(function), Picked()

    def pick(into: Picked, name: str, value: Any, node: ast.AST) -> None:
        match around.get(node):
            case ast.Attribute(attr=key) as outer if key in _own_attributes(value):
                label, part = key, vars(value)[key]
            case ast.Subscript(slice=ast.Constant(value=item)) as outer if type(value) is dict and item in value:
                label, part = ascii(item), value[item]
            case _:
                into[name] = value
                return
        if type(inner := into.setdefault(name, Picked())) is Picked:
            pick(inner, label, part, outer)

    for node in nodes:
        if isinstance(node, ast.Name) and node.id not in assigned and node.id in visible:
            pick(found, node.id, visible[node.id], node)
    return found


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if type(inner) is CodeType for name in _names_in(inner))]


def _with_names(names: set[str], space: Any, inside: tuple[Any, ...]) -> Picked:
    found = Picked({name: space[name] for name in names if name in space})
    for name, value in found.items():
        if inspect.ismodule(value) and value not in inside and _own_attributes(value):
            found[name] = _with_names(names, vars(value), (*inside, value))
    return found


def _own_attributes(value: Any) -> Any:
    if isinstance(value, type) or (inspect.ismodule(value) and not is_users(getattr(value, "__file__", None))):
        return ()
    return getattr(value, "__dict__", ())


def is_users(file: str | None) -> bool:
    """Whether code is the user's own, and not that of Python or of an installed package."""
    return file is not None and not file.startswith(_NOT_USERS) and "-packages/" not in file
