"""The targets, each with what was measured for it. A section that has not been run gives no rows."""

import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from .figures import median, number
from .roster import (
    INDEX_SELECT,
    LITDATA,
    MOSAIC,
    NEWER_PEERS,
    OURS,
    OURS_WHOLE,
    PER_ROW,
    PICKLE,
    PICKLE_KEPT,
    PYG,
    ROSTER,
    ZARR,
    ZARR_LZ4,
    Entry,
)
from .run import Results
from .sections import cuts, fields
from .sections.calls import SMALL
from .sections.closure import IN_RAM, KEPT, ONE_CORE, ONE_RANK, TWO_RANKS
from .sections.orders import ORDERS, PLAIN
from .sections.scaling import FACTORS, label

_SPEEDUPS = {  # 0 where there is no target
    "table": [(INDEX_SELECT, 4), (PER_ROW, 150)],
    "graphs": [(PYG, 15)],
    "fingerprints": [(PICKLE, 1.3), (PICKLE_KEPT, 1.3)],
    "volumes": [(ZARR, 5), (ZARR_LZ4, 5)],
    "tokens": [(INDEX_SELECT, 0)],
    "images": [(INDEX_SELECT, 0)],
    "molecules": [(PYG, 0)],
}
_CALLS = {"table": 250, "graphs": 200, "fingerprints": 400}


class Target(NamedTuple):
    """A measured value and its bounds. It is NaN if a contender failed."""

    work: str
    value: float
    least: float = 0
    most: float = math.inf
    unit: str = "x"

    def row(self) -> list[str]:
        least, most = f"{self.least:g}{self.unit}", f"{self.most:g}{self.unit}"
        goal = (
            f"at least {least}" if self.most == math.inf else f"{least} to {most}" if self.least else f"at most {most}"
        )
        goal = goal if self.least or self.most < math.inf else ""
        if math.isnan(self.value):
            return [self.work, goal, "", "**failed**"]
        met = self.least <= self.value <= self.most
        shown = number(self.value)
        if not met and shown in (number(self.least), f"{self.most:g}"):  # rounding would hide why
            shown = f"{self.value:.5g}"
        return [self.work, goal, shown + self.unit, goal and ("met" if met else "**missed**")]


def _ratio(results: Results, figure: str, above: str, below: str = OURS.name) -> float:
    """Return the median of each round's ratio, since a shared machine's speed drifts from round to round."""
    if math.isnan(median(results.get(above), figure) + median(results.get(below), figure)):
        return math.nan
    return statistics.median(a / (b or math.nan) for a, b in zip(results[above][figure], results[below][figure]))


def _epochs(workload: str, results: Results) -> Iterator[Target]:
    speedup = partial(_ratio, results, "later")
    for entry, least in _SPEEDUPS[workload]:
        if entry.name in results:
            note = " (extrapolated)" if entry == PER_ROW else ""
            yield Target(f"speed against {entry.name}{note}", speedup(entry.name), least)
    if workload == "fingerprints":
        yield Target("size against the pickles", 100 / _ratio(results, "disk", PICKLE.name), most=35, unit="%")
    peers = [entry for entry in ROSTER[workload] if entry.kind == "peer" and entry.name in results]
    yield from (_against(entry, results, 2) for entry in peers if entry in NEWER_PEERS)
    rivals = [entry for entry in peers if entry.compressed and entry not in NEWER_PEERS]
    failed = [entry for entry in rivals if "failed" in results[entry.name]]
    finished = sorted((e for e in rivals if e not in failed), key=lambda entry: median(results[entry.name], "later"))
    fastest = {_like(entry, results): entry for entry in reversed(finished)}
    yield from (_against(entry, results, 1, "the fastest other compressed peer, ") for entry in fastest.values())
    yield from (_against(entry, results, 1) for entry in failed)


def _like(peer: Entry, results: Results) -> Entry:
    """Return the one of ours that does a peer's work: where it shuffles no rows, so do we if we can."""
    return OURS_WHOLE if peer.shuffles.startswith("whole") and OURS_WHOLE.name in results else OURS


def _against(peer: Entry, results: Results, least: float, role: str = "") -> Target:
    ours = _like(peer, results)
    how = "both shuffle pre-made batches" if ours == OURS_WHOLE else f"it shuffles {peer.shuffles}"
    return Target(f"speed against {role}{peer.name} ({how})", _ratio(results, "later", peer.name, ours.name), least)


def _closure(_: str, results: Results) -> Iterator[Target]:
    yield Target("closure's time against all batches in RAM", _ratio(results, "seconds", ONE_RANK, IN_RAM), most=1.1)
    if ONE_CORE not in results:
        return
    yield Target("the same on one core, with `keep_in_memory`", _ratio(results, "seconds", KEPT, IN_RAM), most=1.3)
    yield Target("closure's speed on 2 ranks against 1", _ratio(results, "seconds", ONE_RANK, TWO_RANKS), 1.7)
    yield Target("the same with one core for each rank", _ratio(results, "seconds", ONE_CORE, TWO_RANKS), 1.7)


def _busy(_: str, results: Results) -> Iterator[Target]:
    pairs = zip(*(results[OURS.name].get(figure, [math.nan]) for figure in ("epoch", "alone")))
    yield Target(
        "time of an epoch of busy steps, against the steps alone", statistics.median(a / b for a, b in pairs), most=1.05
    )


def _small(workload: str, results: Results) -> Iterator[Target]:
    if workload == "table":
        yield Target(f"speed at batch 32 against {INDEX_SELECT.name}", _ratio(results, "batch", INDEX_SELECT.name), 1.5)


def _orders(_: str, results: Results) -> Iterator[Target]:
    for name in filter(results.__contains__, ORDERS):
        least = 0.85 if name == "global_batch_size" else 0.7
        yield Target(f"speed with {name} against the plain shuffle", _ratio(results, "later", PLAIN, name), least)


def _cuts(workload: str, results: Results) -> Iterator[Target]:
    def against(ours: str, other: str, least: float) -> Target:
        return Target(f"speed of {ours} against {other}", _ratio(results, "later", other, ours), least)

    if workload == "episodes":
        yield against(cuts.WINDOWS, cuts.IN_RAM, 1)
        yield Target("episodes in a batch of 256 windows", median(results[cuts.WINDOWS], "episodes"), 100, unit="")
    elif workload == "scans":
        yield against(cuts.PATCHES, cuts.TENSORSTORE, 1.5)
        yield against(cuts.TILED, cuts.UNTILED, 0.6)
    else:
        yield against(cuts.PACKED, cuts.STORED, 0.7)
        yield Target("tokens in packed rows", median(results[cuts.PACKED], "full"), 98, unit="%")


def _calls(workload: str, results: Results) -> Iterator[Target]:
    yield Target("calls for each batch", median(results[OURS.name], "calls"), most=_CALLS[workload], unit="")
    if SMALL in results:
        yield Target("calls for each batch of 32", median(results[SMALL], "calls"), most=15, unit="")


def _unshared(workload: str, results: Results) -> Iterator[Target]:
    share, most = 100 * median(results[OURS.name], "share"), 10 if workload == "graphs" else 6
    yield Target("CPU time that cores cannot share", share, most=most, unit="%")


def _convert(_: str, results: Results) -> Iterator[Target]:
    for name in (entry.name for entry in (LITDATA, MOSAIC) if entry.name in results):
        yield Target(f"speed of converting against {name}", _ratio(results, "seconds", name), 1)


def _fields(workload: str, results: Results) -> Iterator[Target]:
    speedup = partial(_ratio, results, "seconds")
    if workload == "images":
        yield Target("speed with a joined embedding against one store", speedup(fields.ONE_STORE, fields.JOINED), 0.85)
        return
    written = median(results[fields.MAP], "disk") / median(results[fields.MAP], "field")
    yield Target("bytes that `map` writes against the new field's", written, most=1.05)
    for name, least in ((fields.BY_HAND, 0.8), *((name, 2) for name in fields.DATASETS.values())):
        if name in results:
            yield Target(f"speed of `map` against {name}", speedup(name, fields.MAP), least)
    yield Target("time of a late `indices` against planning one window", speedup(fields.LATE, fields.FIRST), most=2)


def _startup(_: str, results: Results) -> Iterator[Target]:
    yield Target("`open` to first batch", median(results[OURS.name], "batch"), most=0.3, unit=" s")
    yield Target("`shardstore info`", median(results[OURS.name], "info"), most=0.5, unit=" s")


def _scaling(_: str, results: Results) -> Iterator[Target]:
    def growth(work: str, figure: str) -> float:
        return _ratio(results, figure, label(work, FACTORS[1]), label(work, FACTORS[0]))

    yield Target(
        "10 times the data: time for each byte", growth("epoch", "seconds") / growth("epoch", "data"), 0.8, 1.2
    )
    for work in ("epoch", "closure"):
        if label(work, FACTORS[0]) in results:  # "the same" is taken to be within a fifth, as for the time
            yield Target(f"10 times the data: rise in memory of the {work}", growth(work, "rise"), most=1.2)


def rows(sections: dict[str, dict[str, Results]]) -> Iterator[list[str]]:
    """Yield the workload, the work, the target, the measured value and the verdict."""
    judges = {
        "epochs": _epochs,
        "small": _small,
        "closure": _closure,
        "busy": _busy,
        "orders": _orders,
        "cuts": _cuts,
        "calls": _calls,
        "unshared": _unshared,
        "convert": _convert,
        "fields": _fields,
        "startup": _startup,
        "scaling": _scaling,
    }
    for section, judge in judges.items():
        for workload, results in sections.get(section, {}).items():
            yield from ([workload, *target.row()] for target in judge(workload, results))
