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
import zstandard

from shardstore.errors import SourceError

from .helpers import light, pickled, written
from .test_containers import tar_of, zip_of

_READER = """
import json, resource, sys, time
from shardstore.errors import SourceError
from shardstore.sources.find import search as find
from shardstore.sources import read
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
results = {}
for source in find.find_sources(sys.argv[1]).sources:
    start, message = time.process_time(), "accepted"
    try:
        for _ in read.read_objects(source):
            pass
    except SourceError as error:
        message = str(error)
    results[source.name.rpartition("/")[2].removesuffix(".pkl")] = message, time.process_time() - start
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


ARRAY = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\nNNtR(K\1"
OBJECT_DTYPE = pickle.dumps(np.dtype("O"), 2)[2:-1]
MEGABYTE = b"X" + struct.pack("<I", 2**20) + b"a" * 2**20

# What each file holds, and what its refusal says.
CASES = {
    "long bytes": (lambda: b"\x80\4\x8e" + length(2**40) + b".", "truncated"),
    "long bytearray": (lambda: b"\x80\5\x96" + length(2**31) + b".", "truncated"),
    "long compressed bytes": (lambda: zeros_after(b"\x80\4\x8e" + length(2**32), 4096), "the limit"),
    "long line": (lambda: zeros_after(b"\x80\2V", 4096), "the limit"),
    "long array": (lambda: npy_header((2**40,)), "truncated"),
    "long empty array": (lambda: npy_header((2**40, 0)), "the limit"),
    "zstd": (lambda: zstandard.compress(b"\x80\2V") + zstandard.compress(bytes(2**26)) * 64, "the limit"),
    "zip member": (lambda: zip_of([("a.npy", npy_header((2**30,)))], zipfile.ZIP_BZIP2), "the limit"),
    "tar padding": (lambda: zeros_after(tar_of([("a.pkl", b"N.")]), 4096), "the limit"),
    "layers": (nested_gzip, "layers"),
    "bytearray of a size": (lambda: b"\x80\2cbuiltins\nbytearray\nJ\0\0\0\x7f\x85R.", "damaged"),
    "many lists": (lambda: bz2.compress(b"\x80\2") + bz2.compress(b"]" * 2**20) * 200, "steps"),
    "many globals": (lambda: b"\x80\2" + b"".join(b"cm\nC%d\n" % n for n in range(20_000)), "globals"),
    "shared array": (lambda: pickle.dumps([np.zeros(2**14)] * 2**14), "shared references"),
    "shared text": (lambda: pickle.dumps(["a" * 2**17] * 2**14), "shared references"),
    "stride 0": (lambda: pickle.dumps(torch.ones(1).expand(2**20, 2**20)), "broadcast"),
    "repeated call": (lambda: b"\x80\2c_codecs\nencode\nq\0" + MEGABYTE + b"\x85q\1" + b"h\0h\1R0" * 9999, "repeat"),
    "deep key": (lambda: b"\x80\2})" + b"\x85" * 500_000 + b"Ns.", "levels deep"),
    "doubling key": (lambda: b"\x80\4()" + b"2\x86" * 45 + b"\x91.", "parts"),
    "colliding keys": (
        lambda: b"\x80\2(" + b"".join(b"L%d\nN" % (n * (2**61 - 1)) for n in range(10**5)) + b"d.",
        "repeat",
    ),
    "doubling dtype": (doubling_dtype, "fields"),
    "huge fraction": (lambda: b"\x80\2cfractions\nFraction\n(V1e999999999\ntR.", "damaged"),
    "short object list": (lambda: b"\x80\2" + ARRAY + b"M\0\1\x85" + OBJECT_DTYPE + b"\x89]tb.", "number of its items"),
    "objects from bytes": (
        lambda: b"\x80\2cnumpy.core.numeric\n_frombuffer\n(C\x0812345678" + OBJECT_DTYPE + b")VC\ntR.",
        "raw bytes",
    ),
    "deep json": (lambda: tar_of([("a.json", b"[" * 10**5), ("a.cls", b"1")]), "nested too deeply"),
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
    assert seconds < 10


def test_a_zarr_array_of_nothing_but_fill_is_refused(tmp_path):
    zarr.create_array(tmp_path / "a", shape=(2**40,), dtype="f4", chunks=(2**20,))
    for piecewise in (False, True):
        with pytest.raises(SourceError, match="fill values expand"):
            light(tmp_path, piecewise=piecewise)


def test_trust_raises_the_limits(tmp_path):
    path = pickled(tmp_path, torch.ones(1).expand(2**28))
    with pytest.raises(SourceError, match="raise the limit with trust=True"):
        light(path)
    assert light(path, trust=True)[0].array.shape == (2**28,)
