"""The two formats of torch.save."""

from typing import Any

from ..errors import SourceError
from .failures import counts, damaged, exactly
from .job import Job
from .pickles.machine import Scanner, Unpickler
from .pickles.standins import Internal
from .pickles.torch import storage, storage_dtype
from .stream import Reader
from .zips import Zip

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # the first pickle of the older format


def _parse_id(identifier: Any) -> tuple[str, str, int, int, Any]:
    """Return a storage's key, dtype, number of items, item size, and the part of it that is meant."""
    if type(identifier) is str:
        raise SourceError("it was saved with pickle_protocol=0, which not even torch can read back. Make it again.")
    kind, cls, key, _device, count, *view = exactly(identifier, tuple)
    if exactly(kind, str) != "storage":
        raise damaged("it refers to something other than a storage")
    dtype, width = storage_dtype(cls)
    return exactly(key, str), dtype, counts([count])[0], width, view[0] if view else None


def _is_class(identifier: Any) -> bool:
    """The older format saves a Module's class with its source code, which is of no use here."""
    return (
        type(identifier) is tuple and len(identifier) == 4 and type(identifier[0]) is str and identifier[0] == "module"
    )


def _read_legacy(reader: Reader, job: Job) -> Unpickler:
    """Read all that follows the magic number, and return the unpickler of the value.

    The storages come after the pickle, and some constructors need their contents, so the pickle is read twice.
    """
    Unpickler(reader, job).load()  # the format's version
    Unpickler(reader, job).load()  # the writer's machine; storages are little-endian on all of them
    sizes: dict[str, tuple[int, int]] = {}

    def note(identifier: Any) -> None:
        if not _is_class(identifier):
            key, _, count, width, _ = _parse_id(identifier)
            sizes.setdefault(key, (count, width))

    with reader.holding() as start:
        Scanner(reader, job, note).run()
        length = reader.tell() - start
        reader.seek(start)
        pickled = reader.take(length)
    contents: dict[str, bytes] = {}
    for key in exactly(Unpickler(reader, job).load(), list):
        count, width = sizes[exactly(key, str)]
        if reader.number(8) != count:
            raise damaged("a storage's size differs from the one declared")
        contents[key] = reader.take(count * width)

    def fetch(identifier: Any) -> Any:
        if _is_class(identifier):
            return identifier[1]
        key, dtype, _, width, view = _parse_id(identifier)
        if view is None:
            return storage(contents[key], dtype)
        first, count = counts(view[1:])
        return storage(memoryview(contents[key])[first * width : (first + count) * width], dtype)

    return Unpickler(Reader.over(pickled, job.budget), job, fetch)


def load_legacy(reader: Reader, job: Job) -> Any:
    """Return the value of a file in the format before torch 1.6, whose magic number has been read."""
    job.note("torch.save (legacy format)")
    return _read_legacy(reader, job).load()


def load_nested_storage(data: bytes, job: Job) -> Internal:
    """Return the storage that pickle.dump wrote as a file of its own."""
    reader = Reader.over(data, job.budget)
    if exactly(Unpickler(reader, job).load(), int) != MAGIC_NUMBER:
        raise damaged("a tensor's storage is not a torch file")
    return exactly(_read_legacy(reader, job).run(), Internal)


def find_root(archive: Zip) -> str | None:
    """Return the folder inside a zip that torch.save wrote, or None for any other zip."""
    root = next(iter(archive.members), "").partition("/")[0]
    marked = any(f"{root}/{name}" in archive.members for name in ("version", ".data/version", "byteorder"))
    return root if marked and f"{root}/data.pkl" in archive.members else None


def load_zipped(archive: Zip, root: str, job: Job) -> Any:
    """Return the value of a file in the zip format."""
    job.note("torch.save")
    if f"{root}/constants.pkl" in archive.members:
        raise SourceError("it is a TorchScript program, not data. Load it with torch.jit.load, and save its tensors.")
    big_endian = f"{root}/byteorder" in archive.members and archive.read(f"{root}/byteorder") == b"big"
    contents: dict[str, bytes] = {}

    def fetch(identifier: Any) -> Internal:
        key, dtype, count, width, _ = _parse_id(identifier)
        if key not in contents:
            contents[key] = archive.read(f"{root}/data/{key}")
        if len(contents[key]) < count * width:
            raise damaged("a storage is smaller than declared")
        return storage(contents[key], dtype, big_endian)

    return Unpickler(Reader.over(archive.read(f"{root}/data.pkl"), job.budget), job, fetch).load()
