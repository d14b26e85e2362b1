"""The one file that says what a store is."""

import shlex
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google_crc32c import value as crc32c

from ..base.sizes import MIB, parse_shape
from ..columns.layout import FEATURES
from ..columns.schema import Schema
from ..errors import NoStoreError, ShardstoreError
from ..files import Folder
from ..formats.damage import checking, damaged
from ..formats.entry import ShardEntry
from ..formats.index import SUFFIX, check_name, natural, parse_json
from ..formats.registry import FORMATS
from ..tree.nodes import compact_json

NAME = "manifest.json"
SHARDS = "shards"
RECORDS = "sources"
UNFINISHED = "unfinished"  # exists from a writer's first step until its commit

VERSION = 1
SIGNATURE = b'{"shardstore":'
MAX_BYTES = 64 * MIB  # over 100,000 shards

_GLANCE = 20  # how many of a folder's entries an error looks into for a store


class FileRef(NamedTuple):
    """A small file that is read whole."""

    name: str
    size: int
    crc: int

    def read(self, folder: Folder) -> bytes:
        with checking(folder, self.name):
            data = folder.read_latest(self.name, self.size + 1)
            if (len(data), crc32c(data)) != (self.size, self.crc):
                raise ValueError("it fails its checksum")
        return data


class Lineage(NamedTuple):
    """What a result of `map` was made from."""

    samples: str  # their fingerprint
    version: str  # of their stores


@dataclass(frozen=True)
class Manifest:
    """A store at one commit."""

    format: str
    generation: int = 0
    shards: tuple[ShardEntry, ...] = ()
    schema: Schema = field(default_factory=Schema)
    records: tuple[FileRef, ...] = ()  # of the conversions that made it
    codec: str | None = None  # of the last writer
    made_from: Lineage | None = None
    chunks: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the tiles of the last writer

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    def encode(self) -> bytes:
        data = seal(
            {
                "shardstore": "store",
                "version": VERSION,
                "requires": [self.format, *sorted({name for shard in self.shards for name in shard.requires})],
                "format": self.format,
                "codec": self.codec,
                **({"chunks": dict(self.chunks)} if self.chunks else {}),
                "generation": self.generation,
                "schema": self.schema.to_json(),
                "records": self.records,
                **({"made_from": self.made_from._asdict()} if self.made_from else {}),
                "shards": [shard.to_json() for shard in self.shards],
            }
        )
        if len(data) > MAX_BYTES:
            raise ShardstoreError(
                f"the manifest of {len(self.shards):,} shards would be larger than {MAX_BYTES // MIB} MiB",
                advice="Use a larger shard_size (--shard-size), or several stores.",
            )
        return data


def seal(fields: dict[str, Any]) -> bytes:
    """Return a JSON object whose last member is the checksum of all the text before it."""
    body = compact_json(fields).encode()[:-1]
    return body + _seal_of(body)


def _seal_of(body: bytes) -> bytes:
    return b',"crc32c":"%08x"}\n' % crc32c(body)


def is_sealed(data: bytes) -> bool:
    """Whether this is what `seal` returned."""
    size = len(_seal_of(b""))
    return data[-size:] == _seal_of(data[:-size])


def read_manifest(folder: Folder) -> Manifest:
    """Return a store's manifest, or explain what is there instead."""
    try:
        data = folder.read_latest(NAME, MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise _no_manifest(folder) from None
    with checking(folder, NAME):
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // MIB} MiB")
        fields = parse_json(data)
        unknown = [str(feature)[:80] for feature in fields["requires"] if feature not in (*FORMATS, *FEATURES)]
        if natural(fields["version"]) > VERSION:
            unknown.insert(0, f"format version {fields['version']}")
        if not is_sealed(data):
            hint = f" (or it needs {', '.join(unknown)}: then upgrade shardstore)" if unknown else ""
            raise ValueError(f"it fails its checksum{hint}")
        if unknown:
            raise ShardstoreError(
                f"{folder.url} needs {', '.join(unknown)}, which this version lacks", advice="Upgrade shardstore."
            )
        if fields["format"] not in FORMATS:
            raise ValueError("it names no known format")
        manifest = Manifest(
            fields["format"],
            natural(fields["generation"]),
            tuple(map(ShardEntry.from_json, fields["shards"])),
            Schema.from_json(fields["schema"]),
            tuple(FileRef(check_name(name), natural(size), natural(crc)) for name, size, crc in fields["records"]),
            fields.get("codec") and str(fields["codec"]),
            Lineage(*(str(fields["made_from"][name]) for name in Lineage._fields)) if "made_from" in fields else None,
            tuple((name, parse_shape(tile, "a tile")) for name, tile in dict(fields.get("chunks", {})).items()),
        )
        natural(manifest.samples)
        if len({shard.name for shard in manifest.shards}) < len(manifest.shards):
            raise ValueError("it lists a shard twice")
        return manifest


def has_signature(folder: Folder, name: str = NAME) -> bool:
    """Whether a file is there and starts as a manifest does."""
    try:
        return folder.read_latest(name, len(SIGNATURE)) == SIGNATURE
    except OSError:
        return False


def _no_manifest(folder: Folder) -> ShardstoreError:
    url = folder.url
    try:
        names, is_file = folder.names(), False
    except NotADirectoryError:
        names, is_file = [], folder.exists()
    if UNFINISHED in names:
        return NoStoreError(
            f"{url} is unfinished: its conversion is still running, was cut off, or stopped at a bad source",
            advice="Wait for it, or run that conversion again.",
        )
    if SHARDS in names and any(name.endswith(SUFFIX) for name in folder.names(SHARDS)):
        return damaged(folder, NAME, "it is missing")
    convert = f"shardstore convert {shlex.quote(url)} DEST"
    if not names and not is_file:
        if "*" in url or "?" in url:  # brackets are as often a part of a name
            return NoStoreError(
                f"{url} is not a store, which is one folder and never a glob",
                "To read several stores as one, pass a list of their paths.",
                advice=f"If it matches legacy files, convert them first: {convert}",
            )
        advice = "Check the path, or make one with `shardstore convert`."
        return NoStoreError(f"there is no store at {url}", advice=advice)
    if (around := _store_around(folder)) is not None:
        return NoStoreError(f"{url} is only a part of a store", advice=f"Give the whole one: {around.url}")
    inside = next((name for name in names[:_GLANCE] if has_signature(folder, f"{name}/{NAME}")), None)
    if inside is not None:
        advice = f"Give that, or convert the files first: {convert}"
        return NoStoreError(f"{url} is not a store, but {folder.locate(inside)} is", advice=advice)
    return NoStoreError(f"{url} is not a store", advice=f"Convert it first: {convert}")


def _store_around(folder: Folder) -> Folder | None:
    for levels, part in enumerate(reversed(folder.url.split("/")), 1):
        if part in (NAME, SHARDS, RECORDS) and has_signature(around := folder.above(levels)):
            return around
    return None
