"""The loader."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..base.sizes import parse_size, whole_number
from ..distributed.agreement import Agreement, agreement_of
from ..distributed.rank import Rank, Sharing, group_rank, variable
from ..files import PathLike
from ..plan.position import Position
from ..plan.schedule import Schedule
from ..plan.state import batching_to_json, decode_state, encode_state
from ..store.store import Store, open, view_of
from ..store.versions import earlier_version
from .accelerate import watch_schedulers
from .epochs.cursor import Cursor, Pass
from .epochs.iterator import BatchIterator, Work
from .epochs.launch import Link, link_for_pickle, register
from .guards import explains_loader_arguments, refuse_batches_of_one_batch, refuse_second_sharding, refuse_skipping
from .options import DEFAULT_SEED, Options, parse_device, parse_limits, parse_weights
from .pipeline import Pipeline
from .stats import Stats

if TYPE_CHECKING:
    from .epochs.worker import Worker


class ShardDataset(IterableDataset[Any]):
    """Yields this rank's batches, ready for a model. It is the loader: it needs no DataLoader or sampler.

    Where a library insists on a DataLoader, give it `batch_size=None`.

    Args:
        store_or_url: A `Store`, or what `open` takes.
        batch_size: Samples in each of this rank's batches. With None, and no `batch_limit`, single samples.
        batch_limit: Fill batches up to every limit: "nodes", "edges", "bytes", or a field's name for its length.
        shuffle: A new order in each epoch.
        seed: Decides the shuffled orders and the functions' random draws. It must be the same on every rank.
            transformers' Trainer has a default.
        shuffle_window: Blocks are permuted, and then the samples within about this many bytes.
        tail: "even" for equal steps on all ranks, "exact" for never a repeat or a drop, "drop" for full batches only.
        memory: The most that streaming may hold. The default is 256 MiB, or the least that works.
        transform: Maps each batch.
        collate: Makes a batch from a list of samples, in place of stacking.
        num_workers: Processes for a `transform` or `collate` that spends its time in Python.
        device: Where batches go, ahead of the step that needs them.
        rank: With `world_size`, overrides torch.distributed and torchrun's variables.
        world_size: The number of ranks that share the samples.
        with_index: Yields `(indices, batch)`, with each sample's position in the given store.
        weights: One for each sample, or for each store of a list: how often they come, relative to each other.
        epoch_size: The samples that all ranks together get in an epoch. By default, as many as there are.
        global_batch_size: In place of `batch_size`: the samples of all ranks in a step, the same on any number of them.
        sample_transform: Maps each sample before batching, with random generators that are seeded for that sample.
        group: The data-parallel process group, or a one-dimensional DeviceMesh. Rank and world size are those in it.
    """

    @explains_loader_arguments
    def __init__(
        self,
        store_or_url: Store | PathLike | Sequence[Store | PathLike],
        *,
        batch_size: int | None = None,
        batch_limit: Mapping[str, int | str] | None = None,
        shuffle: bool = False,
        seed: int = DEFAULT_SEED,
        shuffle_window: int | str = "64MiB",
        tail: str = "even",
        memory: int | str | None = None,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        with_index: bool = False,
        weights: Any = None,
        epoch_size: int | None = None,
        global_batch_size: int | None = None,
        sample_transform: Callable[[Any], Any] | None = None,
        group: Any = None,
    ) -> None:
        self._view = view_of(store_or_url if isinstance(store_or_url, Store) else open(store_or_url))
        batch_size = None if batch_size is None else whole_number(batch_size, "batch_size", 1)
        self._options = Options(
            batch_size,
            parse_limits(batch_limit, batch_size),
            bool(shuffle),
            whole_number(seed, "seed"),
            parse_size(shuffle_window, "shuffle_window"),
            tail,
            None if memory is None else parse_size(memory, "memory"),
            transform,
            collate,
            whole_number(num_workers, "num_workers", 0),
            parse_device(device),
            Sharing(rank, world_size, group),
            bool(with_index),
            parse_weights(weights, self._view),
            None if epoch_size is None else whole_number(epoch_size, "epoch_size", 1),
            None if global_batch_size is None else whole_number(global_batch_size, "global_batch_size", 1),
            sample_transform,
        )
        if epoch_size and not len(self._view):
            raise ValueError(f"epoch_size is {epoch_size}, but the store has no samples")
        world = (self._options.rank or group_rank() or Rank(0, 1)).world
        self._pipeline = Pipeline(self._view, self._options)
        self._pipeline.budget(max(world, variable("WORLD_SIZE") or 1) if global_batch_size else world)
        self._pipeline.warn_of_oversized()
        self._cursor = Cursor()
        self._link: Link | None = None
        self._worker: Worker | None = None
        self._has_seed = seed is not DEFAULT_SEED
        self._warned, self._stats = False, Stats()
        self._full_passes: dict[bool, Pipeline] = {}
        self._settled_epoch: int | None = None
        self._looked_up: tuple[tuple[Pipeline, Rank, int], Schedule] | None = None
        self._refuse_empty_epochs(world)
        self._pipeline.refuse_unstackable(world)
        self._number = register(self)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has not its parent's stack.
        refuse_second_sharding(self._options.rank or group_rank())
        return vars(self) | {
            "_link": link_for_pickle(self._number),
            "_worker": None,
            "_looked_up": None,
            "_stats": Stats(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._number = register(self)

    def __repr__(self) -> str:
        options = self._options
        given = {"batch_size": options.batch_size, "global_batch_size": options.global_size}
        given |= {"epoch_size": options.epoch_size, "shuffle": options.shuffle, "num_workers": options.workers}
        parts = [f"{name}={value}" for name, value in given.items() if value]
        parts += [f"batch_limit={ {name: most for name, most in options.limits if name} }"] * bool(options.limits)
        parts += ["weights=..."] * (options.weights is not None) + [f"tail={options.tail!r}"] * (options.tail != "even")
        return f"ShardDataset({', '.join([repr(Store(self._view)), *parts])})"

    @property
    def dataset(self) -> Store:
        """The store, where code that was written for a DataLoader looks for it."""
        refuse_skipping()
        return Store(self._view)

    @property
    def batch_size(self) -> int | None:
        """The most samples in one of this rank's batches, if that is set."""
        return self._options.rank_size(self._rank().world)

    @property
    def num_samples(self) -> int:
        """The samples of all ranks in an epoch."""
        return self._pipeline.planner.order.length

    @property
    def stats(self) -> dict[str, Any]:
        """This rank's current or last pass: its `batches`, `samples` and `bytes_read`, the seconds that the loop
        `waited` for batches, and the `engine`: "native" or "python"."""
        return self._stats.to_dict()

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, where Lightning and loops written for a DistributedSampler look for it."""
        return _Sampler(self)

    @property
    def batch_sampler(self) -> Any:
        """Has what Lightning looks for there. DeepSpeed needs a number as `batch_size`, if only for its log."""
        return SimpleNamespace(batch_size=self.batch_size or 1, sampler=None)

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        watch_schedulers()
        rank = self._rank()
        self._refuse_empty_epochs(rank.world)
        epoch = self._own_cursor().upcoming().epoch
        return self._pipeline.planner.length(self._options.batching(rank.world), rank.number, epoch)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "a ShardDataset cannot be indexed: iterate it, or take one batch with next(iter(data)). To index or split "
            "the samples, use store = shardstore.open(url): store[i], store.subset() and store.random_split()."
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's `epoch`. The epoch of a state that was just loaded keeps its position."""
        self._own_cursor().set_epoch(whole_number(epoch, "epoch", 0))

    def indices(self, step: int, *, epoch: int | None = None) -> torch.Tensor | int:
        """Return what `with_index` gives this rank at a `step` of an unbroken `epoch`, by default the current or coming
        one. It reads no values, and changes nothing."""
        step, rank = whole_number(step, "step", 0), self._rank()
        epoch = self._own_cursor().epoch() if epoch is None else whole_number(epoch, "epoch", 0)
        asked = self._pipeline, rank, epoch
        if self._looked_up is None or self._looked_up[0] != asked:  # with batch_limit, a plan is dear
            self._looked_up = asked, self._plan(rank)(Position(epoch))
        if step >= (schedule := self._looked_up[1]).steps:
            raise IndexError(
                f"there is no step {step}: this rank has {schedule.steps:,} in epoch {epoch}, counted from 0"
            )
        positions = self._pipeline.positions(schedule, step)
        return positions.item() if self._options.single else torch.from_numpy(positions)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the open pass that last handed out a batch: small JSON, the same on every rank."""
        if (worker := self._in_worker()) is None:
            return encode_state(self._cursor.position(), self._settings)
        position, own = worker.state()  # torchdata's StatefulDataLoader asks each worker
        return encode_state(position, self._settings) | {"worker": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a `state`, on any number of ranks."""
        position = decode_state(state, self._settings, partial(earlier_version, self._view.catalog.stores))
        if (worker := self._in_worker()) is not None:
            worker.load(position, state.get("worker", {}), self._plan(self._rank())(position))
        elif "worker" in state:
            raise ValueError("this is the state of one DataLoader worker: load it through its StatefulDataLoader")
        else:
            self._cursor.load(position)

    def __iter__(self) -> Iterator[Any]:
        return BatchIterator(partial(self._begin, self._own_cursor().begun))

    def _begin(self, made_at: int) -> Work:
        rank, worker = self._rank(), self._in_worker()
        refuse_second_sharding(rank)
        if not self._options.single:
            refuse_batches_of_one_batch(self)
        self._refuse_empty_epochs(rank.world)
        cursor = worker.next_cursor() if worker else self._cursor
        own = cursor.begin(self._options.sharing.is_alone(), made_at)
        schedule = self._plan(rank)(own.start)
        self._refuse_stuck(own, schedule)
        if worker is None or (worker.number, cursor.begun) == (0, 1):
            self._warn_of_repeats(schedule)
        self._stats = Stats()
        if worker is not None:
            steps, on_last = worker.deal(own, schedule, self._options.shuffle)
            return Work(cursor, own, schedule, steps, self._pipeline, self._stats, None, on_last)
        steps, own.fewest = range(schedule.first, schedule.steps), schedule.fewest_steps - schedule.first
        return Work(cursor, own, schedule, steps, self._pipeline, self._stats, self._agreement(own.start), None)

    def _agreement(self, start: Position) -> Agreement | None:
        """Return the check that the other ranks make this same pass."""
        stream = self._settings | {"epoch": start.epoch, "position": [leg.steps for leg in start.segments]}
        stream["batching"] = batching_to_json(self._options.batching(self._rank().world))
        is_drawn = self._options.shuffle or self._pipeline.planner.order.resamples
        unused = ["fields"] if is_drawn else ["fields", "seed", "epoch", "shuffle_window"]
        return agreement_of(self._options.sharing, {name: stream[name] for name in stream if name not in unused})

    def _plan(self, rank: Rank) -> Callable[[Position], Schedule]:
        return partial(self._pipeline.planner.schedule, batching=self._options.batching(rank.world), rank=rank.number)

    def _refuse_empty_epochs(self, world: int) -> None:
        options, samples = self._options, self.num_samples
        name, size = (
            ("global_batch_size", options.global_size)
            if options.global_size
            else ("batch_size", options.batch_size or 1)
        )
        step = size if options.global_size else size * world
        if options.tail == "drop" and (0 < samples < step or step < world):
            raise ValueError(
                f'tail="drop" leaves {"some ranks" if step < world else "every epoch"} empty: there are {samples:,} '
                f"samples, and one step takes {step:,} ({name}={size} on {world} rank{'s' * (world > 1)}). "
                f'{"Raise" if step < world else "Lower"} {name}, or use tail="even".'
            )

    def _refuse_stuck(self, own: Pass, schedule: Schedule) -> None:
        if own.stuck and (self._options.shuffle or schedule.first or schedule.origin.segments):
            raise RuntimeError(
                f"this loop keeps leaving epoch {own.start.epoch} early, and would get the same batches "
                "again. One of several ranks cannot move on by itself, since it cannot know that the others left too. "
                "Call data.set_epoch(epoch) on every rank before each pass, or keep one iterator."
            )

    def _warn_of_repeats(self, schedule: Schedule) -> None:
        if schedule.repeats and not self._warned:
            self._warned = True
            warnings.warn(
                f"{schedule.remainder.count} samples do not give {schedule.batching.world} ranks equal steps, so "
                f'{schedule.repeats} of them repeat. tail="exact" never repeats one; "drop" leaves some out.',
                stacklevel=5,
            )

    def _in_worker(self) -> "Worker | None":
        """Return this copy's part, if it is in a DataLoader's worker."""
        if (info := get_worker_info()) is not None and self._worker is None:
            from .epochs.worker import Worker

            self._worker = Worker(self._cursor, self._link, info, self._options.batching(self._rank().world))
        return self._worker

    def _own_cursor(self) -> Cursor:
        return worker.cursor if (worker := self._in_worker()) else self._cursor

    def _rank(self) -> Rank:
        return self._options.sharing.rank()

    @property
    def _settings(self) -> dict[str, Any]:
        """What the order depends on, besides the position."""
        fields = self._view.assembler.fields
        return {
            "store": self._view.identity,
            "samples": len(self._view),
            "fields": None if fields is None else sorted(fields),
            **self._pipeline.planner.order.settings(),
        }

    def _unshuffled(self, any_order: bool) -> Pipeline:
        any_order &= not self._view.ascending
        size = self._options.rank_size(self._rank().world)
        if any_order not in self._full_passes or self._full_passes[any_order].options.batch_size != size:
            options = replace(self._options, shuffle=False, batch_size=size, global_size=None)
            is_same = not (any_order or self._options.shuffle or self._options.global_size)
            self._full_passes[any_order] = self._pipeline if is_same else Pipeline(self._view, options, any_order)
        return self._full_passes[any_order]


class _Sampler:
    def __init__(self, dataset: ShardDataset) -> None:
        self._dataset = dataset

    def set_epoch(self, epoch: int) -> None:
        settled, self._dataset._settled_epoch = self._dataset._settled_epoch, None
        if epoch != settled:
            self._dataset.set_epoch(epoch)


def offer_seed(dataset: ShardDataset, seed: int) -> None:
    """Give a trainer's seed to a dataset that was built without one. Its next pass follows that seed."""
    if not dataset._has_seed and seed != dataset._options.seed:
        dataset._options = replace(dataset._options, seed=whole_number(seed, "seed"))
        dataset._pipeline, dataset._full_passes = Pipeline(dataset._view, dataset._options), {}


def pipeline_of(dataset: ShardDataset) -> Pipeline:
    """Return what a dataset streams through."""
    return dataset._pipeline
