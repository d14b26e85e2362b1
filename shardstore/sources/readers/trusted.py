"""The real loaders, which run a file's code. Only trust=True leads here."""

import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ...errors import SourceError
from ..failures import summary
from ..stream import Reader


class _WrittenByJoblib(Exception):
    """Its arrays are not pickled, so only joblib can go on."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("joblib.numpy_pickle"):
            raise _WrittenByJoblib
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # which would ask for the GPU it was saved on
            return lambda data: _torch_load(io.BytesIO(data))
        if (module, name) == ("__builtin__", "__main__"):  # dill's name for the script's globals
            return vars(sys.modules["__main__"])
        if module.partition(".")[0] == "dgl":
            from ...libraries.dgl.parts import import_dgl

            import_dgl()
        return super().find_class(module, name)


def _torch_load(file: Any) -> Any:
    import torch

    return torch.load(file, map_location="cpu", weights_only=False, encoding="latin-1")


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise SourceError(
            f"loading it with its own code failed ({summary(error)})",
            advice="The modules that it names must be importable here, in versions that can read it.",
        ) from error


def load_pickle(reader: Reader) -> Any:
    """Load the next pickle. The reader must be holding its position."""
    start = reader.tell()
    with _running():
        try:
            return _Unpickler(reader, encoding="latin-1").load()
        except _WrittenByJoblib:
            reader.seek(start)
        rest = io.BytesIO(reader.read())
        value = import_module("joblib").load(rest)
        reader.seek(start + rest.tell())
        return value


def load_torch(reader: Reader) -> Any:
    """Load the next file that torch.save wrote. The reader must be holding its position."""
    start, rest = reader.tell(), io.BytesIO(reader.read())
    with _running():
        value = _torch_load(rest)
    reader.seek(start + rest.tell())
    return value
