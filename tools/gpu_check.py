"""Run the GPU's tests and the examples, and then measure how fast the workloads reach a GPU and how busy they keep it.

    python tools/gpu_check.py [--scale 1.0] [--device cuda] [--only tests examples speed training]

A speed is the median of the epochs after the first. A ratio is the median of each round's, in which both take a turn.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import shardstore  # noqa: E402
from shardstore.base.machine import usable_cores  # noqa: E402
from shardstore.store.store import view_of  # noqa: E402
from tools import workloads  # noqa: E402

ROUNDS = 7
PARTS = ("tests", "examples", "speed", "training")
# Each workload's batch size, and its targets in GB/s on 16 cores: into the host's memory, and into the GPU.
WORKLOADS = {
    "table": (128_000, 8, 11),
    "tokens": (64, 12, 16),
    "images": (256, 16, 15),
    "graphs": (250, 5, 4),
    "volumes": (2, 22, 22),
    "fingerprints": (None, 14, 12),
}
NEEDS = {"graphs_dgl": "dgl", "graphs_lightning": "lightning"}


def run_programs(parts, scratch):
    """Run the tests and the examples side by side, and return whether all passed."""
    commands = {"tests/gpu": ["-m", "pytest", "-q", "--tb=line", "tests/gpu"]} if "tests" in parts else {}
    for script in sorted(ROOT.glob("examples/*.py")) if "examples" in parts else ():
        if script.stem in NEEDS and not importlib.util.find_spec(NEEDS[script.stem]):
            print(f"{script.name}: not run, as {NEEDS[script.stem]} is not installed")
        elif script.stem != "demo":  # which stays on the CPU
            commands[script.name] = [script]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(scratch), "OMP_NUM_THREADS": "1"}
    run = partial(subprocess.run, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=600)
    with ThreadPoolExecutor(max(1, usable_cores() // 2)) as pool:
        results = dict(zip(commands, pool.map(lambda command: run([sys.executable, *command]), commands.values())))
    for name, done in results.items():
        said = f"FAILED\n{done.stdout[-6000:]}{done.stderr[-2000:]}" if done.returncode else "passed"
        print(f"{name}: {done.stdout.splitlines()[-1] if name == 'tests/gpu' and not done.returncode else said}")
    return not any(done.returncode for done in results.values())


def write(name, folder, scale):
    with shardstore.Writer(folder / name) as writer:
        for part in workloads.WORKLOADS[name](scale):
            for sample in part if name == "graphs" else [part]:
                (writer.add_rows if name in ("table", "tokens", "images") else writer.add)(sample)


def seconds(job, device):
    started = time.perf_counter()
    job()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def verdict(value, target, is_met):
    return f"{value:.3g} ({'met' if is_met else 'missed'}: {target})"


def speed(path, batch_size, device):
    """Return the GB/s of a shuffled epoch, counting the stored samples' bytes."""
    store = shardstore.open(path)
    data = shardstore.ShardDataset(store, batch_size=batch_size, shuffle=True, device=device)

    def epoch():
        for _ in data:
            pass

    times = [seconds(epoch, device) for _ in range(1 + ROUNDS)][1:]
    return sum(entry.bytes for entry in view_of(store).catalog.entries) / statistics.median(times) / 1e9


def ratio(streamed, resident, device):
    rounds = [(seconds(streamed, device), seconds(resident, device)) for _ in range(1 + ROUNDS)][1:]
    return statistics.median(one / other for one, other in rounds)


def training(data, model, loss, steps, device):
    """Return the time of some steps from a stream, against that of as many batches that are on the device."""
    optimizer, resident = torch.optim.Adam(model.to(device).parameters()), list(islice(data, steps))

    def train(batches):
        for batch in islice(batches, steps):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()

    return ratio(partial(train, data), partial(train, resident), device)


def mlp_ratio(folder, batch_size, steps, device):
    layers = [one for a, b in pairwise([7, *[64] * 9]) for one in (torch.nn.Linear(a, b), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 4))
    data = shardstore.ShardDataset(folder / "table", batch_size=batch_size, shuffle=True, device=device)
    return training(data, model, lambda b: torch.nn.functional.mse_loss(model(b["x"]), b["y"]), steps, device)


def gin_ratio(folder, device):
    from torch_geometric.nn import GIN, global_mean_pool

    model = GIN(11, 64, num_layers=3, out_channels=1)
    data = shardstore.ShardDataset(folder / "graphs", batch_size=250, shuffle=True, device=device)

    def loss(batch):
        return global_mean_pool(model(batch.x, batch.edge_index), batch.batch, batch.num_graphs).square().mean()

    return training(data, model, loss, None, device)


def closure_ratio(folder, device, **options):
    model, data = workloads.force_field().to(device), shardstore.ShardDataset(folder / "fingerprints", device=device)
    loss, resident = partial(workloads.force_field_loss, model), list(data)

    def by_hand():
        model.zero_grad()
        for batch in resident:
            loss(batch)["loss"].backward()

    return ratio(shardstore.FullBatch(model, loss, data, reduction="sum", **options), by_hand, device)


def report_speed(folder, device):
    print(f"\n| Shuffled epoch | GB/s on the host | GB/s into {device} |\n|---|---|---|")
    for name, (batch_size, *targets) in WORKLOADS.items():
        speeds = [speed(folder / name, batch_size, one) for one in (torch.device("cpu"), device)]
        print(f"| `{name}` |", " | ".join(verdict(a, b, a >= b) for a, b in zip(speeds, targets)), "|", flush=True)


def report_training(folder, device):
    jobs = {
        "An MLP on `table`, batch 128,000": (partial(mlp_ratio, folder, 128_000, None, device), 1.05),
        "The same at batch 1,024, for 500 steps": (partial(mlp_ratio, folder, 1024, 500, device), 1.03),
        "A GIN on `graphs`": (partial(gin_ratio, folder, device), 1.1),
        "The closure on `fingerprints`": (partial(closure_ratio, folder, device), 1.25),
        "The same with `keep_in_memory`": (partial(closure_ratio, folder, device, keep_in_memory="4GB"), 1.05),
    }
    print(f"\n| Training | Time against batches that are on {device} already |\n|---|---|")
    for name, (job, target) in jobs.items():
        print(f"| {name} | {verdict(value := job(), target, value <= target)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="of the workloads")
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu only tries this script out")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given, started = parser.parse_args(), time.perf_counter()
    if given.device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so nothing was checked.")
    name = torch.cuda.get_device_name(given.device) if given.device.type == "cuda" else "no GPU"
    print(f"{name}, {usable_cores()} cores, torch {torch.__version__}", flush=True)
    measured = list(WORKLOADS) if {"speed", "training"} & {*given.only} else []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with ProcessPoolExecutor(min(len(WORKLOADS), usable_cores()), multiprocessing.get_context("spawn")) as pool:
            written = pool.map(partial(write, folder=folder, scale=given.scale), measured)
            has_passed = run_programs(given.only, folder)
            list(written)
        os.sync()  # or the kernel would write the stores out while they are timed
        if "speed" in given.only:
            report_speed(folder, given.device)
        if "training" in given.only:
            report_training(folder, given.device)
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
