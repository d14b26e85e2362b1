"""Whose fields `fields=` chooses in a source's object: its own, or its items'. Objects may be light or live."""

from typing import Any

from ...errors import SourceError
from ...tree.fields import ATTRIBUTES, Fields, contents_of, described, is_position, keep, lacking, names_of
from ...tree.nodes import key_label
from ...tree.objects import MAPPINGS, lighten
from .graphs import joined_graphs
from .items import as_items

_LISTED_FIELDS = 30


def _select(obj: Any, fields: Fields, what: str = "it") -> Any:
    light = lighten(obj)
    if missing := lacking(light, fields):
        if not (names := list(dict.fromkeys(names_of(light)))):
            raise SourceError(
                f"fields= needs something with fields, and {what} is {described(light)}. Leave out fields= (--fields)."
            )
        listed = ", ".join(name[:60] for name in names[:_LISTED_FIELDS]) + ", ..." * (len(names) > _LISTED_FIELDS)
        hint = ' For the fields of its items, add split="items" (--split items).' * (
            type(light) is list and what == "it"
        )
        raise SourceError(f"{what} has no field {missing[0]!r}. Its fields are: {listed}.{hint}")
    return keep(light, fields)


def _select_in_graph_sample(sample: Any, fields: Fields, what: str) -> Any:
    """The samples of a saved DGL list are (graph, labels), and a field may be in either or in both."""
    if type(sample) is not tuple:
        return _select(sample, fields, what)
    graph, labels = sample
    only_labels = set(names_of(labels)) - set(names_of(lighten(graph)))
    return _select(graph, [field for field in fields if field not in only_labels], what), keep(labels, fields)


def select(obj: Any, fields: Fields | None, split: str | None) -> Any:
    """Return an object with only these fields, in this order.

    Under split="items" they are the fields of each item, unless they are all keys of the dict or positions in the
    tuple that is to be split. The values of a dict are its items here.

    >>> select([{"x": 1, "y": 2}], ["y"], "items"), select({"a": 1, "b": 2}, ["b", "a"], None)
    ([{'y': 2}], {'b': 2, 'a': 1})
    """
    if fields is None:
        return obj
    if split != "items":
        return _select(obj, fields)
    # Joined graphs lose their other attributes first, so that one which cannot be cut can be left out.
    if graphs := joined_graphs(obj, lambda joined: _select(joined, fields, "each of its graphs")):
        return [_select_in_graph_sample(graphs.get(i), fields, f"graph {i}") for i in range(graphs.size)]
    contents, joined = contents_of(lighten(obj)), as_items(obj)
    if joined is None or (type(contents) in (tuple, *MAPPINGS) and not lacking(contents, fields)):
        return _select(obj, fields)
    if type(contents) in MAPPINGS:
        if not any(names_of(lighten(value)) for value in contents.values()):
            return _select(obj, fields)
        return {
            key: value if key_label(key) == ATTRIBUTES else _select(value, fields, f"its item {key_label(key)[:60]}")
            for key, value in contents.items()
        }
    if type(contents) is list and all(map(is_position, fields)) and not any(names_of(lighten(x)) for x in contents):
        return _select(obj, fields)
    return [_select(joined.get(i), fields, f"its item {i}") for i in range(joined.size)]
