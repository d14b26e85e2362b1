"""Live pandas objects to their light forms, and back."""

import datetime
import re
import zoneinfo
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...base.extras import require
from ...base.values import FindClass, Foreign
from ...errors import SourceError
from ...tree.plain import standard_zone
from . import forms

_RENAMED = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}  # frequencies, in pandas 2.2


def _zone(zone: Any) -> Any:
    """pandas before 3 uses pytz's zones."""
    if not type(zone).__module__.startswith("pytz"):
        return standard_zone(zone)
    return zoneinfo.ZoneInfo(zone.zone) if zone.zone else datetime.timezone(zone.utcoffset(None))


def _values(array: Any) -> Any:
    import pandas as pd

    dtype = array.dtype
    if isinstance(dtype, pd.StringDtype):
        return forms.strings_form(array.to_numpy(object, na_value=None), dtype.storage, dtype.na_value is not pd.NA)
    if isinstance(dtype, pd.CategoricalDtype):
        return forms.categorical_form(array.codes, _index(dtype.categories), bool(dtype.ordered))
    if isinstance(dtype, pd.DatetimeTZDtype):
        return forms.zoned_form(array.tz_convert(None).to_numpy(), _zone(dtype.tz))
    if isinstance(dtype, pd.PeriodDtype):
        return forms.periods_form(array.asi8, array.freqstr)
    if isinstance(dtype, pd.IntervalDtype):
        return forms.intervals_form(_values(array.left.array), _values(array.right.array), array.closed)
    if isinstance(array, pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray):
        return forms.masked_form(array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0)), array.isna())
    if isinstance(array, pd.arrays.NumpyExtensionArray | pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
        return np.asarray(array)
    raise SourceError(f"a pandas column of dtype {dtype} cannot be stored", advice="Cast it with astype first.")


def _index(index: Any) -> Foreign:
    import pandas as pd

    if isinstance(index, pd.MultiIndex):
        codes = [np.asarray(level) for level in index.codes]
        return forms.multiindex_form([_index(level) for level in index.levels], codes, list(index.names))
    if isinstance(index, pd.RangeIndex):
        return forms.index_form(range(index.start, index.stop, index.step), index.name)
    frequency = None
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        if type(index.freq) is pd.DateOffset:
            cls, arguments, keywords = pd.DateOffset, (index.freq.n, index.freq.normalize), index.freq.kwds
            state = ["weekday"] if "weekday" in keywords else []
        else:
            (cls, arguments, *state), keywords = index.freq.__reduce__(), {}
        if state or cls not in vars(pd.offsets).values():
            raise SourceError(
                f"an index with the frequency {index.freq} cannot be stored", advice="Set its freq to None first."
            )
        frequency = forms.offset_form(cls.__name__, arguments, keywords)
    return forms.index_form(_values(index.array), index.name, frequency)


def take_apart(value: Any) -> Any:
    import pandas as pd

    if isinstance(value, pd.DataFrame | pd.Series):
        if type(value) not in (pd.DataFrame, pd.Series):
            raise SourceError(
                f"a {type(value).__name__} cannot be stored", advice="Turn it into a plain DataFrame or Series first."
            )
        index, unique = _index(value.index), not value.flags.allows_duplicate_labels
        if isinstance(value, pd.Series):
            return forms.series_form(_values(value.array), index, value.name, value.attrs, unique)
        arrays = [_values(column.array) for _, column in value.items()]
        return forms.frame_form(arrays, _index(value.columns), index, value.attrs, unique)
    if isinstance(value, pd.Index):
        return _index(value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        values = _values(value)
        return values if isinstance(values, Foreign) else Foreign("pandas.array", {"values": values})
    if value is pd.NA or value is pd.NaT:
        return Foreign("pandas.na" if value is pd.NA else "pandas.nat", {})
    if isinstance(value, pd.Timestamp):
        return forms.timestamp_form(value.to_datetime64(), _zone(value.tz))
    if isinstance(value, pd.Timedelta):
        return Foreign("pandas.timedelta", {"value": value.to_timedelta64()})
    if isinstance(value, pd.Interval):
        return forms.interval_form(value.left, value.right, value.closed)
    if isinstance(value, pd.Period):
        return forms.period_form(value.ordinal, value.freqstr)
    return None


def build_column(kind: str, parts: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the timestamps of an array of instants in one zone."""
    pd = require("pandas", "pandas", "reading a pandas object")
    index = pd.DatetimeIndex(parts["value"], tz="UTC").tz_convert(parts["zone"])
    for start in range(0, len(index), 512):  # many at once would have the garbage collector look at everything
        yield from index[start : start + 512]


def _string_dtype(pd: Any, meta: dict[str, Any]) -> Any:
    storage = "pyarrow" if meta["storage"] == "pyarrow" and find_spec("pyarrow") else "python"
    if meta["missing"] == "NA":
        return pd.StringDtype(storage)
    try:
        return pd.StringDtype(storage, np.nan)
    except TypeError:  # before pandas 2.3, such text is held as objects
        return object


def _array(part: Any) -> Any:
    """A stream hands over numbers as tensors."""
    return part.numpy() if type(part).__name__ == "Tensor" else part


def _finish(table: Any, foreign: Foreign) -> Any:
    table.attrs = foreign.parts.get("__attrs__", {})
    table.flags.allows_duplicate_labels = not foreign.meta.get("unique", False)
    return table


def _series(pd: Any, values: Any, **options: Any) -> Any:
    values = _array(values)
    return pd.Series(values, dtype=values.dtype, copy=False, **options)  # the dtype keeps pandas from inferring one


def _frame(pd: Any, foreign: Foreign) -> Any:
    parts, named = foreign.parts, forms.frame_columns(foreign)
    series = {position: _series(pd, values) for position, values in enumerate(named.values())}
    frame = pd.DataFrame(series, index=None if named else parts.get("__index__"), copy=False)
    if named and "__index__" in parts:
        frame.index = parts["__index__"]
    labels = foreign.meta.get("labels")
    if labels is None:
        whole = len(named) == len(parts["__columns__"])
        frame.columns = parts["__columns__"] if whole else parts["__columns__"].take(list(named))
    elif labels == "range":
        frame.columns = pd.RangeIndex(len(named)) if list(named) == [*range(len(named))] else pd.Index(list(named))
    else:
        frame.columns = pd.Index(list(named), _string_dtype(pd, labels) if isinstance(labels, dict) else labels)
    return _finish(frame, foreign)


def _today(frequency: str) -> str:
    return re.sub(r"(?<![A-Za-z-])[AHTSLUN]\b", lambda old: _RENAMED[old[0]], frequency)


def _offset(pd: Any, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    cls = vars(pd.offsets).get(name)
    return cls(*arguments, **keywords) if isinstance(cls, type) and issubclass(cls, pd.offsets.BaseOffset) else None


def build(foreign: Foreign, find_class: FindClass) -> Any:
    pd = require("pandas", "pandas", "reading a pandas object")
    parts, meta = {name: _array(part) for name, part in foreign.parts.items()}, foreign.meta
    match foreign.kind.removeprefix("pandas."):
        case "frame":
            return _frame(pd, foreign)
        case "series":
            return _finish(_series(pd, parts["values"], index=parts.get("__index__"), name=parts["name"]), foreign)
        case "range":
            return pd.RangeIndex(parts["range"], name=parts["name"])
        case "index":
            index = pd.Index(parts["values"], parts["values"].dtype, name=parts["name"], tupleize_cols=False)
            return type(index)(index, freq=parts["frequency"]) if "frequency" in parts else index
        case "multiindex":
            return pd.MultiIndex(parts["levels"], [_array(codes) for codes in parts["codes"]], names=parts["names"])
        case "array":
            return pd.array(parts["values"], dtype=parts["values"].dtype)
        case "strings":
            values = np.where(np.equal(parts["values"], np.array(None)), np.nan, parts["values"])
            return pd.array(values, dtype=_string_dtype(pd, meta))
        case "masked":
            name = {"b": "BooleanArray", "f": "FloatingArray"}.get(parts["values"].dtype.kind, "IntegerArray")
            return getattr(pd.arrays, name)(parts["values"], parts["missing"])
        case "categorical":
            return pd.Categorical.from_codes(parts["codes"], parts["categories"], meta["ordered"])
        case "zoned":
            return pd.DatetimeIndex(parts["values"]).tz_localize("UTC").tz_convert(parts["zone"]).array
        case "periods":
            return pd.arrays.PeriodArray(parts["ordinals"], dtype=pd.PeriodDtype(_today(meta["frequency"])))
        case "intervals":
            return pd.arrays.IntervalArray.from_arrays(parts["left"], parts["right"], meta["closed"])
        case "offset":
            return _offset(pd, meta["name"], parts["arguments"], parts.get("keywords", {}))
        case "timestamp":
            instant = pd.Timestamp(parts["value"])
            return instant if parts["zone"] is None else instant.tz_localize("UTC").tz_convert(parts["zone"])
        case "timedelta":
            return pd.Timedelta(parts["value"])
        case "interval":
            return pd.Interval(parts["left"], parts["right"], meta["closed"])
        case "period":
            return pd.Period(ordinal=parts["ordinal"], freq=_today(meta["frequency"]))
        case "na":
            return pd.NA
        case "nat":
            return pd.NaT
    return None
