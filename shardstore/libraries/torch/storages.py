"""torch's storages: the bytes behind tensors, which torch keeps outside the pickle."""

import re
from typing import Any

import numpy as np

from ...base.values import TORCH_CARRIERS
from ...errors import SourceError
from ...sources.bytestream import Stream
from ...sources.failures import counts, damaged, exactly, needs_code
from ...sources.unpickle.standins import Internal, Load, as_bytes, class_name, under
from .parts import QUANTIZED

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # the first pickle of the format before torch 1.6
STORAGE = "a torch storage outside any tensor"
CARRIERS = {**TORCH_CARRIERS, **{name: np.dtype(carrier) for name, carrier in QUANTIZED.items()}}
_STORAGE_DTYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "Untyped": "uint8",
}
_STORAGE_CLASSES = under(
    "torch torch.cuda torch.storage", {f"{kind}Storage": dtype for kind, dtype in _STORAGE_DTYPES.items()}
)

# What pickle.dump writes for a storage: a whole torch file, always with these five pickles before the bytes.
_NESTED_FILE = re.compile(
    rb"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19\.\x80\x02M\xe9\x03\."
    rb"\x80\x02\}q\0\(X\x10\0\0\0protocol_versionq\x01M\xe9\x03X\r\0\0\0little_endianq\x02\x88"
    rb"X\n\0\0\0type_sizesq\x03\}q\x04\(X\x05\0\0\0shortq\x05K.X\x03\0\0\0intq\x06K.X\x04\0\0\0longq\x07K.uu\."
    rb"\x80\x02\(X\x07\0\0\0storageq\0c([a-z.]+\n\w+)\nq\x01X.\0\0\0\d+q\x02X.\0\0\0[a-z0-9:]+q\x03(?:K.|M..|J....)"
    rb"Ntq\x04Q\.\x80\x02\]q\0X.\0\0\0\d+q\x01a\.(.{8})",
    re.DOTALL,
).match


def storage_dtype(cls: Any) -> tuple[str, int]:
    """Return the dtype of a storage class, and the size of its items."""
    if class_name(cls) not in _STORAGE_CLASSES:
        raise needs_code(class_name(cls))
    dtype = _STORAGE_CLASSES[cls.stored_name]
    return dtype, CARRIERS[dtype].itemsize


def storage(data: bytes | memoryview, dtype: str, big_endian: bool = False) -> Internal:
    """Return the stand-in for a storage."""
    return Internal(STORAGE, (data, dtype, big_endian))


def load_from_bytes(load: Load, data: Any) -> Internal:
    """Return the storage that pickle.dump wrote as a torch file of its own."""
    data = data if type(data) is bytes else bytes(as_bytes(data))
    if match := _NESTED_FILE(data):
        dtype = _STORAGE_CLASSES.get(match[1].replace(b"\n", b".").decode())
        if dtype and int.from_bytes(match[2], "little") * CARRIERS[dtype].itemsize == len(data) - match.end():
            return storage(memoryview(data)[match.end() :], dtype)
    nested = load.another(Stream.over(data))
    if exactly(nested.load(), int) != MAGIC_NUMBER:
        raise damaged("a tensor's storage is not a torch file")
    return exactly(read_legacy(nested).run(), Internal)


def parse_id(identifier: Any) -> tuple[str, str, int, int, Any]:
    """Return a storage's key, dtype, number of items, item size, and the part of it that is meant."""
    if type(identifier) is str:
        raise SourceError(
            "it was saved with pickle_protocol=0, which not even torch can read back", advice="Make it again."
        )
    if len(exactly(identifier, tuple)) < 5:
        raise damaged("it refers to a storage without describing it")
    kind, cls, key, _device, count, *view = identifier
    if exactly(kind, str) != "storage":
        raise damaged("it refers to something other than a storage")
    dtype, width = storage_dtype(cls)
    return exactly(key, str), dtype, counts([count])[0], width, view[0] if view else None


def _is_class(identifier: Any) -> bool:
    """The older format saves a Module's class with its source code, which is of no use here."""
    return (
        type(identifier) is tuple and len(identifier) == 4 and type(identifier[0]) is str and identifier[0] == "module"
    )


def read_legacy(load: Load) -> Load:
    """Read all that follows the magic number in the format before torch 1.6, and return the unpickler of the value.

    The storages come after the pickle, and some constructors need their contents, so the pickle is read twice.
    """
    stream = load.stream
    load.another(stream).load()  # the format's version
    load.another(stream).load()  # the writer's machine; storages are little-endian on all of them
    sizes: dict[str, tuple[int, int]] = {}

    def note(identifier: Any) -> None:
        if not _is_class(identifier):
            key, _, count, width, _ = parse_id(identifier)
            sizes.setdefault(key, (count, width))

    with stream.holding() as start:
        load.another(stream, note, dry=True).run()
        length = stream.tell() - start
        stream.seek(start)
        pickled = stream.take(length)
    contents: dict[str, bytes] = {}
    for key in exactly(load.another(stream).load(), list):
        count, width = sizes.get(exactly(key, str), (-1, 0))
        if stream.number(8) != count:
            raise damaged("a storage's size differs from the one declared")
        contents[key] = stream.take(count * width)

    def fetch(identifier: Any) -> Any:
        if _is_class(identifier):
            return identifier[1]
        key, dtype, _, width, view = parse_id(identifier)
        if key not in contents or (view is not None and len(exactly(view, tuple)) != 3):
            raise damaged("a storage is missing")
        if view is None:
            return storage(contents[key], dtype)
        first, count = counts(view[1:])
        return storage(memoryview(contents[key])[first * width : (first + count) * width], dtype)

    return load.another(Stream.over(pickled), fetch)
