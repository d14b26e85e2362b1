"""joblib's files. They hold no objects of its own."""

from importlib import import_module

from ...base.library import Library


def _trusted(name: str) -> None:
    if "joblib.numpy_pickle" in name:  # its arrays are not pickled, so only joblib can go on
        from ...sources.readers.pickles import OwnLoader

        raise OwnLoader(import_module("joblib").load)


LIBRARY = Library(trusted=_trusted)
