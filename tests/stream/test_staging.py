"""The staging logic on the CPU, over a link whose copies happen as late as CUDA's rules allow."""

import threading
from dataclasses import dataclass

import pytest
import torch
from torch_geometric.data import Batch, Data

import shardstore
from shardstore.stream import pipeline
from shardstore.stream.staging import Stager
from tests.stores import assert_same, numbered


class LazyLink:
    """A copy reads its source only when something waits for it, so a buffer refilled too soon gives wrong data."""

    device = torch.device("cpu")

    def __init__(self):
        self.copies, self.done, self.buffers, self.made, self.recorded = [], 0, 0, [], []
        self.lock = threading.Lock()

    def pinned(self, size):
        self.buffers += 1
        return torch.empty(size, dtype=torch.uint8)

    def empty(self, like):
        self.made.append(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_())
        return self.made[-1]

    def copy(self, source, target):
        self.copies.append((source, target))

    def mark(self):
        return len(self.copies)

    def wait(self, event):
        with self.lock, torch.inference_mode():
            for source, target in self.copies[self.done : event]:
                target.copy_(source)
            self.done = max(self.done, event)

    def hand_over(self, event, tensors):
        self.wait(event)
        self.recorded += tensors


@dataclass
class Pair:
    left: torch.Tensor
    name: str


def make_batch(seed):
    torch.manual_seed(seed)
    record = shardstore.Record(fps={"H": torch.randn(seed + 1, 5, dtype=torch.float64, requires_grad=True)}, n=3)
    odd = [torch.rand(7) > 0.5, torch.randn(3, 9).bfloat16().T, torch.tensor(seed), torch.empty(0, 2)]
    return {"large": torch.randn(1000), "record": record, "odd": odd, "pair": (Pair(torch.randn(2), "a"), None)}


@pytest.mark.parametrize("segment", [3, 64, 1000, 100_000])
def test_batches_arrive_whole_through_reused_buffers(segment):
    link = LazyLink()
    for seed, batch in enumerate(Stager(link, (), segment).run(map(make_batch, range(12)))):
        assert_same(batch, make_batch(seed))
        assert batch["record"].fps["H"].is_leaf
        assert any(batch["pair"][0].left is tensor for tensor in link.made)
    assert (seed, link.buffers) == (11, 4)
    assert list(map(torch.Tensor.data_ptr, link.recorded)) == list(map(torch.Tensor.data_ptr, link.made))


def test_graphs_are_staged_and_still_unbatch():
    graphs = [Data(x=torch.randn(n, 2), edge_index=torch.randint(n, (2, 5)), name=str(n)) for n in (3, 4)]
    link, original = LazyLink(), Batch.from_data_list(graphs)
    (batch,) = Stager(link, (), 16).run(iter([original]))
    assert {id(batch[key]) for key in ("x", "edge_index", "batch", "ptr")} == set(map(id, link.made))
    assert batch.x is not original.x
    assert_same(batch[1].to_dict(), graphs[1].to_dict())


def test_one_batch_is_ahead_and_an_error_waits_for_its_turn():
    started = []

    def batches():
        for number in range(3):
            started.append(number)
            yield torch.tensor([number])
        raise KeyError("late")

    link, seen = LazyLink(), []
    with pytest.raises(KeyError, match="late"):
        seen.extend((int(batch), len(started)) for batch in Stager(link, ()).run(batches()))
    assert seen == [(0, 2), (1, 3), (2, 3)]


def test_closing_waits_for_copies_under_way():
    link = LazyLink()
    staged = Stager(link, ()).run(map(make_batch, range(5)))
    next(staged)
    staged.close()
    assert link.done == len(link.copies) > 0


def test_another_device_gets_every_tensor(tmp_path):
    data = shardstore.ShardDataset(numbered(tmp_path / "s", 10), batch_size=4, device="meta")
    assert [(batch["x"].device.type, len(batch["id"])) for batch in data] == [("meta", 4), ("meta", 3), ("meta", 3)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_without_one_says_so(tmp_path):
    with pytest.raises(ValueError, match="needs a GPU"):
        shardstore.ShardDataset(numbered(tmp_path / "s", 1), device="cuda")


def test_a_bare_cuda_stays_the_gpu_of_the_first_pass(tmp_path, monkeypatch):
    """Using a GPU initialises CUDA, whose current device is then 0 on every rank that has not set it."""
    used = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(used))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(pipeline, "to_device", lambda batches, device, _: (used.append(device) or b for b in batches))
    data = shardstore.ShardDataset(numbered(tmp_path / "s", 4), batch_size=4, shuffle=True, device="cuda")
    list(data), list(data), shardstore.gather(lambda batch: batch["id"], data)
    assert used == [torch.device("cuda", 1)] * 3


def test_copies_run_on_another_thread_and_keep_the_order_of_axes():
    link, threads = LazyLink(), set()
    link.copy = lambda *pair: threads.add(threading.get_ident()) or link.copies.append(pair)
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    with torch.inference_mode():
        (batch,) = Stager(link, (), 64).run(iter([[images, images[:, :, ::2], torch.ones(1).expand(3)]]))
    assert_same(batch, [images, images[:, :, ::2], torch.ones(3)])
    assert all(one.is_contiguous(memory_format=torch.channels_last) for one in batch[:2])
    assert len(threads - {threading.get_ident()}) == len(threads) == 1


def test_a_transform_may_use_one_buffer_again():
    buffer = torch.empty(100_000)
    staged = Stager(LazyLink(), (), 1000).run(buffer.fill_(n) for n in range(9))
    assert [batch.unique().tolist() for batch in staged] == [[n] for n in range(9)]
