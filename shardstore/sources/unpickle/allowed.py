"""Every name that has a meaning in a pickle. Each maps to a constructor of ours; none is ever imported."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ...base.library import plugins
from . import by_value, stdlib
from .standins import Finisher, Maker


class Allowed(NamedTuple):
    """A library's pickles.py may have each of these, in capitals."""

    makers: dict[str, Maker]  # "module.*" stands for all of a module's names, and takes the name first
    instance_makers: dict[str, Maker]  # for calls of an instance, which comes first, by the name of its class
    constants: dict[str, Callable[[], Any]]
    finishers: dict[str, Finisher]
    recognisers: dict[str, Callable[[dict[Any, Any]], Finisher | None]]  # know by its state what users subclass

    def finisher(self, name: str, state: Any) -> Finisher | None:
        """Return what turns an object into a light value."""
        if name in self.finishers or type(state) is not dict:
            return self.finishers.get(name)
        return next(filter(None, (recognise(state) for recognise in self.recognisers.values())), None)

    def maker(self, name: str) -> Maker | None:
        """Return what stands for a global that is called."""
        module, _, short = name.rpartition(".")
        if short.startswith("__pyx_unpickle_"):  # Cython writes one for each class, and they all do the same
            return stdlib.cython_object
        if name in self.makers or not (general := self.makers.get(f"{module}.*")):
            return self.makers.get(name)
        return lambda load, *args: general(load, name, *args)


@cache
def allowed() -> Allowed:
    """Return the names of the standard library and of all the libraries."""
    modules = [stdlib, by_value, *plugins("pickles").values()]
    tables = ([getattr(module, name.upper(), {}) for module in modules] for name in Allowed._fields)
    return Allowed(*({name: value for table in each for name, value in table.items()} for each in tables))
