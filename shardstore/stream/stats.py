"""What one pass has done so far."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..base import engines


@dataclass(slots=True)
class Stats:
    """See `ShardDataset.stats`."""

    batches: int = 0
    samples: int = 0
    waited: float = 0.0
    bytes_read: int = 0
    engine: str = field(default_factory=engines.name)

    def count_batch(self, samples: int, waited: float) -> None:
        self.batches += 1
        self.samples += samples
        self.waited += waited

    def count_read(self, size: int) -> None:
        self.bytes_read += size

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
