"""A 3-D CNN with BatchNorm on large volumes: two ranks, two volumes each a step, and an uneven last step.

    python examples/volumes_cnn.py [--two-devices]

Prints the bytes that each rank reads in an epoch (on Linux), and the validation AUC beside a single process's.
"""

import argparse
import gc
import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional  # now, or the first optimizer does: it then keeps the group, and the exit aborts
from torch import nn

import shardstore

RANKS, EPOCHS, EDGE, SCANS, SEED = 2, 5, 96, 39, 1


def write_pickles(folder, count, rng):
    """Two scans of noisy tissue for each patient. Each has a spot, which tends to be brighter where the label is 1."""
    folder.mkdir()
    for number in range(count):
        image = rng.integers(-100, 100, (1, EDGE, EDGE, EDGE)).astype(np.float32)
        z, y, x = rng.integers(0, EDGE - 24, 3)
        image[0, z : z + 24, y : y + 24, x : x + 24] += rng.integers(0, 60) + 30 * (number % 2)
        (folder / f"scan_{number}.pkl").write_bytes(
            pickle.dumps({"image": image, "label": number % 2, "patient": f"p{number // 2}"})
        )


class Network(nn.Module):
    """Its two halves may be on two devices."""

    def __init__(self, first, second):
        super().__init__()
        self.second = second
        self.front = nn.Sequential(nn.AvgPool3d(4), nn.Conv3d(1, 8, 3, 2), nn.BatchNorm3d(8), nn.ReLU()).to(first)
        back = [nn.Conv3d(8, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(8, 1)]
        self.back = nn.Sequential(*back).to(second)

    def forward(self, image):
        return self.back(self.front(image).to(self.second))[:, 0]


def auc(scores, labels):
    """The chance that a positive scores above a negative."""
    gaps = scores[labels == 1][:, None] - scores[labels == 0]
    return float((gaps.sign() + 1).mean() / 2)


def bytes_read():
    counters = Path("/proc/self/io")
    return int(counters.read_text().split()[1]) if counters.exists() else float("nan")


def train(rank, folder, first, second):
    torch.manual_seed(0)
    network = Network(first, second)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    training, store = shardstore.open(folder / "scans.store").random_split([0.6, 0.4], seed=SEED, by="patient")
    data = shardstore.ShardDataset(training, batch_size=2, shuffle=True, device=first)
    for _ in range(EPOCHS):
        before, sizes = bytes_read(), []
        for batch in data:
            sizes.append(len(batch["label"]))
            together = torch.tensor(sizes[-1], device=first)
            dist.all_reduce(together)
            labels = batch["label"].to(second, torch.float32)
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), labels, reduction="sum")
            optimizer.zero_grad()
            (loss * RANKS / together.item()).backward()  # DDP averages ranks; this makes it a mean over volumes
            optimizer.step()
    print(f"rank {rank}: read {(bytes_read() - before) / 1e6:.1f} MB for batches of {sizes}\n", end="", flush=True)

    for buffer in network.buffers():  # each rank's BatchNorm has seen a last batch of its own
        dist.broadcast(buffer, 0)
    network.eval()
    with torch.no_grad():
        validation = shardstore.ShardDataset(store, batch_size=2, device=first)
        scores, labels = shardstore.gather(lambda batch: (network(batch["image"]), batch["label"]), validation)
        if rank == 0:
            alone = [(network(torch.from_numpy(s["image"])[None].to(first)).item(), s["label"]) for s in store]
            print(f"AUC of {len(scores)} volumes: {auc(scores, labels):.4f} through gather, ", end="")
            print(f"{auc(*torch.tensor(alone).T):.4f} in a single process")


def run_rank(rank, folder, devices_per_rank):
    gpus = torch.cuda.device_count()
    numbers = [rank * devices_per_rank, (rank + 1) * devices_per_rank - 1]
    first, second = (torch.device(f"cuda:{number % gpus}" if gpus else "cpu") for number in numbers)
    backend = "nccl" if gpus >= RANKS * devices_per_rank else "gloo"  # NCCL cannot share a GPU between ranks
    if gpus:
        torch.cuda.set_device(first)
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=(folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    train(rank, folder, first, second)
    gc.collect()  # a DDP wrapper that outlives its group can hang the exit, so train() has returned by now
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--two-devices", action="store_true", help="split the model over two GPUs for each rank")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pickles(folder / "pickles", SCANS, rng)
        shardstore.convert(folder / "pickles", folder / "scans.store")
        size = sum(path.stat().st_size for path in (folder / "scans.store").rglob("*") if path.is_file())
        print(f"store: {size / 1e6:.1f} MB", flush=True)
        torch.multiprocessing.spawn(run_rank, (folder, 2 if options.two_devices else 1), nprocs=RANKS)


if __name__ == "__main__":
    main()
