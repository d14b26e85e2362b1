"""GATv2 in DGL on graphs of very uneven size, where a few large ones in one batch exhaust the memory.

    python examples/graphs_dgl.py

Needs dgl. Prints the largest step's nodes and memory with a few graphs that are far over batch_limit. With those
cut up while converting, it prints the same for a fixed batch of 8, and for batch_limit.
"""

import os
import pickle
import sys
import tempfile
import types
import warnings
from pathlib import Path

import numpy as np
import torch

import shardstore

# DGL's GraphBolt extension loads with only a few torch releases, and nothing here needs it.
sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
os.environ.setdefault("DGLBACKEND", "pytorch")
import dgl  # noqa: E402

FEATURES, LARGEST, GIANT, GRAPHS_PER_UPDATE = 16, 2_000, 20_000, 32


def write_pickles(folder, rng):
    folder.mkdir()
    for number in range(5):
        pairs = []
        for nodes in rng.lognormal(4.3, 1.4, 100).clip(4, LARGEST).astype(int).tolist() + [GIANT] * (number % 2):
            sources = torch.randint(nodes, (4 * nodes,))
            targets = (sources + torch.randint(50, sources.shape)) % nodes  # edges join nodes with near numbers
            graph = dgl.add_self_loop(dgl.graph((sources, targets), num_nodes=nodes))
            label = int(rng.integers(2))
            graph.ndata["x"] = torch.randn(nodes, FEATURES) + 0.3 * (label - 0.5)
            pairs.append((graph, label))
        (folder / f"graphs_{number}.pkl").write_bytes(pickle.dumps(pairs))


def cut_up(pairs):
    """Cut each graph into parts within the limit, which keep its label. The few edges between parts are lost.

    Where near nodes do not have near numbers, let dgl.metis_partition_assignment choose the parts.
    """
    return [
        (dgl.node_subgraph(graph, nodes, store_ids=False), label)
        for graph, label in pairs
        for nodes in graph.nodes().tensor_split(-(-graph.num_nodes() // LARGEST))
    ]


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head = dgl.nn.GATv2Conv(FEATURES, 8, num_heads=4), torch.nn.Linear(32, 2)

    def forward(self, graph):
        graph.ndata["hidden"] = self.attention(graph, graph.ndata["x"]).flatten(1).relu()
        return self.head(dgl.mean_nodes(graph, "hidden"))


def choose_device():
    try:
        return dgl.graph(([0], [0])).to("cuda").device if torch.cuda.is_available() else "cpu"
    except dgl.DGLError:  # a build of DGL without CUDA
        return "cpu"


def train(name, data, device):
    torch.manual_seed(0)
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    most_nodes = most_bytes = waiting = total = 0
    saved = {}

    def note(tensor):
        """A step's memory is what autograd keeps for the backward pass."""
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    for step, (graph, labels) in enumerate(data, 1):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = torch.nn.functional.cross_entropy(model(graph), labels, reduction="sum")
        loss.backward()
        most_nodes, most_bytes = max(most_nodes, graph.num_nodes()), max(most_bytes, sum(saved.values()))
        waiting, total = waiting + len(labels), total + loss.item()
        if waiting >= GRAPHS_PER_UPDATE or step == len(data):
            for parameter in model.parameters():  # batches differ in size, so sum first and divide once
                parameter.grad /= waiting
            optimizer.step()
            optimizer.zero_grad()
            waiting = 0
    print(f"{name}: largest step {most_nodes:,} nodes and {most_bytes / 1e6:.1f} MB of activations; ", end="")
    print(f"{len(data)} steps, mean loss {total / data.num_samples:.3f}")


def main():
    torch.manual_seed(0)
    device = choose_device()
    with tempfile.TemporaryDirectory() as name:
        write_pickles(Path(name, "pickles"), np.random.default_rng(0))
        whole = shardstore.convert(Path(name, "pickles"), Path(name, "whole.store"), split="items")
        parts = shardstore.convert(
            Path(name, "pickles"), Path(name, "parts.store"), split="items", transform=cut_up, workers=0
        )
        limited = {"batch_limit": {"nodes": LARGEST}, "shuffle": True, "device": device}
        with warnings.catch_warnings():  # that each giant is a batch of its own, far over the limit
            warnings.filterwarnings("ignore", ".* exceed batch_limit")
            train("batch_limit, whole graphs", shardstore.ShardDataset(whole, **limited), device)
        train("batch_size=8, cut up", shardstore.ShardDataset(parts, batch_size=8, shuffle=True, device=device), device)
        train("batch_limit, cut up", shardstore.ShardDataset(parts, **limited), device)


if __name__ == "__main__":
    main()
