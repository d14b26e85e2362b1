"""Where fsspec's backends differ: on real servers on loopback, or on their own errors and listings."""

import asyncio
import gc
import json
import os
import socket
import tarfile
import threading
import time
import weakref
from datetime import UTC, datetime, timedelta

import asyncssh
import fsspec
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import ThreadedFTPServer

import shardstore
from shardstore.files import Location, connection, folder_at, is_folder, shown
from shardstore.sources.find.listing import Remote
from tests.conversion.legacy import dump
from tests.remote.rows import assert_epoch, fill, rows
from tools import servers


@pytest.fixture
def stall():
    """While it is set, the sftp server answers no read."""
    return threading.Event()


@pytest.fixture
def sftp(tmp_path, stall):
    class Files(asyncssh.SFTPServer):
        async def read(self, *arguments):
            while stall.is_set():
                await asyncio.sleep(0.05)
            return super().read(*arguments)

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, *given):
            return given == ("me", "word")

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen("127.0.0.1", 0, server_factory=Server, server_host_keys=keys, sftp_factory=Files)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"sftp://me:word@127.0.0.1:{server.get_port()}{tmp_path}", {"look_for_keys": False, "allow_agent": False}
    loop.call_soon_threadsafe(server.close)


@pytest.fixture
def ftp(tmp_path):
    (authorizer := DummyAuthorizer()).add_user("me", "word", str(tmp_path), "elradfmw")
    server = ThreadedFTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": authorizer}))
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield f"ftp://me:word@127.0.0.1:{server.address[1]}", None
    server.close_all()


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_a_server_with_one_connection(tmp_path, request, server):
    url, options = request.getfixturevalue(server)
    dump(tmp_path / "sources/a.pkl", {"n": 1}, {"n": 2})
    for overwrite in (False, True):
        made = shardstore.convert(f"{url}/sources", f"{url}/made", storage_options=options, overwrite=overwrite)
        assert list(made) == [{"n": 1}, {"n": 2}]
    fill_folder(tmp_path / "store")
    assert_epoch(shardstore.open(f"{url}/store", storage_options=options))


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_a_lost_connection_is_made_again_and_a_wrong_password_is_a_refusal(tmp_path, request, server):
    url, options = request.getfixturevalue(server)
    fill_folder(tmp_path / "store")
    store = shardstore.open(f"{url}/store", storage_options=options)
    fs, _ = connection.connect(Location(url, options or {}))
    (fs.client.get_transport() if server == "sftp" else fs.ftp).sock.shutdown(socket.SHUT_RDWR)
    assert_epoch(shardstore.open(f"{url}/store", storage_options=options))
    assert_epoch(store)
    with pytest.raises(PermissionError):
        shardstore.open(f"{url.replace(':word@', ':wrong@')}/store", storage_options=options)


@pytest.mark.parametrize("server", ["sftp", "ftp"])
def test_an_upload_that_breaks_off_leaves_the_old_manifest(tmp_path, request, server, monkeypatch):
    url, options = request.getfixturevalue(server)
    fill_folder(tmp_path / "store")
    kind = type(connection.connect(Location(url, options))[0])

    def pipe_file(fs, path, data, whole=kind.pipe_file, **more):
        whole(fs, path, data[:9] if "manifest" in path else data, **more)
        if "manifest" in path:
            raise ConnectionResetError

    monkeypatch.setattr(kind, "pipe_file", pipe_file)
    monkeypatch.setattr(connection, "ATTEMPTS", 1)
    writer = shardstore.Writer(f"{url}/store", append=True, storage_options=options)
    with pytest.raises(OSError, match="manifest"), writer:
        writer.add_rows(rows(count=1))
    assert_epoch(shardstore.open(tmp_path / "store"))


def test_a_stalled_sftp_server_is_given_up(tmp_path, sftp, stall, monkeypatch):
    fill_folder(tmp_path / "store")
    store = shardstore.open(f"{sftp[0]}/store", storage_options=sftp[1] | {"timeout": 1})
    monkeypatch.setattr(connection, "ATTEMPTS", 1)
    stall.set()
    with pytest.raises(OSError, match="Timeout"):
        store[0]
    stall.clear()
    monkeypatch.setattr(connection, "ATTEMPTS", 8)
    assert_epoch(store)


def test_a_child_leaves_its_parents_http_session_alone(web):
    fill(web)
    session = weakref.ref(connection.connect(Location(web.url))[0])
    if not (child := os.fork()):
        gc.collect()
        os._exit(session() is None)
    assert os.waitpid(child, 0)[1] == 0


def test_an_emptied_s3_object_is_damage(s3_place):
    for name in s3_place.fs.find(s3_place.url):
        if "shard" in name.partition("[v1]")[2]:
            s3_place.fs.pipe_file(name, b"")
    with pytest.raises(shardstore.CorruptStoreError):
        shardstore.open(s3_place.url, storage_options=s3_place.options | {"skip_instance_cache": True})[0]


def fill_folder(path):
    with shardstore.Writer(path, shard_size="200kB") as writer:
        writer.add_rows(rows())


def test_a_store_inside_a_tar(tmp_path):
    fill_folder(tmp_path / "store")
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(tmp_path / "store", "store")
    assert_epoch(shardstore.open(f"tar://store::file://{tmp_path}/all.tar"))


def test_a_changed_source_behind_a_page_of_links_is_noticed(web, tmp_path):
    dump(web.path.parent / "a.pkl", 1)
    (web.path.parent / "index.html").write_text('<a href="a.pkl">a</a>')
    assert list(shardstore.convert(f"{web.front.url}/*.pkl", tmp_path / "s")) == [1]
    dump(web.path.parent / "a.pkl", 1, 2)
    assert list(shardstore.convert(f"{web.front.url}/*.pkl", tmp_path / "s", overwrite=True)) == [1, 2]
    dump(web.path.parent / "a.pkl", 1, 2, 3)
    with pytest.raises(shardstore.ShardstoreError, match=r"a\.pkl"):
        shardstore.convert(f"{web.front.url}/*.pkl", tmp_path / "s", append=True)


def test_ranges_are_not_compressed_and_go_through_a_proxy(web, monkeypatch):
    fill(web)
    with servers.Front(web.front.url) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.delenv("no_proxy", raising=False), monkeypatch.delenv("NO_PROXY", raising=False)
        assert_epoch(shardstore.open(web.url))
    assert len(proxy.requests) == len(web.front.requests)
    assert {headers["Accept-Encoding"] for headers in web.front.headers if "Range" in headers} == {"identity"}


def signs_of(front):
    return [(request, headers) for request, headers in zip(front.requests, front.headers) if "Range" in headers]


def test_each_s3_object_is_signed_once_and_validly(s3_place):
    store = shardstore.open(s3_place.url, storage_options=s3_place.options)
    assert_epoch(store)
    time.sleep(1.1)  # a signature has the time in it
    assert_epoch(store)
    ranges = [one for one in signs_of(s3_place.front) if one[1]["Range"] != "bytes=0-0"]
    assert (
        len({(request.path, headers["Authorization"]) for request, headers in ranges})
        == len({request for request, _ in ranges})
        < len(ranges)
    )
    for _, headers in ranges:
        names = headers["Authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
        request = AWSRequest("GET", s3_place.front.url + headers[":path"], {name: headers[name] for name in names})
        request.context["timestamp"] = headers["X-Amz-Date"]
        signer = S3SigV4Auth(Credentials(servers.KEY, servers.SECRET), "s3", "us-east-1")
        text = signer.string_to_sign(request, signer.canonical_request(request))
        assert headers["Authorization"].endswith(signer.signature(text, request))


@pytest.fixture
def s3_place(request):
    place = request.getfixturevalue("s3")
    fill(place)
    place.front.requests.clear(), place.front.headers.clear()
    return place


def test_a_profiles_credentials_are_renewed_within_an_epoch(s3_place, tmp_path, monkeypatch):
    def issue(key):
        expires = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()  # soon enough for botocore to ask again
        fields = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": "t", "Expiration": expires}
        (tmp_path / "keys").write_text(json.dumps(fields))
        front.fault = lambda _: None if f"Credential={key}/" in front.headers[-1]["Authorization"] else 403

    (tmp_path / "config").write_text(f"[profile lab]\ncredential_process = cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    front = s3_place.front
    issue("first")
    store = shardstore.open(s3_place.url, storage_options={"profile": "lab", "endpoint_url": front.url})
    assert_epoch(store)
    issue("second")
    assert_epoch(store)


def test_s3_through_a_proxy(s3_place):
    with servers.Front(s3_place.front.url) as proxy:
        options = s3_place.options | {"config_kwargs": {"proxies": {"http": proxy.url}}}
        assert_epoch(shardstore.open(s3_place.url, storage_options=options))
    assert len(proxy.requests) == len(s3_place.front.requests)


def test_removing_a_folder_lists_each_folder_once(s3_place):
    folder = folder_at(Location(s3_place.url, s3_place.options))
    for number in range(30):
        folder.write(f"many/{number}", [b"x"])
    s3_place.front.requests.clear()
    folder.remove("many")
    assert sum("list-type" in request.path for request in s3_place.front.requests) == 1
    assert folder.names("many") == []


def test_a_filesystem_that_reads_ahead_is_told_not_to(monkeypatch):
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(end - start)
            return bytes(end - start)

    class Hub(fsspec.AbstractFileSystem):
        protocol = "hf"

        def _open(self, path, mode, **options):
            return File(self, path, mode, size=10**8, **options)

    monkeypatch.setattr(connection, "connect", lambda _: (Hub(), "store"))
    assert len(folder_at(Location("hf://datasets/a/b")).read("c", 5, 1000)) == sum(fetched) == 1000


@pytest.mark.parametrize("tail", ["", "/batches", "/batches/*.pkl"])
def test_azures_container_and_account_both_stay(monkeypatch, tail):
    root = "abfss://lab@account.dfs.core.windows.net"
    monkeypatch.setattr(connection, "connect", lambda _: (MemoryFileSystem(), f"lab{tail}"))
    assert Remote(Location(root + tail)).locate("lab/batches/0.pkl") == (f"{root}/batches/0.pkl",) * 2
    assert shown(root + tail) == root + tail


def test_what_gcsfs_says_of_a_refusal_and_of_a_folder(monkeypatch):
    class Refusing(MemoryFileSystem):
        def cat_file(self, path, **_):
            raise OSError(f"Forbidden: {path}\nno access")

    monkeypatch.setattr(connection, "connect", lambda _: (Refusing(), "bucket/store"))
    with pytest.raises(PermissionError, match="HTTP 403"):
        shardstore.open("gs://bucket/store")
    assert is_folder({"name": "bucket/batches/", "type": "file", "size": 0})
