"""A small language model on a mix of two stores of token sequences. It stops on two ranks, and goes on with three.

    python examples/language_model.py

Prints the loss and the share of real tokens, and checks that no sample was skipped or repeated.
"""

import gc
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional  # now, or the first optimizer does: it then keeps the group, and the exit aborts
from torch import nn

import shardstore

WORDS, WEB, BOOKS, EPOCH_SIZE, STOP_AFTER = 50, 6000, 500, 5000, 15


def write_store(path, count, stride, rng):
    """Each token is mostly the one before plus `stride`."""
    with shardstore.Writer(path) as writer:
        for length in rng.lognormal(3.3, 0.7, count).clip(4, 300).astype(int):
            steps = np.where(rng.random(length + 1) < 0.9, stride, rng.integers(WORDS, size=length + 1))
            text = (rng.integers(WORDS) + steps.cumsum()) % WORDS
            writer.add({"tokens": text[:-1], "labels": text[1:]})


def make_data(folder):
    return shardstore.ShardDataset(
        [folder / "web.store", folder / "books.store"],
        weights=[0.7, 0.3],
        epoch_size=EPOCH_SIZE,
        batch_limit={"tokens": 1024},
        collate=shardstore.Pad(values={"labels": -100}, masks={"mask": "tokens"}, bucket="tokens"),
        shuffle=True,
        with_index=True,
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.read, self.head = (
            nn.Embedding(WORDS, 32),
            nn.GRU(32, 32, batch_first=True),
            nn.Linear(32, WORDS),
        )

    def forward(self, tokens):
        return self.head(self.read(self.embed(tokens))[0])


def train(rank, world, folder, stop_after, device):
    torch.manual_seed(0)
    model, data, checkpoint = Model().to(device), make_data(folder), folder / "checkpoint.pt"
    parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.02), "data": data}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    parallel, seen, real, padded = nn.parallel.DistributedDataParallel(model), [], 0, 0
    for step, (indices, batch) in enumerate(data, 1):
        logits = parallel(batch["tokens"].to(device))
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"].to(device))
        parts["optimizer"].zero_grad()
        loss.backward()
        parts["optimizer"].step()
        seen, real, padded = seen + indices.tolist(), real + batch["mask"].sum(), padded + batch["mask"].numel()
        if step == stop_after:
            break
    np.save(folder / f"seen-{world}-{rank}.npy", seen)
    if rank == 0:  # the data's state is the same on every rank
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(
            f"{world} ranks: {step} steps, loss {loss.item():.2f}, {100 * real / padded:.0f}% real tokens", flush=True
        )


def run_rank(rank, world, folder, stop_after):
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    backend = "nccl" if gpus >= world else "gloo"  # NCCL cannot share a GPU between ranks
    dist.init_process_group(backend, init_method=(folder / f"ranks-{world}").as_uri(), rank=rank, world_size=world)
    train(rank, world, folder, stop_after, device)
    gc.collect()  # a DDP wrapper that outlives its group can hang the exit, so train() has returned by now
    dist.destroy_process_group()


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_store(folder / "web.store", WEB, 1, rng)
        write_store(folder / "books.store", BOOKS, 7, rng)
        for world, stop_after in ((2, STOP_AFTER), (3, None)):
            torch.multiprocessing.spawn(run_rank, (world, folder, stop_after), nprocs=world)
        seen = Counter(index for path in folder.glob("seen-*.npy") for index in np.load(path).tolist())
        unbroken = Counter(index for indices, _ in make_data(folder) for index in indices.tolist())
    print(
        f"{seen.total():,} samples, {sum(n for index, n in seen.items() if index < WEB):,} of them from the web store"
    )
    print(f"against an unbroken epoch: {(unbroken - seen).total()} skipped, {(seen - unbroken).total()} repeated")


if __name__ == "__main__":
    main()
