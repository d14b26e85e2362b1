"""The protocol behind which all that we know of a library sits, and the registry of the folders that implement it."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Protocol

from ..errors import ShardstoreError, SourceError
from .values import Array, Dataset, Fields, FindClass, Foreign, Items, Path

# Each library's top-level package, and its folder in shardstore/libraries.
FOLDERS = {
    "numpy": "numpy",
    "torch": "torch",
    "torch_geometric": "pyg",
    "dgl": "dgl",
    "pandas": "pandas",
    "scipy": "scipy",
    "joblib": "joblib",
    "dateutil": "dateutil",
    "tensordict": "tensordict",
}


class Stored(Protocol):
    """Some stored objects of one structure, as a library sees them when it counts. Paths start at the object."""

    meta: dict[str, Any]
    shapes: dict[Path, Array]  # of each leaf, with a row for each object

    def values(self, path: Path) -> Array:
        """Read a small leaf of all the objects, joined flat."""

    def built(self) -> list[Any]:
        """Read and build the objects, which is slow."""


def _nothing(*_: Any) -> Any:
    return None


def _empty(*_: Any) -> Any:
    return ()


@dataclass(frozen=True, eq=False)
class Library:
    """What the core may ask about a library's objects. A folder's `__init__.py` gives one as `LIBRARY`.

    Importing a folder never imports the real library: only the functions that get or make its objects do. A hook
    returns None for a value that it does not know. Three modules of a folder are optional, and loaded when needed:

      pickles.py   our constructors for the names in its pickles (see sources/unpickle)
      files.py     `KINDS`, its own kinds of file (see sources/registry.py)
      batch.py     `Batcher`, which joins the kinds in `batched` (see stream/batch)
    """

    # Parts.
    take_apart: Callable[[Any], Any] = _nothing  # a live object to its light form
    build: Callable[[Foreign, FindClass], Any] = _nothing  # and back; the parts are real values by then
    find_value: Callable[[str], Any] = _nothing  # the class or constant for a stored name, from a fixed list
    trusted: Callable[[str], Any] = _nothing  # with trust=True: hears of a file's global, and may replace it
    # The starts of names in its pickles whose values no store can hold, each with what to do about that value.
    unstorable: Mapping[str, str] = field(default_factory=dict)
    zone: Callable[[str, dict[str, Any]], Any] = _nothing  # a tzinfo's class and attributes to a standard one

    # Choosing fields.
    named_parts: Container[str] = ()  # the kinds whose parts the user named, so that each is a field
    inner_fields: Container[str] = ()  # the kinds whose fields may also lie one or two levels further down
    fields: Callable[[Foreign], Iterable[Any]] = _empty  # the keys that fields= may name
    keep: Callable[[Foreign, Fields], Foreign | None] = _nothing  # the light form with only these fields
    fields_in_values: Callable[[str, Sequence[Any]], Any] = _nothing  # whether a kind with these parts hides its fields
    also_read: Callable[[Sequence[Path], Fields], Iterable[Path]] = _empty  # what `keep` may keep, though not named
    also_listed: Callable[[Set[str]], Iterable[str]] = _empty  # of a store with these top-level parts, for its schema
    # Takes an object's meta, and for each field to add its leaf's family, or "". Returns the new meta, or raises.
    with_fields: Callable[[dict[str, Any], Mapping[str, str]], dict[str, Any]] | None = None

    # Splitting.
    # split="rows": a dict of columns, one column, or a light form whose parts are to be divided.
    columns: Callable[[Foreign], Any] = _nothing
    # Takes all that a tree's rows came from, and raises if they lose something, or returns what to divide instead.
    check_rows: Callable[[list[tuple[Path, Foreign]]], Mapping[Path, Any] | None] = _nothing
    # split="items": takes a light form, the value that it was made from, and the fields to keep of each item.
    items: Callable[[Any, Any, Fields | None], Items | None] = _nothing
    dataset: Callable[[Any], Dataset | None] = _nothing  # either split: the samples that a dataset object would give

    # Counting, batching and moving.
    counts: Container[str] = ()  # the names that batch_limit takes for its objects
    count: Callable[[Stored, str], Array] = _nothing
    batched: Container[str] = ()  # a batch holds a plain list of the other kinds
    in_columns: Container[str] = ()  # of those, the kinds whose parts are single values, and which it builds together
    # Takes such a kind, and for each part an array with each object's value, or the one value that all have.
    build_column: Callable[[str, Mapping[str, Any]], Iterator[Any]] = _nothing
    # Takes an object with a `to` method, what calls that method, and what moves any value inside of the object.
    move: Callable[[Any, Callable[[Any], Any], Callable[[Any], Any]], Any] = _nothing

    # Finding sources.
    side_files: Mapping[str, str] = field(default_factory=dict)  # files that hold no samples, with what each is


@cache
def _load(folder: str) -> Library:
    library: Library = import_module(f"shardstore.libraries.{folder}").LIBRARY
    return library


@cache
def all_libraries() -> list[Library]:
    """Return every library."""
    return [_load(folder) for folder in FOLDERS.values()]


@cache
def plugins(module: str) -> dict[str, ModuleType]:
    """Return the "pickles", "files" or "batch" module of each folder that has one, by the folder's name."""
    names = {folder: f"shardstore.libraries.{folder}.{module}" for folder in FOLDERS.values()}
    return {folder: import_module(name) for folder, name in names.items() if find_spec(name)}


def library_named(name: str) -> Library | None:
    """Return the library that a dotted name of a module, class or constant belongs to."""
    folder = FOLDERS.get(name.partition(".")[0])
    return _load(folder) if folder else None


@lru_cache(maxsize=1024)
def libraries_of_class(cls: type) -> list[Library]:
    """Return the libraries that a class and its bases come from, the nearest first."""
    packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return [_load(FOLDERS[package]) for package in packages if package in FOLDERS]


@lru_cache(maxsize=256)
def library_of(kind: str) -> Library:
    """Return the library of a kind of light form."""
    if (folder := kind.partition(".")[0]) not in FOLDERS.values():
        raise unknown_kind(kind)
    return _load(folder)


def is_batched(kind: str) -> bool:
    """Whether a library joins objects of a kind. A batch has a plain list of the others."""
    return kind in library_of(kind).batched


class OnlyCodeKnows(SourceError):
    """A dataset's samples come from a class that was not loaded."""


def as_dataset(value: Any) -> Dataset | None:
    """Return the samples of any library's dataset object, light or live, or None for any other value."""
    return next(filter(None, (library.dataset(value) for library in all_libraries())), None)


def unknown_kind(kind: str) -> ShardstoreError:
    """Return the error for a stored value that a later version wrote."""
    return ShardstoreError(f"this version cannot build a {kind!r}", advice="Upgrade shardstore.")
