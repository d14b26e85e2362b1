"""Whether the objects that split="rows" cuts are batches of one table, and not its columns or notes about it."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..columns.slab import Slab, without_choices
from ..errors import SourceError
from ..tree.flatten import Flat
from ..tree.leaves import carrier
from ..tree.nodes import Node, Nodes, branches, top_level_fields

MAX_OUTLINES = 1000  # of one task
ROWS_SEEN = 16  # of each object

_BARE = ""  # the field of a row that has none
_KINDS = {"b": "booleans", "i": "integers", "u": "integers", "f": "floats"}
_ROLES = {
    **dict.fromkeys(("x", "feature", "feat", "input", "image", "img", "embedding"), "inputs"),
    **dict.fromkeys(("y", "label", "target", "mask", "output"), "labels"),
}


class Outline(NamedTuple):
    """An object's rows, without what is inside of their fields, and what its file's name says."""

    fields: tuple[tuple[str, str | None], ...]  # each with what it is; None where that may be anything
    words: str  # of the name, without those that count: batches of one table usually share them
    cells: str  # of bare rows: their kind of dtype and their shape
    rows: int = 0  # in the file, if known

    @property
    def role(self) -> str | None:
        """What the name says that bare rows are."""
        roles = [role for word in self.words.split() if (role := _ROLES.get(word.removesuffix("s")))]
        weak = "inputs" if "data" in self.words.split() else None
        return (roles[-1] if roles else weak) if self.fields[0][0] == _BARE else None

    @classmethod
    def from_json(cls, row: list[Any]) -> "Outline":
        return cls(tuple(map(tuple, row[0])), *row[1:])

    def __str__(self) -> str:
        if self.fields[0][0] == _BARE:
            return f"each row is {self.fields[0][1] or 'a list'}" + f" ({self.cells})" * bool(self.cells)
        names = [name[:60] + (f" ({what})" if what else "") for name, what in self.fields[:8]]
        return f"each row has {', '.join(names)}{', ...' * (len(self.fields) > 8)}"


def _what(node: Node) -> str | None:
    if node.kind != "leaf":
        return None
    family, _, ndim = node.meta
    is_text = family == "text" or (not ndim and carrier(node.meta).kind in "US")
    return "text" if is_text else f"a {ndim}-d array" if ndim else "a number"


@functools.lru_cache(64)
def _of_nodes(nodes: Nodes) -> Outline | None:
    root = nodes[0]
    if root.kind in ("leaf", "list"):  # a list that is empty, or is of mixed types, is no leaf
        return Outline(((_BARE, _what(root)),), "", "")
    children = dict(branches(nodes, root))
    fields = [(name, _what(nodes[children[name]]) if name in children else None) for name in top_level_fields(nodes)]
    return Outline(tuple(fields), "", "") if fields else None


def glance(item: Flat | Slab) -> Outline | None:
    """Return the outline of some rows."""
    item = next(without_choices(item))
    outline, root = _of_nodes(item.nodes), item.nodes[0]
    if outline is None or root.kind != "leaf" or root.meta.family == "text":
        return outline
    shape = item.columns[0].shape if isinstance(item, Slab) else None
    kind = _KINDS.get(carrier(root.meta).kind, "other values")
    return outline._replace(cells=kind + (f" of shape {list(shape)}" if shape else ""))


def outline_of(glances: Iterable[Outline | None], name: str) -> Outline | None:
    """Return the outline of an object's first rows. Rows that are unlike one another have none."""
    outlines = list(filter(None, glances))
    if not outlines or not all(are_alike(outlines[0], other) for other in outlines[1:]):
        return None
    stem = re.sub(r"(?<![0-9a-z])[0-9a-f-]{8,}|(?<=[a-z])(?=[A-Z])", " ", name.rpartition(".")[0])  # hashes; trainX
    return outlines[0]._replace(words=" ".join(re.findall("[a-z]+", stem.lower())))


def are_alike(first: Outline, other: Outline) -> bool:
    """Whether these may be two batches. Files that are not named alike must have more in common."""
    ours, theirs = dict(first.fields), dict(other.fields)
    shared = ours.keys() & theirs.keys()
    agree = [ours[name] == theirs[name] or None in (ours[name], theirs[name]) for name in shared]
    if 2 * len(shared) <= min(len(ours), len(theirs)):
        return False
    if first.words == other.words:
        return any(agree) or any({ours[name], theirs[name]} == {"text", "a number"} for name in shared)  # NaN
    as_columns = first.rows == other.rows > 0 and first.cells and other.cells and first.cells != other.cells
    return all(agree) and not as_columns and not (first.role and other.role and first.role != other.role)


class RowsCheck:
    """Compares each object with the first."""

    def __init__(self, first: tuple[Outline, str] | None) -> None:
        self._first = first

    def add(self, outline: Outline, name: str) -> None:
        """Raise if the rows of the file with this name differ."""
        first, first_name = self._first = self._first or (outline, name)
        if not are_alike(first, outline):
            found = f"{outline}, but in {'an earlier object of it' if first_name == name else first_name} {first}"
            if (first.fields, first.cells) == (outline.fields, outline.cells):
                found = f"by its name it holds {outline.role}, and {first_name} holds {first.role}"
            raise SourceError(
                found,
                place=name,
                advice='split="rows" would put them one after the other in one list. If they are columns of one '
                'table, name them: {"x": "X.npy", "y": "y.npy"} (x=X.npy y=y.npy). Otherwise leave one out by naming '
                "the other files, as with a glob, or convert each into a store of its own.",
            )
