"""Graphs to one batched graph: straight from the columns where the library's stock rules apply, else by the library."""

import json
from collections.abc import Sequence
from typing import Any

from ...base.extras import require
from ...libraries.dgl.batch import DglColumns
from ...libraries.dgl.parts import import_dgl
from ...libraries.pyg.batch import PygColumns
from ...libraries.pyg.gaps import fill_gaps
from ...libraries.pyg.parts import find_value
from ...libraries.pyg.subclass import ask_for_class
from ...tree.nodes import Nodes, Path, graph_library
from ...tree.objects import Classes
from .members import Members, Numbers, Unusual
from .stacking import ragged


class GraphBatcher:
    """Batches the graphs at one place of a structure."""

    def __init__(self, structures: Sequence[Nodes], numbers: Numbers, path: Path, classes: Classes) -> None:
        self._structures, self._numbers, self._path = structures, numbers, path
        graph = structures[0][numbers[0]]
        self._dgl = graph_library(graph) == "dgl"
        self._columns: PygColumns | DglColumns | None = None
        self._untried = True
        for nodes, number in zip(structures, numbers):
            meta = json.loads(nodes[number].meta[1])
            if not self._dgl and "class" in meta and not (classes(meta["class"]) or find_value(meta["class"])):
                raise ask_for_class(meta)

    def __call__(self, members: Members) -> Any:
        try:
            if self._untried:
                self._untried = False
                nodes, top, twins = self._structures[0], self._numbers[0], _twins(self._structures, self._numbers)
                self._columns = (
                    DglColumns(nodes, top, twins)
                    if self._dgl
                    else PygColumns(nodes, top, twins, members.example(self._numbers))
                )
            if self._columns is not None:
                return self._columns.batch(members)
        except Unusual:
            pass
        return self._by_library(members.values(self._numbers))

    def _by_library(self, graphs: list[Any]) -> Any:
        if self._dgl:
            batch = import_dgl().batch
        else:
            batch = require("torch_geometric.data", "pyg", "A batch of PyG graphs").Batch.from_data_list
            graphs = fill_gaps(graphs, self._path)
        try:
            return batch(graphs)
        except MemoryError:
            raise
        except Exception as error:
            said = f"{type(error).__name__}: {error}".strip().rstrip(".")
            raise ragged(self._path, f"{'DGL' if self._dgl else 'PyG'} refuses these graphs ({said})") from error


def _twins(structures: Sequence[Nodes], tops: Numbers) -> dict[int, Numbers]:
    """For each node of the first group's graph, its number in every group. The graphs must be made alike."""
    twins, queue = {tops[0]: tops}, [tops]
    for numbers in queue:
        nodes = [structure[number] for structure, number in zip(structures, numbers)]
        outlines = {
            (node.kind, node.meta, len(node.children()), tuple(key for key in node.keys if isinstance(key, str)))
            for node in nodes
        }
        if len(outlines) > 1:
            raise Unusual
        for children in zip(*(node.children() for node in nodes)):
            if children[0] not in twins:
                twins[children[0]] = children
                queue.append(children)
            elif twins[children[0]] != children:
                raise Unusual
    return twins
