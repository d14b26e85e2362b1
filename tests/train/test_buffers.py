"""BatchNorm, and what else a forward does to its model."""

import pytest
import torch
from torch import nn

from shardstore import FullBatch, ShardDataset
from tests.stores import assert_same, write

from . import problems
from .problems import assert_close, in_memory, mean_closure, mean_error, network, outcome


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return problems.write_rows(tmp_path_factory.mktemp("rows") / "store")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.jit.script], ids=["plain", "scripted"])
def test_batch_norm_is_refused_by_name_for_as_long_as_it_trains(store, wrap):
    model = network().insert(1, wrap(nn.BatchNorm1d(6).double()))
    closure = mean_closure(model, store)
    for call in (closure, closure.evaluate, closure.minimize):
        with pytest.raises(ValueError, match=r"BatchNorm layer 1 .*eval\(\)"):
            call()
    assert model[1].num_batches_tracked == 0
    model.eval()
    assert_close(outcome(closure, model), in_memory(mean_error(model, problems.rows())["loss"], model))


def test_batch_norm_without_running_statistics_is_refused_in_any_mode(store):
    with pytest.raises(ValueError, match="Give it running statistics"):
        mean_closure(network().insert(1, nn.BatchNorm1d(6, track_running_stats=False)).eval(), store)()


class Changing(nn.Module):
    """Replaces one buffer, resizes another, and grows a cache whose length it notes."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(0))
        self.ones, self.length = nn.Buffer(torch.ones(1, 1), persistent=False), 1

    def forward(self, x):
        self.calls = self.calls + 1
        self.seen.resize_(len(x)).fill_(1)
        if len(x) > self.length:
            self.ones, self.length = torch.ones(len(x), 1), len(x)
        return x * self.ones[: len(x)].view(len(x), 1)


def test_evaluate_changes_no_buffer_and_a_gradient_does_as_a_plain_loop(tmp_path):
    model, fails = network().insert(1, nn.BatchNorm1d(6).double()).append(Changing()), []
    batches = [{name: values[part::2] for name, values in problems.rows().items()} for part in range(2)]

    def loss_fn(batch):
        return mean_error(model, batch)["loss"] * (1 / (not fails))

    closure = FullBatch(model, loss_fn, ShardDataset(write(tmp_path, batches)), reduction="sum")
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert closure.evaluate() == closure.evaluate()
    fails.append(True)
    with pytest.raises(ZeroDivisionError):
        closure.evaluate()
    assert_same(dict(model.state_dict()), before)
    fails.clear()
    got = outcome(closure, model)
    assert model[1].num_batches_tracked == model[-1].calls == 2
    assert_close(got, in_memory(sum(map(loss_fn, batches)), model))


def test_batch_norm_is_refused_if_the_loss_turns_training_on(store):
    model = network().insert(1, nn.BatchNorm1d(6).double()).eval()
    closure = FullBatch(
        model, lambda batch: mean_error(model.train(), batch), ShardDataset(store, batch_size=10), reduction="mean"
    )
    with pytest.raises(ValueError, match="BatchNorm layer 1"):
        closure()
