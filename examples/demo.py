"""Pickled batches to a fitted force field, on two ranks that each hold a fraction of the data.

    python examples/demo.py [--batches 128] [--steps 4]

It needs about 3 GB of temporary disk space, which it frees again.
"""

import argparse
import gc
import os
import pickle
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn.functional  # now, or the first optimizer does: it then keeps the group, and the exit aborts

import shardstore

RANKS = 2
IMAGES, ATOMS, NEIGHBOURS, FEATURES = 8, 160, 64, 32  # of a batch; the atoms are those of each element
ELEMENTS = ("H", "Pd")


class TrainingBatch:
    """Your own class. Neither the converter nor the ranks need it."""

    def __init__(self, truth):
        self.fingerprints, self.derivatives, self.neighbours = {}, {}, {}
        for element in ELEMENTS:
            self.fingerprints[element] = torch.randn(ATOMS, FEATURES, dtype=torch.float64, requires_grad=True)
            # Neighbour lists are padded with zeros to one length.
            self.derivatives[element] = torch.zeros(ATOMS, FEATURES, NEIGHBOURS, 3, dtype=torch.float64)
            self.derivatives[element][:, :, :12] = torch.randn(ATOMS, FEATURES, 12, 3)
            self.neighbours[element] = torch.randint(len(ELEMENTS) * ATOMS, (ATOMS * NEIGHBOURS,))
        self.energies, self.forces = (value.detach() for value in predict(truth, self))


def force_field():
    nn = torch.nn
    networks = {element: nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, 1)) for element in ELEMENTS}
    return nn.ModuleDict(networks).double()


def predict(model, batch):
    """Return each image's energy and each atom's force. Forces are gradients, so training takes second derivatives."""
    energies, forces = 0, torch.zeros(len(ELEMENTS) * ATOMS, 3, dtype=torch.float64)
    for element, fingerprints in batch.fingerprints.items():
        per_atom = model[element](fingerprints)
        (slope,) = torch.autograd.grad(per_atom.sum(), fingerprints, create_graph=True)
        pairs = torch.bmm(slope[:, None], batch.derivatives[element].flatten(2))
        energies = energies + per_atom.view(IMAGES, -1).sum(1)
        forces = forces.index_add(0, batch.neighbours[element], -pairs.view(-1, 3))
    return energies, forces


def loss(model, batch):
    energies, forces = predict(model, batch)
    return ((energies - batch.energies) / ATOMS * IMAGES).square().mean() + (forces - batch.forces).square().mean()


def peak_memory():
    """Return the most bytes that this process has had resident, Python and torch included."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(rank, folder, steps, data_bytes):
    torch.manual_seed(1)
    model = force_field()

    data = shardstore.ShardDataset(folder / "train.store", memory="64MB")
    closure = shardstore.FullBatch(model, lambda batch: loss(model, batch), data, reduction="sum")
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, max_eval=10, line_search_fn="strong_wolfe")
    for step in range(steps + 1):
        # A step returns the loss from before it.
        value = float(optimizer.step(closure)) if step < steps else closure.evaluate()["loss"]
        if rank == 0:
            print(f"step {step}: loss {value:.4f}", flush=True)

    peaks = [None] * RANKS
    dist.all_gather_object(peaks, peak_memory())
    if rank == 0:
        print(f"\ndata: {data_bytes / 1e6:,.0f} MB")
        for number, peak in enumerate(peaks):
            print(f"rank {number} peak memory: {peak / 1e6:,.0f} MB, Python and torch included")


def run_rank(rank, folder, steps, data_bytes):
    torch.set_num_threads(max(1, os.cpu_count() // RANKS))
    dist.init_process_group("gloo", init_method=(folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    train(rank, folder, steps, data_bytes)
    gc.collect()  # nothing that holds the group may outlive it, so train() has returned by now
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batches", type=int, default=128, help="pickles to write, of 16 MB each")
    parser.add_argument("--steps", type=int, default=4, help="LBFGS steps, of 3 iterations each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shardstore-demo-") as name:
        folder = Path(name)
        print(f"1. Writing {options.batches} pickled batches to {folder}", flush=True)
        (folder / "batches").mkdir()
        torch.manual_seed(0)
        truth, data_bytes = force_field(), 0
        for number in range(options.batches):
            with (folder / "batches" / f"batches_{number}.pckl").open("wb") as file:
                pickle.dump(TrainingBatch(truth), file)
                data_bytes += file.tell()

        print("\n2. shardstore convert batches train.store", flush=True)
        subprocess.run(
            [sys.executable, "-m", "shardstore", "convert", "batches", "train.store"], cwd=folder, check=True
        )

        print(f"\n3. Full-batch LBFGS on {RANKS} ranks", flush=True)
        torch.multiprocessing.spawn(run_rank, (folder, options.steps, data_bytes), nprocs=RANKS)


if __name__ == "__main__":
    main()
