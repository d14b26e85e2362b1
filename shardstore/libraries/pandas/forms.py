"""The light forms of pandas objects. Nothing here needs pandas.

A column's values are a numpy array or one of the light forms that `length` knows.
"""

from typing import Any

import numpy as np

from ...base.values import Array, Foreign
from ...errors import SourceError

_RESERVED = {"__index__", "__columns__", "__attrs__"}
# The part that is as long as the whole.
LENGTH_PARTS = {
    "pandas.categorical": "codes",
    "pandas.index": "values",
    "pandas.intervals": "left",
    "pandas.masked": "values",
    "pandas.periods": "ordinals",
    "pandas.range": "range",
    "pandas.strings": "values",
    "pandas.zoned": "values",
}
_NAT = np.iinfo(np.int64).min


def _check(condition: Any, what: str) -> None:
    if not condition:
        raise SourceError(
            f"the parts of a pandas {what} do not fit together, so it is damaged", advice="Make it again."
        )


def _is_vector(values: Any, kinds: str) -> bool:
    return type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in kinds


def length(values: Any) -> int:
    """Return the length of a column's values or of an index."""
    if type(values) is not Foreign:
        _check(type(values) is range or _is_vector(values, "biufcmMOS"), "column")
        return len(values)
    if values.kind == "pandas.multiindex":
        return len(values.parts["codes"][0])
    _check(values.kind in LENGTH_PARTS, "column")
    return length(values.parts[LENGTH_PARTS[values.kind]])


def _is_index(index: Any) -> bool:
    return type(index) is Foreign and index.kind in ("pandas.index", "pandas.range", "pandas.multiindex")


def _are_codes(codes: Any, index: Any) -> bool:
    return _is_vector(codes, "i") and _is_index(index) and bool(((codes >= -1) & (codes < length(index))).all())


def strings_form(values: Array, storage: str, nan: bool) -> Foreign:
    """Text, with None where it is missing. With `nan`, pandas shows that as NaN and not as NA."""
    _check(_is_vector(values, "O") and {str, type(None)}.issuperset(map(type, values)), "text column")
    return Foreign("pandas.strings", {"values": values}, {"storage": storage, "missing": "nan" if nan else "NA"})


def masked_form(values: Array, missing: Array) -> Foreign:
    """Nullable numbers or booleans."""
    _check(_is_vector(values, "biuf") and _is_vector(missing, "b") and len(values) == len(missing), "nullable column")
    return Foreign("pandas.masked", {"values": values, "missing": missing})


def categorical_form(codes: Array, categories: Foreign, ordered: bool) -> Foreign:
    """Positions in an index of categories, with -1 for a missing value."""
    _check(_are_codes(codes, categories), "categorical")
    return Foreign("pandas.categorical", {"codes": codes, "categories": categories}, {"ordered": ordered})


def zoned_form(values: Array, zone: Any) -> Foreign:
    """Instants in UTC, and the zone that they are shown in."""
    _check(_is_vector(values, "M"), "column of times")
    return Foreign("pandas.zoned", {"values": values, "zone": zone})


def periods_form(ordinals: Array, frequency: str) -> Foreign:
    """Periods, counted from the one that holds the start of 1970."""
    _check(_is_vector(ordinals, "i"), "column of periods")
    return Foreign("pandas.periods", {"ordinals": ordinals}, {"frequency": frequency})


def intervals_form(left: Any, right: Any, closed: str) -> Foreign:
    """Intervals, by their ends."""
    _check(length(left) == length(right) and closed in ("left", "right", "both", "neither"), "column of intervals")
    return Foreign("pandas.intervals", {"left": left, "right": right}, {"closed": closed})


def index_form(values: Any, name: Any, frequency: Foreign | None = None) -> Foreign:
    """An index of one level."""
    length(values)
    _check(not _is_index(values), "index")
    if type(values) is range:
        return Foreign("pandas.range", {"range": values, "name": name})
    return Foreign("pandas.index", {"values": values, "name": name} | ({"frequency": frequency} if frequency else {}))


def multiindex_form(levels: list[Foreign], codes: list[Array], names: list[Any]) -> Foreign:
    """An index of several levels."""
    _check(len(levels) == len(codes) == len(names) and all(map(_are_codes, codes, levels)), "MultiIndex")
    _check(len(set(map(len, codes))) == 1 and all(level.kind != "pandas.multiindex" for level in levels), "MultiIndex")
    return Foreign("pandas.multiindex", {"levels": levels, "codes": codes, "names": names})


def offset_form(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Foreign:
    """A frequency: the name of one of pandas.offsets, and its arguments."""
    return Foreign(
        "pandas.offset", {"arguments": arguments} | ({"keywords": keywords} if keywords else {}), {"name": name}
    )


def timestamp_form(value: np.datetime64, zone: Any) -> Foreign:
    """One instant: in UTC if it has a zone."""
    return Foreign("pandas.timestamp", {"value": value, "zone": zone})


def interval_form(left: Any, right: Any, closed: str) -> Foreign:
    """One interval."""
    return Foreign("pandas.interval", {"left": left, "right": right}, {"closed": closed})


def period_form(ordinal: int, frequency: str) -> Foreign:
    """One period."""
    return Foreign("pandas.period", {"ordinal": ordinal}, {"frequency": frequency})


def is_default(index: Foreign) -> bool:
    """Whether an index only numbers the rows."""
    return index.kind == "pandas.range" and index.parts["name"] is None and index.parts["range"] == range(length(index))


def _extras(index: Foreign, attrs: Any, needed: bool) -> dict[str, Any]:
    _check(_is_index(index) and type(attrs) is dict, "table")
    return ({"__index__": index} if needed or not is_default(index) else {}) | ({"__attrs__": attrs} if attrs else {})


def series_form(values: Any, index: Foreign, name: Any, attrs: dict[Any, Any], unique: bool = False) -> Foreign:
    """A Series. With `unique`, pandas refuses duplicate labels on it."""
    _check(length(values) == length(index), "Series")
    parts = {"values": values, "name": name, **_extras(index, attrs, False)}
    return Foreign("pandas.series", parts, {"unique": True} if unique else {})


def _label_type(labels: Foreign) -> Any:
    """How to make the index of these labels again from a list of them, or None if that takes more."""
    if labels.kind == "pandas.range":
        return "range" if is_default(labels) else None
    if labels.kind != "pandas.index" or labels.parts["name"] is not None:
        return None
    values = labels.parts["values"]
    if type(values) is Foreign:
        return values.meta if values.kind == "pandas.strings" else None
    return values.dtype.name if values.dtype.name in ("object", "int64") else None


def frame_form(
    columns: list[Any], labels: Foreign, index: Foreign, attrs: dict[Any, Any], unique: bool = False
) -> Foreign:
    """A DataFrame. Plain labels name their parts; otherwise the parts are numbered, and the labels are a part."""
    _check(_is_index(labels) and length(labels) == len(columns), "DataFrame")
    _check(all(length(column) == length(index) and not _is_index(column) for column in columns), "DataFrame")
    label_type, names = _label_type(labels), as_list(labels)
    meta: dict[str, Any] = {"unique": True} if unique else {}
    extras = _extras(index, attrs, not columns)
    if label_type and {str, int}.issuperset(map(type, names)) and len(set(names) - _RESERVED) == len(names):
        return Foreign("pandas.frame", dict(zip(names, columns)) | extras, meta | {"labels": label_type})
    return Foreign("pandas.frame", dict(enumerate(columns)) | extras | {"__columns__": labels}, meta)


def frame_columns(frame: Foreign) -> dict[Any, Any]:
    """Return a frame's columns by the names of their parts."""
    return {name: part for name, part in frame.parts.items() if name not in _RESERVED}


def as_list(values: Any) -> list[Any]:
    """Return `cells` as a list."""
    rows = cells(values)
    return rows if isinstance(rows, list) else list(rows) if rows.dtype.kind in "mM" else rows.tolist()


def take(index: Foreign, codes: Array) -> Any:
    """Return the labels of an index at these positions, and None for -1."""
    if index.kind == "pandas.range":  # which may be far longer than the codes
        return [None if code < 0 else index.parts["range"][code] for code in codes.tolist()]
    values = cells(index)
    if isinstance(values, np.ndarray) and (codes >= 0).all():
        return values[codes]
    return [None if code < 0 else values[code] for code in codes.tolist()]


def cells(values: Any) -> Any:
    """Return a column's values or an index as an array or a list. None stands for a missing value."""
    if type(values) is not Foreign:
        return values.tolist() if values.dtype.kind == "O" else values
    parts, meta = values.parts, values.meta
    match values.kind:
        case "pandas.range":
            return np.arange(parts["range"].start, parts["range"].stop, parts["range"].step, dtype=np.int64)
        case "pandas.multiindex":
            levels = (take(level, codes) for level, codes in zip(parts["levels"], parts["codes"]))
            return list(zip(*(level if isinstance(level, list) else as_list(level) for level in levels)))
        case "pandas.categorical":
            return take(parts["categories"], parts["codes"])
        case "pandas.masked" if parts["missing"].any():
            return [None if missing else value for value, missing in zip(parts["values"], parts["missing"].tolist())]
        case "pandas.zoned":
            return [None if np.isnat(value) else timestamp_form(value, parts["zone"]) for value in parts["values"]]
        case "pandas.periods":
            return [None if one == _NAT else period_form(one, meta["frequency"]) for one in parts["ordinals"].tolist()]
        case "pandas.intervals":
            ends = zip(as_list(parts["left"]), as_list(parts["right"]))
            return [None if a is None or a != a else interval_form(a, b, meta["closed"]) for a, b in ends]
    return cells(parts["values"])
