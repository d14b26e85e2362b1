"""SciPy's sparse matrices and arrays."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...base.extras import require
from ...base.values import Array, FindClass, Foreign
from ...errors import SourceError

# The index arrays of each format. LIL and DOK are kept as COO is.
INDEX_PARTS = {
    **dict.fromkeys(("csr", "csc", "bsr"), ("indices", "indptr")),
    **dict.fromkeys(("coo", "lil", "dok"), ("coords",)),
    "dia": ("offsets",),
}
_INTERNALS = {"data", "indices", "indptr", "coords", "row", "col", "offsets", "rows", "shape", "dtype", "format"}
_CACHES = {"maxprint", "has_canonical_format", "has_sorted_indices"}
_MAX_EMPTY_ROWS = 10_000_000


def _is_index(array: Any) -> bool:
    return type(array) is np.ndarray and array.ndim == 1 and array.dtype.kind == "i"


def _within(indices: Array, limit: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and int(indices.max()) < limit)


def _fits(form: str, parts: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    data = parts["data"]
    if type(data) is not np.ndarray or data.dtype.kind not in "biufc" or not shape:
        return False
    if form == "dia":
        return _is_index(parts["offsets"]) and len(shape) == data.ndim == 2 and len(data) == len(parts["offsets"])
    if "coords" in parts:
        return (
            type(parts["coords"]) in (tuple, list)
            and len(parts["coords"]) == len(shape)
            and all(
                _is_index(axis) and axis.shape == data.shape and _within(axis, length)
                for axis, length in zip(parts["coords"], shape)
            )
        )
    indices, indptr, block = parts["indices"], parts["indptr"], data.shape[1:]
    if not (_is_index(indices) and _is_index(indptr) and len(shape) <= 2 and data.ndim == (3 if form == "bsr" else 1)):
        return False
    grid = [length // max(1, edge) for length, edge in zip((1, *shape)[-2:], block or (1, 1))]
    major, minor = grid[::-1] if form == "csc" else grid
    return bool(
        len(indptr) == major + 1
        and indptr[0] == 0
        and indptr[-1] <= len(indices) == len(data)
        and (indptr[1:] >= indptr[:-1]).all()
        and _within(indices[: indptr[-1]], minor)
    )


def sparse_form(form: str, is_array: bool, state: Mapping[str, Any], shape: tuple[int, ...]) -> Foreign:
    """Return the light form of a matrix with these attributes. SciPy's kernels do not check indices, so this does."""
    if form in ("coo", "lil", "dok") and "coords" not in state:
        state = {**state, "coords": (state["row"], state["col"])}
    parts = {name: state[name] for name in ("data", *INDEX_PARTS[form])}
    if not _fits(form, parts, shape):
        raise SourceError("a sparse matrix's indices do not fit its shape, so it is damaged", advice="Make it again.")
    parts["shape"] = shape
    if own := {name: part for name, part in state.items() if name[:1] != "_" and name not in _INTERNALS | _CACHES}:
        parts["__dict__"] = own
    return Foreign("scipy.sparse", parts, {"format": form, "array": is_array})


def from_saved_arrays(arrays: dict[str, Any]) -> Any:
    """Return the matrix in the arrays of a save_npz file. Other arrays are returned as they are."""
    name, shape = arrays.get("format"), arrays.get("shape")
    if not (type(name) is np.ndarray and name.dtype.kind in "SU" and not name.ndim and _is_index(shape)):
        return arrays
    form, state = str(name.astype(str)), {key: part for key, part in arrays.items() if key != "_is_array"}
    needed = {"row", "col"} if form == "coo" and "coords" not in state else set(INDEX_PARTS.get(form, ()))
    if not needed or state.keys() != {"format", "shape", "data", *needed} or len(state["shape"]) > 64:
        return arrays
    if "coords" in state:
        state["coords"] = tuple(state["coords"][:65])
    return sparse_form(form, "_is_array" in arrays, state, tuple(state["shape"].tolist()))


def take_apart(value: Any) -> Any:
    if not hasattr(value, "tocoo"):
        return None
    import scipy.sparse

    if not scipy.sparse.issparse(value):
        return None
    if not type(value).__module__.startswith("scipy."):
        raise SourceError(
            f"a sparse matrix of the class {type(value).__name__} cannot be stored", advice="Use a SciPy class."
        )
    state = vars(value) | (vars(value.tocoo()) if value.format in ("lil", "dok") else {})
    return sparse_form(value.format, isinstance(value, scipy.sparse.sparray), state, tuple(map(int, value.shape)))


def build(foreign: Foreign, find_class: FindClass) -> Any:
    form = foreign.meta.get("format")
    if foreign.kind != "scipy.sparse" or form not in INDEX_PARTS:
        return None
    sparse = require("scipy.sparse", "scipy", "reading a sparse matrix")
    parts, names = foreign.parts, INDEX_PARTS[form]
    stored_as = "coo" if "coords" in names else form
    cls = getattr(sparse, f"{stored_as}_{'array' if foreign.meta['array'] else 'matrix'}")
    index = [tuple(map(np.asarray, parts[name])) if name == "coords" else np.asarray(parts[name]) for name in names]
    matrix = cls((np.asarray(parts["data"]), *index), shape=parts["shape"])
    for name, part in zip(names, index):  # the constructor narrows their dtype
        setattr(matrix, name, part if name in ("coords", "indptr", "offsets") else part[: len(matrix.data)])
    matrix = matrix.asformat(form)
    vars(matrix).update(parts.get("__dict__", {}))
    return matrix


def columns(foreign: Foreign) -> list[Foreign] | None:
    """Each row is a CSR matrix of one row."""
    parts = foreign.parts
    if len(parts["shape"]) != 2:
        return None
    rows, width = parts["shape"]
    if foreign.meta["format"] != "csr":
        if rows > _MAX_EMPTY_ROWS + parts["data"].size:
            raise SourceError(
                f"a sparse matrix has {rows:,} rows, nearly all empty", advice="Store it whole, with another split."
            )
        parts = vars(build(foreign, lambda _: None).tocsr()) | {"__dict__": parts.get("__dict__")}
    data, indices, indptr = parts["data"], parts["indices"], parts["indptr"]
    meta, bounds = {**foreign.meta, "format": "csr"}, indptr.tolist()
    rest = {"shape": (1, width)} | ({"__dict__": parts["__dict__"]} if parts.get("__dict__") else {})
    return [
        Foreign(
            "scipy.sparse",
            {"data": data[a:b], "indices": indices[a:b], "indptr": np.array([0, b - a], indptr.dtype), **rest},
            meta,
        )
        for a, b in itertools.pairwise(bounds)
    ]
