"""Whether the ranks that share an epoch stream the same one. Otherwise some samples come twice, and others never.

Each rank keeps a list of its last passes in the process group's key-value store, and now and then reads another's. No
rank waits for another. Ranks may be far apart, so passes are matched by the group's count of collectives: two that
both contain the same collective fed the same training step.
"""

import json
import os
import warnings
from collections import defaultdict
from dataclasses import astuple, dataclass
from typing import Any

import torch.distributed as dist

from ..base.permutations import derive_key
from .rank import Sharing, group_rank, job_store, key_prefix

_KEPT = 8  # passes
_SLIPS = {"seed", "epoch", "position", "store"}  # two passes that differ in no more were meant to be the same
_NOT_CERTAIN = {"store", "samples", "batching"}  # a copy of a store may have another identity, and the same order
_ADVICE = {
    "seed": "Give every rank the same seed=.",
    "epoch": "Call data.set_epoch(epoch) on every rank before each pass: a pass on one rank alone moves that rank on.",
    "position": "Call load_state_dict on every rank, with the same state.",
}


@dataclass
class _Entry:
    """A pass, and the counts of collectives at its first batch and at its latest."""

    stream: dict[str, Any]
    first: int
    last: int

    @property
    def in_step(self) -> bool:
        return self.first < self.last


_entries: dict[str, list[_Entry]] = defaultdict(list)  # this process's, by its key in the store
_inherited: list[bool] = []  # a forked child must leave its parent's connection to the store alone
os.register_at_fork(after_in_child=lambda: _inherited.extend([True] * (group_rank() is not None)))


def agreement_of(sharing: Sharing, stream: dict[str, Any]) -> "Agreement | None":
    """Return the check of a pass, if its peers are known. `stream` is all that its order and its shares depend on."""
    job, rank = group_rank(), sharing.rank()
    if job is None or rank.world == 1 or _inherited:
        return None
    if sharing.group is not None:
        return Agreement(sharing, dist.get_process_group_ranks(sharing.group), stream)
    # With a world_size= of its own, a job may hold several sets of ranks that have nothing to do with each other.
    return Agreement(sharing, list(range(job.world)), stream) if rank.world == job.world else None


class Agreement:
    """Compares one pass with those of the first rank, or on that rank with the second's."""

    def __init__(self, sharing: Sharing, peers: list[int], stream: dict[str, Any]) -> None:
        self._sharing, self._me, self._warned = sharing, dist.get_rank(), False
        self._peer = peers[self._me == peers[0]]
        self._prefix = f"{key_prefix()}/{derive_key(*peers)}/"
        now = self._collectives()
        self._own: _Entry | None = _Entry(json.loads(json.dumps(stream)), now, now)

    def _collectives(self) -> int:
        # It is private to torch, and some backends lack it. Without it nothing is certain, and there are only warnings.
        try:
            groups = {dist.group.WORLD, self._sharing.group or dist.group.WORLD}
            return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):
            return 0

    def check(self, taken: int, length: int) -> int:
        """Raise or warn if the ranks differ. Return at how many of `length` batches to call this again."""
        if self._own is None or _inherited:
            return length
        if taken or length == 1:  # a look is one rank's own business
            self._compare(self._own)
        return min(2 * taken or 1, length - 1) if taken < length - 1 else length

    def _compare(self, own: _Entry) -> None:
        mine, now = _entries[key := self._prefix + str(self._me)], self._collectives()
        # After one more collective, every rank has written what this one wrote before it. So all raise at one step.
        is_shared = own.in_step and now > own.last
        own.last = now
        mine[:] = [*(one for one in mine if one is not own), own][-_KEPT:]
        try:
            store = job_store()
            store.set(key, json.dumps(list(map(astuple, mine))))
            text = store.compare_set(self._prefix + str(self._peer), "", "[]")  # `get` would wait for the key
        except (AttributeError, RuntimeError, ValueError):  # the group, or the process that serves its store, is gone
            self._own = None
            return
        theirs = [_Entry(*fields) for fields in json.loads(text)]
        if is_shared:
            other = _in_the_same_steps(own, mine, theirs)
        else:
            other = None if own.in_step else _at_the_same_time(own, mine, theirs)
        if other is not None:
            self._tell(own.stream, other.stream, is_shared)

    def _tell(self, own: dict[str, Any], other: dict[str, Any], is_shared: bool) -> None:
        names = _differing(own, other)
        values = (f"{name} is {own.get(name)!r} here and {other.get(name)!r} there" for name in names)
        advice = [_ADVICE[name] for name in names if name in _ADVICE] or ["Build the dataset alike on every rank."]
        is_certain = is_shared and _NOT_CERTAIN.isdisjoint(names)
        message = (
            f"ranks {self._me} and {self._peer} take their shares of different orders, so together they "
            f"{'' if is_certain else 'may '}skip some samples and repeat others: {'; '.join(values)}. "
            f"{' '.join(advice)} Ranks that are not meant to share the samples need group=, or rank=0 and world_size=1."
        )
        if is_certain:
            self._own = None
            raise RuntimeError(message)
        if not self._warned:
            self._warned = True
            warnings.warn(message, stacklevel=6)


def _differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]


def _in_the_same_steps(own: _Entry, mine: list[_Entry], theirs: list[_Entry]) -> _Entry | None:
    """Return their pass beside this one, if neither rank trains on the other's. One may be some steps ahead."""
    if any(one.stream == own.stream and one.in_step for one in theirs):
        return None
    if len(theirs) == _KEPT and theirs[0].last > own.first:  # with so many passes beside it, theirs may be forgotten
        return None
    trained = [one.stream for one in mine if one.in_step]
    beside = (one for one in theirs if max(one.first, own.first) < min(one.last, own.last))
    return next((one for one in beside if one.stream not in trained), None)


def _at_the_same_time(own: _Entry, mine: list[_Entry], theirs: list[_Entry]) -> _Entry | None:
    """With no collective between them, one rank may be many passes ahead. Then it has made all of the other's."""
    mine, theirs = ([one for one in entries if one.first == own.first] for entries in (mine, theirs))
    if _KEPT in (len(mine), len(theirs)) or own.stream in [one.stream for one in theirs]:
        return None
    unmatched = (one for one in theirs if one.stream not in [each.stream for each in mine])
    return next((one for one in unmatched if _SLIPS.issuperset(_differing(own.stream, one.stream))), None)
