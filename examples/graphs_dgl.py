"""GATv2 in DGL on graphs of very uneven size, where a few large ones in one batch exhaust the memory.

    python examples/graphs_dgl.py

Needs dgl. Prints the largest step's nodes and memory with a fixed batch of 8, and with batch_limit.
"""

import os
import pickle
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch

import shardstore

# DGL's GraphBolt extension loads with only a few torch releases, and nothing here needs it.
sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
os.environ.setdefault("DGLBACKEND", "pytorch")
import dgl  # noqa: E402

FEATURES, LARGEST, GRAPHS_PER_UPDATE = 16, 2_000, 32


def write_pickles(folder, rng):
    folder.mkdir()
    for number in range(5):
        pairs = []
        for nodes in rng.lognormal(4.3, 1.4, 100).clip(4, 2 * LARGEST).astype(int).tolist():
            graph = dgl.add_self_loop(dgl.graph(tuple(torch.randint(nodes, (2, 4 * nodes))), num_nodes=nodes))
            label = int(rng.integers(2))
            graph.ndata["x"] = torch.randn(nodes, FEATURES) + 0.3 * (label - 0.5)
            pairs.append((graph, label))
        (folder / f"graphs_{number}.pkl").write_bytes(pickle.dumps(pairs))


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
        store = shardstore.convert(Path(name, "pickles"), Path(name, "graphs.store"), split="items")
        store = store.subset(store.sizes("nodes") <= LARGEST)  # a larger graph would be a batch over the limit
        fixed = shardstore.ShardDataset(store, batch_size=8, shuffle=True, device=device)
        limited = shardstore.ShardDataset(store, batch_limit={"nodes": LARGEST}, shuffle=True, device=device)
        train("batch_size=8", fixed, device)
        train("batch_limit", limited, device)


if __name__ == "__main__":
    main()
