"""joblib, which writes an array's bytes between the instructions of the pickle."""

import math
from typing import Any

from ...errors import SourceError
from ...libraries.numpy.pickles import as_class, dtype_of, from_bytes
from ...record import Record
from ..failures import counts, exactly
from .standins import Finisher, Load, class_name, under


def _array(load: Load, record: Record, state: Any) -> Any:
    reader, dtype, shape = load.reader, dtype_of(exactly(state, dict)["dtype"]), counts(state["shape"])
    if dtype.hasobject:  # a pickle of its own follows
        return load.another(reader).load()
    if state.get("numpy_array_alignment_bytes") is not None:
        reader.take(reader.number(1))
    data = reader.take(math.prod(shape) * dtype.itemsize)
    return as_class(class_name(state["subclass"]), from_bytes(data, dtype, shape, exactly(state["order"], str) == "F"))


def _array_elsewhere(load: Load, record: Record, state: Any) -> Any:
    raise SourceError(
        "joblib before 0.10 wrote it, and its arrays are in other files",
        advice="Load it with joblib.load, and save it again.",
    )


FINISHERS: dict[str, Finisher] = under(
    "joblib.numpy_pickle joblib.numpy_pickle_compat sklearn.externals.joblib.numpy_pickle",
    {"NumpyArrayWrapper": _array, "NDArrayWrapper": _array_elsewhere, "ZNDArrayWrapper": _array_elsewhere},
)
