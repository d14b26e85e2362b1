"""Run the GPU tests, then train a 7 -> 64 x 9 -> 4 MLP on `table`: streamed, and from tensors on the GPU.

python tools/gpu_check.py [--scale 1.0] [--device cuda]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

import shardstore

ROOT = Path(__file__).resolve().parents[1]
BATCH, TARGET = 128_000, 15e6


def epoch(batches, device: torch.device) -> tuple[float, float]:
    """Return rows per second, and the share of the time between one step's end and the next one's start."""
    widths = [7, *[64] * 9]
    layers = [layer for a, b in pairwise(widths) for layer in (torch.nn.Linear(a, b), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 4)).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def now():
        """On a GPU, the moment at which its stream gets here: the host runs ahead of it."""
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    marks, rows = [now()], 0
    for batch in batches:
        marks.append(now())
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
        marks.append(now())
        rows += len(batch["x"])
    if device.type == "cuda":
        torch.cuda.synchronize()
        marks = [marks[0].elapsed_time(mark) / 1000 for mark in marks]
    gaps = np.diff(marks)
    return rows / gaps.sum(), gaps[::2].sum() / gaps.sum()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu only tries this script out")
    given = parser.parse_args()
    device, status = given.device, 0
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("torch sees no GPU, so nothing was checked.")
        print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
        status = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/gpu"], cwd=ROOT).returncode
    sys.path.insert(0, str(ROOT))
    from tools import workloads

    parts = list(workloads.table(given.scale))
    resident = {name: torch.from_numpy(np.concatenate([part[name] for part in parts])).to(device) for name in "xy"}

    def from_resident():
        for rows in torch.randperm(len(resident["x"]), device=device).split(BATCH):
            yield {name: tensor[rows] for name, tensor in resident.items()}

    with tempfile.TemporaryDirectory() as folder:
        with shardstore.Writer(folder) as writer:
            for part in parts:
                writer.add_rows(part)
        data = shardstore.ShardDataset(folder, batch_size=BATCH, shuffle=True, device=device)
        runs = [{"shardstore": epoch(data, device), "resident": epoch(from_resident(), device)} for _ in range(4)][1:]
    medians = {name: np.median([run[name] for run in runs], axis=0) for name in runs[0]}
    for name, (speed, waiting) in medians.items():
        print(f"{name:11}{speed / 1e6:6.2f} million rows/s, {waiting:.0%} of the time waiting for data")
    if device.type == "cuda":
        verdict = "met" if medians["shardstore"][0] >= TARGET else "missed"
        print(f"The target of {TARGET / 1e6:.0f} million rows/s is {verdict}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
