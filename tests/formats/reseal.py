"""Editing a store's manifest and index, with every checksum made right again."""

import json
import zlib

import numpy as np
from google_crc32c import value as crc32c


def read_manifest(path):
    fields = json.loads((path / "manifest.json").read_bytes())
    del fields["crc32c"]
    return fields


def write_manifest(path, fields):
    body = json.dumps(fields, separators=(",", ":")).encode()[:-1]
    (path / "manifest.json").write_bytes(body + b',"crc32c":"%08x"}\n' % crc32c(body))


def read_index(path):
    """Return the first shard's header, and the bytes of its pages."""
    entry = read_manifest(path)["shards"][0]
    data = (path / f"{entry['name']}.index").read_bytes()
    return json.loads(zlib.decompress(data[: entry["index"][1]])), data[entry["index"][1] :]


def write_index(path, header, pages):
    """`header` may be its text."""
    manifest = read_manifest(path)
    entry = manifest["shards"][0]
    data = zlib.compress(header if isinstance(header, bytes) else json.dumps(header).encode())
    (path / f"{entry['name']}.index").write_bytes(data + pages)
    entry["index"] = [len(data + pages), len(data), crc32c(data)]
    write_manifest(path, manifest)


def edit_page(path, choose, edit):
    """Call `edit` on the numbers of the first page of the array that `choose` picks."""
    header, pages = read_index(path)
    page = choose([array for array in header["arrays"] if array["pages"]])["pages"][0]
    numbers = np.frombuffer(zlib.decompress(pages[page[1] : page[1] + page[2]]), "<i8").copy()
    edit(numbers)
    data = zlib.compress(numbers.tobytes())
    page[1:] = len(pages), len(data), crc32c(data)
    write_index(path, header, pages + data)


def write_record(path, fields):
    manifest, data = read_manifest(path), json.dumps(fields).encode()
    (path / manifest["records"][0][0]).write_bytes(data)
    manifest["records"][0][1:] = len(data), crc32c(data)
    write_manifest(path, manifest)
