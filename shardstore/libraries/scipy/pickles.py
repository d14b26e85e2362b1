"""SciPy's sparse matrices, which are pickled as their attributes."""

from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ...base.limits import check_memory
from ...base.values import Foreign
from ...record import Record
from ...sources.failures import counts, damaged, exactly
from ...sources.unpickle.standins import Finisher, Load
from ..numpy.pickles import dtype_of
from .parts import INDEX_PARTS, sparse_form


def _numbers(items: Any, dtype: Any) -> Any:
    items = list(items)
    if not all(isinstance(item, int | float | complex | np.number | np.bool_) for item in items):
        raise damaged("a sparse matrix holds something other than numbers")
    return np.array(items, dtype)


def _sparse(form: str, is_array: bool, load: Load, record: Record, state: Any) -> Foreign:
    state = exactly(state, dict)
    shape = exactly(state["_shape" if "_shape" in state else "shape"], tuple)
    shape = counts([int(length) if isinstance(length, np.integer) else length for length in shape[:65]])
    if form == "lil":
        rows, data = ([exactly(row, list) for row in exactly(state[name], np.ndarray)] for name in ("rows", "data"))
        check_memory(16 * sum(map(len, rows + data)))  # the rows may be one list
        coords = np.repeat(np.arange(len(rows)), [len(row) for row in rows]), _numbers(chain(*rows), np.int64)
        state = {**state, "coords": coords, "data": _numbers(chain(*data), dtype_of(state["dtype"]))}
    elif form == "dok":
        entries = exactly(state.get("_dict") or record.__origin__.items or {}, dict)
        keys = [key if type(key) is tuple else (key,) for key in entries]
        axes = tuple(_numbers((key[axis] for key in keys), np.int64) for axis in range(len(shape)))
        state = {**state, "coords": axes, "data": _numbers(entries.values(), dtype_of(state["dtype"]))}
    return sparse_form(form, is_array, {exactly(name, str): part for name, part in state.items()}, shape)


FINISHERS: dict[str, Finisher] = {
    f"scipy.sparse{module}.{form}_{kind}": partial(_sparse, form, kind == "array")
    for form in INDEX_PARTS
    for kind in ("matrix", "array")
    for module in ("", f".{form}", f"._{form}", "._arrays")
}
