"""WebDataset tars: the members that share a name up to its first dot are one sample."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...errors import SourceError
from ...formats.stock_members import INTEGERS, JSON, MEDIA, TEXT
from ..bytestream import Stream
from ..failures import damaged, rejecting
from ..find.clutter import is_housekeeping
from ..registry import HEAD, kind_of
from .compression import DECOMPRESSORS, decompress
from .tar_members import Member

_PICKLES = {"pkl", "pckl", "pickle", "pth", "pt"}
_SERIALIZED = {"npy", "npz", "pyd", *_PICKLES}
_PACKED = {"ten", "tb", "mp", "msg", "msgpack", "cbor"}
_COMPRESSED = {"gz", "zst", "bz2", "xz", "lz4"}
_META = re.compile(r"__[^/]*__($|/)")  # webdataset passes over these
_DIGITS = re.compile(r"[0-9]+")
_MANY_FIELDS = 16


class Sample(NamedTuple):
    """A key, and its members by field."""

    key: str
    members: dict[str, Member]


class _Name(NamedTuple):
    """A member's name, cut at its dots: a/b.c.d.npy.gz has the stem a/b, the middle (c, d) and the ending npy.gz."""

    stem: str
    middle: tuple[str, ...]
    ending: str

    def cut(self, kept: int) -> tuple[str, str]:
        """Return the key and the field, where the key has this much of the middle."""
        return ".".join((self.stem, *self.middle[:kept])), ".".join((*self.middle[kept:], self.ending)).lower()

    @property
    def numbered(self) -> int:
        """How much of the middle leads up to its last part that starts with a digit."""
        return max((place + 1 for place, part in enumerate(self.middle) if part[:1].isdigit()), default=0)


def _parse(member: Member) -> _Name:
    folder, slash, name = member.name.rpartition("/")
    stem, *rest = name.split(".")
    tail = 2 if len(rest) > 1 and rest[-1].lower() in _COMPRESSED and not rest[-2][:1].isdigit() else 1
    return _Name(member.lead + folder + slash + stem, tuple(rest[:-tail]), ".".join(rest[-tail:]).lower())


def belongs(member: Member) -> bool:
    """Whether a member can be a part of a sample."""
    stem, _, field = member.name.rpartition("/")[2].partition(".")
    numbered = any(map(str.isdigit, stem))  # license_plate_1.jpg is no licence
    is_note = is_housekeeping(member.name) and not numbered and field.rpartition(".")[2].lower() not in MEDIA | INTEGERS
    return bool(field) and (member.is_data or not is_note) and not _META.match(member.name)


def group_samples(members: list[Member]) -> list[Sample] | None:
    """Return the samples in stored order, or None if this is a plain archive of files."""
    if any(member.is_data and not belongs(member) and not _META.match(member.name) for member in members):
        return None
    if not (members := list(filter(belongs, members))):
        return None
    names = list(map(_parse, members))
    endings = {name.ending.partition(".")[0] for name in names}
    usual = [name.cut(0) for name in names]
    if len(endings) == 1 and endings <= _PICKLES and (any(name.numbered for name in names) or not _is_regular(usual)):
        return None  # pickles with a dot in their names, such as run_lr0.01.pkl
    by_webdataset = all(member.by_webdataset for member in members)
    cuts = _keys_and_fields(names, by_webdataset)
    fields = Counter({member.name: key for member, (key, _) in zip(members, cuts)}.values())
    paired = 2 * sum(count > 1 for count in fields.values()) >= len(fields)
    only_media = all(
        (ending := name.ending.partition(".")[0]) not in _SERIALIZED
        and (not member.is_data or (ending in JSON | TEXT | INTEGERS and (by_webdataset or ending != name.ending)))
        and (by_webdataset or ending in MEDIA | JSON | TEXT | INTEGERS | _PACKED)
        for member, name in zip(members, names)
    )
    return _group(members, cuts, by_webdataset) if paired or only_media or "pyd" in endings else None


def _is_regular(cuts: list[tuple[str, str]]) -> bool:
    """Whether there are several keys, and all have the same fields."""
    keys, fields = map(set, zip(*cuts))
    return len(keys) > 1 and len(set(cuts)) == len(keys) * len(fields)


def _recurs(cuts: list[tuple[str, str]]) -> bool:
    """Whether most fields are those of several keys, as the name of a field is and a part of a key is not."""
    keys = Counter(field for _, field in set(cuts))
    return 2 * sum(count for count in keys.values() if count > 1) > keys.total()


def _keys_and_fields(names: list[_Name], by_webdataset: bool) -> list[tuple[str, str]]:
    """Cut names at their first dot, as webdataset does, unless that dot is plainly a part of the key."""
    usual = [name.cut(0) for name in names]
    # In 7.0.jpg, 7.1.jpg, 7.json the last shows where the key ends. In T1.5.npy, T1.npy it does not.
    in_series = {(name.stem, name.ending) for name in names if name.numbered}
    settled = {name.stem for name in names if not name.middle and (name.stem, name.ending) not in in_series}
    padded = {name.stem for name in names if re.fullmatch("0[0-9]+", name.stem.rpartition("/")[2])}
    settled |= padded - {name.stem for name in names if name.numbered > 1}  # unlike the date 05.01.2024
    if by_webdataset:  # a last shard may hold one clip, whose frames count from 0
        settled |= {name.stem for name in names if name.middle == ("0",) and name.stem[-1].isdigit()}
    doubtful = [name for name in names if name.middle and name.stem not in settled]
    if not doubtful:
        return usual
    recurs = _recurs([name.cut(0) for name in names if name.middle])
    middles: dict[str, set[tuple[str, ...]]] = {}
    for name in doubtful:
        middles.setdefault(name.stem, set()).add(name.middle)
    crowded = max(middles.values(), key=len)
    numbered = 2 * sum(name.middle[0][:1].isdigit() or name.numbered > 1 for name in doubtful) > len(doubtful)
    if numbered and not recurs:  # scan_1.2.840.7.npy, and perhaps scan_1.2.840.7.mask.npy
        cuts = [name.cut(0 if name.stem in settled else name.numbered) for name in names]
        if _recurs(cuts):
            return cuts
        return [name.cut(0 if name.stem in settled else len(name.middle)) for name in names]
    if numbered:  # frames 0 and 1 of a clip, or temperatures 1.0 and 1.1
        clips = all(name.ending in MEDIA and name.stem[-1].isdigit() for name in doubtful)  # unlike cat.0.jpg
        is_clear = clips or len(crowded) == 1
    else:  # the left and right of a pair, or the files of alice and bob
        series = Counter(_DIGITS.sub("0", ".".join(middle)) for middle in crowded)
        alike = len(doubtful) >= 2 * len(crowded) > 4 or max(series.values()) > 2 or len(crowded) > _MANY_FIELDS
        if not _DIGITS.search(doubtful[0].stem):  # www.a.txt, www.b.txt: a word is less like a key than a number is
            alike = alike or len(crowded) > 4 or len(doubtful) >= 2 * len(crowded)
        is_clear = recurs or len(crowded) == 1 or (len(middles) == 1 and not alike)
    if is_clear or by_webdataset:
        return usual
    stem = next(stem for stem, own in middles.items() if own is crowded)
    one, other = (".".join((stem, *middle)) for middle in sorted(crowded)[:2])
    raise SourceError(
        f"the dots in its members' names have two meanings: {one} and {other} may be two samples, or fields of the "
        f"WebDataset sample {stem}",
        advice="For two samples, rename the members so that no dot comes before the extension. For one, write the "
        "tar with webdataset.TarWriter.",
    )


def _group(members: list[Member], cuts: list[tuple[str, str]], by_webdataset: bool) -> list[Sample]:
    """Take each run of members with one key for a sample, as webdataset does, unless the runs are plainly pieces.

    They are where `tar` packed a folder in the disk's order, or `tar -u` added a newer copy of a member.
    """
    restarts = len({member.name for member in members}) < len({(member.archive, member.name) for member in members})
    runs: list[Sample] = []
    joined: dict[tuple[int, str], Sample] = {}
    repeats: list[tuple[Sample, Member]] = []  # members whose key has had their field, each with its run
    twice = None
    for member, (key, field) in zip(members, cuts):
        whole = joined.setdefault((member.archive * restarts, key), Sample(key, {}))
        earlier = whole.members.get(field)
        if earlier and earlier.name != member.name:
            raise SourceError(
                f"its members {earlier.name} and {member.name} are one field, since WebDataset's fields have no case",
                advice="Rename one.",
            )
        goes_on = bool(whole.members) and runs[-1].key == key
        if goes_on and field in runs[-1].members:
            twice, goes_on = member, False
        if not goes_on:
            runs.append(Sample(key, {}))
        runs[-1].members[field] = whole.members[field] = member
        repeats += [(runs[-1], member)] * bool(earlier)

    def kinds(samples: Iterable[Sample]) -> int:
        return len({frozenset(sample.members) for sample in samples})

    smallest = min(len(sample.members) for sample in joined.values())
    if kinds(joined.values()) < kinds(runs) and all(len(run.members) < smallest for run, _ in repeats):
        return list(joined.values())
    lone = repeats and not by_webdataset and len({field for _, field in cuts}) == 1
    if doubtful := twice or (lone and repeats[0][1]):
        raise SourceError(
            f"it has the member {doubtful.name} twice, which may be an update or another sample",
            advice="For an update, unpack the tar and pack it again. For another sample, give it a key of its own.",
        )
    return runs


def decode_field(member: Member, stream: Stream, load: Callable[[Stream], Any]) -> Any:
    """Decode a member by its extension. Images, audio and all else stay bytes."""
    endings = member.name.lower().split(".")
    ending = endings[-1]
    if ending in _COMPRESSED and endings[-2] in _SERIALIZED | TEXT | INTEGERS | JSON:
        if not (kind := kind_of(stream.ahead(HEAD))) or kind.name not in DECOMPRESSORS:
            raise damaged("it is not compressed, though its name says so")
        stream, ending = decompress(stream, kind.name), endings[-2]
    if ending in _SERIALIZED:
        return load(stream)
    data = stream.read()
    if ending in JSON:
        with rejecting("its JSON", ValueError):
            return json.loads(data)
    try:
        return data.decode() if ending in TEXT else int(data) if ending in INTEGERS else data
    except ValueError:  # such as an "id" that is no number
        return data
