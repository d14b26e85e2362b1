"""What can be checked of the GPU paths without one."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardstore.distributed.group import Group
from shardstore.train.vector import Vector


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
