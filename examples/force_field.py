"""A force field fitted by full-batch LBFGS on two ranks, which stop together at an energy and a force RMSE.

    python examples/force_field.py

Needs SciPy. Prints the peak memory as the batches grow in number, then fits with torch's LBFGS and with SciPy's.
"""

import gc
import pickle
import resource
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.nn.functional  # now, or the first optimizer does: it then keeps the group, and the exit aborts

import shardstore

RANKS, BATCHES = 2, 48
IMAGES, ATOMS, NEIGHBOURS, FEATURES = 8, 160, 32, 16  # of a batch
ENERGY_GOAL, FORCE_GOAL = 0.02, 0.5
OFFSET = 30.0  # of the raw fingerprints, which would saturate the network


class Normalise(torch.nn.Module):
    """It is part of the model, so that forces are derivatives by the raw fingerprints."""

    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", torch.as_tensor(mean))
        self.register_buffer("std", torch.as_tensor(std))

    def forward(self, fingerprints):
        return (fingerprints - self.mean) / self.std


def force_field(seed, mean=OFFSET, std=1.0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(FEATURES, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(Normalise(mean, std), *layers).double()


def predict(model, batch):
    """Return each image's energy per atom, and each atom's force: a gradient of the energy."""
    fingerprints = batch.fingerprints.requires_grad_()
    per_atom = model(fingerprints)
    (slope,) = torch.autograd.grad(per_atom.sum(), fingerprints, create_graph=True)
    pairs = torch.bmm(slope[:, None], batch.derivatives.flatten(2)).view(-1, 3)
    return per_atom.view(IMAGES, -1).mean(1), pairs.new_zeros(ATOMS, 3).index_add(0, batch.neighbours, -pairs)


def write_pickles(folder):
    folder.mkdir()
    truth = force_field(seed=0)
    for number in range(BATCHES):
        batch = SimpleNamespace(
            fingerprints=torch.randn(ATOMS, FEATURES).double() + OFFSET,
            derivatives=torch.randn(ATOMS, FEATURES, NEIGHBOURS, 3).double(),
            neighbours=torch.randint(ATOMS, (ATOMS * NEIGHBOURS,)),
        )
        batch.energies, batch.forces = (value.detach() for value in predict(truth, batch))
        (folder / f"batches_{number}.pckl").write_bytes(pickle.dumps(batch))


def make_closure(model, store, device):
    def loss(batch):
        energies, forces = predict(model, batch)
        energy, force = (energies - batch.energies).square().mean(), (forces - batch.forces).square().mean()
        return {"loss": 10 * energy + force, "energy": energy, "force": force}

    data = shardstore.ShardDataset(store, memory="16MB", device=device)
    return shardstore.FullBatch(model, loss, data, reduction="mean", count=lambda batch: len(batch.energies))


def peak_memory():
    """Return the most megabytes that this process has had resident."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def fit(name, store, device, checkpoint):
    inputs = shardstore.moments(lambda batch: batch.fingerprints, shardstore.ShardDataset(store, device=device))
    model = force_field(1, inputs.mean, inputs.std).to(device)
    closure = make_closure(model, store, device)

    def done(metrics):
        """Save a checkpoint, and say whether the goal is met. All ranks have the same metrics, so they agree."""
        if dist.get_rank() == 0:  # written aside and renamed, so that a crash leaves the last one whole
            torch.save(model.state_dict(), checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
        return metrics["energy"] < ENERGY_GOAL**2 and metrics["force"] < FORCE_GOAL**2

    if name == "torch":
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, max_eval=25, line_search_fn="strong_wolfe")
        for _ in range(50):
            optimizer.step(closure)
            if done(closure.evaluate()):  # closure.metrics may be those of a point that the line search rejected
                break
    else:
        closure.minimize(max_iter=250, until=done)

    restored = force_field(2, inputs.mean, inputs.std).to(device)
    if dist.get_rank() == 0:  # FullBatch copies rank 0's parameters to the others
        restored.load_state_dict(torch.load(checkpoint))
    metrics = make_closure(restored, store, device).evaluate()
    say(f"{name} checkpoint: energy RMSE {metrics['energy'] ** 0.5:.4f}, force RMSE {metrics['force'] ** 0.5:.4f}")


def train(folder, device):
    store = shardstore.open(folder / "train.store")
    batch_bytes = (folder / "pickles" / "batches_0.pckl").stat().st_size
    for count in (BATCHES // 8, BATCHES // 2, BATCHES):
        make_closure(force_field(seed=1).to(device), store.subset(range(count)), device)()
        say(f"{count} batches ({count * batch_bytes / 1e6:.0f} MB): peak memory {peak_memory():,.0f} MB")
    say(f"goal: energy RMSE {ENERGY_GOAL}, force RMSE {FORCE_GOAL}")
    for name in ("torch", "SciPy"):
        fit(name, store, device, folder / f"{name}.pt")


def run_rank(rank, folder):
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
    backend = "nccl" if gpus >= RANKS else "gloo"  # NCCL cannot share a GPU between ranks
    if gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=(folder / "ranks").as_uri(), rank=rank, world_size=RANKS)
    train(folder, device)
    gc.collect()  # nothing that holds the group may outlive it, so train() has returned by now
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pickles(folder / "pickles")
        shardstore.convert(folder / "pickles", folder / "train.store")
        torch.multiprocessing.spawn(run_rank, (folder,), nprocs=RANKS)


if __name__ == "__main__":
    main()
