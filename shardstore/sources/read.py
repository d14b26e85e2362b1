"""From a source to the objects in it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from ..errors import SourceError
from ..files import open_file
from ..libraries.dgl import files as dglfile
from ..libraries.numpy import files as npy
from ..libraries.torch import files as torchfile
from .failures import NO_DATA, RESTORE, NeedsCode, damaged, located
from .find.clutter import PROBE, find_clutter, holds_data, is_hidden, natural_key
from .find.search import Source
from .job import Job, Skipped
from .limits import MAX_WRAPPERS, Budget
from .readers import tars, webdataset
from .readers.compression import DECOMPRESSORS, decompress
from .readers.kinds import HEAD, NPY_MAGIC, is_old_pickle, not_data, sniff
from .readers.loading import load_pickle, load_torch_zip
from .readers.zarrs import read_zarr
from .readers.zips import Zip
from .stream import Reader

Names = tuple[str, ...]  # a source, then the members that lead to the current one

_REPLACED = "replaced by a later member of its name"


def read_objects(
    source: Source,
    *,
    trust: bool = False,
    piecewise: bool = False,
    real: bool = False,
    on_skip: Callable[[Skipped], None] | None = None,
    on_read: Callable[[int, bytes], None] | None = None,
    on_member: Callable[[str], None] | None = None,
) -> Iterator[Any]:
    """Yield a source's objects one at a time, as light trees. Any failure is a SourceError that names the source.

    With `trust`, an object that needs its file's code is loaded with it, and is not light. With `piecewise`, large
    .npy, .npz and Zarr arrays come as consecutive slabs of rows. `on_skip` hears of the clutter in archives.
    With `real`, as for a transform, no object is light, and with `trust` too its own classes load it if they can.
    `on_read` hears of a file's bytes with their offsets, and `on_member` of the archive member that comes next.
    """
    job = Job(Budget(source.size, trust), trust, piecewise, on_skip, real=real, on_read=on_read, on_member=on_member)
    return run_job(source, job)


def run_job(source: Source, job: Job) -> Iterator[Any]:
    """Yield a source's objects."""
    with located(source.name), ExitStack() as stack:
        if source.is_store:
            raise SourceError("it is a store already", advice="Read it with shardstore.open, or see `shardstore info`.")
        if source.is_zarr:
            objects = read_zarr(source, job)
        else:
            reader = stack.enter_context(_opened(source, job))
            objects = _read(reader, job, (source.name,), 0)
        # An object passes through a list, so that no variable keeps it alive while the next is read.
        while passing := list(islice(objects, 1)):
            job.budget.next_object()
            yield job.finish(passing.pop())


@contextmanager
def _opened(source: Source, job: Job) -> Iterator[Reader]:
    with open_file(source.location, source.size, job.on_read) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size > source.size:  # a web server may not have told it
            job.budget = Budget(size, job.trust)
        yield Reader(file, job.budget, size)


def _read(reader: Reader, job: Job, names: Names, depth: int) -> Iterator[Any]:
    """Yield the objects of a file of any kind."""
    if depth > MAX_WRAPPERS:
        raise SourceError(
            f"it has more than {MAX_WRAPPERS} layers of compression and archives", advice="Unpack it first."
        )
    head = reader.ahead(HEAD)
    kind = sniff(head)
    if kind == "zfile":
        reader.take(22 if head[21:22] == b" " else 21)
        kind = "zlib"
    if kind in DECOMPRESSORS:
        job.note(kind)
        yield from _read(decompress(reader, kind), job, names, depth + 1)
    elif kind == "zip":
        with reader.with_random_access() as whole:
            yield from _read_zip(Zip(whole), job, names, depth + 1)
    elif kind == "tar" and len(names) > 1:  # reading a tar takes two passes, and the outer archive allows one
        with reader.with_random_access() as whole:
            yield from _read_tar(whole, job, names, depth + 1)
    elif kind == "tar":
        yield from _read_tar(reader, job, names, depth + 1)
    elif kind == "dgl":
        yield dglfile.load_graphs(reader, job)
    elif kind is None and (error := not_data(head)):
        raise error
    elif kind is None and not is_old_pickle(head):
        yield from _read_unlikely(reader, job)
    else:
        yield from _read_sequence(reader, job)


def _read_unlikely(reader: Reader, job: Job) -> Iterator[Any]:
    """Protocols 0 and 1 have no signature, so a file of no known kind is still tried as a pickle."""
    try:
        yield load_pickle(reader, job)
    except (NeedsCode, MemoryError, OSError):
        raise
    except Exception:
        raise SourceError(
            "it is not a pickle or any other kind of file that shardstore reads, or it is damaged", advice=RESTORE
        ) from None
    yield from _read_sequence(reader, job)


def _read_sequence(reader: Reader, job: Job) -> Iterator[Any]:
    """Yield what one dump or save after another has written."""
    while (head := reader.ahead(len(NPY_MAGIC))) not in (b"", b"\n", b"\r\n"):
        if head == NPY_MAGIC:
            yield from npy.read_npy(reader, job)
        else:
            yield load_pickle(reader, job)


def _read_zip(archive: Zip, job: Job, names: Names, depth: int) -> Iterator[Any]:
    if (root := torchfile.find_root(archive)) is not None:
        yield load_torch_zip(archive, root, job)
    elif npy.is_npz(archive, names[-1]):
        yield from npy.read_npz(archive, job)
    else:
        job.note("zip")

        def probe(name: str) -> bool:
            with located(name):
                return holds_data(name, archive.open(name).ahead(PROBE))

        chosen = _choose(_visible(list(archive.members), job, names), probe, job, names)
        for name in sorted(chosen, key=natural_key):
            job.enter(*names[1:], name)
            with located(name):
                yield from _read(archive.open(name), job, (*names, name), depth)


def _read_tar(reader: Reader, job: Job, names: Names, depth: int) -> Iterator[Any]:
    members, others = tars.list_members(reader)
    for name in others:
        job.skip(": ".join((*names, name)), "not a regular file")
    visible = set(_visible([member.name for member in members], job, names))
    members = [member for member in members if member.name in visible]
    if visible >= {"sys_info", "pickle", "tensors", "storages"}:
        raise SourceError(
            "it is in torch's earliest format, a tar", advice="Load it with torch.load, and save it again."
        )
    if samples := webdataset.group_samples(members):
        job.note("WebDataset tar")
        used = [member for sample in samples for member in sample.members.values()]
        for member in _left_out(members, used):
            reason = _REPLACED if webdataset.belongs(member) else "not a part of any WebDataset sample"
            job.skip(": ".join((*names, member.name)), reason)
        opened = tars.open_members(reader, used)
        for sample in samples:
            yield _load_sample(sample, opened, job, names, depth)
        return
    job.note("tar")
    current = tars.latest(members)
    for member in _left_out(members, current):
        job.skip(": ".join((*names, member.name)), _REPLACED)
    is_data = {member.name: member.is_data for member in current}
    chosen = set(_choose(list(is_data), is_data.__getitem__, job, names))
    members = sorted((member for member in current if member.name in chosen), key=lambda one: natural_key(one.name))
    for member, content in tars.open_members(reader, members):
        job.enter(*names[1:], member.name)
        with located(member.name):
            yield from _read(content, job, (*names, member.name), depth)


def _left_out(members: list[tars.Member], used: list[tars.Member]) -> list[tars.Member]:
    kept = set(used)
    return [member for member in members if member not in kept]


def _load_sample(
    parts: webdataset.Sample, opened: Iterator[tuple[tars.Member, Reader]], job: Job, names: Names, depth: int
) -> dict[str, Any]:
    whole = replace(job, piecewise=False)

    def load(content: Reader) -> Any:
        objects = list(islice(_read(content, whole, (*names, ""), depth), 2))
        if len(objects) != 1:
            raise damaged("a member of a sample must hold one object")
        return whole.finish(objects[0])

    sample: dict[str, Any] = {"__key__": parts.key}
    for field, (member, content) in zip(parts.members, opened):
        with located(member.name):
            if field == "__key__":
                raise SourceError(
                    "its field is named __key__, which is where the sample's key goes", advice="Rename it."
                )
            sample[field] = webdataset.decode_field(member, content, load)
    job.is_real = job.real  # each member is finished
    return sample


def _visible(members: list[str], job: Job, names: Names) -> list[str]:
    visible = []
    for name in members:
        parts = name.split("/")
        if parts[-1] in ("zarr.json", ".zarray"):
            raise SourceError("it is an archive with Zarr data in it", advice="Unpack it, and convert the folder.")
        if any(map(is_hidden, parts)):
            job.skip(": ".join((*names, name)), "hidden")
        else:
            visible.append(name)
    return visible


def _choose(members: list[str], probe: Callable[[str], bool], job: Job, names: Names) -> list[str]:
    clutter = find_clutter(members, probe)
    for name, reason in clutter.items():
        job.skip(": ".join((*names, name)), reason)
    if len(clutter) == len(members):
        raise SourceError("it is an archive with no data files in it", advice=NO_DATA)
    return [name for name in members if name not in clutter]
