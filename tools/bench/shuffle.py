"""How well the shuffle mixes a table that is sorted by label, beside a full permutation.

    python -m tools.bench.shuffle [--scale 0.3] [--seeds 5] [--batch-size 4096]

The rows are those of the `table` workload, labelled by the decile of a noisy target. It reports how far the labels of
a batch are from the table's, and the loss on held-out rows of a small classifier after one epoch.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import shardstore
from tools import workloads

LABELS = 10
HELD_OUT = 200_000


def sorted_table(scale):
    """Return the training rows, sorted by label, and held-out rows."""
    parts = list(workloads.table(scale))
    x, y = (np.concatenate([part[name] for part in parts]) for name in "xy")
    score = y.sum(axis=1) + np.random.default_rng(0).normal(0, 0.5, len(y))
    # The label takes the place of a target, so that a row keeps its size.
    y[:, 0] = np.quantile(score, np.linspace(0, 1, LABELS + 1)[1:-1]).searchsorted(score)
    order = HELD_OUT + np.argsort(y[HELD_OUT:, 0], kind="stable")
    return {"x": x[order], "y": y[order]}, {"x": x[:HELD_OUT], "y": y[:HELD_OUT]}


def permuted(rows, batch_size, seed):
    order = torch.randperm(len(rows["x"]), generator=torch.Generator().manual_seed(seed))
    for part in order.tensor_split(-(-len(order) // batch_size)):
        yield {name: torch.from_numpy(values).index_select(0, part) for name, values in rows.items()}


def train(batches, held_out, seed):
    """Return the mean total variation distance of a batch's labels from uniform, and the final loss.

    The learning rate is constant: one that decays would hide a skew in the last window.
    """
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(7, 32), torch.nn.Tanh(), torch.nn.Linear(32, LABELS))
    optimizer, distances = torch.optim.Adam(model.parameters(), lr=0.01), []
    for batch in batches:
        labels = batch["y"][:, 0].long()
        distances.append(float((labels.bincount(minlength=LABELS) / len(labels) - 1 / LABELS).abs().sum()) / 2)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"]), labels).backward()
        optimizer.step()
    with torch.no_grad():
        x, y = (torch.from_numpy(held_out[name]) for name in "xy")
        return np.mean(distances), float(torch.nn.functional.cross_entropy(model(x), y[:, 0].long()))


def main(scale, seeds, batch_size):
    torch.set_num_threads(1)
    rows, held_out = sorted_table(scale)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sorted.store")
        with shardstore.Writer(path) as writer:
            writer.add_rows(rows)
        orders = {
            "full permutation": lambda seed: permuted(rows, batch_size, seed),
            "shuffle=True": lambda seed: shardstore.ShardDataset(path, batch_size=batch_size, shuffle=True, seed=seed),
            "shuffle=False": lambda seed: shardstore.ShardDataset(path, batch_size=batch_size),
        }
        size = sum(values.nbytes for values in rows.values())
        print(f"{len(rows['x']):,} rows, {size / 2**20:.0f} MiB, batch size {batch_size:,}, {seeds} seeds")
        print(f"{'order':18}{'label distance':>15}   final loss (mean, standard deviation)")
        for name, batches in orders.items():
            distances, losses = zip(*(train(batches(seed), held_out, seed) for seed in range(seeds)))
            print(f"{name:18}{np.mean(distances):15.4f}   {np.mean(losses):.4f}  {np.std(losses, ddof=1):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=0.3, help="0.3 is five windows")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=4096)
    main(**vars(parser.parse_args()))
