"""The GPU's buffers and cut on the CPU, with the same torch operations, over a link that is as late as CUDA may be."""

import ctypes
import tempfile
import threading
import weakref
from collections import deque
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Data

import shardstore
from shardstore.record import map_movable
from shardstore.stream.device import pinned
from tests import strategies
from tests.stores import assert_same, numbered, write
from tests.stream.devices import CASES, Pair, dataset, plain, stores_in
from tools.bench.stand_in import Operations, PromptLink, standing_in


class Copy:
    """It lands when the stream waits for it, and its source must stay as it is until the host has."""

    def __init__(self, source=None, target=None):
        if source is not None:  # by its address, as a GPU does not keep it alive either
            self.source = np.frombuffer((ctypes.c_uint8 * len(source)).from_address(source.ctypes.data), np.uint8)
        self.target, self.sent = target, None if source is None else source.copy()

    def land(self):
        if self.target is not None:
            self.target.copy_(torch.from_numpy(self.source))
            self.target = None

    def query(self):
        return self.sent is None

    def synchronize(self):
        self.land()
        assert self.sent is None or np.array_equal(self.source, self.sent), "a buffer was filled again too soon"
        self.sent = None


class LateLink:
    device = torch.device("cpu")

    def __init__(self):
        self.copies, self.pinned, self.threads, self.devices = [], {}, set(), []

    def __call__(self, device):
        self.devices.append(device)
        return self

    def pin(self, memory):
        self.threads.add(threading.get_ident())
        self.pinned[memory.ctypes.data] = len(memory)

    def unpin(self, memory):
        del self.pinned[memory.ctypes.data]

    def stream(self):
        self.threads.add(threading.get_ident())
        return self

    def record_event(self):
        return Copy()

    def wait_event(self, event):
        event.land()

    def lend(self, tensor, stream):
        return tensor

    def copy(self, source, target, after):
        assert source.ctypes.data in self.pinned or not len(source)
        target.fill_(0xA5)  # as early as it may, it spoils what the window held
        self.copies.append(Copy(source, target))
        return self.copies[-1]


class Idle(deque):
    """Another thread may take a buffer the moment that it is back."""

    def __init__(self, link):
        self.link, self.too_soon = link, 0

    def append(self, buffer):
        address = buffer.array().ctypes.data
        self.too_soon += any(not one.query() and one.source.ctypes.data == address for one in self.link.copies[:])
        super().append(buffer)


@pytest.fixture
def link():
    with standing_in(LateLink()) as link:
        pinned.pinned_pool()._idle = idle = Idle(link)
        yield link
    assert not idle.too_soon, "a buffer came back with a copy under way"
    assert link.threads <= {threading.get_ident()}
    assert all(copy.query() for copy in link.copies), "a pass has ended with a copy under way"


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return stores_in(tmp_path_factory.mktemp("devices"))


@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_those_of_the_cpu(stores, link, case):
    batches = list(map(plain, dataset(stores, case, device="cuda:0")))
    assert_same(batches, list(map(plain, dataset(stores, case))))
    assert link.copies


@pytest.mark.parametrize("case", CASES)
def test_no_tensor_is_left_on_the_host(stores, case):
    devices = set()
    with standing_in(PromptLink("meta")):
        for batch in islice(dataset(stores, case, device="cuda:0"), 30):
            batch = batch[1] if CASES[case][1].get("with_index") else batch
            map_movable(batch, lambda tensor: devices.add(tensor.device.type) or tensor, [Pair])
    assert devices == {"meta"}


@settings(max_examples=60)
@given(st.lists(strategies.trees, min_size=1, max_size=3), st.lists(strategies.leaves, max_size=4), st.booleans())
def test_any_samples_are_those_of_the_cpu(trees, leaves, shuffle):
    with tempfile.TemporaryDirectory() as folder, standing_in(LateLink()):
        write(folder, [*trees, *({"a": leaf, "b": leaves[0]} for leaf in leaves)] * 2)
        store = shardstore.open(folder, classes=strategies.CLASSES)
        on_cpu, on_device = (shardstore.ShardDataset(store, shuffle=shuffle, device=one) for one in (None, "cuda:0"))
        assert_same(list(on_device), list(on_cpu))


def test_each_tensor_has_memory_of_its_own(stores, link):
    batches = [
        one for case in ("graphs", "padding", "pre-made batches") for one in dataset(stores, case, device="cuda")
    ]
    tensors = [one for batch in batches for _, one in batch.items() if torch.is_tensor(one) and one.numel()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)
    assert not any(tensor._is_view() for tensor in tensors)  # or detach_() would raise


class Holding:
    def __init__(self, n):
        self.x, self.lengths = torch.ones(3) * n, np.array([n])


class Moving(Holding):
    def to(self, device):
        self.x = self.x.to(device)
        return self


class Restoring(Holding):
    def __setstate__(self, state):
        vars(self).update(state, total=torch.from_numpy(state["x"].numpy().cumsum()))


class MovingGraph(Data):
    def to(self, device):
        return super().to(device, "x")


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("beside", [{}, {"y": np.ones(2)}])
def test_a_classs_own_code_gets_its_tensors_on_the_host(tmp_path, batch_size, beside):
    def found(cls, make):
        write(path := tmp_path / cls.__name__, [{**beside, "own": make(n)} for n in range(4)])
        *_, batch = shardstore.ShardDataset(shardstore.open(path, classes=[cls]), batch_size=batch_size, device="cuda")
        assert all(batch[name].is_meta for name in beside)
        return batch["own"]

    with standing_in(PromptLink("meta")):
        graph = found(MovingGraph, lambda n: MovingGraph(x=torch.ones(3), lengths=torch.tensor([n])))
        assert [(one.x.is_meta, one.lengths.is_cpu) for one in (found(Moving, Moving), graph)] == [(True, True)] * 2
        assert found(Restoring, Restoring).total.is_meta


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.full((n, 1000 + n), 1, "u1"),
        lambda n: strategies.Pair(torch.ones(n, 1000), n),
        lambda n: (Data(x=torch.ones(n, 1000)), torch.ones(1)),
        lambda n: {"file": bytes(1000 * n), "y": torch.ones(n, 1000)} if n else "nothing for a GPU",
    ],
    ids=["narrow items", "a namedtuple", "a graph", "bytes"],
)
def test_a_samples_bytes_are_sent_once(tmp_path, link, make):
    write(tmp_path, map(make, range(40)))
    store, sizes = shardstore.open(tmp_path, classes=strategies.CLASSES), []
    for sample in shardstore.ShardDataset(store, shuffle=True, device="cuda"):
        map_movable(sample, lambda tensor: sizes.append(tensor.nbytes) or tensor)
    assert sum(sizes) <= sum(len(copy.source) for copy in link.copies) <= 1.05 * sum(sizes)


def test_a_new_stream_of_the_loop_waits_before_it_builds_and_is_lent_all(stores):
    link, lent, other, before_wait = PromptLink(), [], PromptLink(), []
    link.lend = lambda tensor, stream: lent.append((tensor, stream)) or tensor
    other.wait_event = lambda event: before_wait.append(operations.count)
    with standing_in(link):
        next(batches := iter(shardstore.ShardDataset(stores["graphs"], batch_size=5, device="cuda")))
        link.stream = lambda: other
        with Operations() as operations:
            batch = next(batches)
        batches.close()
    assert (before_wait[0], operations.count > 0) == (0, True)  # y is cast as the batch is built
    tensors = [tensor for tensor, stream in lent if stream is other and tensor is not None]
    assert any(tensor is batch.x for tensor in tensors)
    assert any(tensor.dtype == torch.float64 for tensor in tensors)
    assert sum(tensor.dtype == torch.uint8 for tensor in tensors) >= 2  # of the load, and of the staged numbers


def test_an_empty_tensor_that_requires_a_gradient_is_a_leaf(stores, link):
    for options in ({}, {"transform": dict}):
        tensors = [
            sample["parts"]["H"] for sample in shardstore.ShardDataset(stores["large"], device="cuda:0", **options)
        ]
        assert [(one.is_leaf, one.requires_grad, not len(one)) for one in tensors] == [
            (1, 1, n % 3 == 0) for n in range(9)
        ]


@pytest.mark.parametrize(
    ("name", "options", "copies", "operations"),
    [
        ("rows", {"batch_size": 100, "shuffle": True}, 0.01, 0.2),
        ("graphs", {"batch_size": 10, "shuffle": True}, 0.1, 3),
        ("volumes", {"batch_size": 2, "shuffle": True}, 1, 5),
        ("pre-made", {"shuffle": True}, 0.05, 8),
        ("rows", {"batch_size": 999, "transform": dict}, 1, 11),
    ],
)
def test_a_batch_takes_few_copies_and_operations(stores, link, name, options, copies, operations):
    data = shardstore.ShardDataset(stores[name], device="cuda:0", **options)
    list(data)
    before = len(link.copies)
    with Operations() as counted:
        list(data)
    assert len(link.copies) - before <= copies * len(data)
    assert counted.count <= operations * len(data)


class Held(TorchDispatchMode):
    """Finds the most that tensors take at once, in the blocks of 512 bytes that a GPU gives."""

    def __init__(self):
        super().__init__()
        self.sizes, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if torch.is_tensor(tensor) and tensor.is_meta:
                self.sizes[storage] = -(-(storage := tensor.untyped_storage()).nbytes() // 512) * 512
        self.most = max(self.most, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rows", {"batch_size": 500}),
        ("rows", {"batch_size": 500, "transform": dict}),
        ("graphs", {"batch_size": 10}),
        ("texts", {"batch_size": 10, "collate": shardstore.Pad()}),
        ("pre-made", {}),
    ],
)
def test_the_device_holds_no_more_than_the_budget(stores, name, options, shuffle):
    with standing_in(PromptLink("meta")), Held() as held:
        options = {"shuffle": shuffle, "shuffle_window": "400kB", "memory": "2MiB", "device": "cuda:0", **options}
        deque(shardstore.ShardDataset(stores[name], **options), maxlen=0)
    assert 0 < held.most <= 2 << 20


def test_small_reads_in_order_share_a_transfer(tmp_path, link):
    store = write(tmp_path, (np.full(100_000, n, "f4") for n in range(40)))
    for options in ({}, {"shuffle": True}, {"batch_size": 4}):
        before, batches = len(link.copies), list(shardstore.ShardDataset(store, device="cuda:0", **options))
        assert_same(batches, list(shardstore.ShardDataset(store, **options)))
        assert len(link.copies) == before + 2  # the first is small


def test_buffers_are_pinned_once_and_within_the_budget(stores, link):
    data = shardstore.ShardDataset(
        stores["rows"], batch_size=500, shuffle=True, shuffle_window="1MB", memory="4MiB", device="cuda:0"
    )
    for _ in range(5):
        assert sum(len(batch["id"]) for batch in data) == 70_000
        assert sum(size for size in link.pinned.values() if size > 1 << 18) <= 4 << 20  # smaller ones hold numbers
    assert len({copy.source.ctypes.data for copy in link.copies}) < 12


def test_a_batch_that_spans_windows_is_joined_where_it_is_sent_from(tmp_path, link):
    options = {"batch_size": 30_000, "shuffle": True, "shuffle_window": "2MiB", "memory": "18MiB"}
    store = numbered(tmp_path, 150_000, 62)
    assert_same(
        list(shardstore.ShardDataset(store, device="cuda", **options)), list(shardstore.ShardDataset(store, **options))
    )
    staging = [one for one in pinned.pinned_pool()._all if one.is_staging]
    assert [one.is_pinned for one in staging] == [True]


def test_a_joined_batch_that_outgrows_its_buffer_is_whole(tmp_path, link):
    """The widened values are staged behind the joined ones."""
    store = write(tmp_path, ({"x": np.full(500, n, "i2" if n else "i8"), "y": np.full(9, n)} for n in range(3000)))
    options = {"batch_size": 700, "shuffle": True, "shuffle_window": "300kB"}
    on_cpu, on_device = (shardstore.ShardDataset(store, device=one, **options) for one in (None, "cuda"))
    assert_same(list(on_device), list(on_cpu))


def test_the_least_memory_unpins_nothing_within_a_pass(tmp_path, link):
    """That would wait for the GPU."""
    link.unpin, options = None, {"batch_size": 4, "shuffle": True, "shuffle_window": "1500kB", "memory": "2MiB"}
    store = write(tmp_path, (np.ones(900 + n % 200, "f4") for n in range(2000)))
    assert sum(map(len, shardstore.ShardDataset(store, collate=shardstore.Pad(), device="cuda", **options))) == 2000


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 4, "transform": dict}])
def test_the_least_memory_is_that_of_the_cpu(stores, link, options):
    with pytest.raises(ValueError, match="the least that works is 2MiB"):
        shardstore.ShardDataset(stores["volumes"], memory=1, **options)
    assert len(list(shardstore.ShardDataset(stores["volumes"], memory="2MiB", device="cuda:0", **options))) == 3


def test_leaving_early_waits_for_the_copies_under_way(stores, link):
    next(iter(dataset(stores, "batches of large samples", device="cuda:0")))
    assert link.copies


def test_a_functions_tensors_keep_their_axes_and_may_be_used_again(stores, link):
    buffer, images = torch.empty(100_000), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)

    def transform(batch):
        return buffer.fill_(batch["label"][0]), images, images[:, :, ::2], torch.ones(1).expand(3)

    with torch.inference_mode():
        batches = list(shardstore.ShardDataset(stores["volumes"], batch_size=1, transform=transform, device="cuda:0"))
    assert [batch[0].unique().tolist() for batch in batches] == [[n] for n in range(11)]
    assert_same(batches[0][1:], (images, images[:, :, ::2], torch.ones(3)))
    assert all(one.is_contiguous(memory_format=torch.channels_last) for one in batches[0][1:3])


def test_a_bare_cuda_stays_the_gpu_of_the_first_pass(tmp_path, monkeypatch, link):
    """Using a GPU initialises CUDA, whose current device is then 0 on every rank that has not set it."""
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(link.devices))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    data = shardstore.ShardDataset(numbered(tmp_path / "s", 4), batch_size=4, shuffle=True, device="cuda")
    list(data), list(data), shardstore.gather(lambda batch: batch["id"], data)
    assert link.devices == [torch.device("cuda", 1)] * 3


def test_another_device_gets_every_tensor(tmp_path):
    data = shardstore.ShardDataset(numbered(tmp_path / "s", 10), batch_size=4, device="meta")
    assert [(batch["x"].device.type, len(batch["id"])) for batch in data] == [("meta", 4), ("meta", 3), ("meta", 3)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_without_one_says_so(tmp_path):
    with pytest.raises(ValueError, match="needs a GPU"):
        shardstore.ShardDataset(numbered(tmp_path / "s", 1), device="cuda")
