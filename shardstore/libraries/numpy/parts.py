"""Masked arrays, matrices, arrays of strings or of records with objects, and dtypes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.values import Array, Fields, FindClass, Foreign, Path
from ...errors import SourceError
from ...tree.fields import keep, names_of

_SUBCLASSES: dict[str, Any] = {"matrix": np.matrix, "recarray": np.recarray}


def subclass_form(name: str, array: Any) -> Foreign:
    """Return the light form of a "matrix" or a "recarray"."""
    if name == "matrix" and not (isinstance(array, np.ndarray) and array.ndim == 2):
        raise SourceError("a matrix does not have two axes, so it is damaged", advice="Make it again.")
    return Foreign("numpy.subclass", {"array": array}, {"class": name})


def masked_form(data: Any, mask: Array, fill: Array | None, hard: bool = False) -> Foreign:
    """Return the light form of a masked array. A fill of None is numpy's default."""
    return Foreign("numpy.masked", {"data": data, "mask": mask, "fill": fill}, {"hard": True} if hard else {})


def _plain(array: Any) -> Array:
    array = np.asarray(array)
    return array.view((np.void, array.dtype)) if array.dtype.type is np.record else array


def _refuse_attributes(array: Any, own: set[str]) -> None:
    if names := sorted(vars(array).keys() - own):
        raise SourceError(
            f"the attributes {names} of a {type(array).__name__} cannot be stored",
            advice="Delete them, or put them beside it.",
        )


def take_apart(value: Any) -> Any:
    if isinstance(value, np.dtype):
        if value.subdtype or (value.metadata and not value.itemsize):
            raise SourceError(f"the dtype {value} cannot be stored as a value", advice="Store its name instead.")
        # A dtype without a size has no arrays.
        return Foreign("numpy.dtype", {"like": np.empty(0, value)} if value.itemsize else {"name": value.str})
    cls = type(value)
    if value is np.ma.masked:
        return Foreign("numpy.masked_constant", {})
    if cls is np.ma.MaskedArray:
        _refuse_attributes(value, {name for name in vars(value) if name.startswith("_")})
        return masked_form(value.data, np.ma.getmaskarray(value), value._fill_value, value.hardmask)
    if cls in _SUBCLASSES.values():
        _refuse_attributes(value, {"_getitem"})
        return subclass_form(cls.__name__, _plain(value))
    if cls is np.ndarray and value.dtype.kind == "T":
        missing = {"missing": value.dtype.na_object} if hasattr(value.dtype, "na_object") else {}
        return Foreign("numpy.strings", {"values": value.astype(object), **missing}, {"coerce": value.dtype.coerce})
    if cls is np.ndarray and value.dtype.names and value.dtype.hasobject:
        if any(len(field) > 2 for field in value.dtype.fields.values()):
            raise SourceError(f"the dtype {value.dtype} has both titles and objects", advice="Remove the titles first.")
        meta = {"ndim": value.ndim, "aligned": value.dtype.isalignedstruct}
        if value.dtype.metadata:
            raise SourceError(
                "a dtype with both fields of objects and metadata of its own cannot be stored",
                advice="Leave the metadata out with array.astype(numpy.lib.format.drop_metadata(array.dtype)): for "
                "a file, in transform= (--transform) with trust=True (--trust).",
            )
        return Foreign("numpy.fields", {name: value[name] for name in value.dtype.names}, meta)
    if isinstance(value, np.ndarray) and cls is not np.ndarray:
        raise SourceError(
            f"an array of the class {cls.__name__} cannot be stored", advice="Use numpy.asarray on it first."
        )
    return None


def build(foreign: Foreign, find_class: FindClass) -> Any:
    parts, meta = foreign.parts, foreign.meta
    match foreign.kind:
        case "numpy.dtype":
            return np.dtype(parts["name"]) if "name" in parts else _array(parts["like"]).dtype
        case "numpy.masked_constant":
            return np.ma.masked
        case "numpy.masked":
            data, mask, fill = (_array(parts[name]) for name in ("data", "mask", "fill"))
            return np.ma.MaskedArray(data, mask, fill_value=fill, hard_mask=meta.get("hard", False), shrink=False)
        case "numpy.subclass":
            return _array(parts["array"]).view(_SUBCLASSES[meta["class"]])
        case "numpy.strings":
            missing = {"na_object": parts["missing"]} if "missing" in parts else {}
            return parts["values"].astype(np.dtypes.StringDType(coerce=meta["coerce"], **missing))
        case "numpy.fields":
            fields, ndim = {name: _array(part) for name, part in parts.items()}, meta["ndim"]
            dtype = np.dtype([(name, part.dtype, part.shape[ndim:]) for name, part in fields.items()], meta["aligned"])
            array = np.zeros(next(iter(fields.values())).shape[:ndim], dtype)
            for name, part in fields.items():
                array[name] = part
            return array
    return None


def _array(part: Any) -> Any:
    return part if part is None or isinstance(part, np.ndarray) else np.asarray(part)


def field_keys(foreign: Foreign) -> Iterable[Any]:
    if foreign.kind == "numpy.subclass":
        return names_of(foreign.parts["array"])
    return foreign.parts if foreign.kind == "numpy.fields" else ()


def keep_fields(foreign: Foreign, fields: Fields) -> Foreign | None:
    if foreign.kind == "numpy.subclass":
        return replace(foreign, parts={"array": keep(foreign.parts["array"], fields)})
    return replace(foreign, parts=keep(foreign.parts, fields)) if foreign.kind == "numpy.fields" else None


def also_read(paths: Sequence[Path], fields: Fields) -> list[Path]:
    """A recarray's fields are all in its one array."""
    return [] if any(path and path[0] in fields for path in paths) else [path for path in paths if "array" in path[:2]]


def columns(foreign: Foreign) -> Any:
    parts = foreign.parts
    match foreign.kind:
        case "numpy.masked" if isinstance(parts["data"], np.ndarray) and parts["data"].ndim:
            data, mask = np.asarray(parts["data"]), parts["mask"]
            rows = ({**parts, "data": data[row, ...], "mask": mask[row, ...]} for row in range(len(data)))
            return [Foreign(foreign.kind, row, foreign.meta) for row in rows]
        case "numpy.subclass":
            return parts["array"]
        case "numpy.strings" if parts["values"].ndim:
            return parts["values"]
        case "numpy.fields" if foreign.meta["ndim"]:
            return dict(parts)
    return None
