"""The two formats of torch.save."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...errors import SourceError
from ...sources.bytestream import Stream
from ...sources.failures import damaged
from ...sources.job import Job
from ...sources.readers.pickles import load_either_way, load_from_rest
from ...sources.readers.zips import Zip
from ...sources.registry import Kind
from ...sources.unpickle.standins import Internal
from ...sources.unpickle.unpickler import Unpickler
from .parts import torch_load
from .storages import MAGIC_NUMBER, parse_id, read_legacy, storage

_LEGACY = re.compile(
    rb"(\x80[\2-\5](\x95.{8})?\x8a\n%s|L%dL\n)\." % (re.escape(MAGIC_NUMBER.to_bytes(10, "little")), MAGIC_NUMBER),
    re.DOTALL,
).match
_with_its_code = partial(load_from_rest, torch_load)


def _read_legacy(stream: Stream, job: Job) -> Iterator[Any]:
    """The format before torch 1.6."""

    def safely() -> Any:
        (magic := Unpickler(stream, job)).load()
        return read_legacy(magic).load()

    job.note("torch.save (legacy format)")
    yield load_either_way(stream, job, safely, _with_its_code)


def _read_zip(archive: Zip, job: Job) -> Iterator[Any]:
    archive.stream.seek(0)
    yield load_either_way(archive.stream, job, partial(_load_zipped, archive, job), _with_its_code)


def _root(archive: Zip) -> str:
    return next(iter(archive.members), "").partition("/")[0]


def _is_saved(archive: Zip, name: str) -> bool:
    root = _root(archive)
    marked = any(f"{root}/{name}" in archive.members for name in ("version", ".data/version", "byteorder"))
    inside = all(name.startswith(f"{root}/") for name in archive.members)
    pickles = {name for name in archive.members if name.endswith(".pkl") and name.count("/") == 1}
    alone = pickles - {f"{root}/constants.pkl", f"{root}/traced_inputs.pkl", f"{root}/bytecode.pkl"} == {
        f"{root}/data.pkl"
    }
    return marked and inside and alone


def _load_zipped(archive: Zip, job: Job) -> Any:
    root = _root(archive)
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

    return Unpickler(Stream.over(archive.read(f"{root}/data.pkl")), job, fetch).load()


KINDS = [
    Kind("torch.save", _read_zip, zipped=_is_saved, suffixes="pt pth ckpt torch"),
    Kind("legacy torch.save", _read_legacy, _LEGACY, repeats=True),
]
