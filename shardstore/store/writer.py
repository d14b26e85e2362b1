"""Writing a store from code."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from ..errors import ShardstoreError, SourceError
from ..files import PathLike, folder_at, writing
from ..tree.flatten import Flat, flatten
from ..tree.rows import Slab, count_of, split_rows
from .commit import Destination
from .sink import DEFAULT_FORMAT, DEFAULT_SHARD_SIZE, ShardOptions, ShardSink


class Writer:
    """A context manager for data made in code. It commits on a clean exit only.

    Args:
        dest: The store's folder or URL.
        format: "zarr" or "webdataset".
        codec: A compressor with an optional level, such as "zstd:5".
        shard_size: The data in one shard, before compression.
        append: Add to a store that is there.
        overwrite: Replace a store that is there.
        storage_options: For fsspec.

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
    ) -> None:
        self._destination = Destination(folder_at(dest, storage_options), append=append, overwrite=overwrite)
        self._arguments = (format, codec, shard_size)
        ShardOptions.of(format, None if append else codec, shard_size)
        self._sink: ShardSink | None = None
        self._count = 0
        self._broken = False

    def __enter__(self) -> Self:
        destination = self._destination.__enter__()
        try:
            options = ShardOptions.of(*self._arguments, destination.base)
            with writing(destination.folder):
                destination.begin()
                destination.discard_leftovers(())
        except BaseException:
            destination.__exit__()
            raise
        self._sink = ShardSink(destination.folder, destination.prefix, options)
        self._count, self._broken = 0, False
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        sink, self._sink = self._open_sink(), None
        try:
            if kind is not None:
                self._destination.abandon()
                return
            try:
                if self._broken:
                    raise ShardstoreError(f"{sink.folder.url} was not committed: an earlier call failed part-way.")
                sink.flush()
                with writing(sink.folder):
                    self._destination.commit(sink.options.format, sink.written.shards, sink.written.schema)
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

    def _write(self, items: Iterable[Flat | Slab]) -> None:
        sink, broken = self._open_sink(), self._broken
        try:
            for item in items:
                self._broken = True  # until this call has ended
                sink.add(item)
                self._count += count_of(item)
        except SourceError as error:
            raise SourceError(f"{sink.folder.url}: sample {self._count}: {error}") from error.__cause__
        self._broken = broken
