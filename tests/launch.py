"""Other processes and real ranks for tests.

A new interpreter takes seconds to import torch. With `warm=`, the process and all that it starts are forked from one
that has imported those modules, and no part of shardstore. Leave it out where the claim is about start-up, imports,
resident memory, hash seeds, a parent's pid or a signal to the process group.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.servers import free_port

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}

# Values for `warm=`. Each is forked from the one before.
TORCH = ("torch",)
OPTIMIZERS = (*TORCH, "torch._dynamo")  # the first optimizer imports it
FRAMEWORKS = (*OPTIMIZERS, "lightning torch_geometric")


@functools.cache
def executable(warm=()):
    """Return the path of a Python that has imported these modules."""
    if not warm or sys.platform != "linux":  # elsewhere the system's own libraries do not survive a fork
        return sys.executable
    folder, script = Path(tempfile.mkdtemp(prefix="warm-")), ROOT / "tests" / "warm.py"
    atexit.register(shutil.rmtree, folder)
    stand_in, command = folder / "python", [sys.executable, "-I", "-S", script, folder / "socket"]
    stand_in.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    stand_in.chmod(0o700)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        server = subprocess.Popen(
            [executable(warm[:-1]), "-u", script, "--serve", str(listener.fileno()), stand_in, *warm[-1].split()],
            env=os.environ | ENVIRONMENT | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},  # CUDA's own check spoils forks
            cwd=folder,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate)
    return str(stand_in)


def start(*arguments, env=None, cwd=ROOT, warm=(), gpus=False):
    """Start Python with these arguments. Frameworks take a GPU that they see, so without `gpus` it sees none."""
    return subprocess.Popen(
        [executable(warm), *map(str, arguments)],
        env=os.environ | ENVIRONMENT | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}) | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=180, status=0):
    """Wait for a process, check its exit status (unless that is None), and leave nothing of it running."""
    try:
        out, errors = process.communicate(timeout=timeout)
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun then ends its ranks, which are in sessions of their own
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdout.close()
        process.stderr.close()
    assert status in (None, process.returncode), f"exit status {process.returncode}\n{out}\n{errors}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, errors)


def python(*arguments, timeout=180, status=0, **options):
    """Run Python with these arguments."""
    return finish(start(*arguments, **options), timeout, status)


def torchrun_arguments(ranks, port=None):
    port = port or free_port()
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def torchrun(ranks, function, *arguments, backend="gloo", timeout=180, warm=OPTIMIZERS):
    """Call a module-level function on each rank, and return their results. `backend=None` starts no group."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function.__module__, function.__name__, arguments, backend)))
        command = *torchrun_arguments(ranks), "-m", "tests.launch", folder
        python(*command, timeout=timeout, warm=warm, gpus=backend == "nccl")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def _be_a_rank(folder):
    import torch.distributed as dist

    module, name, arguments, backend = pickle.loads(Path(folder, "call").read_bytes())
    if backend:
        dist.init_process_group(backend)
    result = getattr(importlib.import_module(module), name)(*arguments)
    Path(folder, os.environ["RANK"]).write_bytes(pickle.dumps(result))
    if dist.is_initialized():
        dist.barrier()
        gc.collect()  # a DDP wrapper that outlives its group can hang the exit
        dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(sys.argv[1])
