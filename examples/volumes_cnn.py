"""A 3-D CNN with BatchNorm finds spots in scans. Two ranks train on patches that favour the foreground.

    python examples/volumes_cnn.py [--two-devices]

Prints the bytes that each rank reads in an epoch, and the Dice score of scans that are stitched from their tiles.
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

RANKS, EPOCHS, SCANS, SEED = 2, 3, 16, 1
SPOT, PATCH, TILE, FIELDS = 16, (32, 32, 32), (16, 16, 16), ["image", "mask"]


def write_pickles(folder, count, rng):
    """Two scans of noisy tissue for each patient, of different depths. Each has a bright spot, which its mask marks."""
    folder.mkdir()
    for number in range(count):
        mask = np.zeros((rng.integers(80, 112), 96, 96), bool)
        z, y, x = rng.integers(np.subtract(mask.shape, SPOT))
        mask[z : z + SPOT, y : y + SPOT, x : x + SPOT] = True
        image = (rng.integers(-100, 100, (1, *mask.shape)) + 60 * mask).astype(np.float32)
        sample = {"image": image, "mask": mask, "patient": f"p{number // 2}"}
        (folder / f"scan_{number}.pkl").write_bytes(pickle.dumps(sample))


class Network(nn.Module):
    """Its two halves may be on two devices."""

    def __init__(self, first, second):
        super().__init__()
        self.second = second
        front = [nn.AvgPool3d(2), nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU()]
        self.front = nn.Sequential(*front).to(first)
        self.back = nn.Sequential(nn.Conv3d(4, 1, 3, padding=1), nn.Upsample(scale_factor=2)).to(second)

    def forward(self, image):
        return self.back(self.front(image).to(self.second))[:, 0]


def favouring_the_foreground(scans, rng):
    """Return ten patches of each scan around voxels of its mask, and five from anywhere."""
    at = []
    for number, sample in enumerate(shardstore.open(scans, fields=["mask"])):
        last = np.subtract(sample["mask"].shape, PATCH)
        around = rng.choice(np.argwhere(sample["mask"]), 10) - rng.integers(PATCH, size=(10, 3))
        at += [(number, *corner) for corner in (*around.clip(0, last), *rng.integers(last + 1, size=(5, 3)))]
    return scans.patches(PATCH, of=FIELDS, at=at)


def dice(scan, tiles, logits):
    """Stitch a scan's tiles together, and compare with its mask. Where they overlap, their logits add up."""
    whole = torch.zeros(*scan.shapes("mask")[0])
    for corner, tile in zip(tiles.corners, logits):
        whole[tuple(map(slice, corner, corner + PATCH))] += tile.cpu()
    found, mask = whole > 0, torch.as_tensor(scan.column("mask")[0])
    return float(2 * (found & mask).sum() / (found.sum() + mask.sum()))


def train(rank, folder, first, second):
    torch.manual_seed(0)
    network = Network(first, second)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    # Split the scans, and not their patches: those overlap.
    training, validation = shardstore.open(folder / "scans.store").random_split([0.75, 0.25], seed=SEED, by="patient")
    for epoch in range(EPOCHS):
        patches = favouring_the_foreground(training, np.random.default_rng(epoch))  # the same on every rank
        data, shares = shardstore.ShardDataset(patches, batch_size=4, shuffle=True, seed=epoch, device=first), []
        for batch in data:
            together = torch.tensor(len(batch["mask"]), device=first)  # the last batches are smaller
            dist.all_reduce(together)
            mask = batch["mask"].to(second, torch.float32)
            losses = nn.functional.binary_cross_entropy_with_logits(model(batch["image"]), mask, reduction="none")
            optimizer.zero_grad()
            # DDP averages ranks; this makes it a mean over patches.
            (losses.mean((1, 2, 3)).sum() * RANKS / together.item()).backward()
            optimizer.step()
            shares += mask.mean((1, 2, 3)).tolist()
    read = f"read {data.stats['bytes_read'] / 1e6:.1f} MB for {len(shares)} patches"
    print(f"rank {rank}: {read}, {100 * np.mean(shares):.1f}% foreground\n", end="", flush=True)

    for buffer in network.buffers():  # each rank's BatchNorm has seen a last batch of its own
        dist.broadcast(buffer, 0)
    network.eval()
    scores = []
    for number in range(len(validation)):
        scan = validation[number : number + 1]
        tiles = scan.patches(PATCH, of=FIELDS, stride=28)
        with torch.no_grad():  # the ranks share the tiles, and gather returns them in order
            data = shardstore.ShardDataset(tiles, batch_size=4, device=first)
            scores.append(dice(scan, tiles, shardstore.gather(lambda batch: network(batch["image"]), data)))
    if rank == 0:
        print(f"Dice of {len(scores)} stitched scans: {np.mean(scores):.3f}")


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
        store = shardstore.convert(folder / "pickles", folder / "scans.store", chunks=dict.fromkeys(FIELDS, TILE))
        size = sum(path.stat().st_size for path in (folder / "scans.store").rglob("*") if path.is_file())
        share = len(store) * SPOT**3 / store.shapes("mask").prod(axis=1).sum()
        print(f"each scan: {size / len(store) / 1e6:.1f} MB, {100 * share:.1f}% foreground", flush=True)
        torch.multiprocessing.spawn(run_rank, (folder, 2 if options.two_devices else 1), nprocs=RANKS)


if __name__ == "__main__":
    main()
