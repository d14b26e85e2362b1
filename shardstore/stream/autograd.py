"""What a tensor was computed from."""

from typing import Any

import torch


def walk_graph(roots: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """Return the leaves below some nodes of a graph, and the other nodes."""
    leaves, inner, queue, seen = [], [], list(roots), {None, *roots}
    for node in queue:
        if edges := node.next_functions:
            inner.append(node)
            for child, _ in edges:
                if child not in seen:
                    seen.add(child)
                    queue.append(child)
        elif hasattr(node, "variable"):
            leaves.append(node.variable)
    return leaves, inner
