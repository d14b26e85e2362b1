"""Tars: of WebDataset samples, or of files."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

from ...errors import SourceError
from ..bytestream import Stream
from ..failures import damaged, located
from ..find.clutter import REPLACED, natural_key
from ..job import Job
from ..registry import Kind, read_file
from . import webdataset
from .archives import data_members, visible_members
from .tar_members import Member, is_tar_header, latest, list_members, open_members


def _read(stream: Stream, job: Job) -> Iterator[Any]:
    # Reading a tar takes two passes, and an archive around it allows one.
    with stream.with_random_access() if len(job.names) > 1 else nullcontext(stream) as whole:
        members, others = list_members(whole, job.room)
        for name in others:
            job.skip(name, "not a regular file")
        visible = set(visible_members([member.name for member in members], job))
        members = [member for member in members if member.name in visible]
        if visible >= {"sys_info", "pickle", "tensors", "storages"}:
            raise SourceError(
                "it is in torch's earliest format, a tar", advice="Load it with torch.load, and save it again."
            )
        if samples := webdataset.group_samples(members):
            yield from _read_samples(whole, members, samples, job)
        else:
            yield from _read_files(whole, members, job)


def _read_files(stream: Stream, members: list[Member], job: Job) -> Iterator[Any]:
    job.note("tar")
    current = latest(members)
    for member in _left_out(members, current):
        job.skip(member.name, REPLACED)
    is_data = {member.name: member.is_data for member in current}
    chosen = set(data_members(list(is_data), is_data.__getitem__, job))
    members = sorted((member for member in current if member.name in chosen), key=lambda one: natural_key(one.name))
    for member, content in open_members(stream, members):
        with job.inside(member.name):
            yield from read_file(content, job)


def _read_samples(stream: Stream, members: list[Member], samples: list[webdataset.Sample], job: Job) -> Iterator[Any]:
    job.note("WebDataset tar")
    used = [member for sample in samples for member in sample.members.values()]
    for member in _left_out(members, used):
        job.skip(member.name, REPLACED if webdataset.belongs(member) else "not a part of any WebDataset sample")
    opened, inner = open_members(stream, used), replace(job, piecewise=False, names=(*job.names, ""))

    def load(content: Stream) -> Any:
        objects = list(islice(read_file(content, inner), 2))
        if len(objects) != 1:
            raise damaged("a member of a sample must hold one object")
        return inner.finish(objects[0])

    def load_sample(parts: webdataset.Sample) -> dict[str, Any]:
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

    return map(load_sample, samples)


def _left_out(members: list[Member], used: list[Member]) -> list[Member]:
    kept = set(used)
    return [member for member in members if member not in kept]


KINDS = [Kind("tar", _read, is_tar_header, suffixes="tar tgz tbz2 txz")]
