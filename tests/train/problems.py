"""Small fitting problems, and their answers from one process with everything in memory."""

import numpy as np
import pytest
import torch

import shardstore
from tools import workloads

ROWS = 101


def force_field_batches(count):
    """Pre-made batches whose loss takes second derivatives. The second lacks an element."""
    rng = np.random.default_rng(0)
    return [workloads._fingerprint_batch({"H": 0 if n == 1 else 2 + n, "Pd": 3}, rng) for n in range(count)]


def rows():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, 3, dtype=torch.float64, generator=generator)
    return {"id": torch.arange(ROWS), "x": x, "y": torch.sin(x.sum(1, keepdim=True))}


def write_rows(path):
    with shardstore.Writer(path) as writer:
        writer.add_rows(rows())
    return shardstore.open(path)


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1)).double()


def mean_error(model, batch):
    error = model(batch["x"]) - batch["y"]
    return {"loss": error.square().mean(), "absolute": error.abs().mean()}


def decay(model):
    return 0.01 * sum(parameter.square().sum() for parameter in model.parameters())


def mean_closure(model, store, batch_size=8, **options):
    data = shardstore.ShardDataset(store, batch_size=batch_size)
    return shardstore.FullBatch(model, lambda batch: mean_error(model, batch), data, reduction="mean", **options)


def logarithm(store, loss=lambda weight: (weight.log() + 3).square()):
    """One weight, whose first step down from 0.5 leaves the loss's domain."""
    model = torch.nn.ParameterList([torch.tensor(0.5, dtype=torch.float64)])
    data = shardstore.ShardDataset(store, batch_size=64)
    return model, shardstore.FullBatch(model, lambda batch: loss(model[0]), data, reduction="mean")


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def outcome(closure, model):
    """Return a closure's loss and gradient."""
    return float(closure()), flat(parameter.grad for parameter in model.parameters())


def in_memory(loss, model):
    """Return the same for a loss that was worked out in one piece."""
    return float(loss.detach()), flat(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))


def assert_close(got, expected, tolerance=1e-12):
    assert got[0] == pytest.approx(expected[0], rel=tolerance, abs=0)
    assert (got[1] - expected[1]).norm() <= tolerance * expected[1].norm()


def auc(scores, labels):
    return float((scores[labels][:, None] > scores[~labels]).double().mean())
