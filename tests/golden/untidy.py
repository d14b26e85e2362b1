"""The golden stores with choices and lists. `python -m tests.golden.untidy FOLDER` wrote them."""

import sys
from pathlib import Path

import numpy as np

import shardstore

SAMPLES = [
    {"label": "cat", "words": ["a", "", "é"], "numbers": [0, 0.5, None, True], "x": np.ones(2, np.float32)},
    {"label": None, "words": ["b"], "numbers": [1.5], "note": {"by": 7}, "x": np.zeros(2, np.float32)},
    {"words": [], "numbers": [2, 3], "x": None},
]

if __name__ == "__main__":
    for format in ("zarr", "webdataset"):
        with shardstore.Writer(Path(sys.argv[1], format), format=format) as writer:
            for sample in SAMPLES:
                writer.add(sample)
