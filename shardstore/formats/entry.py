"""What the manifest says of one shard: enough to plan an epoch and its memory without opening the shard."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from ..base.values import Array
from .index import IndexRef, check_name, natural

Histogram = tuple[tuple[int, int], ...]  # so many bytes at most, for so many samples


@dataclass(frozen=True, slots=True)
class ShardEntry:
    """Sizes are of decoded bytes, with the shapes of ragged values, but for `stored`."""

    name: str  # the start of each of its files' names
    samples: int
    bytes: int
    stored: int
    index: IndexRef
    block: int  # samples in a block: the unit of reading and of the first stage of the shuffle
    block_bytes: int  # no block is larger, but for those in `large_blocks`
    large_blocks: tuple[tuple[int, int], ...]  # block number, bytes
    sizes: Histogram
    layout: str  # equal for shards of equal layout; "" if its samples differ in structure or have a pool
    nodes: int  # the most nodes in a sample's structure
    requires: tuple[str, ...] = ()  # the features of its layout
    # Where blocks start, and the last ends, if they differ in length. `block` is then the longest. No shard has these.
    borders: Array | None = field(default=None, compare=False)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, ()) or key == "large_blocks"}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ShardEntry":
        entry = cls(
            name=check_name(fields["name"]),
            index=IndexRef(*map(natural, fields["index"])),
            large_blocks=tuple((natural(block), natural(size)) for block, size in fields["large_blocks"]),
            sizes=tuple((natural(size, 2**46), natural(count)) for size, count in fields["sizes"]),
            layout=str(fields["layout"]),
            borders=None,
            requires=tuple(map(str, fields.get("requires", ()))),
            **{
                key: natural(fields[key], 2**46)
                for key in ("samples", "bytes", "stored", "block", "block_bytes", "nodes")
            },
        )
        if (
            not entry.name.startswith("shards/")
            or not 0 < entry.block <= entry.samples == sum(count for _, count in entry.sizes)
            or any(block * entry.block >= entry.samples for block, _ in entry.large_blocks)
        ):
            raise ValueError(f"the entry for {entry.name} contradicts itself")
        return entry


def most_of(sizes: Iterable[tuple[int, int]], samples: int) -> int:
    """Return the bytes of so many samples of a histogram in which the largest come first.

    >>> most_of(((100, 2), (10, 5)), 3)
    210
    """
    total = 0
    for size, count in sizes:
        total += size * min(count, samples)
        if (samples := samples - count) <= 0:
            break
    return total
