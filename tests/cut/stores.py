"""A small store of each kind. The golden files hold copies of the stores that they are cut from."""

import numpy as np

import shardstore
from tests.stores import write

KINDS = ("windows", "patches", "listed patches", "crops", "rows", "cut rows")


def cut_store(kind, folder, **options):
    """The store that it is cut from is written into a folder, unless that has it. `options` are for images."""
    name = "series" if kind == "windows" else "documents" if kind.endswith("rows") else "images"
    samples = {
        "series": ({"x": np.arange(6) + n, "run": n * n // 700_000} for n in range(3000)),
        "documents": ({"input_ids": np.arange(n * n % 23, dtype="i4") + n} for n in range(1200)),
        "images": ({"x": np.arange((9 + n % 4) * 11).reshape(-1, 11) + n, "id": n} for n in range(40)),
    }[name]
    if not (folder / name).exists():
        write(folder / name, samples, **options if name == "images" else {})
    store = shardstore.open(folder / name)
    return {
        "windows": lambda: store.windows(8, stride=5, by="run"),
        "patches": lambda: store.patches((4, 5), of="x", stride=(3, 4)),
        "listed patches": lambda: store.patches((4, 5), of="x", at=[(n * 7 % 40, n % 6, n % 7) for n in range(150)]),
        "crops": lambda: store[:25].patches((5, 6), of="x", stride=1),
        "rows": lambda: store.packed(24),
        "cut rows": lambda: store.packed(24, cut=True),
    }[kind]()
