"""Zarr arrays and groups, read with zarr-python once their metadata is known to name only plain codecs."""

import gzip
import json
import lzma
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...base.extras import require
from ...base.limits import MAX_KEY_DEPTH, MAX_METADATA, check_disk, check_memory, past_limit
from ...base.values import PIECE_BYTES
from ...errors import SourceError
from ...files import Connection, Folder, folder_at
from ..failures import NO_DATA, damaged, exactly, located, needs_code, rejecting
from ..find.clutter import is_hidden, natural_key
from ..find.search import Source, files_in
from ..job import Job, Skipped, piece_bounds
from ..registry import Kind

# Others may run code: numcodecs has a "pickle" codec, and loads plug-ins by name.
_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle", "transpose"),
    *("bytes", "sharding_indexed", "vlen-bytes", "vlen-utf8"),
}
_ZARR_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    RuntimeError,
    ArithmeticError,
    AssertionError,
    EOFError,
    SystemError,
    zlib.error,
    lzma.LZMAError,
)
_ATTRIBUTES = "__attrs__"
_OWN_NAMES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_CHUNK_KEY = re.compile(r"[c0-9][0-9./]*")

Path = tuple[str, ...]


def _document(folder: Folder, name: str) -> dict[str, Any]:
    if len(text := folder.read_latest(name, MAX_METADATA + 1)) > MAX_METADATA:
        raise past_limit(f"Zarr metadata, {MAX_METADATA:,} bytes, in {name}", "Move large attributes into arrays.")
    with rejecting(name, ValueError):
        return exactly(json.loads(text), dict)


def _check_codecs(codecs: Any, job: Job) -> None:
    for codec in codecs if isinstance(codecs, list) else [codecs] if codecs else []:
        # Zarr 2 goes by "id", and Zarr 3 by "name".
        for name in (
            [codec] if isinstance(codec, str) else [codec[key] for key in ("id", "name") if key in exactly(codec, dict)]
        ):
            if exactly(name, str).removeprefix("numcodecs.") not in _CODECS and not job.trust:
                raise needs_code(f"the Zarr codec {name}")
        if isinstance(codec, dict) and isinstance(settings := codec.get("configuration"), dict):
            _check_codecs([settings["id"]] if "id" in settings else None, job)
            _check_codecs(settings.get("codecs"), job)
            _check_codecs(settings.get("index_codecs"), job)


def _nodes(folder: Folder, path: Path, job: Job) -> Iterator[tuple[Path, int | None, dict[str, Any]]]:
    """Yield each node's path, its format if it is an array, and its attributes."""
    if len(path) > MAX_KEY_DEPTH:
        raise past_limit(f"nesting, {MAX_KEY_DEPTH} levels of groups", "Convert the inner groups.")
    prefix = "".join(f"{part}/" for part in path)
    try:
        names = folder.names(prefix)
    except NotADirectoryError:
        names = []
    if "zarr.json" in names:
        version, metadata = 3, _document(folder, f"{prefix}zarr.json")
        is_array, attributes = metadata.get("node_type") != "group", exactly(metadata.get("attributes") or {}, dict)
        if any(axes := exactly(metadata.get("dimension_names") or [], list)):
            key = "dimension_names"
            while attributes.get(key, axes) != axes:  # an attribute of that name comes first
                key = f"_{key}"
            attributes = {**attributes, key: axes}
    elif ".zarray" in names or ".zgroup" in names:
        version, is_array = 2, ".zarray" in names
        metadata = _document(folder, f"{prefix}.zarray") if is_array else {}
        attributes = _document(folder, f"{prefix}.zattrs") if ".zattrs" in names else {}
    elif names and names != list(path[-1:]):
        raise damaged(f"its folder {prefix} has no Zarr metadata")
    else:
        job.on_skip(Skipped(folder.locate(prefix[:-1]), "not a Zarr array or group"))
        return
    for key in ("codecs", "compressor", "filters"):
        _check_codecs(metadata.get(key), job)
    yield path, version if is_array else None, attributes
    for name in names if is_array else ():
        if name not in _OWN_NAMES and not _CHUNK_KEY.fullmatch(name):
            job.on_skip(
                Skipped(folder.locate(prefix + name), "hidden" if is_hidden(name) else "not a part of its Zarr array")
            )
    if not is_array:
        for name in sorted(names, key=natural_key):
            if name != "zarr.json" and not name.startswith("."):
                yield from _nodes(folder, (*path, name), job)
            elif name not in _OWN_NAMES:
                job.on_skip(Skipped(folder.locate(prefix + name), "hidden"))


def _nbytes(array: Any, shape: tuple[int, ...]) -> int:
    return math.prod(max(1, length) for length in shape) * array.dtype.itemsize


def _fetch(array: Any, path: Path, rows: slice | None, job: Job) -> Any:
    if array is None:
        return {}
    shape = (rows.stop - rows.start, *array.shape[1:]) if rows and array.shape else array.shape
    if job.survey and _nbytes(array, shape) > PIECE_BYTES:
        return np.broadcast_to(np.zeros((), array.dtype), shape)
    check_memory(max(_nbytes(array, shape), _nbytes(array, array.chunks)))
    with located("/".join(path) or "its array"), rejecting("a chunk", *_ZARR_ERRORS):
        try:
            return np.asarray(array[rows if rows and array.shape else ...])
        except OSError as error:  # which is also what gzip and bz2 raise
            if isinstance(error, gzip.BadGzipFile) or error.args == ("Invalid data stream",):
                raise ValueError(*error.args) from None
            raise


def _assemble(arrays: dict[Path, Any], attributes: dict[str, Any], rows: slice | None, job: Job) -> Any:
    values: dict[Path, Any] = {}
    for path, array in arrays.items():
        values[path] = _fetch(array, path, rows, job)
        if path:
            values[path[:-1]][path[-1]] = values[path]
    if not attributes:
        return values[()]
    if (_ATTRIBUTES,) in arrays:
        raise SourceError(
            f"it has an array or group named {_ATTRIBUTES}, which is where its attributes go", advice="Rename it."
        )
    # As one text, since that goes with every row under split="rows", where a list among them would not.
    return {**(values[()] if arrays[()] is None else {"data": values[()]}), _ATTRIBUTES: json.dumps(attributes)}


def _check_shards(arrays: dict[Path, Any], source: Source) -> None:
    """zarr-python takes an empty shard for an absent one, and gives the fill value. A real one has an index."""
    sharded = [path for path, array in arrays.items() if array is not None and array.shards]
    prefixes = ["".join(f"{part}/" for part in path) for path in sharded]
    for name, _, size in files_in(source) if prefixes else ():
        if not size and any(name.startswith(start) and _CHUNK_KEY.fullmatch(name, len(start)) for start in prefixes):
            raise damaged(f"its shard {name} is empty")


def _check_first_axes(arrays: dict[Path, Any], attributes: dict[str, Any], job: Job) -> None:
    """xarray names each axis. Two may be equally long by chance, and their rows then have nothing in common."""
    firsts: dict[str, str] = {}
    for path, array in arrays.items():
        is_kept = not job.fields or not path or any(".".join((*path, "")).startswith(f"{one}.") for one in job.fields)
        if array is not None and array.shape and is_kept:
            old = attributes.get("/" + "/".join(path), {}).get("_ARRAY_DIMENSIONS")
            names = getattr(array.metadata, "dimension_names", None) or old
            if isinstance(names, list | tuple) and names and names[0]:
                firsts.setdefault(str(names[0]), "/".join(path))
    if len(firsts) > 1:
        listed = ", ".join(f"{path} starts with {dimension}" for dimension, path in list(firsts.items())[:8])
        raise SourceError(
            f'split="rows" needs one first dimension, but {listed}',
            advice="Name the arrays of one dimension in fields= (--fields), or arrange them with "
            "transform= (--transform).",
        )


def _read(source: Source, job: Job) -> Iterator[Any]:
    """Yield an array, or a group as nested dicts: whole, or in slabs of rows."""
    job.note("Zarr")
    zarr, location = require("zarr", "zarr", "reading Zarr"), source.location
    if location.is_remote:
        fs, root = Connection(location).filesystem()
        store = zarr.storage.FsspecStore.from_mapper(fs.get_mapper(root), read_only=True)
    else:
        store = zarr.storage.LocalStore(location.url, read_only=True)
    arrays: dict[Path, Any] = {}
    attributes = {}
    for path, version, own in _nodes(folder_at(location), (), job):
        name = "/".join(path)
        if own:
            attributes[f"/{name}"] = own
        # Its warnings are about what other Zarr libraries may not read.
        with warnings.catch_warnings(action="ignore"), rejecting("its metadata", *_ZARR_ERRORS):
            arrays[path] = version and zarr.open_array(store, path=name, mode="r", zarr_format=version)
    if all(array is None for array in arrays.values()):
        raise SourceError("it is a Zarr group with no arrays in it", advice=NO_DATA)
    wanted = job.wanted({path[0] for path in arrays if path})
    arrays = {path: array for path, array in arrays.items() if not path or path[0] in wanted}
    _check_shards(arrays, source)
    if job.piecewise:
        _check_first_axes(arrays, attributes, job)
    long = [array for array in arrays.values() if array is not None and array.shape]
    total = sum(_nbytes(array, array.shape) for array in long)
    if job.piecewise and total > PIECE_BYTES and len({array.shape[0] for array in long}) == 1 and long[0].shape[0]:
        check_disk(total, job.room)
        rows = long[0].shape[0]
        chunk = max(long, key=lambda array: _nbytes(array, array.shape)).chunks[0]
        whole_chunks = chunk * total // rows <= 4 * PIECE_BYTES  # so that none is decoded twice
        for bounds in piece_bounds(rows, total // rows, chunk if whole_chunks else 1):
            yield _assemble(arrays, attributes, slice(*bounds), job)
    else:
        yield _assemble(arrays, attributes, None, job)


KINDS = [Kind("zarr", _read, marks={"zarr.json", ".zarray", ".zgroup"})]
