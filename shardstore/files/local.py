"""Files on a local or network disk, through plain system calls."""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from .folder import Bytes, Folder

# A lock on a folder of one of these may keep out only the writers on the same host.
_SHARED_DISKS = ("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "beegfs", "fuse", "9p", "virtiofs", "wekafs", "panfs")


def _is_shared(descriptor: int) -> bool:
    device = os.fstat(descriptor).st_dev
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for mount in mounts:
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return mount.partition(" - ")[2].startswith(_SHARED_DISKS)
    return False


def _fill(descriptor: int, start: int, out: memoryview) -> bool:
    done = 0
    while done < len(out) and (count := os.preadv(descriptor, [out[done:]], start + done)):
        done += count
    return done == len(out)


class LocalFolder(Folder):
    """A folder on a local or network disk. No descriptor outlives a call, so forks are safe."""

    def __init__(self, path: str) -> None:
        self.url = path.rstrip("/") or "/"
        self.path = os.path.abspath(path)

    def above(self, levels: int) -> Folder:
        return LocalFolder(os.path.normpath(self.url + "/.." * levels))

    def read(self, name: str, start: int, length: int) -> bytes:
        with open(f"{self.path}/{name}", "rb") as file:
            left = max(0, os.fstat(file.fileno()).st_size - start)
            file.seek(start)
            return file.read(min(left, length))

    def path_of(self, name: str) -> str | None:
        return f"{self.path}/{name}" if self.through is None else None

    def read_into(self, name: str, start: int, out: memoryview, size: int) -> bool:
        descriptor = os.open(f"{self.path}/{name}", os.O_RDONLY)
        try:
            return _fill(descriptor, start, out) and os.lseek(descriptor, 0, os.SEEK_END) == size
        finally:
            os.close(descriptor)

    def size(self, name: str) -> int:
        return os.path.getsize(f"{self.path}/{name}" if name else self.path)

    def free_space(self) -> int:
        return shutil.disk_usage(next(one for one in Path(self.path, "x").parents if one.exists())).free

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        path = f"{self.path}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(pieces)

    def publish(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        draft = f"{name}.{uuid.uuid4().hex}.tmp"
        source, target = f"{self.path}/{draft}", f"{self.path}/{name}"
        try:
            self.write(draft, [data])
            self.flush([draft])
            try:
                (os.link if exclusive else os.replace)(source, target)
            except OSError as error:
                if not exclusive or error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                os.close(os.open(target, os.O_CREAT | os.O_EXCL))  # a disk without hard links
                os.replace(source, target)
            self.flush([name])
        finally:
            self.remove(draft)

    def names(self, under: str = "") -> list[str]:
        try:
            return sorted(os.listdir(f"{self.path}/{under}"))
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        path = f"{self.path}/{name}"
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def remove_if_empty(self, name: str = "") -> None:
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(self.path, name))

    def flush(self, names: Iterable[str]) -> None:
        paths = {"/".join(parts[:depth]) for parts in (n.split("/") for n in names) for depth in range(len(parts) + 1)}
        for path in sorted(paths, reverse=True):
            descriptor = os.open(f"{self.path}/{path}", os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network disks cannot sync a folder
                    raise
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        # The kernel drops this lock when its holder dies, so a killed writer blocks nobody.
        os.makedirs(self.path, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                locked = not _is_shared(descriptor)
            except BlockingIOError:
                raise
            except OSError:  # some network disks have no locks
                locked = False
            yield locked
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would otherwise keep it
            os.close(descriptor)
