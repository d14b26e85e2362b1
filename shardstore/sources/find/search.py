"""From what the user names to a list of sources."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...errors import ShardstoreError, SourceError, amended
from ...files import Location, PathLike, is_web, not_a_path, shown
from ..failures import unreadable
from ..job import Skipped
from ..registry import kind_of_folder
from .clutter import PROBE, TAKEN_ONCE, find_clutter, find_notes, holds_data, is_hidden, natural_key
from .listing import Disk, Entry, Remote, common_folder, key_of, lister

_UNFINISHED = "an unfinished store"

Given = PathLike | Location | Iterable["PathLike | Location | Source"]


@dataclass(frozen=True, slots=True)
class Source:
    """A file, a Zarr folder or a store."""

    name: str  # for messages
    key: str  # its identity: an absolute real path, or a URL without credentials
    size: int
    stamp: str  # changes when the source does
    kind: str  # "file", "store", or the name of a kind of folder, such as "zarr"
    url: str = field(repr=False)  # the path or URL that opens it; may hold credentials
    given: Location = field(compare=False)  # what it was found under, which all those sources share
    root: str  # the folder that was given, spelled as `key` is
    relative: str  # its name below that folder
    inode: str  # stays when a local source is moved or renamed
    sides: tuple[tuple[Any, tuple["Source", ...]], ...] = ()  # of a mapping: each key, with its sources
    view: Any = field(default=None, compare=False)  # of a store that was given open: its samples

    @property
    def location(self) -> Location:
        return self.given.at(self.url)

    def under(self, given: Location) -> "Source":
        """Return this source with another location's storage options."""
        sides = tuple((key, tuple(one.under(given) for one in side)) for key, side in self.sides)
        return replace(self, given=given, sides=sides)

    @property
    def is_store(self) -> bool:
        return self.kind == "store"

    @property
    def place(self) -> str:
        """Its whole path, with the links below `root` not followed."""
        return f"{self.root.rstrip('/')}/{self.relative}"


class Found(NamedTuple):
    """The sources in order, and the clutter among them."""

    sources: list[Source]
    skipped: list[Skipped]


class _Search:
    """The search under one path, glob or URL."""

    def __init__(self, place: Disk | Remote, exclude: str | None, any_file: bool = False) -> None:
        self.place, self.exclude, self.any_file = place, exclude, any_file
        self.entries: dict[str, Entry] = {}
        self.skipped: dict[str, str] = {}
        self.visited: set[str] = set()
        self.inside: set[str] = set()  # the files of Zarr folders and stores, which "**" matches too
        self.met_excluded = False
        self.given_folder: list[str] = []

    def run(self) -> None:
        try:
            top = self.place.entry(self.place.root)
        except (FileNotFoundError, NotADirectoryError):
            if not re.search(r"[*[]" if is_web(self.place.root) else r"[*?[]", self.place.root):
                raise SourceError("there is no such file or folder", advice="Check the path.") from None
            for entry in sorted(self.place.matches(), key=lambda entry: natural_key(entry.path)):
                self.visit(entry)
        else:
            if top.kind == "special":
                raise SourceError("it is a pipe or a device, not a file", advice="Save its data to a file first.")
            self.visit(top)
            if top.path not in self.entries:
                self.given_folder = [self.place.locate(top.path)[0].rstrip("/") + "/"]
            if self.skipped.get(top.path) == _UNFINISHED:
                raise SourceError(f"it is {_UNFINISHED}", advice="Wait for its conversion, or run that again.")
            if top.kind == "file":  # a file that is asked for by name is never clutter
                return
        files = [path for path, entry in self.entries.items() if entry.kind == "file"]
        clutter = find_notes(files) if self.any_file else find_clutter(files, self.probe)
        for path, reason in clutter.items():
            self.skipped[path] = reason
            del self.entries[path]

    def probe(self, path: str) -> bool:
        try:
            return self.entries[path].size > 0 and holds_data(path, self.place.head(path, PROBE))
        except OSError:
            return True  # it may be data; reading it will say what is wrong

    def visit(self, entry: Entry) -> None:
        if self.exclude and f"{entry.key}/".startswith(self.exclude):
            self.met_excluded = True
            return
        if entry.kind == "special":
            self.skipped[entry.path] = "not a regular file"
        elif entry.kind == "file":
            if entry.path not in self.inside:
                self.entries[entry.path] = entry
        elif entry.key not in self.visited:  # links can make loops
            self.visited.add(entry.key)
            self.descend(entry)

    def descend(self, folder: Entry) -> None:
        children = self.place.children(folder)
        kind = self.kind_of(children)
        if kind != "folder":
            files = sorted(self.files_under(children))
            self.inside.update(file.path for file in files)
            if kind == "unfinished":
                self.skipped[folder.path] = _UNFINISHED
            else:
                self.entries[folder.path] = _as_one(folder, kind, files)
            return
        for child in sorted(children, key=lambda entry: natural_key(entry.base)):
            if is_hidden(child.base):
                self.skipped[child.path] = "hidden"
            else:
                self.visit(child)

    def kind_of(self, children: list[Entry]) -> str:
        files = {child.base: child for child in children if child.kind == "file"}
        manifest = files.get("manifest.json")
        if manifest and manifest.size and re.search(rb'"shardstore"\s*:', self.place.head(manifest.path, 1 << 24)):
            return "store"
        for child in children:
            if (child.base, child.kind) == ("unfinished", "folder"):
                marks = [
                    entry for entry in self.place.children(child) if (entry.base, entry.kind) == ("README", "file")
                ]
                if marks and self.place.head(marks[0].path, PROBE).startswith(b"A conversion is under way"):
                    return "unfinished"
        return kind.name if (kind := kind_of_folder(files.keys())) else "folder"

    def files_under(self, entries: list[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if entry.kind == "file":
                yield entry
            elif entry.kind == "folder" and entry.key not in self.visited:
                self.visited.add(entry.key)
                yield from self.files_under(self.place.children(entry))


def _as_one(folder: Entry, kind: str, files: list[Entry]) -> Entry:
    """Return a folder that is one source, with a size and a stamp that cover all its files."""
    stamps = [(file.path.removeprefix(folder.path), file.stamp) for file in files]
    stamp = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]
    return folder._replace(kind=kind, size=sum(file.size for file in files if _is_content(file)), stamp=stamp)


def _is_content(file: Entry) -> bool:
    return not is_hidden(file.base) or file.base in (".zarray", ".zgroup", ".zattrs")


def _listed(source: Source) -> tuple[Disk | Remote, Entry, list[Entry]]:
    place = lister(source.location)
    top = place.entry(place.root)
    return place, top, [] if source.kind == "file" else sorted(_Search(place, None).files_under(place.children(top)))


def files_in(source: Source) -> list[tuple[str, Location, int]]:
    """Return the name, location and size of each file of a Zarr folder."""
    place, top, files = _listed(source)
    return [
        (file.path.removeprefix(f"{top.path}/"), source.given.at(place.locate(file.path)[1]), file.size)
        for file in filter(_is_content, files)
    ]


def current_version(source: Source) -> tuple[int, str]:
    """Return the size and the stamp that a source has at this moment."""
    _, top, files = _listed(source)
    entry = top if source.kind == "file" else _as_one(top, source.kind, files)
    return entry.size, entry.stamp


def source_locations(sources: Given, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """Check a `sources` argument, and return the paths, globs and URLs in it."""
    # Iterating a dict or a DataFrame would give names, which would pass for paths.
    whole = isinstance(sources, str | bytes | os.PathLike | Mapping) or getattr(sources, "ndim", 1) != 1
    given: Iterable[Any] = sources if isinstance(sources, Iterable) and not whole else [sources]
    locations = []
    for source in given:
        if not isinstance(source, str | os.PathLike | Location):
            raise not_a_path("a source must be a path, a glob or a URL", source)
        locations.append(source if isinstance(source, Location) else Location(source, storage_options))
    if not locations:
        raise ValueError("sources must name at least one file, folder, glob or URL")
    return locations


def find_sources(
    sources: Given,
    exclude: str | None = None,
    on_excluded: Callable[[], None] = lambda: None,
    any_file: bool = False,
) -> Found:
    """Return the sources in the order given, and those of a folder or glob in natural order.

    Nothing under `exclude` is taken: `on_excluded` hears that it was met. A source that is reached twice is taken once.
    With `any_file`, only hidden files, READMEs and licences are clutter.
    """
    if exclude is not None:
        exclude = key_of(exclude).rstrip("/") + "/"
    found: dict[str, Source] = {}
    skipped: list[Skipped] = []
    root_key = functools.cache(key_of)
    for given in sources if isinstance(sources, list) and sources else source_locations(sources):
        if isinstance(given, Source):
            if found.setdefault(given.key, given) is not given:
                raise SourceError(
                    "it is given twice", place=given.name, advice="To repeat samples, repeat them in store.subset()."
                )
            continue
        search = _search(given := source_locations([given])[0], exclude, any_file)
        if search.met_excluded:
            on_excluded()
        clutter = [Skipped(search.place.locate(path)[0], reason) for path, reason in search.skipped.items()]
        skipped += clutter
        located = [search.place.locate(path) for path in search.entries]
        above = common_folder([*search.given_folder, *(name for name, _ in [*located, *clutter])])
        for entry, (name, url) in zip(search.entries.values(), located):
            if entry.key in found:
                skipped.append(Skipped(name, f"the same as {found[entry.key].relative}, {TAKEN_ONCE}"))
            else:
                # In a chain, the archive's URL follows the member's name.
                below = root_key(above or "."), re.sub(r"::.*://.*", "", name[len(above) :]), entry.inode
                found[entry.key] = Source(name, entry.key, entry.size, entry.stamp, entry.kind, url, given, *below)
    return Found(list(found.values()), skipped)


def _search(location: Location, exclude: str | None, any_file: bool) -> _Search:
    text = location.url
    try:
        search = _Search(lister(location), exclude, any_file)
        search.run()
    except SourceError as error:
        raise amended(error, place=shown(text)) from None
    except ShardstoreError:
        raise
    except Exception as error:  # remote filesystems raise their own kinds
        failed = getattr(error, "filename", None) or text
        raise amended(unreadable(error), place=shown(str(failed))) from None
    if not search.entries:
        names = ", ".join(path.rpartition("/")[2] for path in list(search.skipped)[:5])
        seen = f" (skipped {len(search.skipped)}, such as {names})" if names else ""
        raise SourceError(
            f"found no data files{seen}",
            place=shown(text),
            advice="Check the path, or name the files themselves. For other kinds of file, pass reader= (--reader).",
        )
    return search
