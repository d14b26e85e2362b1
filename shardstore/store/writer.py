"""Writing a store from code."""

import contextlib
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from ..columns.rows import split_rows
from ..columns.slab import Slab, count_of
from ..errors import ShardstoreError, SourceError, amended, printable
from ..files import Location, PathLike, folder_at, writing
from ..tree.flatten import Flat, flatten
from .commit import Destination
from .sink import DEFAULT_FORMAT, DEFAULT_SHARD_SIZE, ShardOptions, ShardSink, codec_of

_FLAG = re.compile(r" \([^()]*--[^()]*\)")
_MEANS = re.compile(r"(?:: for a file,|,)? (?:with|in) (?:transform|fields)=(?!\w)(?: with trust=True)?")
_OF_CONVERT = re.compile(
    r"\b(?:split|fields|transform|trust|reader|distributed)=|\b(?:workers|sources|another split|convert)\b"
)


@contextlib.contextmanager
def own_advice(caller: str = "add_rows") -> Iterator[None]:
    """Most errors are written for `convert`. Keep of their advice what a Writer's user can do."""
    try:
        yield
    except ShardstoreError as error:
        sentences = re.split(r"(?<=\.) (?=[A-Z])", _MEANS.sub("", _FLAG.sub("", " ".join(error.advice))))
        kept = tuple(one for one in sentences if one and not _OF_CONVERT.search(one))
        error.advice = kept or ("Change the sample before you add it.",) * bool(
            error.advice and isinstance(error, SourceError)
        )
        error.cause = error.cause.replace('split="rows"', caller)
        raise


class Writer:
    """A context manager for data made in code. It commits on a clean exit only. Threads may share it.

    Args:
        dest: The store's folder or URL.
        format: "zarr" or "webdataset".
        codec: A compressor with an optional level, such as "zstd:5". An append keeps the store's own.
        shard_size: The data in one shard, before compression.
        append: Add to a store that is there.
        overwrite: Replace a store that is there.
        storage_options: For fsspec.
        chunks: For some fields, the tiles in which to store their last axes, so that patches of them read little.

    >>> import numpy as np, shardstore
    >>> with shardstore.Writer(tmp_path / "made.store") as writer:
    ...     writer.add({"x": np.zeros(3), "label": 0})
    ...     writer.add_rows({"x": np.ones((4, 3)), "label": [1, 2, 3, 4]})
    >>> shardstore.open(tmp_path / "made.store")[2]
    {'x': array([1., 1., 1.]), 'label': 2}
    """

    def __init__(
        self,
        dest: PathLike,
        *,
        format: str = DEFAULT_FORMAT,
        codec: str | None = None,
        shard_size: int | str = DEFAULT_SHARD_SIZE,
        append: bool = False,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        chunks: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._destination = Destination(folder_at(Location(dest, storage_options)), append=append, overwrite=overwrite)
        self._arguments = (format, codec, shard_size, chunks)
        ShardOptions.of(format, None if append else codec, shard_size, chunks)
        self._sink: ShardSink | None = None
        self._count = 0
        self._broken = False

    def __getstate__(self) -> dict[str, Any]:
        if self._sink is not None:
            raise TypeError(self._other_process())
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    @own_advice()
    def __enter__(self) -> Self:
        if self._sink is not None:
            raise ValueError(printable(f"this Writer of {self._sink.folder.url} is open already: enter it once"))
        destination = self._destination.__enter__()
        try:
            kept = codec_of(destination.folder, destination.base) if destination.base else None
            options = ShardOptions.of(*self._arguments, destination.base, kept)
            with writing(destination.folder):
                destination.begin()
                destination.discard_leftovers(())
        except BaseException:
            destination.__exit__()
            raise
        self._count, self._broken = 0, False
        self._lock, self._process = threading.Lock(), os.getpid()
        self._sink = ShardSink(
            destination.folder, destination.prefix, options, bool(destination.base and destination.base.shards)
        )
        return self

    @own_advice()
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._sink is not None and os.getpid() != self._process:  # the files are the parent's to commit or remove
            return
        with self._own_lock():
            sink, self._sink = self._open_sink(), None
        try:
            if kind is not None:
                self._destination.abandon()
                return
            try:
                if self._broken:
                    raise ShardstoreError(f"{sink.folder.url} was not committed: an earlier call failed part-way.")
                if not self._count and self._destination.replaces_samples:
                    raise SourceError(
                        f"{sink.folder.url} was not overwritten: the Writer got no samples",
                        advice="To be rid of the store, delete its folder.",
                    )
                sink.flush()
                with writing(sink.folder):
                    self._destination.commit(sink.options, sink.written.shards, sink.written.schema)
            except BaseException:
                self._destination.abandon()
                raise
        finally:
            self._destination.__exit__()

    def add(self, sample: Any) -> None:
        """Add one `sample`. It is copied, so its arrays may be reused afterwards."""
        self._write(map(flatten, [sample]))

    def add_rows(self, tree: Any) -> None:
        """Add a sample for each row of the arrays, lists and DataFrame columns in `tree`."""
        self._write(split_rows(tree))

    def _open_sink(self) -> ShardSink:
        if self._sink is None:
            raise ValueError("a Writer works only inside its with block: `with Writer(dest) as writer: ...`")
        return self._sink

    def _other_process(self) -> str:
        return printable(
            f"the Writer of {self._destination.folder.url} works only in the process that opened it: samples that "
            "another added would be lost. Return them to it, or write a store in each and open them as a list."
        )

    def _own_lock(self) -> "threading.Lock":
        self._open_sink()
        if os.getpid() != self._process:
            raise RuntimeError(self._other_process())
        return self._lock

    def _write(self, items: Iterable[Flat | Slab]) -> None:
        with self._own_lock():
            sink, broken = self._open_sink(), self._broken
            try:
                for item in items:
                    self._broken = True  # until this call has ended
                    sink.add(item)
                    self._count += count_of(item)
            except SourceError as error:
                with own_advice():
                    raise amended(error, place=[sink.folder.url, f"sample {self._count}"]) from error.__cause__
            self._broken = broken
