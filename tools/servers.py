"""Servers on this machine for tests and benchmarks: S3, and a web server or proxy that can be slow or faulty."""

import argparse
import contextlib
import copy
import http.client
import re
import select
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

KEY, SECRET = "dummy-key-id", "dummy-secret-value"

# The S3 client must never go looking for real credentials.
ENVIRONMENT = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}

_CODES = {400: "RequestTimeout", 403: "AccessDenied", 404: "NoSuchKey", 503: "SlowDown"}


def s3_options(endpoint: str, **more: Any) -> dict[str, Any]:
    """Return the storage_options for one of these servers."""
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, **more}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def listening(command: list[str], port: int, host: str = "127.0.0.1") -> Iterator[str]:
    """Run a server, and yield its URL once it accepts connections."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(900):
                with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
                    break
                if process.poll() is not None:
                    raise RuntimeError(f"{command} ended with status {process.returncode}")
                time.sleep(0.1)
            else:
                raise TimeoutError(f"{command} does not listen on port {port}")
            yield f"http://{host}:{port}"
        finally:
            process.kill()


@contextlib.contextmanager
def s3_server(bucket: str, host: str = "127.0.0.1") -> Iterator[str]:
    """Run moto's S3 server with one bucket, and yield its endpoint."""
    port = free_port()
    with listening([sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)], port, host) as endpoint:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
            connection.request("PUT", f"/{bucket}")
            connection.getresponse().read()
        yield endpoint


class Request(NamedTuple):
    method: str
    path: str


class Front(ThreadingHTTPServer):
    """Serves a folder, or passes requests on to an endpoint. `fault(request)` may name what goes wrong with one:

    a status; "reset"; "stall"; "cut" (the connection ends within the body); "short" (a whole reply with half the
    bytes); "lost" (the request takes effect, and the connection is reset); "whole" (the range is ignored);
    "interim" (a 103 comes first); "moved" (a redirect to the same file). With `tls`, it speaks HTTPS. As a proxy it
    also makes tunnels, which all lead to its endpoint.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(
        self, origin: Path | str, delay: float = 0.0, port: int = 0, tls: ssl.SSLContext | None = None
    ) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.origin, self.delay = origin, delay
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.fault: Callable[[Request], int | str | None] = lambda request: None
        self.requests: list[Request] = []
        self.headers: list[Any] = []  # of each request, with its target under ":path" and its client's ":port"
        self.waiting = self.most_at_once = 0
        self.lock, self.ending = threading.Lock(), threading.Event()

    def __enter__(self) -> "Front":
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.ending.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # clients hang up, and faults break connections on purpose
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Front

    def log_message(self, *_: Any) -> None:
        return

    def _answer(self) -> None:
        front, request = self.server, Request(self.command, urllib.parse.unquote(self.path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with front.lock:
            front.requests.append(request)
            front.headers.append(headers := copy.deepcopy(self.headers))
            headers[":path"], headers[":port"] = self.path, str(self.client_address[1])
            fault = front.fault(request)
            front.waiting += 1
            front.most_at_once = max(front.most_at_once, front.waiting)
        front.ending.wait(10 if fault == "stall" else front.delay)
        with front.lock:
            front.waiting -= 1
        if fault == "whole":
            del self.headers["Range"]
        if isinstance(fault, int):
            code = _CODES.get(fault, "InternalError")
            status, headers, data = fault, {}, f"<Error><Code>{code}</Code></Error>".encode()
        elif fault == "moved":
            status, headers, data = 307, {"location": f"{self.path}?moved"}, b"It has moved."
        elif fault == "whole" and isinstance(front.origin, Path) and self.command == "GET" and self._file():
            return self._send_whole()
        elif fault not in ("reset", "stall"):
            status, headers, data = self._from_folder() if isinstance(front.origin, Path) else self._passed_on(body)
        if fault in ("reset", "stall", "lost"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        if fault == "short":
            data = data[: len(data) // 2]
        if fault == "interim":
            self.wfile.write(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        self.send_response_only(status)
        length = headers.get("content-length", 0) if self.command == "HEAD" else len(data)
        for name, value in (headers | {"content-length": length}).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection = fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def do_CONNECT(self) -> None:
        self.server.headers.append(self.headers)
        target = urllib.parse.urlsplit(str(self.server.origin))
        with socket.create_connection((target.hostname, target.port)) as onward:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other, self.close_connection = {onward: self.connection, self.connection: onward}, True
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    def _send_whole(self) -> None:
        """In pieces, since a test may measure this process's memory."""
        with self._file().open("rb") as file:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % self._file().stat().st_size)
            shutil.copyfileobj(file, self.wfile)

    def _file(self) -> Any:
        root = Path(self.server.origin).resolve()
        path = (root / urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/")).resolve()
        path = path / "index.html" if path.is_dir() else path
        return path if path.is_relative_to(root) and path.is_file() else None

    def _from_folder(self) -> tuple[int, dict[str, Any], bytes]:
        if not (path := self._file()):
            return 404, {}, b""
        size, wanted = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(wanted[1]), min(size, int(wanted[2]) + 1)) if wanted else (0, size)
        if wanted and start >= size:
            return 416, {}, b""
        with path.open("rb") as file:
            file.seek(start)
            data = b"" if self.command == "HEAD" else file.read(stop - start)
        if wanted:
            return 206, {"content-range": f"bytes {start}-{stop - 1}/{size}"}, data
        return 200, {"content-length": size}, data

    def _passed_on(self, body: bytes) -> tuple[int, dict[str, Any], bytes]:
        address = urllib.parse.urlsplit(str(self.server.origin)).netloc
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request(self.command, re.sub(r"^http://[^/]*", "", self.path), body, dict(self.headers))
            reply = connection.getresponse()
            return reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a folder, or stand in front of an endpoint, with a delay.")
    parser.add_argument("origin")
    parser.add_argument("port", type=int)
    parser.add_argument("delay", type=float, help="seconds added to each request")
    given = parser.parse_args()
    Front(given.origin if "://" in given.origin else Path(given.origin), given.delay, given.port).serve_forever()
