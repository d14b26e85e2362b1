"""Which members of a zip or a tar are read."""

from collections.abc import Callable

from ...errors import SourceError
from ..failures import OWN_READER
from ..find.clutter import find_clutter, is_hidden
from ..job import Job


def visible_members(members: list[str], job: Job) -> list[str]:
    """Return the members that are not hidden, and report the others."""
    visible = []
    for name in members:
        parts = name.split("/")
        if parts[-1] in ("zarr.json", ".zarray"):
            raise SourceError("it is an archive with Zarr data in it", advice="Unpack it, and convert the folder.")
        if any(map(is_hidden, parts)):
            job.skip(name, "hidden")
        else:
            visible.append(name)
    return visible


def data_members(members: list[str], probe: Callable[[str], bool], job: Job) -> list[str]:
    """Return the members that are data, and report the others."""
    clutter = find_clutter(members, probe)
    for name, reason in clutter.items():
        job.skip(name, reason)
    if len(clutter) == len(members):
        raise SourceError("it is an archive with no data files in it", advice=OWN_READER)
    return [name for name in members if name not in clutter]
