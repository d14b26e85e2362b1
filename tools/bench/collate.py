"""The batching that a peer's user writes by hand, in the fastest form that we know."""

from typing import Any

import numpy as np
import torch

from .samples import Flat


def graph_batch(x: np.ndarray, edge_index: np.ndarray, y: np.ndarray, nodes: Any, edges: Any) -> Any:
    """Return a PyG Batch of joined arrays, given each graph's numbers of nodes and edges."""
    from torch_geometric.data import Batch

    ptr = np.concatenate([[0], np.cumsum(nodes)])
    edge_index = edge_index + np.repeat(ptr[:-1], edges)
    arrays = {"x": x, "edge_index": edge_index, "y": y, "ptr": ptr, "batch": np.repeat(np.arange(len(y)), nodes)}
    return Batch(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def collate(workload: str, samples: list[Flat]) -> Any:
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    if workload == "graphs":
        x, links, y = columns["x"], columns["edge_index"], columns["y"]
        sizes = [len(part) for part in x], [part.shape[1] for part in links]
        return graph_batch(np.concatenate(x), np.concatenate(links, 1), np.concatenate(y), *sizes)
    if workload == "volumes":
        return {"image": np.stack(columns["image"]), "label": np.concatenate(columns["label"])}
    return samples[0] if len(samples) == 1 else {name: np.concatenate(parts) for name, parts in columns.items()}
