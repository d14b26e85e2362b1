"""An MLP on a tall table of small rows, where a per-row DataLoader keeps the model waiting.

    python examples/tall_table.py

Prints the rows trained on per second, beside a DataLoader that has the whole table in RAM.
"""

import itertools
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, StackDataset

import shardstore

FILES, ROWS_PER_FILE, BATCH_SIZE = 8, 500_000, 32_000


def write_pickles(folder, rng):
    folder.mkdir()
    for number in range(FILES):
        x = rng.standard_normal((ROWS_PER_FILE, 7), dtype=np.float32)
        (folder / f"rows_{number}.pkl").write_bytes(pickle.dumps({"x": x, "y": np.tanh(x[:, :4] / 2 + x[:, 3:])}))


def train(name, batches, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    rows, start = 0, time.perf_counter()
    for batch in batches:
        loss = torch.nn.functional.mse_loss(model(batch["x"].to(device)), batch["y"].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rows += len(batch["x"])
    last = loss.item()  # this waits for a GPU
    print(f"{name}: {rows / (time.perf_counter() - start):,.0f} rows/s; loss {last:.4f} after {rows:,} rows")


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.ones(1, 1, device=device).mm(torch.ones(1, 1, device=device))  # a GPU's start-up is no part of either time
    with tempfile.TemporaryDirectory() as name:
        pickles = Path(name, "pickles")
        write_pickles(pickles, np.random.default_rng(0))
        store = shardstore.convert(pickles, Path(name, "table.store"), split="rows")
        data = shardstore.ShardDataset(store, batch_size=BATCH_SIZE, shuffle=True, device=device)
        train("ShardDataset", data, device)

        files = [pickle.loads(path.read_bytes()) for path in sorted(pickles.iterdir())]
        table = {key: torch.from_numpy(np.concatenate([file[key] for file in files])) for key in ("x", "y")}
        loader = DataLoader(StackDataset(**table), batch_size=BATCH_SIZE, shuffle=True)
        train("DataLoader", itertools.islice(loader, 6), device)  # a whole epoch would take too long


if __name__ == "__main__":
    main()
