"""One structure for samples that differ in places. A "choice" node lists what may stand in its place.

Its `meta` is its number. A sample has a byte for each choice: the position of its own alternative.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from .nodes import Node, Nodes

ABSENT = Node("absent")  # as an alternative for a key's value: the sample lacks that key

_KEYED = {"dict", "ordereddict", "defaultdict", "counter", "object", "foreign"}
_MAX_ALTERNATIVES = 250
_SPARE_NODES = 256  # beyond twice the largest structure. Past that, keys are data, and most columns would be empty.


def has_one_shape(nodes: Nodes) -> bool:
    """Whether a structure's choices are only between leaves and None."""
    return all(nodes[one].kind in ("leaf", "none") for node in nodes if node.kind == "choice" for one in node.values)


def resolve(nodes: Nodes, chosen: Sequence[int]) -> tuple[Nodes, list[int]]:
    """Return one sample's structure, numbered as `flatten` would, and the number that each node had.

    >>> nodes = (Node("dict", keys=("a",), values=(1,)), Node("choice", 0, values=(2, 3)), Node("none"), ABSENT)
    >>> resolve(nodes, [0])[1], resolve(nodes, [1])[0][0].keys
    ([0, 2], ())
    """

    def pick(number: int) -> int:
        return nodes[number].values[chosen[nodes[number].meta]] if nodes[number].kind == "choice" else number

    def refer(number: int) -> int:
        if (number := pick(number)) not in numbers:
            numbers[number] = len(queue)
            queue.append(number)
        return numbers[number]

    numbers: dict[int, int] = {}
    queue: list[int] = []
    resolved = []
    refer(0)
    for node in map(nodes.__getitem__, queue):
        if node.args or node.keys or node.values:
            gone = {at for at, value in enumerate(node.values) if nodes[pick(value)].kind == "absent"}
            args = tuple(map(refer, node.args))
            keys = tuple(
                key if isinstance(key, str) else refer(key) for at, key in enumerate(node.keys) if at not in gone
            )
            values = tuple(refer(value) for at, value in enumerate(node.values) if at not in gone)
            node = Node(node.kind, node.meta, args, keys, values)
        resolved.append(node)
    return tuple(resolved), queue


@dataclass(eq=False)
class Place:
    """Where samples have a value."""

    alternatives: list["_Alternative"] = field(default_factory=list)
    forms: int = 0  # that have it


@dataclass(eq=False)
class _Alternative:
    node: Node  # the first of its kind
    signature: Hashable
    forms: int = 0
    places: dict[Hashable, Place] = field(default_factory=dict)  # by key, or by position among all children
    order: dict[str, int] | None = None  # of the keys, where some may be absent
    before: dict[str, dict[str, None]] = field(default_factory=dict)  # for each key, those that it has followed

    def admits(self, keys: Sequence[str]) -> bool:
        """Add keys, unless no one order would keep theirs and that of every earlier sample."""
        assert self.order is not None
        fits = all(key in self.order for key in keys) and all(self.order[a] < self.order[b] for a, b in pairwise(keys))
        before = self.before if fits else {key: {} for key in keys} | {k: dict(v) for k, v in self.before.items()}
        for earlier, key in pairwise(keys):
            before[key][earlier] = None
        if not fits:
            try:
                self.order = {key: at for at, key in enumerate(TopologicalSorter(before).static_order())}
            except CycleError:
                return False
            self.before = before
        return True


# What a form has in a place: one alternative, or for its own choice of this number, what each of those has become.
Picks = list[tuple[Place, int | None, list[int]]]


class Union:
    """Merges structures that share no node. Their own choices may only be between leaves and None."""

    def __init__(self) -> None:
        self._root, self._size, self._largest = Place(), 0, 0

    def add(self, nodes: Nodes, leaves: Mapping[int, Hashable]) -> Picks | None:
        """Merge a structure, or return None if they differ too much. Leaves are one if they map to one value."""
        self._largest, picks = max(self._largest, len(nodes)), []
        queue = [(self._root, 0)]
        for place, number in queue:
            node, found = nodes[number], []
            place.forms += 1
            for one in node.values if node.kind == "choice" else [number]:
                found.append(self._find(place, nodes[one], leaves.get(one)))
            if len(place.alternatives) > _MAX_ALTERNATIVES or self._size > 2 * self._largest + _SPARE_NODES:
                return None
            picks.append((place, node.meta if node.kind == "choice" else None, found))
            if node.kind != "choice":
                own = place.alternatives[found[0]]
                own.forms += 1
                names = range(len(node.children())) if own.order is None else [*range(len(node.args)), *node.keys]
                for name, child in zip(names, node.children()):
                    queue.append((own.places.get(name) or own.places.setdefault(name, Place()), child))
        return picks

    def _find(self, place: Place, node: Node, leaf: Hashable) -> int:
        names = [key for key in node.keys if isinstance(key, str)]
        by_name = node.kind in _KEYED and len(names) == len(node.keys) == len(node.values)
        parts = None if by_name else (tuple(key if isinstance(key, str) else 0 for key in node.keys), len(node.values))
        signature = node.kind, node.meta, leaf, len(node.args), parts
        for number, one in enumerate(place.alternatives):
            if one.signature == signature and (not by_name or one.admits(names)):
                return number
        self._size += 1
        place.alternatives.append(new := _Alternative(node, signature, order={} if by_name else None))
        if by_name:
            new.admits(names)
        return len(place.alternatives) - 1

    def finish(self) -> tuple[Nodes, dict[int, Hashable], dict[Place, tuple[int, int]]]:
        """Return the structure, what each leaf maps to, and each choice's number and its byte where it is not met.

        Any string may be None in it, so that shards which differ only in the columns that lack values are alike.
        """
        nodes: list[Node] = []
        leaves: dict[int, Hashable] = {}
        choices: dict[Place, tuple[int, int]] = {}
        queue: list[tuple[Place | _Alternative | Node, bool, bool]] = []  # whether it may be absent, is in a foreign

        def refer(one: Place | _Alternative | Node, optional: bool, inside: bool) -> int:
            queue.append((one, optional, inside))
            return len(queue) - 1

        refer(self._root, False, False)
        for one, optional, inside in queue:
            if isinstance(one, Place):
                options: list[_Alternative | Node] = [*one.alternatives]
                if not inside and len(options) == 1 and one.alternatives[0].node.meta == ("text", "str", 1):
                    options.append(Node("none"))
                options += [ABSENT] * optional
                if len(options) > 1:
                    choices[one] = len(choices), (len(options) - 1) * optional
                    nodes.append(
                        Node("choice", choices[one][0], values=tuple(refer(o, False, inside) for o in options))
                    )
                    continue
                one = options[0]
            if isinstance(one, Node):
                nodes.append(one)
                continue
            node, inside = one.node, inside or one.node.kind == "foreign"
            if node.kind == "leaf":
                leaves[len(nodes)] = one.signature[2]  # type: ignore[index]
            names = list(one.places) if one.order is None else [*range(len(node.args)), *one.order]
            children = iter([refer(one.places[name], one.places[name].forms < one.forms, inside) for name in names])
            args = tuple(next(children) for _ in node.args)
            keys = tuple(
                k if isinstance(k, str) else next(children) for k in (node.keys if one.order is None else one.order)
            )
            nodes.append(Node(node.kind, node.meta, args, keys, tuple(children)))
        return tuple(nodes), leaves, choices
