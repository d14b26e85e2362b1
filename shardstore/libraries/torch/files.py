"""The two formats of torch.save."""

from typing import Any

from ...errors import SourceError
from ...sources.failures import damaged
from ...sources.job import Job
from ...sources.readers.zips import Zip
from ...sources.stream import Reader
from ...sources.unpickle.machine import Unpickler
from ...sources.unpickle.standins import Internal
from .storages import parse_id, read_legacy, storage


def load_legacy(reader: Reader, job: Job) -> Any:
    """Return the value of a file in the format before torch 1.6, whose magic number has been read."""
    job.note("torch.save (legacy format)")
    return read_legacy(Unpickler(reader, job)).load()


def find_root(archive: Zip) -> str | None:
    """Return the folder inside a zip that torch.save wrote, or None for any other zip."""
    root = next(iter(archive.members), "").partition("/")[0]
    marked = any(f"{root}/{name}" in archive.members for name in ("version", ".data/version", "byteorder"))
    inside = all(name.startswith(f"{root}/") for name in archive.members)
    pickles = {name for name in archive.members if name.endswith(".pkl") and name.count("/") == 1}
    alone = pickles - {f"{root}/constants.pkl", f"{root}/traced_inputs.pkl", f"{root}/bytecode.pkl"} == {
        f"{root}/data.pkl"
    }
    return root if marked and inside and alone else None


def load_zipped(archive: Zip, root: str, job: Job) -> Any:
    """Return the value of a file in the zip format."""
    job.note("torch.save")
    if f"{root}/constants.pkl" in archive.members:
        raise SourceError(
            "it is a TorchScript program, not data", advice="Load it with torch.jit.load, and save its tensors."
        )
    big_endian = f"{root}/byteorder" in archive.members and archive.read(f"{root}/byteorder") == b"big"
    contents: dict[str, bytes] = {}

    def fetch(identifier: Any) -> Internal:
        key, dtype, count, width, _ = parse_id(identifier)
        if key not in contents:
            contents[key] = archive.read(f"{root}/data/{key}")
        if len(contents[key]) < count * width:
            raise damaged("a storage is smaller than declared")
        return storage(contents[key], dtype, big_endian)

    return Unpickler(Reader.over(archive.read(f"{root}/data.pkl"), job.budget), job, fetch).load()
