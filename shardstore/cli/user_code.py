"""The user's own code, which --transform names and --trust lets files import."""

import os
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from ..files import is_remote, shown


def load_user_code(transform: str | None, trust: bool) -> Callable[[Any], Any] | None:
    """Return the function that --transform names. With either flag, modules in the current folder can be imported."""
    if trust or transform is not None:
        sys.path.append(os.getcwd())
    if transform is None:
        return None
    if is_remote(transform):
        raise ValueError(f"--transform takes a module or a file on this machine, not {shown(transform)}")
    place, _, name = transform.rpartition(":")
    if not place or not name:
        raise ValueError(f"--transform must look like my_module:function or my_file.py:function, not {transform!r}")
    sys.path.append(os.path.abspath(os.path.dirname(place)))
    try:
        module = SimpleNamespace(**runpy.run_path(place)) if place.endswith(".py") else import_module(place)
    except (Exception, SystemExit) as error:  # a script with no __main__ guard may parse our arguments, and exit
        raise ValueError(
            f"--transform {transform} cannot be loaded: {type(error).__name__}: {error}. "
            f"Check that {place} is there, and that it can be imported."
        ) from None
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise ValueError(f"--transform: {place} defines no {name!r}. Name one of its functions.") from None
