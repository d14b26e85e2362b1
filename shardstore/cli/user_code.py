"""The user's own code, which --reader and --transform name and --trust lets files import."""

import os
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from ..files import is_remote, shown


def load_user_code(options: Namespace) -> list[Callable[[Any], Any] | None]:
    """Return the reader and the transform. With those or --trust, modules in the current folder can be imported."""
    named = {"--reader": options.reader, "--transform": options.transform}
    if options.trust or any(named.values()):
        sys.path.append(os.getcwd())
    return [None if function is None else _load(flag, function) for flag, function in named.items()]


def _load(flag: str, function: str) -> Any:
    if is_remote(function):
        raise ValueError(f"{flag} takes a module or a file on this machine, not {shown(function)}")
    place, _, name = function.rpartition(":")
    if not place or not name:
        raise ValueError(f"{flag} must look like my_module:function or my_file.py:function, not {function!r}")
    sys.path.append(os.path.abspath(os.path.dirname(place)))
    try:
        module = SimpleNamespace(**runpy.run_path(place)) if place.endswith(".py") else import_module(place)
    except (Exception, SystemExit) as error:  # a script with no __main__ guard may parse our arguments, and exit
        raise ValueError(
            f"{flag} {function} cannot be loaded: {type(error).__name__}: {error}. "
            f"Check that {place} is there, and that it can be imported."
        ) from None
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise ValueError(f"{flag}: {place} defines no {name!r}. Name one of its functions.") from None
