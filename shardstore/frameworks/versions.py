"""The oldest releases of the frameworks that a ShardDataset works with."""

import warnings

_OLDEST = {"lightning": (2, 5), "transformers": (5, 25)}


def check_version(name: str, version: str, resuming: bool) -> None:
    """An older release lacks the hooks for resuming, so that is an error. A run from the start gets a warning."""
    if tuple(map(int, version.split(".")[:2])) < _OLDEST[name]:
        oldest = ".".join(map(str, _OLDEST[name]))
        message = (
            f"a ShardDataset needs {name} {oldest} or later, and this is {version}, which cannot resume it from a "
            f'checkpoint. Upgrade with: pip install "{name}>={oldest}"'
        )
        if resuming:
            raise ImportError(message)
        warnings.warn(message, stacklevel=2)
