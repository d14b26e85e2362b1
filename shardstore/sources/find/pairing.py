"""Which files of two sides belong together, by their names."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby, pairwise
from operator import and_

from ...errors import SourceError
from .clutter import COMPRESSED
from .listing import common_folder, key_of
from .search import Source

Name = tuple[str | int, ...]

_EXTENSION = re.compile(rf"(\.[a-z][a-z0-9]*)??(\.(?:{'|'.join(sorted(COMPRESSED))}))?$", re.IGNORECASE)
_PART = re.compile(r"(?<=[0-9])\.[0-9]+|[0-9]+|[^\W0-9_]+")  # after a point, zeros count: 0.5 is not 0.05
_KIND = re.compile(r"(?<![a-z])[a-z]{1,2}[0-9]+", re.IGNORECASE)  # t1 and t2, or ch0 and ch1


def split_name(path: str) -> Name:
    """Return the words and numbers of a name.

    >>> split_name("Case_007/leftMask.npy.gz"), split_name("lr0.05.pkl")
    (('case', 7, 'left', 'mask'), ('lr', 0, '.05'))
    """
    parts = _PART.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _stem(path)))
    return tuple(int(part) if part.isascii() and part.isdigit() else part.casefold() for part in parts)


def _stem(path: str) -> str:
    return _EXTENSION.sub("", path, count=1)


def _without_shared_ends(names: list[Name]) -> list[Name]:
    for _ in range(2):
        shared = next((at for at, parts in enumerate(zip(*names)) if len(set(parts)) > 1), min(map(len, names)))
        names = [name[shared:][::-1] for name in names]
    return names


def _without_shared(names: list[Name]) -> list[Name]:
    """Drop the words that all have, and a first, second or later number that is the same in all."""

    def marked(name: Name) -> list[tuple[str | int, int]]:
        counts: Counter[str | type] = Counter()
        return [(part, counts.update([kind := part if type(part) is str else int]) or counts[kind]) for part in name]

    parts = list(map(marked, _without_shared_ends(names)))
    shared = reduce(and_, map(set, parts))
    return [tuple(one[0] for one in own if one not in shared) for own in parts]


# What is compared of a side's names: the first of these that pairs all files.
_KEYS: tuple[Callable[[list[str]], Sequence[object]], ...] = (
    lambda paths: list(map(_stem, paths)),
    lambda paths: _without_shared_ends(list(map(split_name, paths))),
    lambda paths: _without_shared(list(map(split_name, paths))),
)


def _paths(side: Sequence[Source]) -> list[str]:
    paths = [source.place for source in side]
    above = len(common_folder(paths))
    return [path[above:] for path in paths]


def _is_named(source: Source) -> bool:
    return source.view is not None or key_of(source.given.url) == source.key


def _numbers_agree(first: str, other: str) -> bool:
    """Whether one name has all the numbers of the other, in their order.

    >>> _numbers_agree("case_7_0000", "mask_07"), _numbers_agree("img_12_0", "mask_22_0")
    (True, False)
    """
    numbers = ([part for part in split_name(path) if type(part) is int] for path in (first, other))
    fewer, more = map(iter, sorted(numbers, key=len))
    return all(number in more for number in fewer)


def _contradict(first: str, other: str) -> bool:
    """Whether two names have other numbers after one word, as case_12 and case_22 do. t1 and t2 are kinds of file."""
    ours, theirs = (
        {word: number for word, number in pairwise(("the start", *split_name(path))) if type(number) is int}
        for path in (first, other)
    )
    return any(
        ours[word] != theirs[word] for word in ours.keys() & theirs.keys() if len(str(word)) > 2 and type(word) is str
    )


def partners(first: Sequence[Source], other: Sequence[Source], keys: tuple[object, object]) -> list[Source]:
    """Return the partner of each of the first side's files among as many others. `keys` name the sides."""
    paths = _paths(first), _paths(other)
    is_listed = all(map(_is_named, (*first, *other)))

    def lone(source: Source, side: int, way_out: str) -> SourceError:
        return SourceError(
            f"it has no partner of its own among the files of {keys[1 - side]}, which are paired by name",
            place=source.name,
            advice=["Check that no file is missing.", way_out],
        )

    for key in _KEYS:
        names = key(paths[0]), key(paths[1])
        places = {name: place for place, name in enumerate(names[1])}
        if len(places) == len(other) and places.keys() == set(names[0]):
            found = [places[name] for name in names[0]]
            # A number that a whole side shares was dropped, but it may be that of a case or a month.
            for source, path, place in () if is_listed else zip(first, paths[0], found):
                pair = path, paths[1][place]
                is_kind = len(found) > 1 and _numbers_agree(*(_KIND.sub("_", one) for one in pair))
                if not (is_kind or _numbers_agree(*pair)):
                    raise lone(source, 0, f"If {other[place].name} is it, despite its other numbers, list the files.")
            return [other[place] for place in found]
    entries = [[list(own) for _, own in groupby(side, lambda one: id(one.given))] for side in (first, other)]
    says_nothing = not any(places.keys() & set(names[0])) and not any(map(_contradict, *paths))
    if says_nothing and len(entries[0]) > 1 and list(map(len, entries[0])) == list(map(len, entries[1])):
        return [one for ours, theirs in zip(*entries) for one in partners(ours, theirs, keys)]
    counts = Counter(names[0]), Counter(names[1])
    side, source = next(
        (side, source)
        for side, sources in enumerate((first, other))
        for source, name in zip(sources, names[side])
        if (counts[0][name], counts[1][name]) != (1, 1)
    )
    raise lone(
        source,
        side,
        "To pair files by hand, list them in order, under names that have no word or number in common, or append one "
        "named pair at a time.",
    )
