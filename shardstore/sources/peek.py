"""A description of a source, made without running anything."""

import reprlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from ..base.sizes import format_size
from ..base.values import Foreign, TensorData
from ..errors import printable
from ..record import Placeholder, Record
from ..tree.nodes import key_label
from ..tree.objects import MAPPINGS, lighten
from .find.search import Given, Source, find_sources
from .job import Job, Survey
from .read import read_objects
from .split import fitting_splits
from .unpickle.standins import Internal

_MAX_OBJECTS = 1000
_MAX_LINES = 120
_MAX_DEPTH = 7
_MAX_FIELDS = 24
_MAX_ITEMS = 3
_MAX_NAMES = 100
_MAX_WIDTH = 160


def _describe(value: Any) -> tuple[str, list[tuple[str, Any]], int]:
    """Return a value's line, its first children, and the number of all its children."""
    cls = type(value)
    if cls is TensorData:
        return f"tensor {value.dtype} {list(value.array.shape)}" + " requires_grad" * value.requires_grad, [], 0
    if cls is np.ndarray and value.dtype.kind != "O":
        return f"array {value.dtype} {list(value.shape)}", [], 0
    if cls is np.ndarray or cls in (list, tuple, deque, set, frozenset):
        count = value.size if cls is np.ndarray else len(value)
        first = islice(value.flat if cls is np.ndarray else value, 8 if cls is tuple and count <= 8 else _MAX_ITEMS)
        line = f"array object {list(value.shape)}" if cls is np.ndarray else f"{cls.__name__} of {count:,}"
        return line, [(str(position), item) for position, item in enumerate(first)], count
    if cls in MAPPINGS or cls is Foreign:
        mapping = value.parts if cls is Foreign else value
        first = islice(mapping.items(), _MAX_FIELDS if len(mapping) <= 4 * _MAX_FIELDS else _MAX_ITEMS)
        line = f"{cls.__name__} of {len(mapping):,}"
        if cls is Foreign:
            line = " ".join(
                [value.kind, *(value.meta[key] for key in ("class", "name", "format", "layout") if key in value.meta)]
            )
        return line, [(key_label(key), item) for key, item in first], len(mapping)
    if cls is Record:
        origin = value.__origin__
        extras = [
            (name, part) for name, part in (("(items)", origin.items), ("(state)", origin.state)) if part is not None
        ]
        children = [*((f"(argument {i})", arg) for i, arg in enumerate(origin.args)), *vars(value).items(), *extras]
        return f"{'call of' if origin.how == 'call' else 'object'} {origin.name}", children[:_MAX_FIELDS], len(children)
    if cls is Placeholder or cls is Internal:
        return f"reference to {value.stored_name if cls is Placeholder else value.name}", [], 0
    if cls in (str, bytes, bytearray):
        return f"{cls.__name__} {value[:60]!r}" + f"... ({len(value):,} long)" * (len(value) > 60), [], 0
    if value is None or cls in (slice, range) or (cls is int and value.bit_length() > 256):
        return "None" if value is None else cls.__name__, [], 0
    return f"{cls.__name__} {reprlib.repr(value) if not isinstance(value, np.generic) else value}", [], 0


def _lines(label: str, value: Any, above: tuple[int, ...]) -> Iterator[str]:
    indent = "  " * (len(above) + 1)
    line, children, count = _describe(lighten(value))
    again = id(value) in above
    yield f"{indent}{label[:60]}{line}" + " (the one above)" * again
    if not again and len(above) < _MAX_DEPTH:
        for name, child in children:
            yield from _lines(f"{name[:58]}: ", child, (*above, id(value)))
        if count > len(children):
            yield f"{indent}  ... {count - len(children):,} more"


def _tree(value: Any) -> list[str]:
    lines = list(islice(_lines("", value, ()), _MAX_LINES + 1))
    return lines if len(lines) <= _MAX_LINES else [*lines[:-1], "  ..."]


def _names(title: str, names: Mapping[str, None]) -> list[str]:
    more = [f"  ... {len(names) - _MAX_NAMES:,} more"] if len(names) > _MAX_NAMES else []
    return [title, *(f"  {name}" for name in sorted(names)[:_MAX_NAMES]), *more]


def peek(given: Given, stored: Callable[[Source], Iterable[Any]] | None = None) -> str:
    """Describe a source: its kind, its first object's tree, the globals that it names, and the splits that fit.

    For a folder or a glob, this describes the first source in it. `stored` gives the samples of one that is a store.
    """
    sources, skipped = find_sources(given)
    source, survey = sources[0], Survey()
    lines = []
    if len(sources) > 1 or skipped:
        total = format_size(sum(each.size for each in sources))
        lines = [f"{len(sources):,} sources ({total}), and {len(skipped):,} other files skipped. The first:"]
    if source.is_store and stored:
        samples: Any = stored(source)
        lines += [source.name, f"Kind: a store; {format_size(source.size)}; {len(samples):,} samples"]
        return printable(*lines, *(["First sample:", *_tree(samples[0])] if len(samples) else []))
    count, tree, splits = 0, [], {}
    for value in islice(read_objects(source, Job(survey=survey)), _MAX_OBJECTS + 1):
        if not count:
            tree, splits = _tree(value), fitting_splits(value)
        count += 1
        del value
    objects = (
        f"more than {_MAX_OBJECTS:,} objects (the rest were not read)"
        if count > _MAX_OBJECTS
        else f"{count:,} object{'s' * (count != 1)}"
    )
    lines += [source.name, f"Kind: {', '.join(survey.kinds)}; {format_size(source.size)}; {objects}"]
    lines += ["First object:" if count > 1 else "Object:", *tree]
    lines += _names("Globals named:", survey.names) if survey.names else ["Globals named: none"]
    if survey.refused:
        lines += _names("Converting it needs trust=True (--trust), which would run:", survey.refused)
    lines += ["Samples from this object:", "  split=None: 1"]
    lines += [f'  split="{name}": {samples:,}' for name, samples in splits.items()]
    return printable(*(line if line is source.name else line[:_MAX_WIDTH] for line in lines))
