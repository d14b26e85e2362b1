import array
import datetime as dt
import enum
import io
import pickle
import random
import sys
import weakref
from argparse import Namespace
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import cloudpickle
import dill
import joblib
import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from shardstore.errors import SourceError
from shardstore.libraries.torch import storages
from shardstore.record import Record
from shardstore.sources.find.search import find_sources
from shardstore.sources.job import Job
from shardstore.sources.read import read_objects
from tests.stores import assert_same

from .helpers import light, pickled, read, written
from .specimens import KINDS, pyg_graph, specimen

Point = namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Sample:
    value: object


class Options(dict):
    pass


class Special(Data):
    pass


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_pickled_values_come_back_the_same(tmp_path, kind, protocol):
    assert_same(read(pickled(tmp_path, specimen(kind), protocol)), [specimen(kind)])


@pytest.mark.parametrize("protocol", [0, 1])
@pytest.mark.parametrize("kind", ["plain", "arrays", "tensors", "frames", "pyg"])
def test_the_oldest_protocols_come_back_the_same(tmp_path, kind, protocol):
    assert_same(read(pickled(tmp_path, specimen(kind), protocol)), [specimen(kind)])


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        partial(torch.save, _use_new_zipfile_serialization=False),
        joblib.dump,
        partial(joblib.dump, compress=3),
        lambda value, path: path.write_bytes(dill.dumps(value)),
        lambda value, path: path.write_bytes(cloudpickle.dumps(value)),
    ],
    ids=["torch", "legacy torch", "joblib", "compressed joblib", "dill", "cloudpickle"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_other_writers_come_back_the_same(tmp_path, kind, save):
    save(specimen(kind), tmp_path / "data")
    assert_same(read(tmp_path / "data"), [specimen(kind)])


@pytest.mark.parametrize("protocol", range(6))
def test_objects_become_records_and_return_with_their_classes(tmp_path, protocol):
    options = Options(rate=0.5)
    options.name = "run"
    path = pickled(
        tmp_path, [Sample([1]), Point(1, 2), options, Colour.RED, Namespace(a=1), SimpleNamespace(b=2)], protocol
    )
    (records,) = read(path)
    assert {type(record) for record in records} == {Record}
    assert (records[0].value, list(records[1]), records[2]["rate"], records[4].a, records[5].b) == (
        [1],
        [1, 2],
        0.5,
        1,
        2,
    )
    (restored,) = read(path, [Sample, Point, Options, Colour])
    assert_same(restored[:4], [Sample([1]), Point(1, 2), options, Colour.RED])


def test_passive_objects_keep_their_state(tmp_path):
    values = [array.array("d", [1.5]), random.Random(1), defaultdict(partial(defaultdict, list), a=1)]
    classes = {"array.array": array.array, "random.Random": random.Random}
    ((numbers, generator, nested),) = read(pickled(tmp_path, values), classes)
    assert (numbers, generator.random(), nested["a"]) == (values[0], values[1].random(), 1)
    ((first, second),) = read(pickled(tmp_path, [np.random.default_rng(1), np.random.RandomState(1)]))
    assert (first.__origin__.name, second.bit_generator) == ("numpy.random.Generator", "MT19937")


def test_cycles_through_arrays_and_graphs_are_kept(tmp_path):
    cells, graph = np.empty(1, object), pyg_graph(2)
    cells[0], graph.owner = Sample(cells), Sample(graph)
    ((cells, graph),) = read(pickled(tmp_path, [cells, graph]))
    assert cells[0].value is cells
    assert graph.owner.value is graph


def test_a_graph_subclass_is_known_by_its_state(tmp_path):
    graph = Special(x=torch.ones(2))
    assert light(pickled(tmp_path, graph))[0].meta == {"class": f"{__name__}.Special"}
    assert_same(read(tmp_path / "data.pkl", [Special]), [graph])


@pytest.mark.parametrize("dumps", [dill.dumps, cloudpickle.dumps])
def test_a_class_saved_by_value_becomes_its_name(tmp_path, dumps):
    @dataclass
    class Local:
        x: object

        def method(self):
            return np.sum(self.x)

        @property
        def twice(self):
            return super().__repr__()

    ((record, pair),) = read(written(tmp_path, dumps([Local(np.ones(2)), namedtuple("Pair", "a b")(1, 2)])))
    assert_same([record.x, tuple(pair)], [np.ones(2), (1, 2)])
    assert record.__origin__.name.endswith("Local")
    with pytest.raises(SourceError, match="trust=True"):
        read(written(tmp_path, dumps({"f": lambda: 1})))


def test_a_pytz_time_keeps_its_instant(tmp_path, monkeypatch):
    pytz = ModuleType("pytz")
    exec("def _p(*args): pass", vars(pytz))
    monkeypatch.setitem(sys.modules, "pytz", pytz)

    class Zone(dt.tzinfo):
        def __init__(self, seconds):
            self.seconds = seconds

        def __reduce__(self):
            return pytz._p, ("Europe/Paris", self.seconds, 0, "X")

    offsets = [7200, 3600, 540]  # the two readings of a repeated hour, and an offset that the zone did not have then
    (times,) = read(pickled(tmp_path, [dt.datetime(2021, 10, 31, 2, 30, tzinfo=Zone(offset)) for offset in offsets]))
    assert [time.utcoffset().seconds for time in times] == offsets


def test_appended_saves_of_mixed_kinds_are_all_read(tmp_path):
    file = io.BytesIO()
    pickle.dump("a", file, 0)
    np.save(file, np.arange(3))
    torch.save(torch.ones(2), file, _use_new_zipfile_serialization=False)
    pickle.dump({"b": 1}, file, 5)
    assert_same(read(written(tmp_path, file.getvalue())), ["a", np.arange(3), torch.ones(2), {"b": 1}])


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_reused_pickler_is_refused(tmp_path, protocol):
    file = io.BytesIO()
    pickler, samples = pickle.Pickler(file, protocol), [{"name": str(number) * 2} for number in range(2)]
    for sample in samples:
        pickler.dump(sample)
    with pytest.raises(SourceError, match="one Pickler was reused"):
        read(written(tmp_path, file.getvalue()))


def test_an_object_is_let_go_before_the_next_is_read(tmp_path):
    (source,) = find_sources(written(tmp_path, pickle.dumps(Sample(1)) * 2)).sources
    objects = read_objects(source, Job())
    first = weakref.ref(next(objects))
    assert first() is None
    assert next(objects).value == 1


def test_pickled_tensors_take_the_fast_path(tmp_path, monkeypatch):
    monkeypatch.delattr(storages, "read_legacy")
    values = [torch.ones(size, dtype=dtype) for size in (0, 300, 70_000) for dtype in (torch.int8, torch.double)]
    assert_same(read(pickled(tmp_path, values)), [values])


def test_a_nested_storage_of_another_spelling_is_read(tmp_path):
    file = io.BytesIO()
    torch.save(torch.arange(3)._typed_storage(), file, pickle_protocol=3, _use_new_zipfile_serialization=False)
    nested = pickle.dumps(file.getvalue(), 3)[2:-1]
    content = b"\x80\3ctorch._utils\n_rebuild_tensor\n(ctorch.storage\n_load_from_bytes\n(%btRK\1K\2\x85K\1\x85tR."
    assert_same(read(written(tmp_path, content % nested)), [torch.tensor([1, 2])])


def test_newer_dtypes_and_files_without_checksums_are_read(tmp_path):
    values = [torch.ones(2).to(dtype) for dtype in (torch.uint16, torch.float8_e5m2)]
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(values, tmp_path / "data.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read(tmp_path / "data.pt"), [values])


@pytest.mark.parametrize("zipped", [True, False])
def test_a_saved_module_becomes_a_record(tmp_path, zipped):
    model = torch.nn.Linear(2, 1)
    torch.save(model, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    assert_same(read(tmp_path / "model.pt")[0]._parameters["weight"], model.weight)
