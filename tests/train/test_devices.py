"""What can be checked of the GPU paths without one."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from shardstore import ShardDataset, gather, moments
from shardstore.distributed.group import Group
from shardstore.train.vector import Vector
from tests.stores import numbered


@pytest.mark.parametrize(
    ("config", "device", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda:0"),  # also what init_process_group() chooses on a host with GPUs
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "None"),
        ("cpu:gloo,cuda:gloo", "cuda:1", "None"),
    ],
)
def test_nccl_is_recognised_in_a_group_that_chose_its_own_backend(config, device, expected):
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert Group(None, None).exchange(1) == [1]
        with mock.patch.object(dist, "get_backend_config", return_value=config):
            assert str(Group(None, torch.device(device))._device) == expected
    finally:
        dist.destroy_process_group()


class NoFloat64(torch.Tensor):
    """Like a tensor on MPS, it must be moved before it is cast."""

    device = torch.device("mps")

    def to(self, *arguments):
        assert torch.float64 not in arguments
        return self.as_subclass(torch.Tensor).to(*arguments)


def test_gradients_are_moved_before_they_are_cast():
    vector = Vector([torch.zeros(2)])
    vector.add([torch.ones(2).as_subclass(NoFloat64)], 3)
    assert vector.flat.tolist() == [3, 3]


class Moves(TorchFunctionMode):
    """Counts the moves of tensors from the meta device, which has no values: any other look at them fails."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        leaves = function is torch.Tensor.cpu or (function is torch.Tensor.to and str(arguments[1]) == "cpu")
        if leaves and arguments[0].is_meta:
            self.count += 1
            return torch.zeros_like(arguments[0], device="cpu")
        return function(*arguments, **options or {})


@pytest.mark.parametrize(("call", "limit", "moves"), [(moments, 1, 5), (gather, 2**26, 1), (gather, 6000, 4)])
def test_results_do_not_leave_their_device_batch_by_batch(tmp_path, monkeypatch, call, limit, moves):
    monkeypatch.setattr("shardstore.train.gather._GROUP_BYTES", limit)
    data = ShardDataset(numbered(tmp_path, 160), batch_size=4)
    with Moves() as counted:
        found = call(lambda batch: batch["x"].to("meta"), data)
    assert counted.count == moves
    assert (len(found) if call is gather else found.count) == 160
