"""Choosing fields in a PyG graph. A field names a whole node or edge type, or an attribute in every one of them."""

from collections.abc import Sequence
from typing import Any

from ...base.values import Fields, Foreign, Path, is_bookkeeping
from ...tree.fields import below, chosen_keys, keep
from ...tree.nodes import key_label
from .parts import graph_types


def _batch_counts(fields: Fields) -> list[str]:
    """The attributes that tell a Batch's size and which rows are whose, with those that follow_batch adds."""
    return ["num_nodes", "batch", "ptr", *(f"{field}_{end}" for field in fields for end in ("batch", "ptr"))]


def also_read(paths: Sequence[Path], fields: Fields) -> list[Path]:
    counts = set(_batch_counts(fields))
    return [path for path in paths if not counts.isdisjoint(path[:2])]


def field_keys(graph: Foreign) -> list[Any]:
    stores = [graph.parts, *(graph.parts[key] for key in graph_types(graph))]
    return [name for store in stores for name in store if not is_bookkeeping(name)]


def keep_fields(graph: Foreign, fields: Fields) -> Foreign:
    parts, types, meta = graph.parts, graph_types(graph), dict(graph.meta)
    own = {key: [*fields, *below(key_label(key), fields)] for key in types}

    def counts(names: Fields) -> list[str]:
        return _batch_counts(names) if graph.kind == "pyg.batch" else ["num_nodes"]

    def attributes(store: dict[Any, Any], names: Fields) -> dict[Any, Any]:
        return dict(keep(store, [*names, *counts(names), *filter(is_bookkeeping, store)]))

    kept = attributes(parts, fields)
    partial = [key for key in types if key_label(key) not in fields and keep(parts[key], own[key])]
    ends = {end for key in [*kept, *partial] if key in types and type(key) is tuple for end in (key[0], key[-1])}
    for key in types:
        # The nodes at the ends of a kept edge type keep their number, by which edges are shifted in a batch.
        if key in partial or (key not in kept and key in ends and chosen_keys(parts[key], counts(fields))):
            kept[key] = attributes(parts[key], own[key])
    if "nodes" in meta:
        meta["nodes"] = [key for key in kept if key in types and type(key) is str]
        meta["edges"] = [list(key) for key in kept if key in types and type(key) is tuple]
    for part in {"__slices__", "__offsets__"} & kept.keys():
        kept[part] = {
            key: {name: cuts for name, cuts in value.items() if name in kept[key]} if key in types else value
            for key, value in kept[part].items()
            if key in kept
        }
    return Foreign(graph.kind, kept, meta)
