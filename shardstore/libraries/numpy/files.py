""".npy and .npz files."""

import ast
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...base.limits import MAX_HEADER, check_disk, past_limit
from ...base.values import PIECE_BYTES, Array, Undivided
from ...sources.bytestream import Stream
from ...sources.failures import counts, damaged, exactly, located, rejecting
from ...sources.job import Job, piece_bounds
from ...sources.readers.pickles import load_pickle
from ...sources.readers.zips import Zip
from ...sources.registry import Kind
from ...sources.walk import check_fields
from ..scipy.parts import from_saved_arrays
from .pickles import from_bytes

_MAGIC = b"\x93NUMPY"


class Npy:
    """An array whose header has been read."""

    def __init__(self, stream: Stream, job: Job) -> None:
        self.stream, self.job = stream, job
        job.note("npy")
        if stream.take(len(_MAGIC)) != _MAGIC or (version := stream.take(2)[0]) not in (1, 2, 3):
            raise damaged("it has no .npy header of a known version")
        if (length := stream.number(2 if version == 1 else 4)) > MAX_HEADER:
            raise past_limit(f"a .npy header, {MAX_HEADER:,} bytes", "Save it with fewer fields.")
        unparsed = (ValueError, SyntaxError, TypeError, LookupError)
        with warnings.catch_warnings(action="ignore"), rejecting("its .npy header", *unparsed):
            text = stream.take(length).decode("utf-8" if version == 3 else "latin-1")
            try:
                header = ast.literal_eval(text)
            except SyntaxError:  # Python 2's long integers
                header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))
            self.dtype = np.lib.format.descr_to_dtype(exactly(header, dict)["descr"])
        check_fields(self.dtype)
        self.shape, self.fortran = counts(header.get("shape")), exactly(header.get("fortran_order"), bool)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.start = stream.tell()
        if not self.dtype.hasobject and stream.size is not None and self.nbytes > stream.size - self.start:
            stream.check_length(self.nbytes)

    @property
    def has_rows(self) -> bool:
        """Whether it can be read a few rows at a time."""
        return bool(self.shape) and not self.dtype.hasobject and (not self.fortran or self.stream.size is not None)

    def whole(self) -> Any:
        if self.dtype.hasobject:
            value = load_pickle(self.stream, self.job)
            # np.save wraps a dict or any other object in an array without axes.
            return value[()] if type(value) is np.ndarray and value.dtype.kind == "O" and not value.shape else value
        if self.job.survey and self.nbytes > PIECE_BYTES:
            self.stream.seek(self.start + self.nbytes)
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        return from_bytes(self.stream.take(self.nbytes), self.dtype, self.shape, self.fortran)

    def rows(self, start: int, stop: int) -> Array:
        """Return the next rows. After the last ones the stream stands at the array's end."""
        shape, width = (stop - start, *self.shape[1:]), self.dtype.itemsize
        if not self.fortran:
            return from_bytes(self.stream.take(math.prod(shape) * width), self.dtype, shape)
        data = bytearray()
        for column in range(math.prod(shape[1:])):
            self.stream.seek(self.start + (column * self.shape[0] + start) * width)
            data += self.stream.take(shape[0] * width)
        return from_bytes(data, self.dtype, shape, fortran=True)


def read_npy(stream: Stream, job: Job) -> Iterator[Any]:
    """Yield one array, whole or in slabs."""
    array = Npy(stream, job)
    if job.piecewise and array.has_rows and array.nbytes > PIECE_BYTES:
        check_disk(array.nbytes, job.room)
        for bounds in piece_bounds(array.shape[0], array.nbytes // array.shape[0]):
            yield array.rows(*bounds)
    else:
        yield array.whole()


def is_npz(archive: Zip, name: str) -> bool:
    """A zip of .npy files is an archive of samples, unless its name or numpy's constant date says that it is one."""
    members = archive.members
    by_numpy = name.lower().endswith(".npz") or all(info.date_time[0] == 1980 for info in members.values())
    foldered = name.lower().endswith(".zip") or all("/" in member for member in members)
    return bool(members) and all(member.endswith(".npy") for member in members) and (by_numpy or not foldered)


def read_npz(archive: Zip, job: Job) -> Iterator[Any]:
    """Yield a dict of the arrays, whole or in slabs."""
    job.note("npz")
    wanted = job.wanted({name[:-4] for name in archive.members})
    names = [name for name in archive.members if name[:-4] in wanted or "format.npy" in archive.members]  # a matrix
    if job.piecewise and sum(archive.members[name].file_size for name in names) > PIECE_BYTES:
        arrays = {name: _header(archive, name, job) for name in names}
        long = {name: array for name, array in arrays.items() if array.shape or array.dtype.hasobject}
        lengths = {array.shape[0] if array.has_rows else 0 for array in long.values()}
        if len(lengths) == 1 and (rows := lengths.pop()):
            total = sum(array.nbytes for array in long.values())
            check_disk(total, job.room)
            lone = {name: array.whole() for name, array in arrays.items() if name not in long}
            for bounds in piece_bounds(rows, total // rows):
                yield {name[:-4]: lone[name] if name in lone else long[name].rows(*bounds) for name in arrays}
            for array in long.values():
                _check_end(array)
            return
    yield _load_npz(archive, names, job)


def _load_npz(archive: Zip, names: list[str], job: Job) -> Any:
    arrays, wrapped = {}, []
    for name in names:
        array = _header(archive, name, job)
        arrays[name[:-4]] = _whole(array, name, job)
        wrapped += [name[:-4]] * (array.dtype.kind == "O" and not array.shape)
    if job.piecewise:
        arrays |= {name: Undivided(arrays[name]) for name in wrapped}
    value = from_saved_arrays(arrays)
    job.is_real = job.real and value is arrays  # each member is finished, but a matrix made of them is light
    return value


def _header(archive: Zip, name: str, job: Job) -> Npy:
    with located(name):
        return Npy(archive.open(name), job)


def _whole(array: Npy, name: str, job: Job) -> Any:
    with located(name):
        value = array.whole()
        _check_end(array)
        return job.finish(value)


def _check_end(array: Npy) -> None:
    if array.stream.ahead(1):
        raise damaged("bytes follow the end of an array")


KINDS = [
    Kind("npy", read_npy, lambda head: head.startswith(_MAGIC), suffixes="npy", repeats=True),
    Kind("npz", read_npz, zipped=is_npz, suffixes="npz"),
]
