"""S3's ranges go through libcurl, which must reach, trust and refuse what botocore does."""

import base64
import signal
import ssl
import sys
import threading
import traceback
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import shardstore
from shardstore.files import Location, connection, folder_at
from tests import launch
from tools import servers

DATA = bytes(range(256)) * 300


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A folder that is served as S3, with one object."""
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "aws_ca_bundle", "requests_ca_bundle"):
        monkeypatch.delenv(name, raising=False), monkeypatch.delenv(name.upper(), raising=False)
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/file").write_bytes(DATA)
    return tmp_path


def certified(path, host="127.0.0.1", clients=None):
    """Write a key with a certificate that it signs itself, and return a server's context that uses them."""
    name, key = x509.Name.from_rfc4514_string(f"CN={path.stem}"), ec.generate_private_key(ec.SECP256R1())
    now, hosts = datetime.now(UTC), x509.SubjectAlternativeName([x509.IPAddress(ip_address(host))])
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    certificate = made.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    path.write_bytes(certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path)
    if clients:
        tls.verify_mode = ssl.CERT_REQUIRED
        tls.load_verify_locations(clients)
    return tls


def bucket(front, verify=None, **config):
    options = servers.s3_options(front.url, client_kwargs={"verify": verify}, config_kwargs=config)
    return folder_at(Location("s3://bucket", options | {"skip_instance_cache": True}))


def assert_read(folder):
    assert folder.read("file", 7, 50_000) == DATA[7:50_007]


@pytest.mark.parametrize("faults", [["interim"], ["moved"], [400, None, 400], [301], [403, None]])
def test_replies_that_a_client_must_get_past(root, faults):
    with servers.Front(root) as front:
        folder, left = bucket(front), iter(faults)
        front.fault = lambda _: next(left, None)
        assert folder.read("file", 7, 2) == DATA[7:9]  # shorter than an error's text
    assert len(front.requests) >= len(faults)


def test_a_range_is_short_only_at_the_end(root):
    with servers.Front(root) as front:
        folder = bucket(front)
        assert [folder.read("file", len(DATA) - left, 9) for left in (4, 0)] == [DATA[-4:], b""]


@pytest.mark.parametrize("way", ["verify", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "unchecked"])
def test_the_certificates_that_botocore_trusts_are_trusted(root, monkeypatch, way):
    own = root / "é.pem"
    with servers.Front(root, tls=certified(own)) as front:
        if way.isupper():
            monkeypatch.setenv(way, str(own))
        assert_read(bucket(front, {"verify": str(own), "unchecked": False}.get(way)))


@pytest.mark.parametrize(("host", "is_trusted"), [("127.0.0.1", False), ("127.0.0.2", True)])
def test_an_unknown_certificate_or_another_hosts_gets_no_request(root, monkeypatch, host, is_trusted):
    monkeypatch.setattr(connection, "ATTEMPTS", 1)
    front = servers.Front(root, tls=certified(root / "own.pem", host))
    with front, pytest.raises(shardstore.ShardstoreError, match="certificate"):
        assert_read(bucket(front, str(root / "own.pem") if is_trusted else None))
    assert not front.requests


def test_a_tls_proxy_gets_its_password_and_each_side_its_own_certificate(root, monkeypatch):
    monkeypatch.setattr(connection, "ATTEMPTS", 1)
    own, theirs, for_s3, for_proxy = (root / f"{name}.pem" for name in ("s3", "proxy", "one", "two"))
    certified(for_s3), certified(for_proxy)
    with (
        servers.Front(root, tls=certified(own, clients=for_s3)) as front,
        servers.Front(front.url, tls=certified(theirs, clients=for_proxy)) as proxy,
    ):
        config = {"client_cert": (str(for_s3),) * 2, "proxies": {"https": proxy.url.replace("//", "//me:a%40word@")}}
        settings = {"proxy_client_cert": str(for_proxy)}
        with pytest.raises(shardstore.ShardstoreError, match="certificate") as caught:
            assert_read(bucket(front, str(own), proxies_config=settings, **config))
        assert not proxy.headers
        assert "word" not in "".join(traceback.format_exception(caught.value, limit=0))
        assert_read(bucket(front, str(own), proxies_config=settings | {"proxy_ca_bundle": str(theirs)}, **config))
    assert [one["Proxy-Authorization"] for one in proxy.headers] == [f"Basic {base64.b64encode(b'me:a@word').decode()}"]
    assert [one["Proxy-Authorization"] for one in front.headers] == [None]


@pytest.mark.parametrize(
    ("variables", "given", "is_used"),
    [
        (["HTTP_PROXY"], None, True),  # libcurl would not read it
        (["all_proxy"], None, False),  # and it would read this
        (["http_proxy", "no_proxy"], None, False),
        (["http_proxy"], [], False),
        (["no_proxy"], ["http"], True),
    ],
)
def test_the_proxy_is_the_one_that_botocore_would_choose(root, monkeypatch, variables, given, is_used):
    with servers.Front(root) as front, servers.Front(front.url) as proxy:
        for name in variables:
            monkeypatch.setenv(name, "127.0.0.1" if name == "no_proxy" else proxy.url)
        assert_read(bucket(front, proxies=None if given is None else dict.fromkeys(given, proxy.url)))
    assert len(proxy.requests) == is_used


def test_a_line_break_in_a_credential_is_not_sent(root):
    with servers.Front(root) as front, pytest.raises(shardstore.ShardstoreError, match="line break"):
        assert_read(folder_at(Location("s3://bucket", servers.s3_options(front.url, token="token\r\nX-More: 1"))))
    assert not front.requests


def test_ctrl_c_ends_a_request_that_the_server_does_not_answer(root):
    with servers.Front(root) as front:
        folder = bucket(front)
        front.fault = lambda _: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT) or "stall"
        with pytest.raises(KeyboardInterrupt):
            assert_read(folder)
        assert front.waiting == len(front.requests) == 1
        front.fault = lambda _: None
        assert_read(folder)


def test_a_forked_child_has_its_own_connections_and_leaves_its_parents_open(root):
    with servers.Front(root, tls=certified(root / "own.pem")) as front:
        program = f"""
import gc, os
from shardstore.files import Location, folder_at
folder = folder_at(Location("s3://bucket", {servers.s3_options(front.url, client_kwargs={"verify": False})!r}))
assert folder.read("file", 1, 1) == b"\\1"
if not (child := os.fork()):
    data = folder.read("file", 2, 1)
    del folder
    gc.collect()
    os._exit(data != b"\\2")
assert os.waitpid(child, 0)[1] == 0 and folder.read("file", 3, 1) == b"\\3"
"""
        launch.python("-c", program)
    parent, child, again = (headers[":port"] for headers in front.headers)
    assert parent == again != child


def test_a_missing_pycurl_names_its_extra(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycurl", None)
    for name in ("s3", "curl"):
        monkeypatch.delitem(sys.modules, f"shardstore.files.{name}", raising=False)
    with servers.Front(root) as front, pytest.raises(ImportError, match=r"shardstore\[s3\]"):
        assert_read(bucket(front))
