"""WebDataset tars: the members that share a name up to its first dot are one sample."""

import json
from collections.abc import Callable
from typing import Any

from .clutter import is_housekeeping
from .compression import DECOMPRESSORS, decompress
from .failures import damaged
from .kinds import HEAD, sniff
from .stream import Reader
from .tars import Member

_PICKLES = {"pkl", "pckl", "pickle", "pth", "pt"}
_SERIALIZED = {"npy", "npz", "pyd", *_PICKLES}
_TEXT = {"txt", "text", "transcript"}
_INTEGERS = {"cls", "cls2", "class", "count", "index", "inx", "id"}
_JSON = {"json", "jsn"}
_MEDIA = {"jpg", "jpeg", "png", "webp", "ppm", "tif", "tiff", "wav", "flac", "mp3", "mp4"}


def split_name(path: str) -> tuple[str, str]:
    """Return a member's key and field.

    >>> split_name("a.b/007.depth.npy")
    ('a.b/007', 'depth.npy')
    """
    folder, slash, name = path.rpartition("/")
    stem, _, field = name.partition(".")
    return folder + slash + stem, field


def belongs(member: Member) -> bool:
    """Whether a member can be a part of a sample."""
    key, field = split_name(member.name)
    numbered = any(map(str.isdigit, key.rpartition("/")[2]))  # license_plate_1.jpg is no licence
    is_note = (
        is_housekeeping(member.name) and not numbered and field.rpartition(".")[2].lower() not in _MEDIA | _INTEGERS
    )
    return bool(field) and (member.is_data or not is_note)


def group_samples(members: list[Member]) -> list[list[Member]] | None:
    """Return the samples in stored order, or None if this is a plain archive of files."""
    samples: list[dict[str, Member]] = []
    latest: dict[str, dict[str, Member]] = {}
    for member in filter(belongs, members):
        key, field = split_name(member.name)
        if key not in latest or field in latest[key]:
            samples.append({})
            latest[key] = samples[-1]
        latest[key][field] = member
    fields = {field for sample in samples for field in sample}
    if not samples or any(member.is_data and not belongs(member) for member in members):
        return None
    endings = {field.rpartition(".")[2].lower() for field in fields}
    if any(field.partition(".")[0].isdigit() for field in fields) and len(samples) < len(fields) and len(endings) == 1:
        return None  # numbered files such as batch.0.pkl
    regular = len(samples) > 1 and all(sample.keys() == fields for sample in samples)
    numeric = any(field[0].isdigit() for field in fields)
    if len(endings) == 1 and endings <= _PICKLES and (numeric or not regular):
        return None  # pickles with a dot in their names, such as run_lr0.01.pkl
    paired = 2 * sum(len(sample) > 1 for sample in samples) >= len(samples)
    only_media = not any(member.is_data for member in members) and endings <= _MEDIA | _JSON | _TEXT | _INTEGERS
    return [list(sample.values()) for sample in samples] if paired or only_media or "pyd" in endings else None


def decode_field(member: Member, reader: Reader, load: Callable[[Reader], Any]) -> Any:
    """Decode a member by its extension. Images, audio and all else stay bytes."""
    endings = member.name.lower().split(".")
    ending = endings[-1]
    if ending in ("gz", "zst", "bz2", "xz", "lz4") and endings[-2] in _SERIALIZED | _TEXT | _INTEGERS | _JSON:
        if (kind := sniff(reader.ahead(HEAD))) not in DECOMPRESSORS:
            raise damaged("it is not compressed, though its name says so")
        reader, ending = decompress(reader, str(kind)), endings[-2]
    if ending in _SERIALIZED:
        return load(reader)
    data = reader.read()
    reader.budget.stored.spend(len(data))  # hard links can repeat it
    if ending in _JSON:
        reader.budget.step(data.count(b",") + data.count(b"["))
        return json.loads(data)
    try:
        return data.decode() if ending in _TEXT else int(data) if ending in _INTEGERS else data
    except ValueError:  # such as an "id" that is no number
        return data
