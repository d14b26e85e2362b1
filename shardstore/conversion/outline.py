"""Whether the objects that split="rows" cuts are batches of one table, and not its columns or notes about it."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import SourceError
from ..tree.nodes import Node, Nodes, branches, top_level_fields

MAX_OUTLINES = 1000  # of one task
ROWS_SEEN = 16  # of each object

_BARE = ""  # the field of a row that has none
_ROLES = {
    **dict.fromkeys(("x", "feature", "input", "image", "data"), "inputs"),
    **dict.fromkeys(("y", "label", "target", "mask"), "labels"),
}


class Outline(NamedTuple):
    """An object's rows without all that differs between batches: dtypes, lengths, and what is inside of fields."""

    fields: tuple[tuple[str, str | None], ...]  # each with what it is; None where that may be anything
    role: str | None = None  # of bare rows: what their file's name says that they are

    @classmethod
    def from_json(cls, row: list[Any]) -> "Outline":
        return cls(tuple(map(tuple, row[0])), row[1])

    def __str__(self) -> str:
        if self.fields[0][0] == _BARE:
            return f"each row is {self.fields[0][1] or 'a list'}"
        names = [name[:60] + (f" ({what})" if what else "") for name, what in self.fields[:8]]
        return f"each row has {', '.join(names)}{', ...' * (len(self.fields) > 8)}"


def _what(node: Node) -> str | None:
    if node.kind != "leaf":
        return None
    family, _, ndim = node.meta
    return "text" if family == "text" else f"a {ndim}-d array" if ndim else "a number"


@functools.lru_cache(64)
def _of_nodes(nodes: Nodes) -> Outline | None:
    root = nodes[0]
    if root.kind in ("leaf", "list"):  # a list that is empty, or is of mixed types, is no leaf
        return Outline(((_BARE, _what(root)),))
    children = dict(branches(nodes, root))
    fields = [(name, _what(nodes[children[name]]) if name in children else None) for name in top_level_fields(nodes)]
    return Outline(tuple(fields)) if fields else None


def outline_of(structures: Iterable[Nodes], name: str) -> Outline | None:
    """Return the outline of an object's first rows. Rows that are unlike one another have none."""
    outlines = [outline for outline in map(_of_nodes, structures) if outline]
    if not outlines or not all(are_alike(outlines[0], other) for other in outlines[1:]):
        return None
    if outlines[0].fields[0][0] != _BARE:
        return outlines[0]
    words = re.findall("[a-z]+", name.lower().rpartition(".")[0])
    roles = [role for word in words if (role := _ROLES.get(word.removesuffix("s")))]
    return outlines[0]._replace(role=roles[-1] if roles else None)


def are_alike(first: Outline, other: Outline) -> bool:
    """Whether these may be two batches: most fields are in both, and one at least is the same kind of thing."""
    if first.role and other.role and first.role != other.role:
        return False
    ours, theirs = dict(first.fields), dict(other.fields)
    shared = ours.keys() & theirs.keys()
    return 2 * len(shared) > min(len(ours), len(theirs)) and any(
        ours[name] == theirs[name] or None in (ours[name], theirs[name]) for name in shared
    )


class RowsCheck:
    """Compares each object with the first."""

    def __init__(self, first: tuple[Outline, str] | None) -> None:
        self._first = first

    def add(self, outline: Outline, name: str) -> None:
        """Raise if the rows of the file with this name differ."""
        first, first_name = self._first = self._first or (outline, name)
        if not are_alike(first, outline):
            found = f"{outline}, but in {'an earlier object of it' if first_name == name else first_name} {first}"
            if first.fields == outline.fields:
                found = f"by its name it holds {outline.role}, and {first_name} holds {first.role}"
            raise SourceError(
                found,
                place=name,
                advice='split="rows" would put them one after the other in one list. If they are columns of one '
                'table, load them and call Writer.add_rows({"x": x, "y": y}). Otherwise leave one out by naming the '
                "other files, as with a glob, or convert each into a store of its own.",
            )
