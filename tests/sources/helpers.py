"""Reading sources as a store would give them back."""

import pickle

from shardstore.sources.find.search import find_sources
from shardstore.sources.job import Job
from shardstore.sources.read import read_objects
from shardstore.tree.objects import Classes
from shardstore.tree.rebuild import materialize


def light(path, **options):
    """The objects of a file or folder, as the decoders give them."""
    return [obj for source in find_sources(path).sources for obj in read_objects(source, Job(**options))]


def read(path, classes=(), **options):
    """The objects of a file or folder, as a store gives them back."""
    return [materialize(obj, Classes(classes)) for obj in light(path, **options)]


def written(folder, content, name="data.pkl"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def pickled(folder, value, protocol=4, name="data.pkl"):
    return written(folder, pickle.dumps(value, protocol), name)
