"""Optional packages, imported on demand."""

from importlib import import_module
from typing import Any

from ..errors import MissingExtraError


def install_advice(extra: str) -> str:
    """Return the sentence that says how to get an extra."""
    return f"Install the extra shardstore[{extra}]: in a checkout, pip install '.[{extra}]'."


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module that our own code names, or say which extra provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which failed to import ({error})",
            advice=install_advice(extra),
        ) from error
