"""numpy dtypes as text."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import SourceError


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        return [_describe(dtype.subdtype[0]), list(dtype.subdtype[1])]
    if dtype.names is None or dtype.fields is None:
        if dtype.hasobject or dtype.kind not in "biufcmMSUV" or np.dtype(dtype.str) != dtype:
            raise SourceError(f"the dtype {dtype} cannot be stored. Cast or view it as a built-in numpy dtype first.")
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    titles = [field[2] if len(field) > 2 else None for field in fields]
    if not all(title is None or isinstance(title, str) for title in titles):
        raise SourceError(f"the dtype {dtype} has titles that are not text. Remove them first.")
    return {
        "names": list(dtype.names),
        "formats": [_describe(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
        **({"titles": titles} if any(titles) else {}),
        **({"aligned": True} if dtype.isalignedstruct else {}),
    }


def _make(description: Any) -> np.dtype[Any]:
    if isinstance(description, list):
        return np.dtype((_make(description[0]), tuple(description[1])))
    if isinstance(description, dict):
        fields: Any = {**description, "formats": [_make(part) for part in description["formats"]]}
        return np.dtype(fields)
    return np.dtype(str(description))


def dtype_text(dtype: np.dtype[Any]) -> str:
    """Return numpy's short name for a simple dtype, and JSON for a structured one.

    >>> dtype_text(np.dtype("float32"))
    '<f4'
    """
    description = _describe(dtype)
    return description if isinstance(description, str) else json.dumps(description)


@lru_cache(maxsize=1024)
def parse_dtype(text: str) -> np.dtype[Any]:
    """Undo `dtype_text`."""
    dtype = _make(json.loads(text) if text.startswith(("{", "[")) else text)
    if dtype.hasobject:  # raw bytes must never be read as pointers
        raise ValueError(f"the dtype {text} holds objects")
    return dtype
