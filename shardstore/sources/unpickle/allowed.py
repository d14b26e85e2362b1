"""Every name that has a meaning in a pickle. Each maps to a constructor of ours; none is ever imported."""

from collections.abc import Callable
from typing import Any

from ...libraries.dgl import pickles as dgl
from ...libraries.numpy import pickles as numpy
from ...libraries.pandas import pickles as pandas
from ...libraries.pyg import pickles as pyg
from ...libraries.scipy import pickles as scipy
from ...libraries.torch import pickles as torch
from . import by_value, joblib, stdlib
from .standins import Finisher, Maker

MAKERS: dict[str, Maker] = {
    **stdlib.MAKERS,
    **by_value.MAKERS,
    **numpy.MAKERS,
    **torch.MAKERS,
    **pandas.MAKERS,
    **dgl.MAKERS,
}
# For calls of an instance, by the name of its class.
INSTANCE_MAKERS: dict[str, Maker] = pyg.INSTANCE_MAKERS
CONSTANTS: dict[str, Callable[[], Any]] = {**stdlib.CONSTANTS, **torch.CONSTANTS, **pandas.CONSTANTS}
# Classes of the standard library that only hold their arguments, and so may become Records.
PASSIVE = stdlib.PASSIVE

_FINISHERS: dict[str, Finisher] = {
    **stdlib.FINISHERS,
    **joblib.FINISHERS,
    **scipy.FINISHERS,
    **pandas.FINISHERS,
    **pyg.FINISHERS,
}


def maker_by_pattern(name: str) -> Maker | None:
    """Cython writes one rebuilding function for each class, and they all do the same."""
    return stdlib.cython_object if name.rpartition(".")[2].startswith("__pyx_unpickle_") else None


def find_finisher(name: str, state: Any) -> Finisher | None:
    """Return what turns an object into a light value. Graphs are known by their state, since users subclass them."""
    finisher = _FINISHERS.get(name)
    if finisher is None and type(state) is dict:
        return pyg.recognise(state) or dgl.recognise(state)
    return finisher
