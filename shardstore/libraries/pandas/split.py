"""Choosing a frame's columns, and cutting pandas objects into rows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.values import Fields, Foreign, Path, WithGaps
from ...errors import SourceError
from ...tree.fields import chosen_keys, described
from ...tree.flatten import flatten
from ...tree.leaves import ROW_LABEL_DTYPE, encode
from ...tree.nodes import key_label, path_text
from ...tree.objects import lighten
from ...tree.rebuild import materialize
from ..numpy.pickles import objects
from .forms import (
    LENGTH_PARTS,
    as_list,
    cells,
    frame_columns,
    frame_form,
    index_form,
    is_default,
    length,
    take,
    timestamp_form,
)

_MAX_BARE_RANGE = 10_000_000


def _labels(frame: Foreign) -> dict[Any, Any]:
    """Return each column's label by the name of its part."""
    labels = as_list(frame.parts["__columns__"]) if "__columns__" in frame.parts else None
    return {name: name if labels is None else labels[name] for name in frame_columns(frame)}


def field_keys(foreign: Foreign) -> Iterable[Any]:
    return _labels(foreign).values() if foreign.kind == "pandas.frame" else ()


def keep_fields(frame: Foreign, fields: Fields) -> Foreign | None:
    if frame.kind != "pandas.frame":
        return None
    labels, columns = _labels(frame), frame_columns(frame)
    names = chosen_keys(columns, fields, lambda name: key_label(labels[name]))
    kept = {name: columns[name] for name in names}
    others = {name: part for name, part in frame.parts.items() if name not in columns}
    if "__columns__" in others and len(names) == len(columns) and names != list(columns):
        # A frame that has all its columns gives them its labels in turn.
        kept = dict(enumerate(kept.values()))
        others["__columns__"] = lighten(materialize(others["__columns__"]).take(names))
    return replace(frame, parts=kept | others)


def _column(values: Any) -> Any:
    """Times with a zone are one light form whose value is a column, which is far faster than one for each."""
    values = values.parts["values"] if type(values) is Foreign and values.kind == "pandas.index" else values
    if type(values) is Foreign and values.kind == "pandas.zoned":
        times, present = timestamp_form(values.parts["values"], values.parts["zone"]), ~np.isnat(values.parts["values"])
        return times if present.all() else WithGaps(times, present)
    return cells(values)


def _frame_rows(frame: Foreign) -> dict[Any, Any]:
    named = [(label, _column(frame.parts[name])) for name, label in _labels(frame).items()]
    index = frame.parts.get("__index__")
    if index is not None and index.kind == "pandas.multiindex":
        for number, (level, codes, name) in enumerate(zip(*index.parts.values())):
            named.append((f"level_{number}" if name is None else name, take(level, codes)))
    elif index is not None and not is_default(index) and named:
        name, labels = index.parts["name"], _column(index)
        if name is None and type(labels) is np.ndarray and labels.dtype == ROW_LABEL_DTYPE:
            labels = labels.view(ROW_LABEL_DTYPE)
        named.append(("index" if name is None else name, labels))
    if "__attrs__" in frame.parts and named:
        named.append(("attrs", [frame.parts["__attrs__"]] * length(next(iter(frame_columns(frame).values()), index))))
    result: dict[Any, Any] = {}
    for position, (label, column) in enumerate(named):
        for word in label if type(label) is tuple else [label]:
            if word is not None and encode(word) is None:  # only a plain value can be a key that tells fields apart
                raise SourceError(
                    f'split="rows" would lose a DataFrame\'s label {position}, {described(lighten(word))}',
                    advice="Make its labels text with transform= (--transform), as frame.rename(columns=str) does.",
                )
        while label in result:
            label = f"{label}.{position}"
        result[label] = column
    return result


def columns(foreign: Foreign) -> Any:
    """Return a frame as a dict of columns, and a Series, an index or an array as one column."""
    if foreign.kind == "pandas.frame":
        return _frame_rows(foreign)
    if foreign.kind == "pandas.timestamp" and np.ndim(foreign.parts["value"]):
        return foreign
    if foreign.kind == "pandas.range" and length(foreign) > _MAX_BARE_RANGE:
        raise SourceError(
            f"a RangeIndex of {length(foreign):,} rows holds no data", advice="Leave it out with fields= (--fields)."
        )
    has_rows = foreign.kind in ("pandas.series", "pandas.multiindex", *LENGTH_PARTS)
    return cells(foreign) if has_rows else None


def _has_labels(index: Foreign) -> bool:
    """Plain integers are most often left over from a shuffle or a filter, and may or may not be wanted."""
    values = index.parts.get("values")
    numbers = index.kind == "pandas.range" or (type(values) is np.ndarray and values.dtype.kind in "iu")
    return not numbers or index.parts["name"] is not None


def check_rows(found: list[tuple[Path, Foreign]]) -> dict[Path, Any]:
    """A Series gives only its values if a frame beside it has its index. Otherwise it is divided as a frame is."""

    def index_of(table: Foreign) -> Any:
        flat = flatten(table.parts["__index__"])
        return flat.nodes, [bytes(leaf.raw()) for leaf in flat.leaves]

    frames = [frame for _, frame in found if frame.kind == "pandas.frame" and "__index__" in frame.parts]
    instead = {}
    for path, series in (pair for pair in found if pair[1].kind == "pandas.series"):
        if series.parts.get("__attrs__"):
            raise SourceError(
                f'split="rows" would lose the attrs of the Series {path_text(path)}',
                advice="Keep them with to_frame(), or drop them with to_numpy(), in transform= (--transform).",
            )
        if "__index__" in series.parts and index_of(series) not in map(index_of, frames):
            index, name = series.parts["__index__"], series.parts["name"]
            if not _has_labels(index):
                raise SourceError(
                    f'split="rows" would lose the index of the Series {path_text(path)}',
                    advice="Keep it with reset_index(), or drop it with to_numpy(), in transform= (--transform).",
                )
            labels = index_form(objects([0 if name is None else name]), None)
            instead[path] = _frame_rows(frame_form([series.parts["values"]], labels, index, {}))
    return instead
