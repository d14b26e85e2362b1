"""joblib, which writes an array's bytes between the instructions of the pickle."""

import math
from typing import Any

from ...errors import SourceError
from ...record import Record
from ...sources.failures import counts, exactly
from ...sources.unpickle.standins import Finisher, Load, class_name, under
from ..numpy.pickles import as_class, dtype_of, from_bytes


def _array(load: Load, record: Record, state: Any) -> Any:
    stream, dtype, shape = load.stream, dtype_of(exactly(state, dict)["dtype"]), counts(state["shape"])
    if dtype.hasobject:  # a pickle of its own follows
        return load.another(stream).load()
    if state.get("numpy_array_alignment_bytes") is not None:
        stream.take(stream.number(1))
    data = stream.take(math.prod(shape) * dtype.itemsize)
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
