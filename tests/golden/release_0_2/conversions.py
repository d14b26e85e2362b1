"""The conversions under files/records. The records hold digests of these functions' text, so never edit one."""

import functools
import json
import random

import numpy as np


def doubled(batch):
    return batch | {"x": 2 * batch["x"]}


def scaled(batch, factor):
    return batch | {"x": factor * batch["x"]}


def shifted_by(offset):
    def shifted(batch):
        return batch | {"x": batch["x"] + offset}

    return shifted


class Clipped:
    def __init__(self, max_tokens, fill):
        self.max_tokens, self.fill = max_tokens, fill

    def __call__(self, batch):
        return batch | {"x": np.where(batch["x"] > self.max_tokens, self.fill, batch["x"])}


def noisy(batch):
    return batch | {"x": batch["x"] + random.random()}


def read_json(path, factor=1):
    with open(path) as file:
        ids = np.array(json.load(file))
    yield {"id": ids, "x": factor * ids.astype("f4")}


ROWS = {"sources": "batches", "split": "rows"}
LISTS = {"sources": "lists", "split": "rows"}
CONVERSIONS = {
    "plain": ROWS | {"fields": ["x", "id"], "codec": "zstd"},
    "tar": ROWS | {"format": "webdataset"},
    "function": ROWS | {"transform": doubled},
    "lambda": ROWS | {"transform": lambda batch: batch | {"x": -batch["x"]}},
    "partial": ROWS | {"transform": functools.partial(scaled, factor=3)},
    "closure": ROWS | {"transform": shifted_by(0.5)},
    "object": ROWS | {"transform": Clipped(2, -1)},
    "random": ROWS | {"transform": noisy},
    "reader": LISTS | {"reader": read_json},
    "both": LISTS | {"reader": functools.partial(read_json, factor=2), "transform": doubled},
    "sides": {"sources": {"id": "ids", "x": "images"}, "split": "rows"},
}
CHANGES = {
    "plain": {"fields": ["id"]},
    "tar": {"transform": doubled},
    "function": {"transform": None},
    "lambda": {"transform": lambda batch: batch | {"x": batch["x"] + 1}},
    "partial": {"transform": functools.partial(scaled, factor=4)},
    "closure": {"transform": shifted_by(1.5)},
    "object": {"transform": Clipped(1, -1)},
    "random": {"transform": doubled},
    "reader": {"reader": functools.partial(read_json, factor=2)},
    "both": {"reader": functools.partial(read_json, factor=3)},
    "sides": {"split": None},
}
