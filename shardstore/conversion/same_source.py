"""Which of a call's sources a store has already. `RULES` decides it. The time is linear in both."""

import contextlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..errors import SourceError
from ..sources.find.clutter import COMPRESSED
from ..sources.find.search import Source
from ..store.records import SourceRecord, path_digest
from .checksums import Checksum, checksums_of_members, checksums_of_starts, crc_checksum, unpacked_checksum

Verdict = Literal["same", "edited", "unclear", "shared"]
HasValues = Callable[[Source, int], bool | None]

_COMPRESSION = re.compile(rf"\.(?:{'|'.join(sorted(COMPRESSED))})(?=$| \+ | and others)")  # also in a mapping's names
_ARCHIVE = re.compile(r"\.(?:zip|tar|tgz|tar\.\w+)$")


class Match(NamedTuple):
    """A source is the record's, an edit of it, either a copy or new data, or has one of its files."""

    verdict: Verdict
    record: int


def match_sources(
    sources: Sequence[Source],
    records: Sequence[SourceRecord],
    has_values: HasValues = lambda source, record: False,
) -> list[Match | None]:
    """Return each source's match, or None for a new one.

    `has_values` compares a source with a record's samples, where no checksum can tell. None is for those that a
    copy does not have in place.
    """
    call = _Call(sources, records, has_values)
    for verdict, find in RULES if records else ():
        for source in sources:
            if source not in call.matches and (number := find(call, source)) is not None:
                call.matches[source] = Match(verdict, number)
                call.claimed.add(number)
    return list(map(call.matches.get, sources))


class _Move(NamedTuple):
    """A folder in the call is one that the records know elsewhere."""

    new: str
    folder: str
    old: str  # below `folder`


def _cuts(path: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a path at a slash, with the longest end first."""
    yield "", path
    yield from ((path[: at + 1], path[at + 1 :]) for at, letter in enumerate(path) if letter == "/")


def _base(path: str) -> str:
    return path.rpartition("/")[2]


def _plain(path: str) -> str:
    """Return a name as it was before its file was compressed."""
    return _COMPRESSION.sub("", path)


class _Call:
    """Sources beside records. Each rule returns the number of a source's record, if it finds one."""

    def __init__(self, sources: Sequence[Source], records: Sequence[SourceRecord], has_values: HasValues) -> None:
        self.sources, self.records, self._has_values = sources, records, has_values
        self.matches: dict[Source, Match] = {}
        self.claimed: set[int] = set()
        self._content = [record.checksum or str(number) for number, record in enumerate(records)]
        self._at_path = {record.path: number for number, record in enumerate(records)}
        self._contents: dict[Source, list[str]] = {}
        self._untold: dict[Source, int] = {}
        self._moves: dict[str, _Move] = {}

    def untouched(self, source: Source) -> int | None:
        if (number := self._at_path.get(path_digest(source.key))) is None:
            return None
        record = self.records[number]  # a stamp that ends with "-" is a size alone: the server tells no version
        return number if source.stamp == record.stamp and not (record.checksum and record.stamp.endswith("-")) else None

    def equal_at_its_path(self, source: Source) -> int | None:
        number = self._was_there(source)
        return number if number is not None and self._content[number] in self._contents_of(source) else None

    def renamed(self, source: Source) -> int | None:
        if (number := self._free(source, "inode", source.inode)) is not None:
            self._note_move(source, number)
        return number

    def copied(self, source: Source) -> int | None:
        return self._in_copies["same"].get(source)

    def without_samples(self, source: Source) -> int | None:
        return self._free(source, "name", "")

    def copied_among_new(self, source: Source) -> int | None:
        return self._in_copies["unclear"].get(source)

    def changed_in_a_copy(self, source: Source) -> int | None:
        return self._in_copies["edited"].get(source)

    def changed_at_its_path(self, source: Source) -> int | None:
        number = self._was_there(source)
        return number if path_digest(source.key) in self._at_path or number not in self.claimed else None

    def perhaps_unpacked(self, source: Source) -> int | None:
        number = self._untold.get(source)
        return None if number in self.claimed else number

    def equal_to_an_absent_one(self, source: Source) -> int | None:
        return self._free(source, "any", "") if self._present.isdisjoint(self._contents_of(source)) else None

    def grown(self, source: Source) -> int | None:
        sizes = self._absent_sizes.get(_base(source.relative), ()) if source.kind == "file" else ()
        if smaller := [size for size in sizes if size < source.size]:
            with contextlib.suppress(SourceError):  # reading it will say what is wrong
                return self._first_free([(start, "any", "") for start in checksums_of_starts(source, smaller)])
        return None

    def in_an_archive(self, source: Source) -> int | None:
        if source.kind == "file" and _ARCHIVE.search(source.relative) and self._loose_files:
            for content in checksums_of_members(source, self._loose_files):
                if content in self._by_content:
                    return self._by_content[content]
        return None

    @cached_property
    def _loose_files(self) -> set[tuple[str, int]]:
        return {
            (_base(one.name), one.size) for one in self.records if one.kind == "file" and not _ARCHIVE.search(one.name)
        }

    @cached_property
    def _by_content(self) -> dict[str, int]:
        return {content: number for number, content in enumerate(self._content)}

    def with_another_partner(self, source: Source) -> int | None:
        parts = re.split("[ +]", Checksum(source).finish()) if source.sides and self._absent_sides else ()
        return next((self._absent_sides[part] for part in parts if part in self._absent_sides), None)

    @cached_property
    def _absent_sides(self) -> dict[str, int]:
        absent = [
            (n, one) for n, one in enumerate(self.records) if one.kind.endswith("sides") and n not in self.claimed
        ]
        return {part: number for number, record in absent for part in re.split("[ +]", record.checksum or "")}

    def _was_there(self, source: Source) -> int | None:
        """Return the record of a source's path, or of that path with another compression."""
        plain = _plain(source.key)
        numbers = (
            self._at_path.get(path_digest(path)) for path in (source.key, plain, *map(plain.__add__, self._suffixes))
        )
        return next((number for number in numbers if number is not None), None)

    @cached_property
    def _suffixes(self) -> list[str]:
        if not all(record.name for record in self.records):
            return [f".{suffix}" for suffix in sorted(COMPRESSED)]
        return sorted({suffix for record in self.records for suffix in _COMPRESSION.findall(record.name)})

    @cached_property
    def _index(self) -> dict[tuple[Any, ...], deque[int]]:
        index: dict[tuple[Any, ...], deque[int]] = defaultdict(deque)
        for number, (record, content) in enumerate(zip(self.records, self._content)):
            name = _plain(record.name)
            keys: list[tuple[Any, ...]] = [(content, "any", ""), (content, "name", name), ("base", _base(name))]
            keys += [("name", name)]
            keys += [(content, "end", end) for start, end in _cuts(name) if start]
            keys += [(content, "inode", record.inode)] if record.inode else []
            keys += [("plain",)] if name == record.name else []
            if record.checksum:
                keys += [("crc" if record.checksum.startswith("crc") else "size", record.size), (record.kind,)]
            elif not record.error:
                keys += [("unchecked", record.size, _base(record.name))]
            for key in keys:
                index[key].append(number)
        return dict(index)

    def _contents_of(self, source: Source) -> list[str]:
        """Return what a source holds, as far as some record may hold the same. Most new ones are not read."""
        if source in self._contents:
            return self._contents[source]
        index, there, name = self._index, self._was_there(source), _base(source.relative)
        found = self._contents[source] = []
        try:
            if (("store",) if source.is_store else ("size", source.size)) in index:
                found.append(Checksum(source).finish())
            if ("crc", source.size) in index and source.kind == "file":
                found.append(crc_checksum(source))
        except SourceError:
            if there is not None:  # or else it counts as new, and reading it says what is wrong
                raise
        if there is not None and self._content[there] in found:
            return found
        if there is not None or (name != _plain(name) and ("plain",) in index):
            found += unpacked_checksum(source)
        # A record has no checksum of what is inside a compressed file, and one of 0.1.0 none of a remote file.
        namesakes = index.get(("name", _plain(source.relative))) or index.get(("base", _plain(name))) or ()
        packed = (
            [there]
            if there is not None
            else [n for n in namesakes if len(namesakes) == 1 and _base(self.records[n].name) != name]
        )
        unchecked = [n for n in packed if _COMPRESSION.search(self.records[n].name) and self._content[n] not in found]
        for number in (*unchecked, *index.get(("unchecked", source.size, name), ())):
            if has_values := self._has_values(source, number):
                found.append(self._content[number])
            elif has_values is None and number in unchecked:
                self._untold[source] = number
        return found

    def _free(self, source: Source, how: str, value: str) -> int | None:
        """Return the first record with a source's content, and this inode or name, that no source has claimed."""
        return self._first_free([(content, how, value) for content in self._contents_of(source)])

    def _first_free(self, keys: list[tuple[str, str, str]]) -> int | None:
        for numbers in filter(None, map(self._index.get, keys)):
            while numbers and numbers[0] in self.claimed:
                numbers.popleft()
            if numbers:
                return numbers[0]
        return None

    def _same_contents(self) -> set[str]:
        return {self._content[match.record] for match in self.matches.values() if match.verdict == "same"}

    @cached_property
    def _present(self) -> set[str]:
        return self._same_contents()

    @cached_property
    def _absent_sizes(self) -> dict[str, set[int]]:
        sizes = defaultdict(set)
        for number, record in enumerate(self.records):
            if number not in self.claimed and record.kind == "file" and record.samples:
                sizes[_base(record.name)].add(record.size)
        return sizes

    def _note_move(self, source: Source, number: int) -> _Move:
        record = self.records[number]
        new, old = _plain(source.place).split("/"), _plain(record.name).split("/")
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        move = _Move("".join(f"{part}/" for part in new), record.folder, "".join(f"{part}/" for part in old))
        self._moves.setdefault(move.new, move)
        return move

    @cached_property
    def _in_copies(self) -> dict[Verdict, dict[Source, int]]:
        """Find the sources that have a record's content and name, and judge each by the rest of its folder."""
        left = [source for source in self.sources if source not in self.matches]
        at_name = {(record.folder, _plain(record.name)): number for number, record in enumerate(self.records)}

        def before_move(source: Source) -> Iterator[tuple[_Move, int | None]]:
            for start, end in _cuts(_plain(source.place)):
                if move := self._moves.get(start):
                    number = at_name.get((move.folder, move.old + end))
                    yield move, None if number in self.claimed else number

        rarity, present = Counter(self._content), self._same_contents()
        copies: dict[_Move, dict[Source, int]] = defaultdict(dict)
        # Rare contents go first: they tell where their folder came from.
        for source in sorted(
            filter(self._contents_of, left), key=lambda one: sum(rarity[c] for c in self._contents[one])
        ):
            own = self._contents[source]
            names = [*(("name", end) for _, end in _cuts(_plain(source.place))), ("end", _plain(source.relative))]
            numbers = [n for _, n in before_move(source) if n is not None and self._content[n] in own]
            number = numbers[0] if numbers else self._first_free([(one, *name) for name in names for one in own])
            if number is not None:
                self.claimed.add(number)
                copies[self._note_move(source, number)][source] = number
        same = {source: number for folder in copies.values() for source, number in folder.items()}
        found: dict[Verdict, dict[Source, int]] = {"same": same, "unclear": {}, "edited": {}}
        others: dict[_Move, dict[Source, int | None]] = defaultdict(dict)
        for source in left:
            for move, number in () if source in same else before_move(source):
                others[move][source] = number
        sizes = Counter((record.folder, start) for record in self.records for start, _ in _cuts(record.name))
        for move, rest in others.items():
            folder, edits = copies[move], {source: number for source, number in rest.items() if number is not None}
            # A folder of new data may have a few files in common with an old one.
            if folder and (edits or 2 * len(folder) <= sizes[move.folder, move.old]):
                is_new = all(self._content[number] in present for number in folder.values())
                if is_new or not edits:
                    moved = {source: same.pop(source) for source in folder}
                    found["unclear"] |= {} if is_new else moved
                    continue
            found["edited"] |= edits
        return found


# Each rule is tried on all sources before the next. A source that none finds is new.
RULES: tuple[tuple[Verdict, Callable[[_Call, Source], int | None]], ...] = (
    ("same", _Call.untouched),
    ("same", _Call.equal_at_its_path),  # touched, or compressed in place
    ("same", _Call.renamed),
    ("same", _Call.copied),  # under its name
    ("same", _Call.without_samples),  # a copy of the store left it out, and has only its checksum
    ("unclear", _Call.copied_among_new),
    ("edited", _Call.changed_in_a_copy),
    ("edited", _Call.changed_at_its_path),
    ("edited", _Call.perhaps_unpacked),  # and moved, where a copy of the store has too little to compare
    ("unclear", _Call.equal_to_an_absent_one),  # beside the stored file, an equal one is more data
    ("edited", _Call.grown),  # moved, and longer
    ("shared", _Call.with_another_partner),  # of a mapping
    ("shared", _Call.in_an_archive),
)
