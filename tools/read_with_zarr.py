"""Read a store with zarr-python and json alone, as docs/format.md specifies it, for the commonest kinds of node."""

import json
import math
from pathlib import Path

import numpy as np
import zarr


def read_store(root):
    for shard in json.loads(Path(root, "manifest.json").read_text())["shards"]:
        group = zarr.open_group(f"{root}/{shard['name']}.zarr", mode="r")
        columns = [(group[name].attrs, group[name][...]) for name in group.attrs["columns"]]
        extents = group["_extents"][...] if "_extents" in group else None
        for row in range(shard["samples"]):
            values, roles, at = [], {}, 0
            for column, array in columns:
                if column["ragged"]:
                    start, *shape = extents[row, at : at + 1 + column["ndim"]]
                    at += 1 + column["ndim"]
                    wide = [9] * (column["dtype"] == "mixed")
                    values.append(array[start * math.prod(wide) :][: math.prod(shape + wide)].reshape(shape + wide))
                else:
                    values.append(array[row, ...])
                roles[column["role"]] = values[-1]
            form = group.attrs["form"] or json.loads(roles["structure"].tobytes())
            yield build(form["nodes"], 0, dict(leaves(form, values, roles.get("pool"))), roles.get("choices"))


def leaves(form, values, pool):
    numbers, at = [number for number, node in enumerate(form["nodes"]) if node[0] == "leaf"], 0
    for number, column in zip(numbers, form["columns"]):
        family, dtype, ndim = form["nodes"][number][1]
        if column >= 0:
            array = values[column]
        else:
            shape = np.frombuffer(pool, "<i8", ndim, at)
            array = np.frombuffer(pool, {"str": "u1", "mixed": "V9"}.get(dtype, dtype), math.prod(shape), at + 8 * ndim)
            array, at = array.reshape(shape), at + 8 * ndim + math.ceil(array.nbytes / 8) * 8
        if dtype == "str":
            text = array.tobytes().decode("utf-8", "surrogatepass")
            yield number, text.split("\0") if family == "list" else text
        elif dtype == "mixed":
            items = np.frombuffer(array.tobytes(), "<f8,u1").tolist()
            yield number, [None if kind == 3 else (float, int, bool)[kind](value) for value, kind in items]
        else:
            yield number, array.tolist() if family in ("python", "list") else array


def build(nodes, number, found, choices):
    kind, meta, args, keys, values = [*nodes[number], [], [], [], []][:5]
    if kind == "choice":
        return build(nodes, values[choices[meta]], found, choices)
    children = [build(nodes, child, found, choices) for child in args + values]
    return {
        "leaf": found.get(number),
        "none": None,
        "absent": ...,
        "dict": {key: child for key, child in zip(keys, children) if child is not ...},
        "list": children,
        "tuple": tuple(children),
    }[kind]
