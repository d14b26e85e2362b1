"""What each conversion took in and what it left out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..files import Folder
from ..formats.damage import checking
from ..formats.index import natural, parse_json
from ..sources.job import Skipped as Skipped
from ..tree.nodes import compact_json
from .manifest import FileRef

SPLITS = (None, "items", "rows")


class Taken(NamedTuple):
    """A source as it was when it was read. One that failed has no samples and an `error`."""

    key: str
    size: int
    stamp: str
    crc: int | None  # of a local file, to know it again after a copy or a move
    samples: int
    error: str = ""


@dataclass(frozen=True)
class Conversion:
    """One run of `convert`. Its sources' samples follow one another from sample `first` on."""

    options: dict[str, Any]
    first: int
    sources: list[Taken]
    skipped: list[Skipped]

    def encode(self) -> bytes:
        return compact_json(vars(self)).encode()


def read_conversion(folder: Folder, reference: FileRef) -> Conversion:
    """Return the record that a manifest refers to."""
    data = reference.read(folder)
    with checking(folder, reference.name):
        fields = parse_json(data)
        sources = [
            Taken(str(key), natural(size), str(stamp), crc if crc is None else natural(crc), natural(count), str(error))
            for key, size, stamp, crc, count, error in fields["sources"]
        ]
        skipped = [Skipped(str(source), str(reason)) for source, reason in fields["skipped"]]
        options = dict(fields["options"])
        split, names, _ = (options[name] for name in ("split", "fields", "transform"))
        if split not in SPLITS or not (names is None or (type(names) is list and set(map(type, names)) == {str})):
            raise ValueError("its options are not possible")
        return Conversion(options, natural(fields["first"]), sources, skipped)
