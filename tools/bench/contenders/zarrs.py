"""zarr-python with the `zarrs` pipeline, on arrays with Blosc and LZ4. It frees the lock, so threads read ahead."""

from collections.abc import Iterator

import zarr

from ..samples import Flat
from .base import ahead
from .zarr import ShuffledRows, ZarrLz4

# Without `strict`, what zarrs cannot do would be left to zarr-python's own pipeline unannounced.
zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "codec_pipeline.strict": True})


class Zarrs(ZarrLz4):
    def reads(self, selections: list[list[slice]]) -> Iterator[Flat]:
        return ahead(self.read, selections)


class ZarrsRows(ShuffledRows, Zarrs):
    pass
