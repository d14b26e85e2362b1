"""How much a pass may read ahead. Sizes are upper bounds from the manifest, so they hold for any order."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.sizes import KIB, MIB, format_size
from ..columns.schema import Tally
from ..errors import printable
from ..files import RemoteFolder
from ..formats.entry import most_of
from ..plan.orders.order import Order
from ..store.catalog import GROUP_BYTES
from ..store.stored import wide_index_bytes
from ..store.view import View
from ..tree.leaves import WORDS, carrier, is_numeric

DEFAULT_MEMORY = 256 * MIB

_LOADS_AHEAD, _STEPS_AHEAD = 4, 6  # where a load is one step, it is often small. More only evens out hiccups.
_CUTS_AHEAD = 4
# Steps are cut together up to these sizes. Tiny ones always are, within the 64 MiB that the promise allows besides.
_CUT_BYTES, _CUT_STEPS, _FREE_CUT_BYTES = 16 * MIB, 512, 256 * KIB
_DEVICE_CUT_BYTES, _DEVICE_CUTS_AHEAD = 64 * MIB, 2  # the loop's thread pays for each cut, whatever its size
_ARRAY_BYTES, _DEVICE_ARRAY_BYTES = 150, 600  # of an array in a batch, besides its values. A GPU gives 512 at least.
FREE_STAGING_BYTES = 16 * MIB  # of pinned memory, within the 64 MiB that the promise allows besides
_READ_BLOCKS = 16  # unshuffled, a read covers this many, so the block that two reads share adds little
_OBJECT_BYTES = 400  # of one Python value with its tensor
_TEXT_BYTES = 100  # of a string in a batch, besides its text
_WORD_GROWTH, _LIST_GROWTH = 24, 4  # a list in Python over its stored bytes: of the shortest words, and of numbers
_REQUEST_COPIES = 4  # of its bytes that a remote request under way can hold
_STRETCH_BYTES = 48 * MIB  # the most that several steps are read together
_SHARD_BYTES = 2048  # the plan's share of one shard
_PIECE_BYTES = 512  # the bookkeeping to read one field of one block


class Demand(NamedTuple):
    """What the dataset's options need."""

    batch_samples: int
    batch_bytes: int | None  # where limits give a better bound than the count does
    single: bool  # samples are handed out one by one
    collated: bool  # by the user, from samples that are Python objects
    copies: int  # batches held besides the one being made, for workers
    plan_bytes: int
    place_bytes: int = 0  # more for each sample of a load
    padded_bytes: int | None = None  # of a batch that is padded; 0 where only its count of samples bounds it
    limits_bytes: int = 0  # the part of `plan_bytes` that a batch_limit takes
    is_staged: bool = False  # finished batches are copied to pinned memory
    on_device: bool = False  # a GPU cuts them
    by_step: bool = False  # each step must be cut by itself
    on_demand: bool = False  # and only when it is asked for, since nothing bounds its size


@dataclass(frozen=True)
class MemoryBudget:
    """A pass's depths of reading ahead."""

    memory: int
    batch_samples: int
    steps_per_load: int  # 0 where there are windows
    first_steps: int  # those of the first load
    load_bytes: int
    loads_ahead: int
    steps_per_cut: int
    cut_bytes: int  # of their samples, unless they are one step's
    cuts_ahead: int  # 0: steps are cut when they are asked for
    is_uniform: bool  # all samples have one size
    requests: int  # under way at once, for remote stores


class _Sizes:
    """Bounds on the memory of any k samples of a view."""

    def __init__(self, view: View, order: Order, place_bytes: int) -> None:
        self.count, repeats = order.length, not view.sorted().ascending
        schema, fields, entries = view.catalog.schema, view.assembler.fields, view.catalog.entries
        tallies = schema.selected(fields)
        histogram: Counter[int] = Counter()
        for size, count in (pair for entry in entries for pair in entry.sizes):
            histogram[size] += (len(view) if repeats else count) * order.most_copies
        self.largest = max(histogram, default=0)
        if fields is not None and schema.complete:
            self.largest = min(self.largest, sum(tally.largest for tally in tallies) + schema.common_bytes)
        self.histogram = sorted(((min(size, self.largest), count) for size, count in histogram.items()), reverse=True)
        self.nodes = max((entry.nodes for entry in entries), default=0)
        listed = schema.complete or fields is not None or not any(entry.layout for entry in entries)
        self.columns = min(len(tallies) + 2, 320) if listed else max(self.nodes, len(tallies))
        self.structured = not all(entry.layout for entry in entries)  # samples have their own structures, or pools
        self.uniform = len({entry.layout for entry in entries}) <= 1 and not self.structured
        self.uniform &= not any("choices" in entry.requires for entry in entries)
        self.ragged = any(None in tally.shape for tally in tallies)
        self.widened = _widened(tallies)
        self.texts = sum(tally.type.family == "text" for tally in tallies)
        self.words = sum(tally.largest for tally in tallies if tally.type == WORDS)  # at most, in one sample
        self.listed = sum(tally.largest for tally in tallies if tally.type.family == "list") - self.words
        # Shapes and bounds of ragged values, the places of mixed samples, and the numbers of scattered ones.
        shapes = sum(16 * (2 + len(tally.shape)) for tally in tallies if None in tally.shape)
        self.is_cut = view.catalog.is_cut
        shapes *= not self.is_cut  # whose entries count them
        self.overhead = min(shapes, 64 * self.columns) + 128 * (not self.uniform) + 48 * view.scattered + place_bytes
        self.mean = self.of(len(view) * order.most_copies) / max(1, len(view) * order.most_copies)
        self.blocks = [entry.block for entry in entries] or [1]
        blocks = (size for e in entries for size in (e.block_bytes, *(size for _, size in e.large_blocks)))
        self.largest_block = max(blocks, default=0)

    def of(self, samples: int) -> int:
        return self.overhead * samples + most_of(self.histogram, samples)


def _widened(tallies: Sequence[Tally]) -> int:
    """Return the most bytes that a sample has in the fields whose numbers differ in width, once all are the widest."""
    found: dict[object, list[tuple[int, int]]] = defaultdict(list)
    for tally in tallies:
        if is_numeric(tally.type):
            found[tally.path].append((size := carrier(tally.type).itemsize, tally.largest // size))
    mixed = (own for own in found.values() if min(own)[0] < max(own)[0])
    return sum(max(own)[0] * max(items for _, items in own) for own in mixed)


class _LoadSize(NamedTuple):
    """What is read at once."""

    nbytes: int
    samples: int
    steps: int = 0  # 0 for a window


def _window(order: Order, window: int, sizes: _Sizes) -> _LoadSize:
    nbytes, held = order.largest_window(window)
    return _LoadSize(min(nbytes + sizes.overhead * held, sizes.of(held) + order.place_bytes * held), held)


def _stretch(sizes: _Sizes, samples: int, batch: int, room: int) -> _LoadSize:
    """Choose how many steps to read together. `room` is worth using where each read has a high price."""
    mean, block = max(1.0, sizes.mean), max(sizes.blocks)
    typical = max(1.0, min(samples, batch / mean))
    steps = math.ceil(_READ_BLOCKS * block / typical) if block > 1 else int(MIB / mean / typical)
    steps = max(1, min(max(steps, int(room / mean / typical)), math.ceil(sizes.count / typical)))
    while steps > 1 and min(steps * batch, sizes.of(steps * samples)) > _STRETCH_BYTES:
        steps //= 2
    held = min(sizes.count, steps * samples)
    return _LoadSize(min(steps * batch, sizes.of(held)), held, steps)


def _batch(sizes: _Sizes, demand: Demand) -> tuple[int, int]:
    """Return the most samples and the most bytes in a batch."""
    samples = max(1, min(demand.batch_samples, sizes.count))
    if demand.batch_bytes is None:
        return samples, sizes.of(samples)
    return samples, min(sizes.of(samples), demand.batch_bytes + 2 * sizes.overhead * samples)


def _besides(view: View, sizes: _Sizes, demand: Demand, load: _LoadSize) -> int:
    """Return what a pass holds besides one load."""
    samples, batch = _batch(sizes, demand)
    pieces = min(load.samples, load.samples // min(sizes.blocks) + 2, max(64, load.nbytes // (4 * KIB)))
    total = demand.plan_bytes + pieces * sizes.columns * _PIECE_BYTES + _SHARD_BYTES * len(sizes.blocks)
    total += wide_index_bytes(view.catalog.entries, pieces)
    if view.scattered:  # picked from whole blocks, joined, then perhaps put in order
        picked_from = min(GROUP_BYTES + sizes.largest_block, sum(entry.bytes for entry in view.catalog.entries))
        total += load.nbytes + picked_from * (max(sizes.blocks) > 1)
    cut = 0 if load.steps == 1 else 1 if demand.single or load.steps else 2  # one that spans two windows is joined
    total += batch * (cut + demand.copies)
    if not sizes.uniform and not demand.single:  # values of several types are cast, joined, and put in order
        total += max(2 * batch, 3 * _widened_batch(sizes, demand))
    made = _made(sizes, demand)
    if not demand.single and (
        demand.padded_bytes is not None or (load.steps == 1 and sizes.ragged and not demand.collated)
    ):
        total += made * (1 + demand.copies)
    total += max(0, made - FREE_STAGING_BYTES) * demand.is_staged
    return total + _objects(sizes, demand, samples, batch)


def _objects(sizes: _Sizes, demand: Demand, samples: int, nbytes: int) -> int:
    """Return what some samples take as Python's values."""
    built = demand.collated or sizes.structured
    total = (
        _WORD_GROWTH * min(nbytes, samples * sizes.words) + _LIST_GROWTH * min(nbytes, samples * sizes.listed) * built
    )
    return total + samples * (_OBJECT_BYTES * sizes.nodes if built else _TEXT_BYTES * sizes.texts)


def _widened_batch(sizes: _Sizes, demand: Demand) -> int:
    samples, batch = _batch(sizes, demand)
    return min(samples * sizes.widened, 8 * batch)


def _made(sizes: _Sizes, demand: Demand) -> int:
    """Return the most bytes of a finished batch."""
    samples, batch = _batch(sizes, demand)
    made = batch if demand.padded_bytes is None else min(demand.padded_bytes or 2**62, samples * sizes.largest)
    return made if demand.single else max(made, _widened_batch(sizes, demand))


def _cuts(sizes: _Sizes, demand: Demand, spare: int, load: int) -> tuple[int, int, int, int]:
    """Return the steps and the bytes of a cut, how many to make ahead, and the memory that all those take."""
    if demand.on_demand:
        return 1, 0, 0, 0
    samples, batch = _batch(sizes, demand)
    # Values of several types are copied twice more. Those of Python's own come on top of their bytes.
    growth = 1 if sizes.uniform else 3
    besides = (_DEVICE_ARRAY_BYTES if demand.on_device else _ARRAY_BYTES) * sizes.columns
    besides += _objects(sizes, demand, samples, batch) + sizes.overhead * samples
    largest = besides + growth * _made(sizes, demand)  # of one step
    most, depth = (_DEVICE_CUT_BYTES, _DEVICE_CUTS_AHEAD) if demand.on_device else (_CUT_BYTES, _CUTS_AHEAD)
    # What a device cannot cut is staged, in buffers with room to spare that stay taken until they have been copied.
    times = 2 if demand.on_device and (sizes.ragged or sizes.is_cut or not sizes.uniform) else 1
    # With a third load, one is planned while another is decoded. That is worth cutting each in three.
    if demand.on_device and (beside_third := (spare - load) // depth // times) >= load // 3:
        most = min(most, beside_third)
    share = max(_FREE_CUT_BYTES, min(most, max(spare // _CUTS_AHEAD, min(spare, largest))))
    if sizes.ragged and demand.padded_bytes is None:  # the bytes that each cut really has are counted
        steps = max(1, min(_CUT_STEPS, share // 4 // besides))
        nbytes = (share - steps * besides) // growth
    else:
        steps = max(1, min(_CUT_STEPS, share // largest))
        nbytes = steps * batch
    steps = 1 if demand.by_step else steps
    held = largest if steps == 1 else max(share, largest)
    ahead = min(depth, 1 + (spare + _FREE_CUT_BYTES * _CUTS_AHEAD) // held)
    return steps, nbytes, ahead, max(0, times * (ahead - (steps == 1)) * held - _FREE_CUT_BYTES * _CUTS_AHEAD)


def _advice(view: View, sizes: _Sizes, demand: Demand, window: int, least: Callable[[Demand, int], int]) -> str:
    """Return the end of a refusal: the changes that would lower the least by a good part, the best first."""
    limited, needed = demand.batch_bytes is not None, least(demand, window)
    smaller = "lower batch_limit" if limited else "lower batch_size"
    if sizes.ragged and not limited:
        smaller += ' (a batch is counted as if it held the largest samples: batch_limit={"bytes": ...} caps it)'
    # Not a batch of one: the smallest batches are read many at a time, which can take more again.
    quarter = demand._replace(
        batch_samples=min(demand.batch_samples, sizes.count) // 4,
        batch_bytes=demand.batch_bytes and max(sizes.largest, demand.batch_bytes // 4),
    )
    left = {smaller: least(quarter, window), "lower shuffle_window": least(demand, 1)}
    if limited:
        plan = f"use batch_size in place of batch_limit, whose plan takes {format_size(demand.limits_bytes)}"
        left[plan] = needed - demand.limits_bytes
    if demand.copies > 1:
        left["do without num_workers, which hold batches too"] = least(demand._replace(copies=0), window)
    worth = max(MIB, needed // 5)
    changes = [change for change in sorted(left, key=left.__getitem__) if needed - left[change] >= worth]
    cause = f" One sample takes up to {format_size(sizes.largest)}." * (sizes.largest >= worth)
    return "".join(f", or {change}" for change in changes) + f".{cause}"


def plan_budget(view: View, order: Order, window: int, demand: Demand, memory: int | None) -> MemoryBudget:
    """Return the depths that fit `memory`."""
    sizes = _Sizes(view, order, demand.place_bytes)
    samples, batch = _batch(sizes, demand)
    largest_chunk = min(sizes.largest_block, 2 * MIB) * (max(sizes.blocks) > 1)
    request = _REQUEST_COPIES * max(RemoteFolder.request_bytes, largest_chunk)
    requests = min(view.catalog.concurrency, 2)

    windowed = order.windowed

    def smallest_load(demand: Demand, window: int) -> _LoadSize:
        if windowed:
            return _window(order, window, sizes)
        return _stretch(sizes, *_batch(sizes, demand), 0)

    def least_with(load: _LoadSize, demand: Demand = demand) -> int:
        return math.ceil((load.nbytes + _besides(view, sizes, demand, load) + requests * request) / MIB) * MIB

    load = smallest_load(demand, window)
    least = least_with(load)
    if memory is not None and memory < least:
        advice = _advice(
            view, sizes, demand, window, lambda less, window: least_with(smallest_load(less, window), less)
        )
        raise ValueError(
            f"memory={memory:,} bytes is too small for {printable(view.catalog.name)}: the least that works is "
            f'{least // MIB}MiB ({least} bytes). Pass memory="{least // MIB}MiB" or more{advice}'
        )
    memory = max(DEFAULT_MEMORY, least) if memory is None else memory
    # Fewer, larger reads pay where each waits for a server, or where a subset's order makes each touch every block.
    # So they do where each is a small transfer, for which the loop's thread makes as many calls as for a large one.
    is_small_transfer = demand.on_device and load.nbytes < memory // 16
    if not windowed and (view.catalog.concurrency or is_small_transfer or not view.ascending):
        larger = _stretch(sizes, samples, batch, memory // 8)
        load = larger if least_with(larger) + larger.nbytes <= memory else load
    spare, each = memory - least_with(load) + order.passing_bytes, max(1, load.nbytes)
    # A second load matters most, then requests to a server, then cuts that are made ahead, then further loads.
    loads = 1 + (spare >= each)
    spare -= (loads - 1) * each
    more = min(view.catalog.concurrency - requests, spare // request)
    spare -= more * request
    steps, nbytes, cuts, held = _cuts(sizes, demand, spare, each)
    if load.steps == 1:  # its cut takes the place of a load
        steps, held, cuts = 1, 0, 0 if demand.single or demand.collated or demand.on_demand else _STEPS_AHEAD
        each = max(each, _made(sizes, demand))
    spare = max(0, spare - held)
    loads += min((_STEPS_AHEAD if load.steps == 1 else _LOADS_AHEAD) - loads, spare // each)
    room, is_uniform = load.nbytes + sizes.columns * KIB, sizes.uniform and not sizes.ragged
    first = math.ceil(load.steps / 8) if demand.on_device else load.steps  # a device's loads are large, and it waits
    return MemoryBudget(
        memory, samples, load.steps, first, room, loads, steps, nbytes, cuts, is_uniform, requests + more
    )
