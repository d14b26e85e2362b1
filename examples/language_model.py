"""A small language model on two packed corpora, mixed by tokens. It stops on two ranks, and goes on with three.

    python examples/language_model.py

Prints the loss and the share of real tokens, and checks that no row was skipped or repeated.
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

WORDS, LENGTH, EPOCH_SIZE, STOP_AFTER = 50, 64, 1000, 15


def write_store(path, lengths, stride, rng):
    """Each token is mostly the one before plus `stride`."""
    with shardstore.Writer(path) as writer:
        for length in lengths.astype(int):
            steps = np.where(rng.random(length) < 0.9, stride, rng.integers(WORDS, size=length))
            writer.add({"input_ids": ((rng.integers(WORDS) + steps.cumsum()) % WORDS + 1).astype(np.uint16)})


def corpora(folder):
    """Web pages may be cut at the end of a row. Chats stay whole."""
    web, chats = (shardstore.open(folder / name) for name in ("web.store", "chats.store"))
    return [web.packed(LENGTH, cut=True), chats.packed(LENGTH)]


def make_data(rows):
    """All rows are equally long, so the weights count tokens."""
    return shardstore.ShardDataset(
        rows, weights=[0.7, 0.3], epoch_size=EPOCH_SIZE, batch_size=8, shuffle=True, with_index=True
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS + 1, 32), nn.Embedding(LENGTH, 32)
        self.attend, self.head = nn.Linear(32, 3 * 32), nn.Linear(32, WORDS + 1)

    def forward(self, tokens, positions):
        documents = (positions == 0).cumsum(dim=1)
        may_see = (documents[:, :, None] == documents[:, None]).tril()  # earlier tokens of the same document
        hidden = self.words(tokens) + 0.1 * self.places(positions)
        context = nn.functional.scaled_dot_product_attention(*self.attend(hidden).chunk(3, dim=2), attn_mask=may_see)
        return self.head(hidden + context)


def train(rank, world, folder, stop_after, device):
    torch.manual_seed(0)
    model, data, checkpoint = Model().to(device), make_data(corpora(folder)), folder / "checkpoint.pt"
    parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.02), "data": data}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    parallel, seen, real = nn.parallel.DistributedDataParallel(model), [], 0
    for step, (indices, batch) in enumerate(data, 1):
        logits = parallel(batch["input_ids"].to(device), batch["position_ids"].to(device))
        # Each token predicts the next. The label is -100 where that is another document's, or padding.
        loss = nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:].to(device))
        parts["optimizer"].zero_grad()
        loss.backward()
        parts["optimizer"].step()
        seen, real = seen + indices.tolist(), real + batch["input_ids"].count_nonzero()
        if step == stop_after:
            break
    np.save(folder / f"seen-{world}-{rank}.npy", seen)
    if rank == 0:  # the data's state is the same on every rank
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        full = 100 * real / (LENGTH * len(seen))
        print(f"{world} ranks: {step} steps, loss {loss.item():.2f}, {full:.1f}% real tokens", flush=True)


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
        write_store(folder / "web.store", rng.lognormal(4, 1, 2000).clip(4), 1, rng)
        write_store(folder / "chats.store", rng.lognormal(2.3, 0.7, 1000).clip(2, LENGTH), 7, rng)
        for world, stop_after in ((2, STOP_AFTER), (3, None)):
            torch.multiprocessing.spawn(run_rank, (world, folder, stop_after), nprocs=world)
        seen = Counter(index for path in folder.glob("seen-*.npy") for index in np.load(path).tolist())
        rows = corpora(folder)
        unbroken = Counter(index for indices, _ in make_data(rows) for index in indices.tolist())
    from_web = sum(count for index, count in seen.items() if index < len(rows[0]))
    print(f"{seen.total():,} rows, {from_web:,} of them from the web store")
    print(f"against an unbroken epoch: {(unbroken - seen).total()} skipped, {(seen - unbroken).total()} repeated")


if __name__ == "__main__":
    main()
