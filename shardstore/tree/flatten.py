"""A sample to its structure and its leaves."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..base.limits import MAX_DEPTH, past_limit
from ..base.values import Foreign, TensorData
from ..errors import SourceError, amended
from ..record import Record
from .dtypes import metadata_text
from .leaves import Leaf, encode
from .nodes import Node, Nodes, compact_json, find_paths, path_text
from .objects import MAPPINGS, SEQUENCES, SETS, is_code, is_member, lighten, name_of
from .plain import SPELLINGS

# Values whose identity is not kept: each mention is stored. Containers and objects are stored once.
_COPIED = {type(None), bool, float, complex, TensorData, Leaf, *SPELLINGS}
_LONG_TEXT = 256
_NONE = Node("none")


class Flat(NamedTuple):
    """A sample taken apart. The leaves are those of the "leaf" nodes, in order, and borrow the sample's arrays."""

    nodes: Nodes
    leaves: list[Leaf]

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)


def flatten(sample: Any) -> Flat:
    """Take a sample apart. A ready `Leaf` in it is passed through. A SourceError names the field, not the file."""
    return _Flattener(sample).run()


class _Flattener:
    """Numbers values breadth first, so depth costs no recursion and equal structures get equal tables."""

    def __init__(self, sample: Any) -> None:
        self.queue: list[tuple[Any, bool, int]] = []  # value, whether it is in a key, depth
        self.numbers: dict[tuple[int, bool], int] = {}
        self.long_texts: dict[int, Leaf | None] = {}
        self.leaves: list[Leaf] = []
        self.depth = 0
        self.refer(sample)

    def run(self) -> Flat:
        nodes: list[Node] = []
        try:
            for value, in_key, self.depth in self.queue:  # noqa: B020 - the queue grows meanwhile
                if self.depth > MAX_DEPTH:
                    raise past_limit(f"nesting, {MAX_DEPTH} levels deep", "Flatten it with transform= (--transform).")
                nodes.append(self.describe(value, in_key))
        except SourceError as error:
            path = find_paths(nodes).get(len(nodes))
            place = "a key" if path is None else f"field {path_text(path[:8])}" if path else "the sample"
            raise amended(error, place=place) from error.__cause__
        return Flat(tuple(nodes), self.leaves)

    def refer(self, value: Any, in_key: bool = False) -> int:
        number = len(self.queue)
        cls = type(value)
        if cls not in _COPIED and not _is_array(value) and not (cls is tuple and not value):
            identity = (id(value), in_key and cls in (tuple, frozenset))
            if self.numbers.setdefault(identity, number) != number:
                return self.numbers[identity]
        self.queue.append((value, in_key, self.depth + 1))
        return number

    def refer_all(self, values: Iterable[Any], in_key: bool = False) -> tuple[int, ...]:
        return tuple([self.refer(value, in_key) for value in values])

    def refer_keys(self, keys: Iterable[Any]) -> tuple[int | str, ...]:
        return tuple([key if type(key) is str else self.refer(key, True) for key in keys])

    def encode(self, value: Any) -> Leaf | None:
        if type(value) is not str or len(value) < _LONG_TEXT:
            return encode(value)
        if id(value) not in self.long_texts:  # one text mentioned many times is encoded once
            self.long_texts[id(value)] = encode(value)
        return self.long_texts[id(value)]

    def describe(self, value: Any, in_key: bool) -> Node:
        if value is None:
            return _NONE
        if type(value) is Leaf:
            leaf: Leaf | None = value
        else:
            value = lighten(value)
            leaf = self.encode(value)
        if leaf is not None:
            if in_key:
                return Node("const", (leaf.type, leaf.shape, leaf.raw().hex()))
            self.leaves.append(leaf)
            return Node("leaf", leaf.type)
        cls = type(value)
        if cls in MAPPINGS:
            extra = (self.refer(value.default_factory),) if cls is defaultdict else ()
            if cls is OrderedDict and vars(value):  # a state_dict's _metadata
                extra = (self.refer(vars(value)),)
            elif cls is Counter and vars(value):
                raise SourceError(
                    f"a Counter's attributes {list(vars(value))} cannot be stored", advice="Use its copy()."
                )
            return Node(MAPPINGS[cls], None, extra, self.refer_keys(value), self.refer_all(value.values()))
        if cls is tuple:
            return Node("tuple", None, self.refer_all(value, in_key))
        if cls in SEQUENCES:
            return Node(SEQUENCES[cls], value.maxlen if cls is deque else None, values=self.refer_all(value))
        if cls is Record:
            return self.describe_record(value, in_key)
        if cls is Foreign:
            meta = (value.kind, compact_json(value.meta))
            return Node("foreign", meta, (), self.refer_keys(value.parts), self.refer_all(value.parts.values()))
        if cls in SETS:
            return Node(SETS[cls], keys=self.refer_keys(sorted(value, key=_set_order)))
        if cls is slice:
            return Node("slice", None, self.refer_all((value.start, value.stop, value.step), True))
        if is_code(value):
            return Node("code", name_of(value))
        if value.dtype.kind != "O":
            raise SourceError(
                f"the dtype {value.dtype} cannot be stored", advice="Use astype(object), or split its fields."
            )
        metadata = (self.refer(metadata_text(value.dtype), True),) if value.dtype.metadata else ()
        return Node("objects", value.shape, metadata, values=self.refer_all(value.flat))

    def describe_record(self, record: Record, in_key: bool) -> Node:
        origin, attributes = record.__origin__, vars(record)
        extras = {name: part for name in ("state", "items") if (part := getattr(origin, name)) is not None}
        meta = (origin.name, origin.how, origin.arg_names, tuple(origin.kwargs), origin.slots, tuple(extras))
        args = self.refer_all([*origin.args, *origin.kwargs.values()], in_key and is_member(record))
        keys = self.refer_keys(attributes)
        return Node("object", meta, args, keys, self.refer_all([*attributes.values(), *extras.values()]))


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return type(value).__module__ in ("torch", "torch.nn.parameter") and hasattr(value, "dtype")


def _set_order(member: Any, depth: int = 0) -> tuple[str, Any]:
    """A sort key that does not depend on the hash seed, so that a store does not either."""
    if type(member) in (tuple, frozenset) and depth < 4:
        parts = [_set_order(part, depth + 1) for part in member]
        return type(member).__name__, parts if type(member) is tuple else sorted(parts)
    return type(member).__name__, member if type(member) in (str, bytes, int) else 0
