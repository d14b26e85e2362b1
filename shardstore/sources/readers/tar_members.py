"""Tar members. tarfile takes a damaged or missing header for the end of the archive, which would lose data."""

from collections.abc import Iterator
from typing import NamedTuple

from ...base.limits import MAX_HEADER, MAX_NAME, MAX_PADDING, check_disk, past_limit
from ...base.sizes import MIB
from ...errors import SourceError
from ..bytestream import Stream, scratch_file
from ..failures import cut_short, damaged, rejecting
from ..find.clutter import PROBE, holds_data, named_as_data

_BLOCK = 512
_UNPACK = "Unpack the archive first."
_NO_CONTENT = (b"5", b"D", b"V")  # folders, and a volume's label


class Member(NamedTuple):
    """A file in a tar."""

    name: str
    start: int
    size: int
    is_data: bool  # by its name or its first bytes
    lead: str  # the "./" that the tar has before its name, if any
    archive: int  # which of several joined tars it is in
    by_webdataset: bool  # it has the owner that webdataset's TarWriter gives


def is_tar_header(block: bytes) -> bool:
    """Whether a block carries the checksum of a tar header."""
    digits = block[148:156].strip(b" \0")
    if len(block) < 512 or not digits or digits.strip(b"01234567"):
        return False
    rest = block[:148] + b" " * 8 + block[156:512]
    return int(digits, 8) == sum(rest) or int(digits, 8) == sum(memoryview(rest).cast("b"))  # as Sun's tar adds


@rejecting("a size in a tar header", ValueError)
def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    return abs(int(field.strip(b" \0") or b"0", 8))


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "backslashreplace")


def _relative(path: str) -> str:
    return path.lstrip("/").removeprefix("./")


@rejecting("an extended tar header", ValueError)
def _extended(content: bytes) -> dict[bytes, bytes]:
    """The "length key=value" lines of a pax header."""
    fields, at = {}, 0
    while at < len(content) and content[at]:
        space = content.index(b" ", at, at + 20)
        end = at + int(content[at:space])
        if not space < end <= len(content):
            raise damaged("an extended tar header is garbled")
        key, _, value = content[space + 1 : end - 1].partition(b"=")
        fields[key], at = b"%o" % int(value) if key == b"size" else value, end
    return fields


def list_members(stream: Stream, room: int | None) -> tuple[list[Member], list[str]]:
    """Go through a whole tar. Return its files in stored order, and the names of other members, such as links."""
    members: list[Member] = []
    named: dict[str, Member] = {}
    others, archive, begun = [], 0, 0
    extended: dict[bytes, bytes] = {}
    while (header := stream.take(_BLOCK)).strip(b"\0") or _more_follows(stream, begun):
        if not header.strip(b"\0"):
            archive, begun = archive + 1, stream.tell()
            continue
        if not is_tar_header(header):
            raise damaged(f"the tar header at byte {stream.tell() - _BLOCK:,} fails its checksum")
        kind, start, size = header[156:157], stream.tell(), _number(header[124:136])
        if kind in (b"x", b"g", b"L", b"K"):
            if size > MAX_HEADER:
                raise past_limit(f"an extended tar header, {MAX_HEADER:,} bytes", _UNPACK)
            content = stream.take(size)
            extended |= (
                _extended(content) if kind == b"x" else {{b"L": b"path", b"K": b"linkpath"}.get(kind, b""): content}
            )
        else:
            prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
            path = (
                _text(extended[b"path"]) if b"path" in extended else f"{prefix}/" * bool(prefix) + _text(header[:100])
            )
            name, size = _relative(path), _number(extended[b"size"]) if b"size" in extended else size
            lead = path.removesuffix(name)
            if len(name) > MAX_NAME:
                raise past_limit(f"a member's name, {MAX_NAME:,} characters", _UNPACK)
            if kind == b"S" or any(key.startswith(b"GNU.sparse") for key in extended):
                raise SourceError(f"its member {name} is stored as a sparse file", advice="Unpack the archive first.")
            target = named.get(_relative(_text(extended.get(b"linkpath", header[157:257]))))
            if kind in (b"0", b"\0", b"7") and not name.endswith("/"):
                is_data = named_as_data(name) or holds_data(name, stream.ahead(min(size, PROBE)))
                named[name] = Member(name, start, size, is_data, lead, archive, _text(header[265:297]) == "bigdata")
                members.append(named[name])
            elif kind == b"1" and target:  # a hard link: how tar stores a file's second name
                named[name] = target._replace(name=name, lead=lead, archive=archive)
                members.append(named[name])
            elif kind not in _NO_CONTENT and not name.endswith("/"):
                others.append(name)
            size, extended = 0 if kind in b"123456" else size, {}
        end = start + size + -size % _BLOCK
        check_disk(end if stream.size is None else 0, room)
        if stream.seek(end) != end:
            raise cut_short()
    return members, others


def latest(members: list[Member]) -> list[Member]:
    """Return the last copy of each file, as unpacking leaves it. Tars that were joined do not update one another."""
    return list({(member.archive, member.name): member for member in members}.values())


def _more_follows(stream: Stream, begun: int) -> bool:
    """Pass the zeros that end a tar. Another may follow them, if tars were joined."""
    zeros = _BLOCK
    while (data := stream.ahead(MIB)) and not data.strip(b"\0"):
        zeros += len(stream.read(len(data)))
        if zeros > MAX_PADDING:
            raise past_limit(f"the zeros after a tar, {MAX_PADDING:,} bytes", _UNPACK)
    if not data:
        return False
    blocks = (len(data) - len(data.lstrip(b"\0"))) // _BLOCK
    zeros += len(stream.take(blocks * _BLOCK))
    # A tar ends with two blocks, which most writers pad to a record of 20.
    if zeros < 2 * _BLOCK or (zeros > 2 * _BLOCK and (stream.tell() - begun) % (20 * _BLOCK)):
        raise damaged(f"a tar header before byte {stream.tell():,} has been zeroed")
    return True


def open_members(stream: Stream, members: list[Member]) -> Iterator[tuple[Member, Stream]]:
    """Yield members in the order given. A compressed tar is read once, and what comes too early waits on disk."""
    if stream.size is not None:
        for member in members:
            yield member, stream.window(member.start, member.size)
        return
    last_use = {member.start: turn for turn, member in enumerate(members)}
    ahead = sorted({member.start: member.size for member in members}.items(), reverse=True)
    waiting: dict[int, int] = {}
    with scratch_file() as scratch:
        for turn, member in enumerate(members):
            while ahead and ahead[-1][0] <= member.start:
                start, size = ahead.pop()
                if last_use[start] > turn:
                    waiting[start] = scratch.seek(0, 2)
                    stream.window(start, size).copy_to(scratch)
            if member.start in waiting:
                whole = Stream(scratch, scratch.seek(0, 2))
                scratch.seek(0)
                yield member, whole.window(waiting[member.start], member.size)
            else:
                yield member, stream.window(member.start, member.size)
