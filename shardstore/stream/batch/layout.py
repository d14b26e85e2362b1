"""How each field is batched: its types, its ragged axes, its place. It is decided once, for all the samples in view."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...base.values import NUMPY_HAS, TORCH_CARRIERS, Path
from ...columns.dtypes import common_dtype, dtype_name
from ...columns.layout import Structure
from ...columns.schema import Tally
from ...store.measure import changes, first_structure, with_types_in
from ...store.view import View
from ...tree.leaves import MAX_PLACES, MIXED, PLACE_DTYPES, ROW_LABEL, LeafType, is_numeric, widest_of
from ...tree.nodes import Node, find_paths

_LETTERS = {dtype: letter for letter, dtype in PLACE_DTYPES.items()}


def is_sequence(leaf_type: LeafType) -> bool:
    """Whether a leaf is an array or a list of numbers."""
    return leaf_type == MIXED or (leaf_type.ndim > 0 and is_numeric(leaf_type))


def is_item(leaf_type: LeafType) -> bool:
    """Whether a list of such leaves is a list of numbers."""
    return not leaf_type.ndim and is_numeric(leaf_type)


class FieldLayout(NamedTuple):
    """What is known of the values at one path."""

    types: tuple[LeafType, ...] = ()
    ragged: frozenset[int] = frozenset()  # the axes whose length varies
    is_rare: bool = False  # some samples lack it, or have None or an empty list there
    places: str = ""  # of mixed lists: see `widest_by_place`
    items: tuple[LeafType, ...] = ()  # of lists that are stored item by item

    @property
    def is_sequence(self) -> bool:
        return any(map(is_sequence, self.types))

    @property
    def knows_all_places(self) -> bool:
        return 0 < len(self.places) < MAX_PLACES

    def promoted(self, stored: LeafType) -> LeafType:
        """Return the type in which a leaf goes into a library's own batching."""
        names = {dtype_name(one) for one in self.types if is_numeric(one)}
        if len(names) < 2 or not is_numeric(stored) or stored.family == "list":
            return stored
        common = common_dtype(names)
        if stored.family.startswith("torch"):
            return stored._replace(dtype=common)
        return stored._replace(dtype=TORCH_CARRIERS[common].str) if common in NUMPY_HAS else stored


@dataclass
class BatchLayout:
    """The `fields` by their stored paths, and the `order` of a batch's own paths where samples differ in theirs."""

    fields: dict[Path, FieldLayout]
    order: dict[Path, int] = field(default_factory=dict)
    is_whole: bool = True  # no sample has a field that is not listed

    def __getitem__(self, path: Path) -> FieldLayout:
        return self.fields.get(path) or FieldLayout()

    @classmethod
    def of(cls, found: Iterable[Tally], samples: int) -> "BatchLayout":
        """Return the layout of so many samples, given all their tallies."""
        tallies: dict[Path, list[Tally]] = defaultdict(list)
        for tally in found:
            tallies[tally.path].append(tally)
        fields = {path: _field(own, samples) for path, own in tallies.items()}
        for path, own in tallies.items():
            if path and path[-1].isdecimal() and (items := [tally.type for tally in own if is_item(tally.type)]):
                _add_items(fields, path, items)
        for path, lists in list(fields.items()):  # a list's place has one type, however the list is stored
            for at, letter in enumerate(lists.places if lists.items else ""):
                if item := fields.get(place := (*path, str(at))):
                    fields[place] = item._replace(types=(*item.types, LeafType("python", PLACE_DTYPES[letter], 0)))
        return cls(fields)

    @classmethod
    def of_view(cls, view: View, padded: bool) -> "BatchLayout":
        """The manifest knows most of it. Shards and shapes are read only for what it leaves open."""
        catalog, names = view.catalog, view.assembler.fields
        unlisted = () if catalog.schema.complete else tuple(_unlisted(view))
        tallies = replace(catalog.schema, tallies=catalog.schema.tallies + unlisted).selected(names)
        forms = {"" if "choices" in entry.requires else entry.layout for entry in catalog.entries}
        is_varied = len(forms) > 1 or "" in forms
        if len(view) < len(catalog):  # a sample that was left out has no say in a field's type
            tallies = with_types_in(view, tallies)
        layout = cls.of(tallies, len(catalog) * is_varied)
        layout.is_whole = catalog.schema.complete or all(entry.layout or entry.requires for entry in catalog.entries)
        if padded and len(view) and (unknown := [one for one in unlisted if is_sequence(one.type) and one in tallies]):
            found = changes(view, {one.path: range(one.type.ndim) for one in unknown})
            for path, axis in (way for ways in found.values() for way in ways):
                layout.fields[path] = layout[path]._replace(ragged=layout[path].ragged | ({axis} - {None}))  # type: ignore[arg-type]
        if padded and 0 < len(view) < len(catalog):
            layout._narrow_to(view, cls.of(tallies, 0))
        if is_varied and len(view):
            layout.order = {path: at for at, path in enumerate(find_paths(first_structure(view, names)).values())}
        layout.dropped.difference_update((name,) for name in names or ())
        return layout

    def _narrow_to(self, view: View, without_gaps: "BatchLayout") -> None:
        """A field that some samples lack is ragged, as they may have empty lists. Not so if none of them is in view."""
        rare = {path for path, own in self.fields.items() if own.ragged != without_gaps[path].ragged and not own.items}
        varying = {path for ways in changes(view, dict.fromkeys(rare, ())).values() for path, _ in ways}
        for path in rare - varying:
            self.fields[path] = self[path]._replace(ragged=without_gaps[path].ragged)

    def __post_init__(self) -> None:
        # The rows of a frame with the default index have no label, and are batched with those of other frames.
        self.dropped = {path for path, own in self.fields.items() if own.is_rare and own.types == (ROW_LABEL,)}

    def in_order(self, node: Node, path: Path) -> Node:
        """Return a node with its keys in the order of the first sample's, if that has them all."""
        places = [self.order.get((*path, key), -1) if isinstance(key, str) else -1 for key in node.keys]
        if -1 in places or places == sorted(places):
            return node
        _, keys, values = zip(*sorted(zip(places, node.keys, node.values)))
        return node._replace(keys=keys, values=(*values, *node.values[len(keys) :]))


def _field(tallies: list[Tally], samples: int) -> FieldLayout:
    is_rare = sum(tally.samples for tally in tallies) < samples
    shapes = [tally.shape for tally in tallies if tally.type.family != "text"]
    ragged = {axis for axis, lengths in enumerate(map(set, zip(*shapes))) if None in lengths or len(lengths) > 1}
    ragged |= {0} if is_rare and any(shapes) else set()  # the others may be empty lists
    if places := widest_of(*(tally.places for tally in tallies)):
        places = widest_of(places, *(_LETTERS.get(tally.type.dtype, "b") * len(places) for tally in tallies))
    return FieldLayout(tuple(tally.type for tally in tallies), frozenset(ragged), is_rare, places)


def _add_items(fields: dict[Path, FieldLayout], path: Path, items: list[LeafType]) -> None:
    """Note the numbers at one place of a list with that list."""
    own, at = fields.get(path[:-1]) or FieldLayout(), int(path[-1][:9])
    letters = ("b" * at + _LETTERS.get(one.dtype, "b") for one in items if at < len(own.places))
    fields[path[:-1]] = own._replace(
        ragged=own.ragged | ({0} if fields[path].is_rare else set()),
        places=widest_of(own.places, *letters),
        items=tuple(dict.fromkeys([*own.items, *items])),
    )


def _unlisted(view: View) -> Iterator[Tally]:
    """Yield a tally without counts for each type of field in the shards' forms that the schema had no room for."""
    catalog = view.catalog
    kinds = {entry.layout or number: number for number, entry in enumerate(catalog.entries)}
    known = {(tally.path, tally.type) for tally in catalog.schema.tallies}
    for number in kinds.values():
        layout = catalog.layout_at(catalog.bounds.item(number))
        found = [(spec.path, spec.type) for spec in layout.columns if spec.role == "field"]
        if layout.pool is not None and layout.form:
            nodes = Structure.parse(layout.form).nodes
            found += [(path, nodes[n].meta) for n, path in find_paths(nodes).items() if nodes[n].kind == "leaf"]
        for key in found:
            if key not in known:
                known.add(key)
                yield Tally(*key, (), len(catalog), 0, 0)
