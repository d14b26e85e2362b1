"""What a conversion tells the user: a progress bar, then a summary."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..base.sizes import format_size
from ..errors import printable
from ..store.records import Skipped
from .tasks import Report

_LISTED = 10


@dataclass
class Summary:
    """One conversion's figures."""

    dest: str
    total: int = 0  # samples in the store now
    samples: int = 0
    sources: int = 0
    known: int = 0  # sources that the store held already
    source_bytes: int = 0
    stored_bytes: int = 0
    shards: int = 0
    seconds: float = 0.0
    failed: list[Skipped] = field(default_factory=list)
    clutter: list[Skipped] = field(default_factory=list)
    fits: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.sources:
            share = f" ({self.stored_bytes / self.source_bytes:.0%})" if self.source_bytes else ""
            lines = [
                f"Converted {counted(self.sources, 'source')} into {self.dest} in {self.seconds:.1f} s.",
                f"  samples  {self.samples:,}" + (f" new, {self.total:,} in all" if self.total != self.samples else ""),
                f"  size     {format_size(self.source_bytes)} -> {format_size(self.stored_bytes)}{share}, "
                f"in {counted(self.shards, 'shard')}",
            ]
            lines += [f"  {counted(self.known, 'source')} already in the store"] if self.known else []
        else:
            lines = [f"{self.dest} is up to date: {counted(self.total, 'sample')}, {counted(self.known, 'source')}."]
        lines += listing("Skipped {} that could not be read:", self.failed)
        lines += listing("Skipped {} as clutter:", self.clutter)
        for split, count in self.fits.items():
            lines.append(
                f"Each object became one sample. The first has {count:,} {split}: for a sample each, "
                f'use --split {split} (split="{split}").'
            )
        return printable(*lines)


def listing(title: str, files: Sequence[Skipped]) -> list[str]:
    """Return a line for each of the first files, under a title that has their number in place of "{}"."""
    more = [f"  and {len(files) - _LISTED:,} more: see Store.skipped"] * (len(files) > _LISTED)
    lines = [f"  {one}" for one in files[:_LISTED]]
    return [title.format(counted(len(files), "file")), *lines, *more] if files else []


def counted(count: int, noun: str) -> str:
    """Return a number with its noun.

    >>> counted(1, "shard"), counted(2000, "shard")
    ('1 shard', '2,000 shards')
    """
    return f"{count:,} {noun}{'s' * (count != 1)}"


def wants_progress(progress: bool | None) -> bool:
    """None means: on a terminal."""
    return bool(sys.stderr and sys.stderr.isatty()) if progress is None else bool(progress)


@contextlib.contextmanager
def progress_bar(total: int, shown: bool, title: str = "converting", unit: str = "B") -> Iterator[Report]:
    """Yield the function that moves a bar over some units of work, by default the sources' bytes."""
    if not shown:
        yield lambda size, samples: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=title, unit=unit, unit_scale=True, leave=False, miniters=0, dynamic_ncols=True) as bar:
        done = 0

        def report(size: int, samples: int) -> None:
            nonlocal done
            done += samples
            bar.set_postfix_str(counted(done, "sample") if done else "", refresh=False)
            bar.update(size)

        yield report
