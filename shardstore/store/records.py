"""What each conversion took in and what it left out."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..base.generators import Seeds
from ..files import Folder
from ..formats.damage import checking
from ..formats.index import natural, parse_json
from ..sources.find.listing import common_folder
from ..sources.job import Skipped as Skipped
from ..tree.nodes import compact_json
from .manifest import FileRef, Manifest

SPLITS = (None, "items", "rows")
VERSION = 2


def digest(*parts: Any) -> str:
    """Return a short hash of plain values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def path_digest(path: str) -> str:
    """Return what a store knows a real path or a URL by."""
    return hashlib.sha256(path.encode("utf-8", "surrogatepass")).hexdigest()[:16]


class SourceRecord(NamedTuple):
    """A source as it was when it was read. One that failed has no samples and an `error`."""

    name: str  # below the folder that was given
    kind: str  # that of its Source
    folder: str  # the `path_digest` of that folder
    path: str  # and that of the source
    size: int
    stamp: str
    inode: str
    checksum: str | None
    samples: int
    error: str = ""
    seeds: Seeds = ()  # of the generators that a transform drew from

    @property
    def label(self) -> str:
        """Its name for messages. A copy of a store does not name a source of which it has no sample."""
        return self.name or "a source that was left out of a copy"

    @classmethod
    def from_json(cls, row: list[Any]) -> "SourceRecord":
        *names, size, stamp, inode, checksum, samples, error, seeds = row
        name, kind, folder, path = map(str, names)
        content = natural(size), str(stamp), str(inode), None if checksum is None else str(checksum)
        drawn = tuple(None if seed is None else natural(seed) for seed in seeds)
        return cls(name, kind, folder, path, *content, natural(samples), str(error), drawn)


class Span(NamedTuple):
    """The range of a store's samples within which a copy took or left out some."""

    store: str  # the checksum of its first shard, which stays as it grows
    start: int
    stop: int


@dataclass(frozen=True)
class Conversion:
    """One run of `convert`. Its sources' samples follow one another from sample `first` on."""

    options: dict[str, Any]
    first: int | None  # None for an inherited one whose samples were transformed or split again
    sources: list[SourceRecord]
    skipped: list[Skipped]
    inherited: list["Conversion"] = field(default_factory=list)  # those that made the stores among its sources
    version: int = VERSION
    drawn_from: list[Span] = field(default_factory=list)  # the stores behind it, which may have no files behind them

    def placed(self) -> Iterator[tuple[SourceRecord, int | None]]:
        """Yield each source that went in, with the number of its first sample."""
        first = self.first
        for record in self.sources:
            if not record.error:
                yield record, first
            first = None if first is None else first + record.samples

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if value or name != "drawn_from"}
        return fields | {"inherited": [one.to_json() for one in self.inherited], "version": VERSION}

    def encode(self) -> bytes:
        return compact_json(self.to_json()).encode()


def _from_json(fields: dict[str, Any]) -> Conversion:
    options, version = dict(fields["options"]), natural(fields.get("version", 1))
    split, names, transform = (options[name] for name in ("split", "fields", "transform"))
    if split not in SPLITS or not (names is None or (type(names) is list and set(map(type, names)) == {str})):
        raise ValueError("its options are not possible")
    if transform is not None:  # version 1 has a hash of bytecode, which says only that there was one
        options["transform"] = _function({} if version == 1 else transform)
    reader, sides = options.get("reader"), options.get("sides")
    options["reader"] = reader and _function(reader)
    options["sides"] = sides and list(map(str, sides))
    return Conversion(
        options,
        None if fields["first"] is None else natural(fields["first"]),
        list(_upgraded(fields["sources"]) if version == 1 else map(SourceRecord.from_json, fields["sources"])),
        [Skipped(str(source), str(reason)) for source, reason in fields["skipped"]],
        [_from_json(one) for one in fields.get("inherited", ())],
        version,
        [Span(str(store), natural(start), natural(stop)) for store, start, stop in fields.get("drawn_from", ())],
    )


def _function(fields: dict[str, Any]) -> dict[str, Any]:
    state = fields.get("state")
    texts = {part: fields.get(part) and str(fields[part]) for part in ("name", "text", "settings")}
    return texts | {"state": None if state is None else list(map(str, state))}


def _upgraded(rows: list[Any]) -> Iterator[SourceRecord]:
    """Version 1 has whole paths, and a CRC32C of local files alone."""
    above = common_folder([str(row[0]) for row in rows])
    for key, size, stamp, crc, samples, error in rows:
        name = str(key).removeprefix(above)
        # Only a folder has a hash for a stamp. Whether it was a store or Zarr data is not told.
        kind = "store" if str(stamp).isalnum() else "file"
        checksum = None if crc is None else f"crc32c:{natural(crc):08x}"
        place = path_digest(above.removesuffix("/")), path_digest(str(key))
        yield SourceRecord(name, kind, *place, natural(size), str(stamp), "", checksum, natural(samples), str(error))


def read_conversion(folder: Folder, reference: FileRef) -> Conversion:
    """Return the record that a manifest refers to."""
    data = reference.read(folder)
    with checking(folder, reference.name):
        return _from_json(parse_json(data))


def read_conversions(folder: Folder, manifest: Manifest) -> Iterator[Conversion]:
    """Yield a store's records, each with its `fields` in the order in which its samples have them."""
    order = {key: position for position, key in enumerate(manifest.schema.keys or ())}
    for reference in manifest.records:
        conversion = read_conversion(folder, reference)
        if conversion.version == 1 and (names := conversion.options["fields"]):  # it kept the source's order
            names = sorted(names, key=int if all(map(str.isdecimal, names)) else lambda name: order.get(name, 0))
            conversion = replace(conversion, options=conversion.options | {"fields": names})
        yield conversion
