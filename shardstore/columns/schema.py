"""What a store holds, field by field."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from ..base.library import all_libraries
from ..base.values import Fields, Path
from ..tree.dtypes import parse_dtype
from ..tree.fields import ATTRIBUTES, below, is_position, may_need
from ..tree.leaves import LeafType, widest_of
from ..tree.nodes import path_text

# Stores whose keys are data have no end of fields. These keep the manifest small.
MAX_FIELDS = 500
MAX_KEYS = 5000

_PYTHON_NAMES = {"|b1": "bool", "<i8": "int", "<f8": "float", "<c16": "complex", "str": "str", "mixed": "mixed"}


@dataclass(frozen=True)
class Field:
    """One field of a store. A field whose type differs between samples has its commonest here, then `variants`."""

    kind: str  # "numpy", "scalar" (numpy's), "torch", "python" or "list"
    dtype: str
    shape: tuple[int | None, ...]  # of one sample; None where the length varies
    samples: int
    nbytes: int
    requires_grad: bool = False
    variants: tuple["Field", ...] = ()


@dataclass(frozen=True)
class Tally:
    """The values of one type at one path."""

    path: Path
    type: LeafType
    shape: tuple[int | None, ...]
    samples: int
    nbytes: int
    largest: int
    places: str = ""  # of mixed lists: see `widest_by_place`

    def __add__(self, other: "Tally") -> "Tally":
        shape = tuple(mine if mine == theirs else None for mine, theirs in zip(self.shape, other.shape))
        sums = (self.samples + other.samples, self.nbytes + other.nbytes, max(self.largest, other.largest))
        return Tally(self.path, self.type, shape, *sums, widest_of(self.places, other.places))

    def field(self) -> Field:
        family, dtype, _ = self.type
        kind, shape = family.partition("+")[0], self.shape
        if kind == "text":
            kind, shape = "python", ()
        elif kind in ("python", "list"):
            dtype, shape = _PYTHON_NAMES[dtype], (None,) if dtype == "str" else shape
        elif kind != "torch":
            dtype = str(parse_dtype(dtype))
        return Field(kind, dtype, shape, self.samples, self.nbytes, "+grad" in family)


def scaled(tallies: Iterable[Tally], samples: int, counted: int) -> Iterator[Tally]:
    """Yield the tallies of `counted` samples as if of another number. A field is in all of them only if it was."""
    before: Counter[Path] = Counter()
    for tally in tallies:
        low, high = (count * samples // counted for count in (before[tally.path], before[tally.path] + tally.samples))
        before[tally.path] += tally.samples
        yield replace(tally, samples=high - low, nbytes=tally.nbytes * samples // counted)


@dataclass(frozen=True)
class Schema:
    """The tallies of some samples. Schemas add up."""

    tallies: tuple[Tally, ...] = ()
    complete: bool = True  # no tally was left out for room
    keys: tuple[str, ...] | None = ()  # the top-level fields; None if there are too many to list
    common_bytes: int = 0  # the most that one sample needs read whatever `fields=` is
    classes: tuple[str, ...] = ()  # the stored names of its objects

    @classmethod
    def of(
        cls,
        tallies: Iterable[Tally],
        keys: Iterable[str] | None,
        classes: Iterable[str],
        common_bytes: int,
        complete: bool = True,
    ) -> "Schema":
        merged: dict[tuple[Path, LeafType], Tally] = {}
        for tally in tallies:
            key = (tally.path, tally.type)
            merged[key] = merged[key] + tally if key in merged else tally
        kept = set(sorted(merged, key=lambda key: -merged[key].nbytes)[:MAX_FIELDS])
        names = None if keys is None else tuple(dict.fromkeys(keys))
        return cls(
            tuple(tally for key, tally in merged.items() if key in kept),
            complete and len(kept) == len(merged),
            names if names is not None and len(names) <= MAX_KEYS else None,
            common_bytes,
            tuple(dict.fromkeys(classes))[:MAX_FIELDS],
        )

    def __add__(self, other: "Schema") -> "Schema":
        return Schema.of(
            self.tallies + other.tallies,
            None if self.keys is None or other.keys is None else self.keys + other.keys,
            self.classes + other.classes,
            max(self.common_bytes, other.common_bytes),
            self.complete and other.complete,
        )

    def selected(self, fields: Fields | None) -> list[Tally]:
        """Return the tallies of all that may have to be read for these fields."""
        paths = [tally.path for tally in self.tallies]
        return list(self.tallies if fields is None else compress(self.tallies, may_need(paths, fields)))

    def fields(self, fields: Fields | None = None) -> dict[str, Field]:
        """Return the fields by dotted path, those of one top-level field together."""
        keys = self.keys or ()
        names = [
            keys[int(name)] if name not in keys and is_position(name) and -len(keys) <= int(name) < len(keys) else name
            for name in (keys if fields is None else fields)
        ]
        if fields is not None:
            tops = {tally.path[0] for tally in self.tallies if tally.path}
            names += [*(name for library in all_libraries() for name in library.also_listed(tops)), ATTRIBUTES]
        order = {name: position for position, name in enumerate(dict.fromkeys(names))}
        inner = order.keys() - {*keys, ATTRIBUTES} if self.keys else set()  # the attributes of a graph's types
        dotted = [name for name in order if "." in name and name not in keys]

        def rank(path: Path) -> int | None:
            if path and path[0] not in order and (own := below(path[0], dotted)):
                is_chosen = any(f"{path_text(path[1:])}.".startswith(f"{name}.") for name in own)
                return order[f"{path[0]}.{own[0]}"] if is_chosen else None
            if path and path[0] not in order and fields is not None:
                return order[path[-1]] if path[-1] in inner and not path[0].startswith("__") else None
            return order.get("".join(path[:1]), 0)

        groups: dict[str, list[Field]] = {}
        for tally in sorted(self.tallies, key=lambda tally: rank(tally.path) or 0):
            if rank(tally.path) is not None:
                groups.setdefault(path_text(tally.path), []).append(tally.field())
        ranked = {name: sorted(group, key=lambda variant: -variant.samples) for name, group in groups.items()}
        return {name: replace(first, variants=tuple(rest)) for name, (first, *rest) in ranked.items()}

    def to_json(self) -> dict[str, Any]:
        fields = [
            {"path": t.path, "family": t.type.family, "dtype": t.type.dtype, "shape": t.shape}
            | {"samples": t.samples, "bytes": t.nbytes, "largest": t.largest}
            | ({"places": t.places} if t.places else {})
            for t in self.tallies
        ]
        return {
            "fields": fields,
            "complete": self.complete,
            "keys": self.keys,
            "common_bytes": self.common_bytes,
            "classes": self.classes,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Schema":
        tallies = tuple(
            Tally(
                tuple(map(str, t["path"])),
                LeafType(str(t["family"]), str(t["dtype"]), len(t["shape"])),
                tuple(t["shape"]),
                int(t["samples"]),
                int(t["bytes"]),
                int(t["largest"]),
                widest_of(str(t.get("places", ""))),
            )
            for t in fields["fields"]
        )
        for tally in tallies:
            tally.field()  # a dtype that makes no sense is refused here, with the file's name
        keys = None if fields["keys"] is None else tuple(map(str, fields["keys"]))
        classes = tuple(map(str, fields["classes"]))
        return cls(tallies, bool(fields["complete"]), keys, int(fields["common_bytes"]), classes)
