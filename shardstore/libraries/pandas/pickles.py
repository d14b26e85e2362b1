"""Constructors for pandas, from 0.18 on. Its internal objects are Records until the frame that holds them is made."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.limits import check_memory
from ...base.values import Array, Foreign
from ...record import Record, placeholder
from ...sources.failures import damaged, exactly, members, needs_code, rejecting
from ...sources.unpickle.standins import Finisher, Internal, Load, Maker, as_bytes, class_name, under
from ...sources.unpickle.stdlib import time_zone
from ..numpy.pickles import objects
from . import forms, frequencies

_UNITS = {7: "s", 8: "ms", 9: "us", 10: "ns"}  # numpy's numbers for them
_NEW_BLOCK = "pandas.core.internals.blocks.new_block"
_TIMES = "pandas.tslib pandas._libs.tslib"  # before 0.23
_FROZEN = "pandas.core.base pandas.core.indexes.frozen"
_ARROW_TEXT = {"string": "<i4", "utf8": "<i4", "large_string": "<i8", "large_utf8": "<i8"}


def _known(value: Any) -> Any:
    """Check a column's values or an index. One that is still a Record is of a kind that has no light form."""
    if type(value) is Record:
        raise needs_code(value.__origin__.name)
    if type(value) is Foreign and value.kind == "pandas.array":
        return value.parts["values"]
    return value


def _state(record: Any) -> dict[str, Any]:
    """The attributes of a dtype or of an array."""
    return vars(exactly(record, Record))


def _vector(values: Any) -> Array:
    """Blocks hold even a single column as a table."""
    array = exactly(values, np.ndarray)
    return array[0] if array.ndim == 2 and len(array) == 1 else array


def _string_options(dtype: Any, default: str) -> tuple[str, bool]:
    args = dtype.__origin__.args if type(dtype) is Record else ()
    storage = args[0] if args else vars(dtype).get("storage", default) if type(dtype) is Record else default
    nan = exactly(storage, str) == "pyarrow_numpy" or (len(args) > 1 and type(args[1]) is float)
    return "python" if storage == "python" else "pyarrow", nan


def _arrow_array(load: Load, description: Any) -> Internal:
    kind, count, _, offset, buffers, *_ = exactly(description, tuple)
    if type(kind) is not Internal or kind.name != "pyarrow.DataType" or kind.content not in _ARROW_TEXT:
        raise needs_code("pyarrow.lib._restore_array")
    valid, ends, text = (
        None if buffer is None else exactly(buffer, Internal).content for buffer in exactly(buffers, list)
    )
    (count, offset), text = (exactly(count, int), exactly(offset, int)), as_bytes(text or b"")
    if count < 0 or offset < 0:
        raise damaged("a text column has a negative length")
    dtype = np.dtype(_ARROW_TEXT[kind.content])
    bounds = np.frombuffer(as_bytes(ends), dtype, count + 1, offset * dtype.itemsize) if count else np.zeros(1, dtype)
    if bounds[0] < 0 or bounds[-1] > len(text) or (bounds[1:] < bounds[:-1]).any():
        raise damaged("a text column's offsets do not fit its data")
    edges = bounds.tolist()
    values = objects([text[start:end].decode() for start, end in itertools.pairwise(edges)])
    if valid:
        bits = np.frombuffer(as_bytes(valid), np.uint8)[offset // 8 : (offset + count + 7) // 8]
        values[np.unpackbits(bits, bitorder="little")[offset % 8 :][:count] == 0] = None
    return Internal("pyarrow.Array", values)


def _arrow_chunks(load: Load, chunks: Any, kind: Any = None) -> Internal:
    arrays = [_arrow_values(chunk) for chunk in exactly(chunks, list)]
    check_memory(8 * sum(map(len, arrays)))
    return Internal("pyarrow.Array", np.concatenate([objects([]), *arrays]))


def _arrow_values(array: Any) -> Array:
    if type(array) is Record:
        raise needs_code(array.__origin__.name)
    return exactly(exactly(array, Internal).content, np.ndarray)


def _arrow_strings(load: Load, record: Record, state: Any) -> Foreign:
    values = _arrow_values(exactly(state, dict).get("_pa_array", state.get("_data")))
    return forms.strings_form(values, *_string_options(state.get("_dtype"), "pyarrow"))


def _backed_parts(state: Any, name: str) -> tuple[Any, Array, dict[str, Any]]:
    """Return the dtype, the values and the other attributes of an array that wraps a numpy array."""
    if type(state) is tuple and len(state) == 1:
        state = state[0]
    if type(state) is dict:
        dtype, values, rest = state.get("_dtype"), state.get("_ndarray", state.get(name)), state
    else:
        dtype, values, *more = exactly(state, tuple)
        dtype, values = (values, dtype) if type(dtype) is np.ndarray else (dtype, values)
        rest = exactly(more[0], dict) if more else {}
    array = exactly(values, np.ndarray)
    return dtype, array, rest


def _python_strings(load: Load, record: Record, state: Any) -> Foreign:
    dtype, values, _ = _backed_parts(state, "_data")
    texts = objects([value if type(value) is str else None for value in values.tolist()])
    return forms.strings_form(texts, *_string_options(dtype, "python"))


def _categorical(load: Load, record: Record, state: Any) -> Foreign:
    dtype, codes, rest = _backed_parts(state, "_codes")
    settings = {"categories": rest["_categories"], "ordered": rest["_ordered"]} if dtype is None else _state(dtype)
    return forms.categorical_form(_vector(codes), _known(settings["categories"]), settings["ordered"] is True)


def _times(load: Load, record: Record, state: Any) -> Foreign:
    dtype, values, rest = _backed_parts(state, "_data")
    if type(dtype) is Record and values.dtype.kind == "M":
        result = forms.zoned_form(_vector(values), time_zone(_state(dtype).get("tz", _state(dtype).get("_tz"))))
    else:
        result = Foreign("pandas.array", {"values": values})
    if (frequency := rest.get("_freq")) is not None:
        load.notes[id(result)] = result, frequency
    return result


def _periods(load: Load, record: Record, state: Any) -> Foreign:
    dtype, ordinals, _ = _backed_parts(state, "_data")
    frequency = _state(dtype).get("freq") or dtype.__origin__.args[0]
    return forms.periods_form(_vector(ordinals), frequencies.period_name(frequency))


def _period(load: Load, value: Any, frequency: Any, ordinal: Any) -> Foreign:
    if exactly(ordinal, int) == np.iinfo(np.int64).min:
        return Foreign("pandas.nat", {})
    return forms.period_form(ordinal, frequencies.period_name(frequency))


def _masked(load: Load, record: Record, state: Any) -> Foreign:
    return forms.masked_form(exactly(state, dict)["_data"], state["_mask"])


def _column(value: Any) -> Any:
    """Old releases keep some columns, the ends of intervals and even an index's own data as an index."""
    value = _known(value)
    return value.parts["values"] if type(value) is Foreign and value.kind == "pandas.index" else value


def _intervals(load: Load, record: Record, state: Any) -> Foreign:
    state = state[0] if type(state) is tuple else state
    closed = exactly(state, dict).get("_closed") or _state(state["_dtype"])["closed"]
    return forms.intervals_form(_column(state["_left"]), _column(state["_right"]), exactly(closed, str))


def _index(load: Load, cls: Any, state: Any) -> Foreign:
    kind, name = class_name(cls).rpartition(".")[2], exactly(state, dict).get("name")
    if not cls.stored_name.startswith("pandas."):
        raise needs_code(cls.stored_name)
    if kind == "RangeIndex":
        return forms.index_form(range(*(exactly(state[part], int) for part in ("start", "stop", "step"))), name)
    if kind == "MultiIndex":
        levels = [_known(level) for level in exactly(state["levels"], list)]
        codes = exactly(state.get("codes", state.get("labels")), list)
        return forms.multiindex_form(levels, list(codes), list(exactly(state["names"], list)))
    if kind == "IntervalIndex":
        return forms.index_form(
            forms.intervals_form(_column(state["left"]), _column(state["right"]), exactly(state["closed"], str)), name
        )
    values, frequency = _column(state["data"]), state.get("freq") or load.notes.get(id(state["data"]), (0, None))[1]
    if state.get("tz") is not None and (type(values) is np.ndarray or exactly(values, Foreign).kind == "pandas.zoned"):
        values = forms.zoned_form(
            values if type(values) is np.ndarray else values.parts["values"], time_zone(state["tz"])
        )
    if kind == "PeriodIndex" and type(values) is np.ndarray:
        values = forms.periods_form(values, frequencies.period_name(frequency))
    return forms.index_form(values, name, None if kind == "PeriodIndex" else frequencies.offset(frequency))


def _blocks(manager: Any) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Return a table's axes, and its blocks of values, each with the positions of its columns."""
    origin = exactly(manager, Record).__origin__
    if not origin.name.endswith("BlockManager"):
        raise needs_code(origin.name)
    if origin.args:
        blocks, axes = origin.args[:2]
        pairs = [exactly(block, Record).__origin__.args[:2] for block in members(blocks)]
    else:
        state = exactly(exactly(exactly(origin.state, tuple)[3], dict)["0.14.1"], dict)
        axes, pairs = (
            state["axes"],
            [(exactly(block, dict)["values"], block["mgr_locs"]) for block in members(state["blocks"])],
        )
    return [_known(axis) for axis in exactly(axes, list)], pairs


def _sliced(width: int, places: slice) -> range:
    with rejecting("a block's columns", TypeError):
        return range(width)[places]


def _block(load: Load, *args: Any) -> Record:
    return load.record("pandas.core.internals.blocks.Block", "call", args)


def _partial(load: Load, partial: Record, *args: Any) -> Record:
    """pandas 1.3 makes its blocks through functools.partial(new_block, ndim=...)."""
    made_of = [getattr(part, "stored_name", None) for part in partial.__origin__.args]
    return _block(load, *args) if made_of == [_NEW_BLOCK] else load.refuse("functools.partial", args)


def _table(load: Load, record: Record, state: Any) -> Foreign:
    manager = exactly(state, dict).get("_mgr", state.get("_data"))
    axes, blocks = _blocks(manager)
    attrs = state.get("attrs", {})
    unique = exactly(state.get("_flags", {}), dict).get("allows_duplicate_labels") is False
    if record.__origin__.name.endswith("Series"):
        ((values, _),) = blocks
        return forms.series_form(_column(values), axes[0], state.get("_name", state.get("name")), attrs, unique)
    labels, index = axes
    width = forms.length(labels)
    columns: dict[int, Any] = {}
    for block, places in blocks:
        values = _column(block)
        rows = values if type(values) is np.ndarray and values.ndim == 2 else [values]
        positions = _sliced(width, places) if type(places) is slice else exactly(places, np.ndarray).tolist()
        if len(positions) != len(rows):
            raise damaged("a block of a DataFrame has the wrong number of columns")
        columns.update(zip([exactly(position, int) for position in positions], rows))
    return forms.frame_form([columns[position] for position in range(width)], labels, index, attrs, unique)


def _timestamp(load: Load, value: Any, frequency: Any = None, zone: Any = None, unit: Any = 10) -> Foreign:
    return forms.timestamp_form(np.datetime64(exactly(value, int), _UNITS[exactly(unit, int)]), time_zone(zone))  # type: ignore[call-overload]


def _timedelta(load: Load, value: Any, unit: Any = 10) -> Foreign:
    return Foreign("pandas.timedelta", {"value": np.timedelta64(exactly(value, int), _UNITS[exactly(unit, int)])})  # type: ignore[call-overload]


def _classes(finisher: Finisher, module: str, *names: str) -> dict[str, Finisher]:
    """pandas 3 gives its classes their public names."""
    return under(f"pandas pandas.arrays pandas.core.{module}", dict.fromkeys(names, finisher))


MAKERS: dict[str, Maker] = {
    **under("pandas.core.indexes.base pandas.indexes.base pandas.core.index", {"_new_Index": _index}),
    **under("pandas.core.indexes.datetimes pandas.tseries.index", {"_new_DatetimeIndex": _index}),
    "pandas.core.indexes.timedeltas._new_TimedeltaIndex": _index,
    "pandas.core.indexes.interval._new_IntervalIndex": _index,
    **dict.fromkeys(("pandas._libs.internals._unpickle_block", _NEW_BLOCK), _block),
    **under(_FROZEN, {"FrozenList": lambda load, items: list(members(items))}),
    **under(
        f"{_TIMES} pandas._libs.tslibs.timestamps", dict.fromkeys(("_unpickle_timestamp", "Timestamp"), _timestamp)
    ),
    **under(
        f"{_TIMES} pandas._libs.tslibs.timedeltas", dict.fromkeys(("_timedelta_unpickle", "Timedelta"), _timedelta)
    ),
    **under(
        f"{_TIMES} pandas._libs.tslibs.nattype",
        dict.fromkeys(("__nat_unpickle", "_nat_unpickle"), lambda load, *args: Foreign("pandas.nat", {})),
    ),
    **under(
        "pandas pandas._libs.interval",
        {"Interval": lambda load, left, right, closed: forms.interval_form(left, right, exactly(closed, str))},
    ),
    **under("pandas pandas._period pandas._libs.period pandas._libs.tslibs.period", {"Period": _period}),
    **under(
        "pyarrow.lib",
        {
            "_restore_array": _arrow_array,
            "chunked_array": _arrow_chunks,
            "py_buffer": lambda load, data: Internal("pyarrow.py_buffer", as_bytes(data)),
            "type_for_alias": lambda load, name: Internal("pyarrow.DataType", exactly(name, str)),
        },
    ),
}
FINISHERS: dict[str, Finisher] = {
    **_classes(_table, "frame", "DataFrame"),
    **_classes(_table, "series", "Series"),
    **_classes(_arrow_strings, "arrays.string_arrow", "ArrowStringArray", "ArrowStringArrayNumpySemantics"),
    **_classes(_python_strings, "arrays.string_", "StringArray", "StringArrayNumpySemantics"),
    **_classes(_categorical, "arrays.categorical", "Categorical"),
    "pandas.core.categorical.Categorical": _categorical,
    **_classes(_times, "arrays.datetimes", "DatetimeArray"),
    **_classes(_times, "arrays.timedeltas", "TimedeltaArray"),
    **_classes(_times, "arrays.numpy_", "NumpyExtensionArray", "PandasArray"),
    **_classes(_periods, "arrays.period", "PeriodArray"),
    **_classes(_intervals, "arrays.interval", "IntervalArray"),
    **_classes(_masked, "arrays.integer", "IntegerArray"),
    **_classes(_masked, "arrays.floating", "FloatingArray"),
    **_classes(_masked, "arrays.boolean", "BooleanArray"),
}
INSTANCE_MAKERS: dict[str, Maker] = {"functools.partial": _partial}
CONSTANTS: dict[str, Callable[[], Any]] = {
    **under("pandas pandas._libs.missing pandas.api.typing", {"NA": lambda: Foreign("pandas.na", {})}),
    **under(_FROZEN, {"FrozenNDArray": lambda: placeholder("numpy.ndarray")}),
}
