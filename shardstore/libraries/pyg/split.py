"""Taking PyG's joined graphs apart: a Batch, and a processed file."""

from collections.abc import Callable, Sequence
from typing import Any

from ...base.values import Fields, Foreign, Items, TensorData
from ...errors import SourceError
from ...tree.fields import select
from ...tree.flatten import flatten
from ...tree.objects import MAPPINGS, is_code, lighten, name_of
from ..graphs import array_of, misfit, separating, with_fields
from .edits import check_unedited
from .parts import DATA, HETERO_DATA, graph_form, graph_types, join_axis

_CACHES = {"_cached_attr"}  # PyG works these out again
_MAX_SHARED_PARTS = 256

Steps = tuple[Any, ...]  # an attribute, then keys and positions inside of it


@separating()
def items(light: Any, live: Any, fields: Fields | None) -> Items | None:
    if type(light) is Foreign and light.kind == "pyg.batch":
        return with_fields(_batch_graphs(light, live, fields), fields)
    saved = type(light) in (tuple, list) and 2 <= len(light) <= 4
    return with_fields(processed_graphs(light, fields), fields) if saved else None


class _StoreCutter:
    """Cuts the attributes of one store, as PyG's `separate` does."""

    def __init__(self, key: Any, hetero: bool, stock: bool) -> None:
        self._key, self._hetero, self._stock = key, hetero, stock
        self.axes: list[Any] = []  # along which each tensor is cut

    def store(self, parts: dict[Any, Any], slices: Any, offsets: Any) -> Items:
        cutters = {
            name: self._value((name,), value, slices[name], offsets.get(name))
            for name, value in parts.items()
            if name in slices
        }
        if "__nodes__" in parts:
            cutters["num_nodes"] = Items(len(parts["__nodes__"]), parts["__nodes__"].__getitem__)
        private = _for_every_graph(parts.get("__private__", {}))
        return _together(
            list(cutters),
            list(cutters.values()),
            lambda i: {"_mapping": {name: cutter.get(i) for name, cutter in cutters.items()}, **private},
        )

    def _value(self, path: Steps, value: Any, slices: Any, offsets: Any) -> Items:
        name, light, bounds = path[0], lighten(value), array_of(slices)
        if type(light) in MAPPINGS and type(slices) in MAPPINGS and light.keys() <= slices.keys():
            inner = {k: self._value((*path, k), part, slices[k], offsets and offsets[k]) for k, part in light.items()}
            return _together(name, list(inner.values()), lambda i: {key: part.get(i) for key, part in inner.items()})
        if type(light) in (list, tuple) and type(slices) is list and len(light) == len(slices):  # lists of tensors
            each = [self._value((*path, k), part, slices[k], offsets and offsets[k]) for k, part in enumerate(light)]
            return _together(name, each, lambda i: [part.get(i) for part in each])
        if bounds is None or bounds.ndim != 1 or not len(bounds) or bounds.dtype.kind not in "iu":
            raise misfit(name)
        edges = bounds.tolist()
        if type(light) in (list, tuple) and len(light) == len(edges) - 1:
            return Items(len(light), light.__getitem__)
        if type(light) is not TensorData or edges[0] or (bounds[1:] < bounds[:-1]).any():
            raise misfit(name)
        array, shifts = light.array, None if offsets is None else array_of(offsets)
        before = (slice(None),) * self._axis(path, array.shape, edges)
        if shifts is not None and not shifts.any():
            shifts = None
        if shifts is not None and (len(shifts) != len(edges) - 1 or array.dtype.name != light.dtype):
            raise misfit(name)

        def get(i: int) -> TensorData:
            piece = array[*before, edges[i] : edges[i + 1]]
            if shifts is not None:
                piece = (piece - shifts[i]).astype(array.dtype, copy=False)
            return light.with_array(piece)

        return Items(len(edges) - 1, get)

    def _axis(self, path: Steps, shape: tuple[int, ...], edges: list[int]) -> int:
        name = next((step for step in reversed(path) if type(step) is str), "")
        fitting = [axis for axis, length in enumerate(shape) if length == edges[-1]]
        usual = join_axis(name, self._hetero and type(self._key) is not tuple, self._hetero) % max(1, len(shape))
        # A subclass may have joined along another axis, as PyG 1 did for any name with "face" in it.
        free = "face" in name or not (self._stock or (name == "edge_index" and shape[:-1] == (2,)))
        stacked = fitting[:1] == [0] and edges == list(range(len(edges)))
        if usual not in fitting and not (free and (len(fitting) == 1 or stacked)):
            raise misfit(path[0])
        axis = usual if usual in fitting else fitting[0]
        if all(type(step) in (str, int) for step in path):
            self.axes.append([self._key, path, axis, len(shape)])
        return axis


def _together(name: Any, parts: Sequence[Items], get: Callable[[int], Any]) -> Items:
    sizes = {part.size for part in parts} - {-1}
    if len(sizes) > 1:
        raise misfit(name)
    return Items(sizes.pop() if sizes else -1, get)  # -1: nothing in it tells


def _for_every_graph(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """Return what describes the graphs as a whole. An array or a list may have a part for each, and has no slices."""
    kept = {name: value for name, value in attributes.items() if name not in _CACHES}
    for name, value in kept.items():
        nodes, leaves = flatten(value)
        if (
            len(nodes) > _MAX_SHARED_PARTS
            or any(node.kind in ("list", "objects") for node in nodes)
            or any(leaf.type.ndim and leaf.type.family != "text" for leaf in leaves)
        ):
            what = "the dict at its end" if name == "_metadata" else f"its private attribute {name!r}"
            raise SourceError(
                f"{what} holds an array, a list or many values, which can be neither divided among its graphs nor "
                "given to each",
                advice="Leave it out by naming the graphs' attributes in fields= (--fields).",
            )
    return kept


def _narrowed(joined: Foreign, fields: Fields) -> Foreign:
    """Joined graphs lose their other attributes first, so that one which cannot be cut can be left out."""

    def public(parts: dict[Any, Any]) -> dict[Any, Any]:
        return {name: part for name, part in parts.items() if name not in ("__private__", "__dict__")}

    graph = select(joined, fields, "each of its graphs")
    types = {key: public(graph.parts[key]) for key in graph_types(graph)}
    return Foreign(graph.kind, public(graph.parts) | types, graph.meta)


def _graph(name: str, shared: Any, stores: dict[Any, Any] | None, own: dict[Any, Any]) -> Foreign:
    """Return the light form of a graph with these storages. Only a heterogeneous one has `stores`."""
    state = {"_store": shared}
    if stores is not None:
        state = {
            "_global_store": shared,
            "_node_store_dict": {key: store for key, store in stores.items() if type(key) is str},
            "_edge_store_dict": {key: store for key, store in stores.items() if type(key) is not str},
        }
    return graph_form(name, state | own, False, dict)


def _separate(graph: Foreign, slices: Any, offsets: Any) -> Items:
    parts, types, hetero, stock = graph.parts, graph_types(graph), "nodes" in graph.meta, "class" not in graph.meta
    cutters = {key: _StoreCutter(key, hetero, stock) for key in (None, *types)}
    stores = {key: cutters[key].store(parts[key], slices.get(key, {}), offsets.get(key, {})) for key in types}
    shared = cutters[None].store({name: part for name, part in parts.items() if name not in types}, slices, offsets)
    own = _for_every_graph(parts.get("__dict__", {}))
    axes = [axis for cutter in cutters.values() for axis in cutter.axes]
    name = graph.meta.get("class", HETERO_DATA if hetero else DATA)

    def get(i: int) -> Foreign:
        form = _graph(name, shared.get(i), {key: one.get(i) for key, one in stores.items()} if hetero else None, own)
        if not stock:
            form.meta["axes"] = axes
        return form

    joined = _together("a node or edge type", [shared, *stores.values()], get)
    check_unedited(graph, slices, offsets)
    return joined


def _batch_graphs(batch: Foreign, live: Any, fields: Fields | None) -> Items:
    """Return the graphs of a Batch. `live` is the Batch itself, or its light form again."""
    if "__slices__" not in batch.parts:
        raise SourceError(
            "this Batch does not record where its graphs end, so it cannot be split",
            advice="Leave out split= (--split).",
        )
    by_class = live is not batch and "class" in batch.meta and "get_example" not in vars(live)
    slices, offsets = batch.parts["__slices__"], batch.parts.get("__offsets__", {})
    if fields is not None:
        batch = _narrowed(batch, fields)
    if by_class:  # it knows how it was joined
        check_unedited(batch, slices, offsets)
        return _by_class(batch, live, slices)
    joined = _separate(batch, slices, offsets)
    return joined if joined.size >= 0 else Items(batch.parts.get("__graphs__", 0), joined.get)


def _by_class(batch: Foreign, live: Any, slices: Any) -> Items:
    private = {}
    for store in live.stores:
        key = store._key
        parts, cuts = (batch.parts, slices) if key is None else (batch.parts.get(key, {}), slices.get(key, {}))
        private[key] = _for_every_graph(parts.get("__private__", {}))
        for name in parts.keys() & cuts.keys() & set(store):
            if (array := array_of(parts[name])) is not None and (bounds := array_of(cuts[name])) is not None:
                if array.shape[live.__cat_dim__(name, store[name], store) or 0] != bounds[-1]:
                    raise misfit(name)
            elif type(parts[name]) is list and array_of(cuts[name]) is not None and len(parts[name]) != len(live):
                raise misfit(name)
    own = _for_every_graph(batch.parts.get("__dict__", {}))

    def get(i: int) -> Any:
        graph = live.get_example(i)
        vars(graph).update(own)
        for store in graph.stores:
            vars(store).update(private[store._key])
        return graph

    return Items(live.num_graphs, get)


def _from_dict(attributes: dict[Any, Any], name: str) -> Foreign:
    """Undo a graph's to_dict."""

    def storage(own: dict[Any, Any]) -> dict[str, Any]:
        private = {key: value for key, value in own.items() if key == "_num_nodes"}
        return {"_mapping": {key: value for key, value in own.items() if key not in private}, **private}

    if "_global_store" not in attributes:
        return _graph(name, storage(attributes), None, {})
    stores = {key: storage(own) for key, own in attributes.items()}
    return _graph(name, stores.pop("_global_store"), stores, {})


def processed_graphs(saved: Sequence[Any], fields: Fields | None) -> Items | None:
    """(data, slices), to which later versions add a dict of sizes, the graphs' class, or both."""
    graph, slices = lighten(saved[0]), saved[1]
    if (slices is not None and type(slices) not in MAPPINGS) or not all(
        type(x) is dict or is_code(x) for x in saved[2:]
    ):
        return None
    if type(graph) is dict and len(saved) > 2 and is_code(saved[-1]):
        graph = _from_dict(graph, name_of(saved[-1]))
    if type(graph) is not Foreign or graph.kind not in ("pyg.data", "pyg.hetero"):
        return None
    if slices is not None and not ((slices or "__nodes__" in graph.parts) and _are_slices(slices, graph)):
        return None  # a graph and some other dict
    if fields is not None:
        graph = _narrowed(graph, fields)
    elif extras := [extra for extra in saved[2:] if type(extra) is dict and extra]:
        private = graph.parts.get("__private__", {}) | {"_metadata": extras[0] if len(extras) == 1 else tuple(extras)}
        graph = Foreign(graph.kind, graph.parts | {"__private__": private}, graph.meta)
    return Items(1, lambda _: graph) if slices is None else _separate(graph, slices, {})  # one graph has no slices


def _are_slices(slices: dict[Any, Any], graph: Foreign) -> bool:
    """Whether a dict is a graph's slices. An attribute may have been deleted since, and its slices left."""
    gone = [array_of(cuts) for key, cuts in slices.items() if key not in graph.parts]
    return not gone or (
        len(gone) < len(slices)
        and all(cuts is not None and cuts.ndim == 1 and cuts[:1].tolist() == [0] for cuts in gone)
    )
