"""Samples with encoded images or sound, under the member names by which `webdataset` decodes them."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..columns.slab import Slab, without_choices
from ..columns.table import Table
from ..columns.unpack import unpack_samples
from ..tree.flatten import Flat
from ..tree.leaves import LeafType, as_array, decode
from ..tree.nodes import leaf_numbers

MEDIA = {"jpg", "jpeg", "png", "webp", "ppm", "tif", "tiff", "wav", "flac", "mp3", "mp4"}
TEXT = {"txt", "text", "transcript"}
INTEGERS = {"cls", "cls2", "class", "count", "index", "inx", "id"}
JSON = {"json", "jsn"}

_KNOWN = {name: cls for names, cls in ((MEDIA, bytes), (TEXT, str), (INTEGERS, int), (JSON, object)) for name in names}
_BYTES = LeafType("text", "bytes", 1)
_FIELD = re.compile(r"(?!__)[a-z0-9_-][a-z0-9_.-]{0,60}")  # one that stock readers give back as it is


def _extension(field: object) -> str:
    return field.rpartition(".")[2] if type(field) is str and _FIELD.fullmatch(field) else ""


def has_media(table: Table) -> bool:
    """Whether a top-level field is bytes, and is named as a picture, a sound or a film is in WebDataset."""
    columns = table.layout.columns
    return any(one.type == _BYTES and len(one.path) == 1 and _extension(one.path[0]) in MEDIA for one in columns)


def stock_members(table: Table) -> Iterator[dict[str, bytes]]:
    """Yield, for each sample, the fields that have one of WebDataset's extensions, as it would write them."""
    for item in unpack_samples(table, "a new shard"):
        for run in without_choices(item):
            yield from map(_members, map(run.sample, range(run.count)) if isinstance(run, Slab) else [run])


def _members(sample: Flat) -> dict[str, bytes]:
    nodes, leaves = sample.nodes, dict(zip(leaf_numbers(sample.nodes), sample.leaves))

    def plain(number: int) -> Any:
        node = nodes[number]
        if node.kind == "leaf" and node.meta.family in ("python", "list", "text"):
            leaf = leaves[number]
            return decode(leaf.type, as_array(leaf.type, leaf.shape, np.frombuffer(leaf.raw(), np.uint8)))
        if node.kind == "dict" and all(type(key) is str for key in node.keys):
            return dict(zip(node.keys, map(plain, node.values)))
        if node.kind not in ("list", "none"):
            raise TypeError(node.kind)
        return list(map(plain, node.values)) if node.kind == "list" else None

    members = {}
    for field, number in zip(nodes[0].keys, nodes[0].values):
        if (extension := _extension(field)) in _KNOWN:
            with contextlib.suppress(TypeError, ValueError, RecursionError):  # it is not what its name says
                value = plain(number)
                if extension in JSON:
                    members[str(field)] = json.dumps(value).encode()
                elif type(value) is _KNOWN[extension]:
                    members[str(field)] = value if type(value) is bytes else str(value).encode()
    return members
