"""Reading bytes whose declared lengths cannot be believed."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ..base.limits import check_memory, watch_memory
from ..base.sizes import KIB, MIB
from .failures import cut_short

_BLOCK = 64 * KIB
_PIECE = 4 * MIB


class Raw(Protocol):
    """What a Stream reads from. `read` is empty only at the end. One without a size need only seek to 0."""

    def read(self, count: int, /) -> bytes: ...

    def seek(self, offset: int, /) -> object: ...


class Stream:
    """A buffered stream that allocates only for bytes that are really there.

    With a `size`, the bytes are on disk or in memory, and seeking is cheap. Without one, seeking back starts over.
    The unpickler works on `buffer` and `position` directly.
    """

    def __init__(self, file: Raw, size: int | None = None) -> None:
        self.file, self.size = file, size
        self.buffer, self.position = b"", 0
        self._end = 0  # the offset of the end of the buffer, where the file stands
        self._held: list[bytes] | None = None  # all that leads up to `_end`, since `holding` began

    @classmethod
    def over(cls, data: bytes) -> "Stream":
        return cls(io.BytesIO(data), len(data))

    def tell(self) -> int:
        return self._end - len(self.buffer) + self.position

    def _pull(self, count: int) -> bytes:
        watch_memory()
        data = self.file.read(count)
        self._end += len(data)
        if self._held is not None:
            self._held.append(data)
        return data

    def fill(self, count: int) -> None:
        """Have `count` bytes in the buffer, or all that are left."""
        while len(self.buffer) - self.position < count and (data := self._pull(max(count, _BLOCK))):
            self.buffer, self.position = self.buffer[self.position :] + data, 0

    def ahead(self, count: int) -> bytes:
        """Return the next bytes without moving on."""
        self.fill(count)
        return self.buffer[self.position : self.position + count]

    def _pieces(self, count: int) -> Iterator[bytes]:
        """Yield the next `count` bytes, or all that are left."""
        piece = self.buffer[self.position : self.position + count]
        self.position += len(piece)
        count -= len(piece)
        yield piece
        while count:
            self.buffer, self.position = b"", 0
            if not (piece := self._pull(min(count, _PIECE))):
                return
            count -= len(piece)
            yield piece

    def read(self, count: int = -1, /) -> bytes:
        """Return up to `count` bytes, as a file does."""
        if self.size is not None:
            left = max(0, self.size - self.tell())
            count = left if count < 0 else min(count, left)
            if count > _BLOCK:  # straight into the result
                self._jump(self.tell())
                if len(data := self._pull(count)) == count:
                    return data
                return data + b"".join(self._pieces(count - len(data)))
        if 0 <= count <= _BLOCK:
            data = self.ahead(count)
            self.position += len(data)
            return data
        result = io.BytesIO()  # grows in place, and hands its memory over without a copy
        result.writelines(self._pieces(2**62 if count < 0 else count))
        return result.getvalue()

    def check_length(self, count: int) -> None:
        """Refuse a declared length that cannot be met."""
        if count < 0 or (self.size is not None and count > self.size - self.tell()):
            raise cut_short()
        check_memory(count)

    def take(self, count: int) -> bytes:
        """Return exactly `count` bytes."""
        if not 0 <= count <= _BLOCK:
            self.check_length(count)
        if len(data := self.read(count)) != count:
            raise cut_short()
        return data

    def take_mutable(self, count: int) -> bytearray:
        """Return exactly `count` bytes, without ever holding them twice."""
        self.check_length(count)
        data = bytearray()
        for piece in self._pieces(count):
            data += piece
        if len(data) != count:
            raise cut_short()
        return data

    def number(self, width: int) -> int:
        """Return an unsigned little-endian integer."""
        return int.from_bytes(self.take(width), "little")

    def readline(self) -> bytes:
        pieces = []
        while (end := self.buffer.find(b"\n", self.position) + 1) == 0:
            pieces.append(self.buffer[self.position :])
            self.buffer, self.position = self._pull(_BLOCK), 0
            if not self.buffer:
                break
        pieces.append(self.buffer[self.position : end])
        self.position = end
        return b"".join(pieces)

    def _jump(self, offset: int) -> None:
        self.file.seek(offset)
        self.buffer, self.position, self._end = b"", 0, offset

    def seek(self, offset: int, whence: int = 0, /) -> int:
        offset += (0, self.tell(), self.size or 0)[whence]
        if offset < 0:
            raise OSError("a position before the start of the file")  # what zipfile expects of a short file
        if self._end - len(self.buffer) <= offset <= self._end:
            self.position = offset - self._end + len(self.buffer)
        elif self.size is not None:
            self._jump(min(offset, self.size))
        elif self._held is not None and 0 < self._end - offset <= sum(map(len, self._held)):
            self.buffer = b"".join(self._held)
            self._held[:] = [self.buffer]
            self.position = offset - self._end + len(self.buffer)
        else:
            if offset < self._end:
                self._jump(0)
            for _ in self._pieces(offset - self.tell()):
                pass
        return self.tell()

    def seekable(self) -> bool:
        return self.size is not None

    @contextmanager
    def holding(self) -> Iterator[int]:
        """Yield the current offset, and make it cheap to seek back to it meanwhile."""
        outermost = self.size is None and self._held is None
        if outermost:
            self._held = [self.buffer]
        try:
            yield self.tell()
        finally:
            if outermost:
                self._held = None

    def window(self, start: int, size: int) -> "Stream":
        """Return a stream of one part."""
        if self.size is not None and start + size > self.size:
            raise cut_short()
        return Stream(_Window(self, start, size), None if self.size is None else size)

    def copy_to(self, file: io.IOBase | tempfile.SpooledTemporaryFile[bytes]) -> None:
        """Write all that is left."""
        for piece in self._pieces(2**62):
            file.write(piece)

    @contextmanager
    def with_random_access(self) -> Iterator["Stream"]:
        """Yield this stream if seeking in it is cheap, and otherwise a temporary copy."""
        if self.size is not None:
            yield self
            return
        with scratch_file() as file:
            self.copy_to(file)
            size = file.tell()
            file.seek(0)
            yield Stream(file, size)


def scratch_file() -> tempfile.SpooledTemporaryFile[bytes]:
    """Return a file without a name, which stays in memory while it is small."""
    return tempfile.SpooledTemporaryFile(16 * MIB)


class _Window:
    """A part of a stream. Several can be read by turns."""

    def __init__(self, parent: Stream, start: int, size: int) -> None:
        self._parent, self._start, self._size, self._offset = parent, start, size, 0

    def read(self, count: int, /) -> bytes:
        if (count := min(count, self._size - self._offset)) <= 0:
            return b""
        self._parent.seek(self._start + self._offset)
        self._offset += count
        return self._parent.take(count)

    def seek(self, offset: int, /) -> None:
        self._offset = offset
