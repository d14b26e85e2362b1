"""Small files that ask for much are refused quickly, in a process whose memory is capped."""

import bz2
import gzip
import io
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import zarr
from backports import zstd

from shardstore import SourceError, convert
from shardstore.base import limits
from shardstore.base.machine import resident_memory

from .helpers import light, pickled, written
from .test_containers import tar_of, zip_of

_READER = """
import json, resource, sys, time
from pathlib import Path
from shardstore import SourceError, convert
from shardstore.files.local import LocalFolder
LocalFolder.free_space = lambda _: 10**11
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
results = {}
for source in sorted(Path(sys.argv[1]).glob("*.pkl")):
    start, message = time.process_time(), "accepted"
    split = "rows" if "rows" in source.stem else "items" if "items" in source.stem else None
    try:
        convert(source, source.with_suffix(""), split=split, workers=1)
    except SourceError as error:
        message = str(error)
    results[source.stem] = message, time.process_time() - start
print(json.dumps(results))
"""


def length(count):
    return struct.pack("<Q", count)


def zeros_after(head, mebibytes):
    return bz2.compress(head) + bz2.compress(bytes(2**24)) * (mebibytes // 16)


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue()


def nested_gzip():
    content = b"N."
    for _ in range(20):
        content = gzip.compress(content)
    return content


def doubling_dtype():
    step = b"q\0" + b"0cnumpy\ndtype\n(VV1\ntR(K\3V|\nN(Va\nVb\nt(Va\n(h\0K\0tVb\n(h\0K\0tdK\1K\1K\0tb"
    return pickle.dumps(np.dtype("u1"), 2)[:-1] + step * 60 + b"."


def with_parents():
    items = []
    items += [{"all": items, "name": "a"} for _ in range(20_000)]
    return pickle.dumps(items)


ARRAY = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\nNNtR(K\1"
OBJECT_DTYPE = pickle.dumps(np.dtype("O"), 2)[2:-1]
MEGABYTE = b"X" + struct.pack("<I", 2**20) + b"a" * 2**20

# What each file holds, and what its refusal says.
CASES = {
    "long bytes": (lambda: b"\x80\4\x8e" + length(2**40) + b".", "truncated"),
    "long bytearray": (lambda: b"\x80\5\x96" + length(2**31) + b".", "truncated"),
    "long compressed bytes": (lambda: zeros_after(b"\x80\4\x8e" + length(2**32), 4096), "limit on memory"),
    "long line": (lambda: zeros_after(b"\x80\2V", 4096), "limit on memory"),
    "long array": (lambda: npy_header((2**40,)), "truncated"),
    "empty rows": (lambda: npy_header((2**40, 0)), "limit on disk space"),
    "broadcast rows": (lambda: pickle.dumps(torch.ones(1).expand(2**20, 2**20)), "limit on disk space"),
    "shared by items": (lambda: pickle.dumps([np.zeros(2**20)] * 2**15), "limit on disk space"),
    "items that hold their list": (with_parents, "walk of shared parts"),
    "zstd": (lambda: zstd.compress(b"\x80\2V") + zstd.compress(bytes(2**26)) * 64, "limit on memory"),
    "zip member": (lambda: zip_of([("a.npy", npy_header((2**30,)))], zipfile.ZIP_BZIP2), "limit on memory"),
    "tar padding": (lambda: zeros_after(tar_of([("a.pkl", b"N.")]), 4096), "the limit"),
    "layers": (nested_gzip, "layers"),
    "bytearray of a size": (lambda: b"\x80\2cbuiltins\nbytearray\nJ\0\0\0\x7f\x85R.", "damaged"),
    "many lists": (lambda: bz2.compress(b"\x80\2") + bz2.compress(b"]" * 2**20) * 200, "limit on memory"),
    "many globals": (lambda: b"\x80\2" + b"".join(b"cm\nC%d\n" % n for n in range(20_000)), "globals"),
    "shared array": (lambda: pickle.dumps([np.zeros(2**14)] * 2**14), "limit on memory"),
    "shared text": (lambda: pickle.dumps(["a" * 2**17] * 2**14), "limit on memory"),
    "stride 0": (lambda: pickle.dumps(torch.ones(1).expand(2**20, 2**20)), "limit on memory"),
    "repeated call": (
        lambda: b"\x80\2c_codecs\nencode\nq\0" + MEGABYTE + b"\x85q\1" + b"h\0h\1R0" * 9999,
        "walk of shared parts",
    ),
    "deep key": (lambda: b"\x80\2})" + b"\x85" * 500_000 + b"Ns.", "levels deep"),
    "doubling key": (lambda: b"\x80\4()" + b"2\x86" * 45 + b"\x91.", "parts"),
    "colliding keys": (
        lambda: b"\x80\2(" + b"".join(b"L%d\nN" % (n * (2**61 - 1)) for n in range(10**5)) + b"d.",
        "one hash",
    ),
    "doubling dtype": (doubling_dtype, "fields"),
    "huge fraction": (lambda: b"\x80\2cfractions\nFraction\n(V1e999999999\ntR.", "damaged"),
    "short object list": (lambda: b"\x80\2" + ARRAY + b"M\0\1\x85" + OBJECT_DTYPE + b"\x89]tb.", "number of its items"),
    "objects from bytes": (
        lambda: b"\x80\2cnumpy.core.numeric\n_frombuffer\n(C\x0812345678" + OBJECT_DTYPE + b")VC\ntR.",
        "raw bytes",
    ),
    "deep json": (lambda: tar_of([("a.json", b"[" * 10**5), ("a.cls", b"1")]), "limit on nesting"),
    # These cost nothing, since containers are stored once.
    "doubling list": (lambda: b"\x80\2]q\0" + b"0(h\0h\0lq\0" * 80 + b".", "accepted"),
    "high memo index": (lambda: b"\x80\2Nr\xff\xff\xff\x7f.", "accepted"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (make, _) in CASES.items():
        written(folder, make(), f"{name}.pkl")
    run = subprocess.run([sys.executable, "-c", _READER, folder], capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory by what /proc reports")
@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_quick_and_clear(results, name):
    message, seconds = results[name]
    assert CASES[name][1] in message.rpartition(".pkl: ")[2]
    assert "the limit" not in message or not ("damaged" in message or "trust" in message)
    assert seconds < 20


def test_a_zarr_array_of_nothing_but_fill_is_refused(tmp_path):
    zarr.create_array(tmp_path / "a", shape=(2**40,), dtype="f4", chunks=(2**20,))
    for piecewise, limit in ((False, "memory"), (True, "disk space")):
        with pytest.raises(SourceError, match=f"limit on {limit}"):
            light(tmp_path, piecewise=piecewise, room=10**11)


def test_ordinary_files_that_expand_much_are_converted(tmp_path):
    mask = zarr.create_array(tmp_path / "mask.zarr", shape=(512, 512, 300), dtype="i4", chunks=(64, 64, 64))
    mask[200, 200, 100] = 1
    assert convert(tmp_path / "mask.zarr", tmp_path / "a")[0].sum() == 1
    windows = torch.arange(50_000.0).unfold(0, 2048, 1)
    torch.save(windows, tmp_path / "windows.pt")
    assert convert(tmp_path / "windows.pt", tmp_path / "b", split="rows")[-1].equal(windows[-1])
    shared = np.random.default_rng(0).random((325, 325))
    traffic = pickled(tmp_path, [{"x": number, "roads": shared} for number in range(2000)])
    assert convert(traffic, tmp_path / "c", split="items", fields=["x"])[-1] == {"x": 1999}


def test_growth_is_stopped_before_the_memory_is_gone(tmp_path, monkeypatch):
    room = resident_memory() + 2**27
    monkeypatch.setattr(limits, "_memory", lambda: room / 0.95)
    with pytest.raises(SourceError, match="limit on memory"):
        light(written(tmp_path, zeros_after(b"\x80\2V", 2048)))


def test_a_fault_in_a_decoder_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setattr("shardstore.libraries.numpy.pickles.from_bytes", lambda *_: None.broken)
    with pytest.raises(AttributeError, match="fault in shardstore"):
        convert(pickled(tmp_path, np.ones(3)), tmp_path / "s", on_error="skip")
