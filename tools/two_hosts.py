"""Two hosts with no folder in common, against an S3 server: convert, DDP, LBFGS, a killed rank and a restart.

sudo python -m tools.two_hosts         # each host and the server in a network namespace (needs iproute2)
python -m tools.two_hosts --loopback   # two launchers on this host
"""

import argparse
import contextlib
import gc
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import fsspec
import numpy as np

from tools import servers

SAMPLES, BATCH, KILL_AT, SAVE_EVERY = 1001, 16, 11, 4
SUBNET = "10.213.77"
SELF = ["-m", "tools.two_hosts"]


def rank_main(stage: str, root: str, endpoint: str) -> None:
    import torch.distributed as dist
    import torch.distributed.nn.functional  # noqa: F401 - before the group exists, which it would otherwise keep alive

    dist.init_process_group("gloo")
    train(stage, root, endpoint)
    gc.collect()  # a DDP wrapper that outlives its group can hang the exit
    dist.destroy_process_group()


def train(stage: str, root: str, endpoint: str) -> None:
    import torch
    import torch.distributed as dist

    import shardstore

    options, rank = servers.s3_options(endpoint), dist.get_rank()
    fs = fsspec.filesystem("s3", **options)
    store = shardstore.open(f"{root}/store", storage_options=options, cache_dir="cache")

    def loss(model, batch):
        return (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    def say(text):
        if rank == 0:
            print(text, flush=True)

    def epoch(checkpoint=None, kill=False):
        """Train, and return the parameters and the ids that all ranks have trained on."""
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        data, seen = shardstore.ShardDataset(store, batch_size=BATCH, shuffle=True), []
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            data.load_state_dict(checkpoint["data"])
            seen = checkpoint["seen"]
        for step, batch in enumerate(data, 1):
            if kill and step == KILL_AT and rank == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
            ids = [None] * dist.get_world_size()
            dist.all_gather_object(ids, batch["id"].tolist())
            seen = sum(ids, seen)
            if kill and step % SAVE_EVERY == 0 and rank == 0:
                file = io.BytesIO()
                torch.save({"model": model.state_dict(), "data": data.state_dict(), "seen": seen}, file)
                fs.pipe_file(f"{root}/checkpoint", file.getvalue())
        return torch.nn.utils.parameters_to_vector(model.parameters()), seen

    parameters, seen = epoch()
    if stage == "train":
        say(f"DDP: {len(seen)} samples on {dist.get_world_size()} ranks, {len(set(seen))} different")
        model = torch.nn.Linear(3, 1).double()
        data = shardstore.ShardDataset(store, batch_size=100)
        closure = shardstore.FullBatch(model, lambda batch: loss(model, batch), data, reduction="mean")
        first = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe").step(closure)
        last = closure.evaluate()["loss"]
        assert last < 1e-6, last
        say(f"LBFGS: the loss fell from {first:.3g} to {last:.3g}")
        epoch(kill=True)
    checkpoint = torch.load(io.BytesIO(fs.cat_file(f"{root}/checkpoint")))
    before = len(checkpoint["seen"])
    resumed, again = epoch(checkpoint)
    assert sorted(again) == list(range(SAMPLES))
    assert again == seen
    assert torch.allclose(resumed, parameters, rtol=1e-12, atol=0)
    say(f"restart: {before} samples before the checkpoint and {len(again) - before} after; every sample exactly once,")
    say("  in the order and with the parameters of a run that was not killed")


def launch(hosts: list[list[str]], master: str, ranks: int, arguments: list[str], must_fail: bool = False) -> None:
    """Start a launcher on each host, in an empty folder of its own."""
    port, processes = servers.free_port(), []
    with contextlib.ExitStack() as stack:
        for number, host in enumerate(hosts):
            command = [*host, sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
            command += [f"--nproc-per-node={ranks}", f"--master-addr={master}", f"--master-port={port}", *arguments]
            folder, errors = (
                stack.enter_context(tempfile.TemporaryDirectory()),
                stack.enter_context(tempfile.TemporaryFile()),
            )
            processes.append((subprocess.Popen(command, cwd=folder, stderr=errors), errors))
            stack.callback(processes[-1][0].terminate)
        for process, errors in processes:
            if (process.wait(200) != 0) != must_fail:
                errors.seek(0)
                raise SystemExit(f"a launcher ended with status {process.returncode}:\n{errors.read().decode()}")


def drive(hosts: list[list[str]], master: str, ranks: int, endpoint: str) -> None:
    import shardstore

    root, options = f"s3://bucket/{uuid.uuid4().hex}", servers.s3_options(endpoint)
    fs, rng = fsspec.filesystem("s3", **options), np.random.default_rng(0)
    for number, ids in enumerate(np.array_split(np.arange(SAMPLES), 9)):
        x = rng.standard_normal((len(ids), 3))
        fs.pipe_file(f"{root}/in/batches_{number}.pckl", pickle.dumps({"id": ids, "x": x, "y": x @ [1, -2, 3]}))
    flags = ["--split", "rows", "--shard-size", "10kB", "--storage-options", json.dumps(options), "--distributed"]
    launch(hosts, master, ranks, ["-m", "shardstore", "convert", f"{root}/in", f"{root}/store", *flags])
    alone = shardstore.convert(f"{root}/in", f"{root}/alone", split="rows", shard_size="10kB", storage_options=options)
    together = shardstore.open(f"{root}/store", storage_options=options)
    batches = [next(iter(shardstore.ShardDataset(s, batch_size=SAMPLES, shuffle=True))) for s in (alone, together)]
    assert all(batches[0][name].equal(batches[1][name]) for name in ("id", "x", "y"))
    print("convert: the store reads the same as a single process's", flush=True)
    launch(hosts, master, ranks, [*SELF, "--rank-of", "train", root, endpoint], must_fail=True)
    print(f"kill: the last rank was killed at step {KILL_AT}, and both launchers ended", flush=True)
    launch(hosts, master, ranks, [*SELF, "--rank-of", "restart", root, endpoint])


def in_namespaces() -> int:
    """Join two hosts and the server by a bridge, and drive them from the server's namespace."""
    server, *hosts = names = [f"shardstore-{os.getpid()}-{name}" for name in ("s3", "a", "b")]

    def ip(words: str) -> None:
        subprocess.run(["ip", *words.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {server} link add eth0 up type bridge")
        ip(f"-n {server} address add {SUBNET}.1/24 dev eth0")
        for number, host in enumerate(hosts, 2):
            ip(f"-n {server} link add port{number} up master eth0 type veth peer name eth0 netns {host}")
            ip(f"-n {host} address add {SUBNET}.{number}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
        return subprocess.run(["ip", "netns", "exec", server, sys.executable, *SELF, "--hosts", *hosts]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--loopback", action="store_true", help="use no namespaces")
    parser.add_argument("--endpoint", help="with --loopback: an S3 server that is running, with a bucket called bucket")
    parser.add_argument("--hosts", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--rank-of", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    os.environ.update(servers.ENVIRONMENT, OMP_NUM_THREADS="1", PYTHONPATH=str(Path(__file__).resolve().parents[1]))
    if given.rank_of:
        rank_main(*given.rank_of)
    elif given.hosts:
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        with servers.s3_server("bucket", f"{SUBNET}.1") as endpoint:
            drive([["ip", "netns", "exec", host] for host in given.hosts], f"{SUBNET}.2", 2, endpoint)
    elif given.loopback:
        with contextlib.nullcontext(given.endpoint) if given.endpoint else servers.s3_server("bucket") as endpoint:
            drive([[], []], "127.0.0.1", 1, endpoint)
    else:
        sys.exit(in_namespaces())


if __name__ == "__main__":
    main()
