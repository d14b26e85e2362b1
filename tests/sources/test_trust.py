"""No name in a file is imported or run, unless the file is trusted."""

import gzip
import io
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch

from shardstore.errors import SourceError
from shardstore.record import Record
from shardstore.sources.peek import peek
from tests.stores import assert_same

from .helpers import light, pickled, read, written
from .specimens import KINDS, specimen
from .test_containers import tar_of, zip_of

calls = []


def rebuild(value):
    calls.append(value)
    return [value]


class NeedsItsCode:
    def __reduce__(self):
        return rebuild, (7,)


def saved(save, value, **options):
    file = io.BytesIO()
    save(value, file, **options)
    return file.getvalue()


def npy_of(value):
    return saved(lambda value, file: np.save(file, np.array(value, object)), value)


WRAPPINGS = {
    "pickle": pickle.dumps,
    "protocol 0": lambda value: pickle.dumps(value, 0),
    "gzip": lambda value: gzip.compress(pickle.dumps(value)),
    "torch": lambda value: saved(torch.save, value),
    "legacy torch": lambda value: gzip.compress(saved(torch.save, value, _use_new_zipfile_serialization=False)),
    "joblib": lambda value: saved(joblib.dump, value, compress=1),
    "npy": npy_of,
    "zip": lambda value: zip_of([("a.pkl", pickle.dumps(value))]),
    "tar.gz": lambda value: tar_of([("a.pt", saved(torch.save, value))], "w:gz"),
}


@pytest.fixture
def canary(tmp_path, monkeypatch):
    """A module that leaves a file behind when it is imported."""
    (tmp_path / "canary.py").write_text(f"open({str(tmp_path / 'sang')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert not (tmp_path / "sang").exists()
    assert "canary" not in sys.modules


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_function_runs_only_with_trust(tmp_path, wrap):
    calls.clear()
    path = written(tmp_path, wrap({"before": np.arange(30_000), "it": NeedsItsCode(), "after": np.arange(3)}))
    with pytest.raises(SourceError, match=rf"data\.pkl: .*{__name__}\.rebuild.*trust=True"):
        light(path)
    assert f"which would run:\n  {__name__}.rebuild" in peek(path)
    assert not calls
    (value,) = read(path, trust=True)
    value = value.item() if isinstance(value, np.ndarray) else value
    assert_same(value, {"before": np.arange(30_000), "it": [7], "after": np.arange(3)})


def test_trust_runs_code_only_for_the_objects_that_need_it(tmp_path, canary):
    content = pickle.dumps(NeedsItsCode()) + b"ccanary\nThing\n)\x81." + pickle.dumps(NeedsItsCode())
    first, second, third = light(written(tmp_path, gzip.compress(content)), trust=True)
    assert (first, type(second), third) == ([7], Record, [7])


class Reading:
    pass


@pytest.mark.parametrize(
    "pack", [lambda members: tar_of([(f"k.{name}", content) for name, content in members]), zip_of], ids=["tar", "npz"]
)
def test_with_trust_every_member_of_an_object_is_real(tmp_path, pack):
    """Whether its own code loaded it, or could not, or was not needed."""
    members = {
        "own": npy_of([Reading()]),
        "lost": npy_of([Reading(), torch.ones(1)]).replace(b"Reading", b"Missing"),
        "plain": saved(lambda value, file: np.save(file, value), np.ones(2)),
    }
    path = written(tmp_path, pack([(f"{name}.npy", content) for name, content in members.items()]), "a.npz")
    (value,) = light(path, trust=True, real=True)
    own, lost, plain = list(value.values())[-3:]
    assert [type(one) for one in (*own, *lost)] == [Reading, Record, torch.Tensor]
    assert plain.flags.writeable


def test_a_failure_of_trusted_code_names_the_file(tmp_path):
    with pytest.raises(SourceError, match=r"data\.pkl: loading it with its own code failed .*no_such_module"):
        light(written(tmp_path, b"cno_such_module\nmake\n)R."), trust=True)


@pytest.mark.parametrize(
    "content",
    [
        b"ccanary\nThing\n.",
        b"ccanary\nThing\n)R.",
        b"ccanary\nThing\n)\x81.",
        b"(icanary\nThing\n.",
        b"(ccanary\nThing\nK\1o.",
    ],
)
def test_a_named_class_is_not_imported(tmp_path, canary, content):
    assert len(read(written(tmp_path, content))) == 1


@pytest.mark.parametrize(
    "content",
    [
        b"ccanary\nsing\n)R.",
        b"ccanary\nsing\n)R0N.",
        b"cbuiltins\n__import__\n(Vcanary\ntR.",
        b"cbuiltins\nexec\n(Vimport canary\ntR.",
        b"cimportlib\nimport_module\n(Vcanary\ntR.",
        b"csubprocess\nPopen\n(Vfalse\ntR.",
        b"c_codecs\nencode\n(Va\nVcanary\ntR.",
        b"cbuiltins\ngetattr\n(ccanary\nThing\nVsing\ntR)R.",
        b"cdill._dill\n_import_module\n(Vcanary\ntR.",
        b"ccloudpickle.cloudpickle\nsubimport\n(Vcanary\ntR.",
        b"cnumpy.core.multiarray\n_reconstruct\n(ccanary\nThing\nNNtR)b.",
        b"ctorch._tensor\n_rebuild_from_type_v2\n(ccanary\nsing\nctorch\nTensor\n)NtR.",
        b"ctorch.storage\n_load_from_bytes\n(C\x10ccanary\nsing\n)R.tR.",
    ],
)
def test_no_route_leads_to_a_named_function(tmp_path, canary, content):
    with pytest.raises(SourceError, match="trust=True"):
        light(written(tmp_path, content))


def test_a_file_cannot_change_the_stand_in_for_a_class(tmp_path):
    (cls,) = light(written(tmp_path, b"cm\nThing\n(N}Vstored_name\nVother\nstb."))
    assert cls.stored_name == "m.Thing"


def test_decoding_imports_none_of_the_libraries(tmp_path):
    for kind in KINDS:
        pickled(tmp_path, specimen(kind), name=f"{kind}.pkl")
    script = f"""
import sys
from shardstore.sources.find import search as find
from shardstore.sources import peek, read
from shardstore.tree.flatten import flatten
for source in find.find_sources({str(tmp_path)!r}).sources:
    flatten(next(read.read_objects(source, read.Job())))
    peek.peek(source.location)
print({{"torch", "pandas", "scipy", "torch_geometric", "dgl", "pyarrow"}} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr
