"""numpy dtypes as text."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import SourceError
from ..record import Placeholder

_MAX_METADATA_PARTS = 100_000
_MAX_METADATA_DEPTH = 32
_TYPES = {"builtins.str": str, "builtins.bytes": bytes}  # h5py marks its strings with these


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype:
        base, shape = _describe(dtype.subdtype[0]), list(dtype.subdtype[1])
    else:
        base, shape = _describe_layout(dtype), []
    # As a third item, after an empty shape if need be: a reader that knows no metadata still gets the values right.
    return [base, shape, _spell_metadata(dtype)] if dtype.metadata else [base, shape] if dtype.subdtype else base


def _describe_layout(dtype: np.dtype[Any]) -> Any:
    if dtype.names is None or dtype.fields is None:
        if dtype.hasobject or dtype.kind not in "biufcmMSUV" or np.dtype(dtype.str) != dtype:
            raise SourceError(
                f"the dtype {dtype} cannot be stored", advice="Cast or view it as a built-in numpy dtype first."
            )
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    titles = [field[2] if len(field) > 2 else None for field in fields]
    if not all(title is None or isinstance(title, str) for title in titles):
        raise SourceError(f"the dtype {dtype} has titles that are not text", advice="Remove them first.")
    return {
        "names": list(dtype.names),
        "formats": [_describe(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
        **({"titles": titles} if any(titles) else {}),
        **({"aligned": True} if dtype.isalignedstruct else {}),
    }


def _spell_metadata(dtype: np.dtype[Any]) -> Any:
    left = _MAX_METADATA_PARTS

    def spell(value: Any, depth: int) -> Any:
        nonlocal left
        cls = type(value)
        left -= 1 + (len(value) // 16 if cls in (str, bytes) else 0)
        if left < 0 or depth > _MAX_METADATA_DEPTH:
            raise _unkept("is too large")
        if value is None or cls in (bool, float, str) or (cls is int and value.bit_length() <= 1024):
            return value
        if cls is dict:
            return {"dict": [[spell(key, depth + 1), spell(item, depth + 1)] for key, item in value.items()]}
        if cls in (list, tuple):
            return {cls.__name__: [spell(item, depth + 1) for item in value]}
        if cls is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, np.dtype) and value.kind in "biufcmMSU" and not value.metadata:
            return {"dtype": value.str}
        if isinstance(value, np.generic) and value.dtype.kind in "biufcmM":
            return {"scalar": [value.dtype.str, value.tobytes().hex()]}
        name = value.stored_name if cls is Placeholder else f"builtins.{value.__name__}" if cls is type else None
        if name in _TYPES and (cls is Placeholder or value is _TYPES[name]):
            return {"type": name}
        raise _unkept(f"holds a {cls.__name__}")

    return spell(dict(dtype.metadata or {}), 0)


def _unkept(cause: str) -> SourceError:
    return SourceError(
        f"its dtype's metadata {cause}, and cannot be stored",
        advice="Leave it out with array.view(numpy.lib.format.drop_metadata(array.dtype)): for a file, in "
        "transform= (--transform) with trust=True (--trust). Or leave out the whole field with fields= (--fields).",
    )


def _read_metadata(spelt: Any) -> Any:
    if type(spelt) is not dict:
        return spelt
    ((kind, content),) = spelt.items()
    match kind:
        case "dict":
            return {_read_metadata(key): _read_metadata(item) for key, item in content}
        case "list":
            return list(map(_read_metadata, content))
        case "tuple":
            return tuple(map(_read_metadata, content))
        case "bytes":
            return bytes.fromhex(content)
        case "dtype":
            return np.dtype(str(content))
        case "scalar":
            return np.frombuffer(bytes.fromhex(content[1]), str(content[0]))[0]
    return _TYPES[content]


def _make(description: Any, metadata: bool) -> np.dtype[Any]:
    if isinstance(description, list):
        base, shape, *spelt = description
        dtype = np.dtype((_make(base, metadata), tuple(shape))) if shape else _make(base, metadata)
        return np.dtype(dtype, metadata=_read_metadata(spelt[0])) if spelt and metadata else dtype
    if isinstance(description, dict):
        fields: Any = {**description, "formats": [_make(part, metadata) for part in description["formats"]]}
        return np.dtype(fields)
    return np.dtype(str(description))


def dtype_text(dtype: np.dtype[Any]) -> str:
    """Return numpy's short name for a simple dtype, and JSON for one with fields or metadata.

    >>> dtype_text(np.dtype("float32"))
    '<f4'
    """
    description = _describe(dtype)
    return description if isinstance(description, str) else json.dumps(description)


@lru_cache(maxsize=1024)
def parse_dtype(text: str, metadata: bool = True) -> np.dtype[Any]:
    """Undo `dtype_text`."""
    dtype = _make(json.loads(text) if text.startswith(("{", "[")) else text, metadata)
    if dtype.hasobject:  # raw bytes must never be read as pointers
        raise ValueError(f"the dtype {text} holds objects")
    return dtype


def metadata_text(dtype: np.dtype[Any]) -> str:
    """Return a dtype's own metadata as JSON, for arrays of objects, which have no `dtype_text`."""
    return json.dumps(_spell_metadata(dtype))


def with_metadata(dtype: Any, text: str) -> np.dtype[Any]:
    """Undo `metadata_text`."""
    made: np.dtype[Any] = np.dtype(dtype, metadata=_read_metadata(json.loads(text)))
    return made
