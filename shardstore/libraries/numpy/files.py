""".npy and .npz files."""

import ast
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...base.values import Array, Undivided
from ...sources.expansion import array_size, count_fields
from ...sources.failures import counts, damaged, exactly, located
from ...sources.job import Job
from ...sources.limits import MAX_HEADER, SLAB_BYTES
from ...sources.readers.kinds import NPY_MAGIC
from ...sources.readers.loading import load_pickle
from ...sources.readers.zips import Zip
from ...sources.stream import Reader
from ..scipy.parts import from_saved_arrays
from .pickles import from_bytes


def slab_bounds(rows: int, row_bytes: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Cut rows into runs of about SLAB_BYTES."""
    step = max(1, SLAB_BYTES // max(1, row_bytes) // multiple) * multiple
    return ((start, min(rows, start + step)) for start in range(0, rows, step))


def outline(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an array that takes no memory, for `peek` to describe."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class Npy:
    """An array whose header has been read."""

    def __init__(self, reader: Reader, job: Job) -> None:
        self.reader, self.job = reader, job
        job.note("npy")
        if reader.take(len(NPY_MAGIC)) != NPY_MAGIC or (version := reader.take(2)[0]) not in (1, 2, 3):
            raise damaged("it has no .npy header of a known version")
        if (length := reader.number(2 if version == 1 else 4)) > MAX_HEADER:
            raise damaged(f"its .npy header is longer than {MAX_HEADER:,} bytes")
        job.budget.step(length)
        text = reader.take(length).decode("utf-8" if version == 3 else "latin-1")
        with warnings.catch_warnings(action="ignore"):
            try:
                header = ast.literal_eval(text)
            except SyntaxError:  # Python 2's long integers
                header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))
            self.dtype = np.lib.format.descr_to_dtype(exactly(header, dict)["descr"])
        count_fields(self.dtype)
        self.shape, self.fortran = counts(header["shape"]), exactly(header["fortran_order"], bool)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.start = reader.tell()
        if not self.dtype.hasobject and reader.size is not None and self.nbytes > reader.size - self.start:
            reader.check_length(self.nbytes)

    @property
    def has_rows(self) -> bool:
        """Whether it can be read a few rows at a time."""
        return bool(self.shape) and not self.dtype.hasobject and (not self.fortran or self.reader.size is not None)

    def whole(self) -> Any:
        if self.dtype.hasobject:
            value = load_pickle(self.reader, self.job)
            # np.save wraps a dict or any other object in an array without axes.
            return value[()] if type(value) is np.ndarray and value.dtype.kind == "O" and not value.shape else value
        if self.job.survey and self.nbytes > SLAB_BYTES:
            self.reader.seek(self.start + self.nbytes)
            return outline(self.shape, self.dtype)
        array = from_bytes(self.reader.take(self.nbytes), self.dtype, self.shape, self.fortran)
        self.job.budget.stored.spend(array_size(array))
        return array

    def rows(self, start: int, stop: int) -> Array:
        """Return the next rows. After the last ones the reader stands at the array's end."""
        shape, width = (stop - start, *self.shape[1:]), self.dtype.itemsize
        if not self.fortran:
            return from_bytes(self.reader.take(math.prod(shape) * width), self.dtype, shape)
        data = bytearray()
        for column in range(math.prod(shape[1:])):
            self.reader.seek(self.start + (column * self.shape[0] + start) * width)
            data += self.reader.take(shape[0] * width)
        return from_bytes(data, self.dtype, shape, fortran=True)


def read_npy(reader: Reader, job: Job) -> Iterator[Any]:
    """Yield one array, whole or in slabs."""
    array = Npy(reader, job)
    if job.piecewise and array.has_rows and array.nbytes > SLAB_BYTES:
        if reader.size is None:
            job.budget.unpacked.expect(array.nbytes, in_pieces=True)
        for bounds in slab_bounds(array.shape[0], array.nbytes // array.shape[0]):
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
    if job.piecewise and sum(info.file_size for info in archive.members.values()) > SLAB_BYTES:
        arrays = {name: _header(archive, name, job) for name in archive.members}
        long = {name: array for name, array in arrays.items() if array.shape or array.dtype.hasobject}
        lengths = {array.shape[0] if array.has_rows else 0 for array in long.values()}
        if len(lengths) == 1 and (rows := lengths.pop()):
            total = sum(array.nbytes for array in long.values())
            job.budget.unpacked.expect(total, in_pieces=True)
            lone = {name: array.whole() for name, array in arrays.items() if name not in long}
            for bounds in slab_bounds(rows, total // rows):
                yield {name[:-4]: lone[name] if name in lone else long[name].rows(*bounds) for name in arrays}
            for array in long.values():
                _check_end(array)
            return
    yield _load_npz(archive, job)


def _load_npz(archive: Zip, job: Job) -> Any:
    arrays, wrapped = {}, []
    for name in archive.members:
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
    if array.reader.ahead(1):
        raise damaged("bytes follow the end of an array")
