"""Which of the sources in a call are those of a store's records. The time is linear in the number of both."""

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ..errors import SourceError
from ..sources.find.search import Source
from ..store.records import SourceRecord, path_digest
from .checksums import Checksum, checksums_of_starts, crc_checksum

Verdict = Literal["same", "edited", "unclear"]


class Match(NamedTuple):
    """A source is the record's, an edit of it, or has its bytes and may be either a copy or new data."""

    verdict: Verdict
    record: int


class _Move(NamedTuple):
    """A folder in the call seems to be one that the records know elsewhere."""

    new: str
    folder: str
    old: str  # below `folder`


def _cuts(path: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a path at a slash, with the longest end first."""
    yield "", path
    yield from ((path[: at + 1], path[at + 1 :]) for at, letter in enumerate(path) if letter == "/")


def _base(path: str) -> str:
    return path.rpartition("/")[2]


def match_sources(
    sources: Sequence[Source],
    records: Sequence[SourceRecord],
    has_values: Callable[[Source, int], bool] = lambda source, record: False,
) -> list[Match | None]:
    """Return each source's match, or None for a new one. No record is the "same" as two sources.

    `has_values` compares a source with the samples of a record that has no checksum.
    """
    return _Matching(sources, records, has_values).run()


class _Matching:
    def __init__(
        self,
        sources: Sequence[Source],
        records: Sequence[SourceRecord],
        has_values: Callable[[Source, int], bool],
    ) -> None:
        self.sources, self.records = sources, records
        self.has_values = has_values
        self.matches: list[Match | None] = [None] * len(sources)
        self.claimed: set[int] = set()
        self.content = [record.checksum or str(number) for number, record in enumerate(records)]
        self.sizes = {(record.size, record.checksum.startswith("crc")) for record in records if record.checksum}
        self.has_stores = any(record.kind == "store" and record.checksum for record in records)
        self.index: dict[tuple[Any, ...], deque[int]] = defaultdict(deque)
        self.at_path = {record.path: number for number, record in enumerate(records)}
        self.at_name = {(record.folder, record.name): number for number, record in enumerate(records)}
        self.moves: dict[str, _Move] = {}
        self.copied: dict[_Move, list[int]] = defaultdict(list)  # the sources that only their names speak for

    def run(self) -> list[Match | None]:
        contents: dict[int, list[str]] = {}
        for position, source in enumerate(self.sources):
            number = self.at_path.get(path_digest(source.key))
            if number is not None and self.is_untouched(source, self.records[number]):
                self.claim(position, number)
            else:
                contents[position] = []
        if not contents or not self.records:
            return self.matches
        self.build_index()
        for position in contents:
            source = self.sources[position]
            number = self.at_path.get(path_digest(source.key))
            contents[position] = self.contents_of(source, must=number is not None)
            if number is not None and self.content[number] in contents[position]:
                self.claim(position, number)
        self.match_inodes(contents)
        given = {self.content[number] for number in self.claimed}
        self.match_names(contents)
        self.judge_folders(given)
        given = {self.content[match.record] for match in self.matches if match and match.verdict == "same"}
        for position, own in contents.items():
            if self.matches[position] is None:
                if (number := self.at_path.get(path_digest(self.sources[position].key))) is not None:
                    self.matches[position] = Match("edited", number)
                elif given.isdisjoint(own):  # beside the stored file, an equal one is more data
                    for content in own:
                        if (number := self.free("content", content)) is not None:
                            self.claim(position, number, "unclear")
        self.match_grown()
        return self.matches

    def match_grown(self) -> None:
        """A file that was moved, and got more objects at its end, starts with all of a record's bytes."""
        sizes: dict[str, set[int]] = defaultdict(set)
        for number, record in enumerate(self.records):
            if number not in self.claimed and record.kind == "file" and record.samples:
                sizes[_base(record.name)].add(record.size)
        for position, source in enumerate(self.sources):
            if self.matches[position] is None and source.kind == "file":
                smaller = [size for size in sizes.get(_base(source.relative), ()) if size < source.size]
                with contextlib.suppress(SourceError):  # reading it will say what is wrong
                    for content in checksums_of_starts(source, smaller) if smaller else ():
                        if (grown := self.free("content", content)) is not None:
                            self.matches[position] = Match("edited", grown)

    @staticmethod
    def is_untouched(source: Source, record: SourceRecord) -> bool:
        # A stamp that ends with "-" is a size alone: the server tells no version.
        return source.stamp == record.stamp and not (record.checksum and source.stamp.endswith("-"))

    def build_index(self) -> None:
        for number, (record, content) in enumerate(zip(self.records, self.content)):
            keys: list[tuple[Any, ...]] = [("content", content), ("name", content, record.name)]
            keys += [("end", content, end) for start, end in _cuts(record.name) if start]
            keys += [("inode", content, record.inode)] if record.inode else []
            keys += [] if record.checksum or record.error else [("unchecked", record.size, _base(record.name))]
            for key in keys:
                self.index[key].append(number)

    def contents_of(self, source: Source, must: bool) -> list[str]:
        """Return a source's checksums, of the kinds that some record of its size has."""
        found = []
        try:
            if self.has_stores if source.is_store else (source.size, False) in self.sizes:
                found.append(Checksum(source).finish())
            if (source.size, True) in self.sizes and source.kind == "file":
                found.append(crc_checksum(source))
        except SourceError:
            if must:  # or else it counts as new, and reading it says what is wrong
                raise
        unchecked = self.index.get(("unchecked", source.size, _base(source.relative)), ())
        return found + [self.content[number] for number in unchecked if self.has_values(source, number)]

    def claim(self, position: int, number: int, verdict: Verdict = "same") -> None:
        self.matches[position] = Match(verdict, number)
        self.claimed.add(number)

    def free(self, *key: Any) -> int | None:
        """Return the first record under a key that no source has claimed."""
        numbers = self.index.get(key)
        while numbers and numbers[0] in self.claimed:
            numbers.popleft()
        return numbers[0] if numbers else None

    def note_move(self, source: Source, record: SourceRecord) -> _Move:
        new, old = source.place.split("/"), record.name.split("/")
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        move = _Move("".join(f"{part}/" for part in new), record.folder, "".join(f"{part}/" for part in old))
        self.moves.setdefault(move.new, move)
        return move

    def before_move(self, source: Source) -> Iterator[tuple[_Move, int | None]]:
        """Yield each moved folder that a source is in, with the free record of its name there."""
        for start, end in _cuts(source.place):
            if move := self.moves.get(start):
                number = self.at_name.get((move.folder, move.old + end))
                yield move, None if number in self.claimed else number

    def match_inodes(self, contents: dict[int, list[str]]) -> None:
        """A file that was moved or renamed on its disk is the very same file."""
        for position, own in contents.items():
            source = self.sources[position]
            for content in own:
                if not self.matches[position] and (number := self.free("inode", content, source.inode)) is not None:
                    self.claim(position, number)
                    self.note_move(source, self.records[number])

    def match_names(self, contents: dict[int, list[str]]) -> None:
        """A copy has the content and the name. Rare contents go first: they tell where their folder came from."""
        rarity = Counter(self.content)
        for position in sorted(contents, key=lambda position: sum(rarity[one] for one in contents[position])):
            source, own = self.sources[position], contents[position]
            if self.matches[position] or not own:
                continue
            numbers = [n for _, n in self.before_move(source) if n is not None and self.content[n] in own]
            keys = [*(("name", end) for _, end in _cuts(source.place)), ("end", source.relative)]
            numbers += [n for how, name in keys for one in own if (n := self.free(how, one, name)) is not None]
            if numbers:
                self.claim(position, numbers[0])
                self.copied[self.note_move(source, self.records[numbers[0]])].append(position)

    def judge_folders(self, given: set[str]) -> None:
        """A folder of new data may have a few files in common with an old one. `given` contents are accounted for."""
        changed: dict[_Move, list[tuple[int, int | None]]] = defaultdict(list)
        for position, source in enumerate(self.sources):
            for move, number in () if self.matches[position] else self.before_move(source):
                changed[move].append((position, number))
        sizes = Counter((record.folder, start) for record in self.records for start, _ in _cuts(record.name))
        for move, others in changed.items():
            copies = [(position, match.record) for position in self.copied[move] if (match := self.matches[position])]
            edits = [(position, number) for position, number in others if number is not None]
            if copies and (edits or 2 * len(copies) <= sizes[move.folder, move.old]):
                if all(self.content[number] in given for _, number in copies):
                    for position, _ in copies:
                        self.matches[position] = None
                    continue
                if not edits:
                    for position, number in copies:
                        self.matches[position] = Match("unclear", number)
            for position, number in edits:
                self.matches[position] = Match("edited", number)
