"""Two sets of columns for the same samples to one: the added fields are grafted onto each sample's structure."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..base.library import library_of
from ..base.lru import Lru
from ..base.sizes import MIB
from ..base.values import Array, Path
from ..base.workspace import Workspace
from ..tree.nodes import Node, compact_json, key_labels, leaf_numbers
from ..tree.objects import MAPPINGS
from .assemble import Assembler, Unfit
from .column import Column
from .layout import CHOICES, ColumnSpec, Layout, Structure
from .table import MixedTable, Samples, Table
from .unpack import Group, unpack

_DICTS = set(MAPPINGS.values())

Source = tuple[int, int]  # 0 for the samples or 1 for the added fields, and the number of a column or a choice there


class _Part(NamedTuple):
    """Some `rows` of a table with one form and no pool, whose `root` is no choice, and which `samples` they are."""

    table: Table
    root: int
    rows: Array | None  # None for all, in both
    samples: Array | None


class _Plan(NamedTuple):
    layout: Layout
    columns: list[Source]
    choices: list[Source]


def holders(nodes: Sequence[Node], number: int, names: Collection[str]) -> tuple[Path, list[int]]:
    """Return the path under which a sample keeps its fields, and the nodes that hold them. Raise if it has none."""
    node, kind = nodes[number], nodes[number].kind
    if kind == "choice":
        return (), [holder for one in node.values for holder in holders(nodes, one, names)[1]]
    if kind in _DICTS or (kind == "foreign" and library_of(node.meta[0]).with_fields):
        return (), [number]
    if kind == "object" and not node.args:
        parts = dict(zip([*node.keys, *(f"<{extra}>" for extra in node.meta[5])], node.values))
        if "<items>" in parts:  # a dict of a class of its own, which may have its items as attributes too
            inner = holders(nodes, parts["<items>"], names)[1]
            return (), inner + [number] * (bool(node.keys) and set(nodes[inner[0]].keys) <= set(node.keys))
        data = nodes[parts["data"]] if "data" in parts else Node("none")
        if data.kind in _DICTS and len(parts) == 1:  # as a UserDict is
            return ("data",), [parts["data"]]
        if data.kind in _DICTS and (both := sorted(set(names).intersection(key_labels(nodes, data)))):
            raise Unfit(f"its samples have {both[0]!r} in their dict `data`, so it could mean that or a new attribute")
        if parts.get("<state>", number) == number:
            return (), [number]
    what = node.meta[0] if kind in ("object", "foreign") else "single value" if kind in ("leaf", "none") else kind
    raise Unfit(f"it has a sample that is a {what}, and only dicts, objects and PyG graphs take new fields")


@dataclass
class Graft:
    """Adds the fields of these `names` to samples, under a `place`, in place of any that they have."""

    names: tuple[str, ...]
    place: Path
    assembler: Assembler  # of all fields
    _plans: Lru = field(default_factory=lambda: Lru(4 * MIB))

    def is_replaced(self, path: Path) -> bool:
        return path[: len(self.place)] == self.place and "".join(path[len(self.place) :][:1]) in self.names

    def moved(self, spec: ColumnSpec) -> ColumnSpec:
        """Return what an added column holds once it is in a sample."""
        return spec._replace(path=self.place + spec.path) if spec.role == "field" else spec

    def __call__(self, samples: Samples, added: Samples, space: Workspace) -> Samples:
        """Columns that were not loaded stay absent. Two whole tables are joined without a copy."""
        bases, others = list(self._parts(samples)), list(self._parts(added))
        if bases[0].rows is None and others[0].rows is None:
            return self._table(bases[0], others[0], space)
        (base_of, base_rows), (other_of, other_rows) = _places(bases, added.count), _places(others, added.count)
        pairs, which = np.unique(base_of * len(others) + other_of, return_inverse=True)
        tables, rows = [], np.empty(added.count, np.int64)
        for pair, own in zip(pairs.tolist(), np.split(which.argsort(kind="stable"), np.bincount(which).cumsum()[:-1])):
            base, other = bases[pair // len(others)], others[pair % len(others)]
            spread, rows[own] = np.zeros(base.table.count, np.int64), base_rows[own]
            spread[base_rows[own]] = other_rows[own]
            # Windows overlap in their table, and would be far larger if they were taken out of it.
            gaps = (base.table.count - len(own)) * other.table.sizes()[0]
            if gaps and gaps >= base.table.sizes()[base_rows[own]].sum():
                base, spread, rows[own] = _at(base, base_rows[own], space), other_rows[own], np.arange(len(own))
            tables.append(self._table(base, _at(other, spread, space), space))
        return MixedTable(tables, which, rows)

    def _parts(self, samples: Samples) -> Iterator[_Part]:
        if isinstance(samples, Table) and _is_plain(samples.layout) and self._root(samples.layout).kind != "choice":
            yield _Part(samples, 0, None, None)
            return
        if isinstance(samples, Table):
            samples = MixedTable([samples], np.zeros(samples.count, np.int64), np.arange(samples.count))
        for number in np.unique(samples.which).tolist():
            table, own = samples.tables[number], np.flatnonzero(samples.which == number)
            if not _is_plain(table.layout):
                for group in unpack(self.assembler, table, samples.rows[own]):
                    places = own if group.samples is None else own[group.samples]
                    yield _Part(_unpooled(group), 0, np.arange(group.count), places)
            elif (root := self._root(table.layout)).kind == "choice":
                chosen = table.chosen()[samples.rows[own], root.meta]
                for one in np.unique(chosen).tolist():
                    yield _Part(table, root.values[one], samples.rows[own[chosen == one]], own[chosen == one])
            else:
                yield _Part(table, 0, samples.rows[own], own)

    def _root(self, layout: Layout) -> Node:
        form = layout.form or ""
        return self._plans.get(form, lambda: (Structure.parse(form).nodes[0], len(form)))

    def _table(self, base: _Part, added: _Part, space: Workspace) -> Table:
        tables, key = (base.table, added.table), (base.table.layout, base.root, added.table.layout, added.root)
        plan = self._plans.get(key, lambda: (made := self._plan(*key), 10 * len(made.layout.form or "")))
        found = {at: tables[side].columns.get(number) for at, (side, number) in enumerate(plan.columns)}
        columns, count = {at: column for at, column in found.items() if column is not None}, base.table.count
        if plan.choices:
            data = space.allocate(count * len(plan.choices))
            chosen = {side: tables[side].chosen() for side, _ in dict(plan.choices).items()}
            np.stack([chosen[side][:, n] for side, n in plan.choices], 1, out=data.reshape(count, -1))
            columns[len(plan.columns)] = Column(data, 1, count, (len(plan.choices),))
        return Table(plan.layout, count, columns)

    def _plan(self, base: Layout, root: int, added: Layout, added_root: int) -> _Plan:
        forms = Structure.parse(base.form or ""), Structure.parse(added.form or "")
        shift = len(forms[0].nodes)
        nodes = [*forms[0].nodes, *(_renumbered(node, lambda number: number + shift) for node in forms[1].nodes)]
        try:
            place, changed = holders(nodes, root, self.names)
            if place != self.place:
                raise Unfit("some of its samples have their fields in a dict `data`, and some do not")
            for number in changed:
                nodes[number] = self._extended(nodes, nodes[number], nodes[added_root + shift])
        except ValueError as error:
            raise Unfit(f"fields cannot be added to {self.assembler.explaining.store}: {error}.") from None
        numbers, queue = {root: 0}, [root]  # as `flatten` would number them, which leaves out what was replaced
        for number in queue:
            for child in nodes[number].children():
                if numbers.setdefault(child, len(queue)) == len(queue):
                    queue.append(child)
        kept, columns, leaves, choices = list[Node](), dict[Source, int](), dict[int, int](), list[Source]()
        for number in queue:
            node, side = _renumbered(nodes[number], numbers.__getitem__), int(number >= shift)
            if node.kind == "choice":
                choices.append((side, node.meta))
                node = node._replace(meta=len(choices) - 1)
            elif node.kind == "leaf":
                leaves[len(kept)] = columns.setdefault((side, forms[side].columns[number - side * shift]), len(columns))
            kept.append(node)
        specs = [self.moved(added.columns[n]) if side else base.columns[n] for side, n in columns]
        form, linked = Structure(tuple(kept), leaves).text(), base.linked or added.linked
        return _Plan(Layout((*specs, *[CHOICES] * bool(choices)), form, linked), list(columns), choices)

    def _extended(self, nodes: Sequence[Node], holder: Node, added: Node) -> Node:
        if added.kind not in _DICTS:
            raise Unfit(
                "each sample of the new fields must be a dict. Have map's fn return one, or map its result once more, "
                'with `lambda batch: {"name": batch}`'
            )
        entries = zip(key_labels(nodes, added), added.keys, added.values)
        new = {label: (key, value) for label, key, value in entries if label in self.names}
        if holder.kind not in _DICTS and not all(isinstance(key, str) for key, _ in new.values()):
            raise Unfit("an attribute's name must be text")
        if holder.kind == "foreign" and (extend := library_of(holder.meta[0]).with_fields):
            kinds = {label: getattr(nodes[value].meta, "family", "") for label, (_, value) in new.items()}
            holder = holder._replace(meta=(holder.meta[0], compact_json(extend(json.loads(holder.meta[1]), kinds))))
        old = list(zip(key_labels(nodes, holder), holder.keys, holder.values))
        pairs = [
            (key, new.pop(label)[1] if label in new else value)
            for label, key, value in old
            if label in new or label not in self.names
        ]
        pairs += new.values()
        keys, values = tuple(key for key, _ in pairs), tuple(value for _, value in pairs)
        return holder._replace(keys=keys, values=values + holder.values[len(old) :])


def _renumbered(node: Node, new: Callable[[int], int]) -> Node:
    keys = tuple(key if isinstance(key, str) else new(key) for key in node.keys)
    return node._replace(args=tuple(map(new, node.args)), keys=keys, values=tuple(map(new, node.values)))


def _is_plain(layout: Layout) -> bool:
    return layout.form is not None and layout.pool is None


def _places(parts: list[_Part], count: int) -> tuple[Array, Array]:
    """Return each sample's part, and its row in that part's table."""
    owners, rows = np.zeros(count, np.int64), np.arange(count)
    for number, part in enumerate(parts):
        if part.samples is not None and part.rows is not None:
            owners[part.samples], rows[part.samples] = number, part.rows
    return owners, rows


def _at(part: _Part, rows: Array, space: Workspace) -> _Part:
    is_all = len(rows) == part.table.count and (rows == np.arange(len(rows))).all()
    return part if is_all else part._replace(table=part.table.take(rows, space))


def _unpooled(group: Group) -> Table:
    """Return samples of one structure with a column for each leaf."""
    recipe, columns = group.recipe, {}
    leaves = leaf_numbers(recipe.nodes)
    for at, leaf in enumerate(leaves):
        if leaf in recipe.pooled or recipe.columns[leaf] in group.table.columns:
            columns[at] = group.field(leaf).compact()
    specs = tuple(ColumnSpec("field", recipe.paths.get(leaf, ()), recipe.nodes[leaf].meta) for leaf in leaves)
    form = Structure(recipe.nodes, {leaf: at for at, leaf in enumerate(leaves)}).text()
    return Table(Layout(specs, form, group.table.layout.linked), group.count, columns)
