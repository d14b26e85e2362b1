"""A subclass of a PyG graph says in its code how it is batched, and no file holds that code."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from ...errors import ShardstoreError, printable

# The methods by which PyG joins graphs, and takes a Batch apart. It asks `__cat_dim__` for mere counts too.
GUARDED = ("__inc__", "get_example")


def ask_for_class(meta: dict[str, Any]) -> ValueError:
    """Return the error for batching graphs whose class was not given."""
    name, base = meta["class"], "HeteroData" if "nodes" in meta else "Data"
    return ValueError(
        f"graphs of the class {printable(name)} cannot be joined or separated without it, since it may have its own "
        "__inc__ or __cat_dim__. Pass it: shardstore.open(url, classes=[...]), or trust=True (--trust) for a "
        f"conversion's transform. If PyG's stock rules are right for it, pass classes={{{name!r}: {base}}}."
    )


@dataclass
class UnknownClass:
    """Set on a graph in place of the guarded methods, so that whoever batches it is refused, not only our collate."""

    stored_meta: str  # JSON, so that the graph keeps its class if it is stored again

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ask_for_class(json.loads(self.stored_meta))


def settle_axes(graph: Any, name: str, axes: Iterable[Any]) -> None:
    """Check the axes along which a graph was cut from joined ones against its class, and undo stacking."""
    stores = {store._key: store for store in graph.stores} if axes else {}
    for key, path, axis, ndim in axes:
        store = stores.get(tuple(key) if type(key) is list else key)
        try:
            holder: Any = store
            for step in path[:-1]:
                holder = holder[step]
            value = holder[path[-1]]
        except (LookupError, TypeError):  # fields= left it out
            continue
        if getattr(value, "ndim", None) != ndim:  # a transform has replaced it
            continue
        attribute = next(step for step in reversed(path) if type(step) is str)
        own = graph.__cat_dim__(attribute, value, store)
        if own is None and axis == 0 and len(value) == 1:
            holder[path[-1]] = value[0]
        elif own is None or own % ndim != axis:
            raise ShardstoreError(
                f"{name} joins {attribute!r} along another axis than the one that it was cut along when it was "
                "converted without the class",
                advice="Convert it again with trust=True (--trust) and a transform that returns the list of graphs, "
                "such as batch.to_data_list().",
            )
