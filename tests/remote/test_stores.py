import contextlib
import json
import multiprocessing
import pickle
import re
import signal
import sys
import threading
import traceback
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import count

import aiohttp
import numpy as np
import pytest

import shardstore
from shardstore.base import engines
from shardstore.files import Location, RemoteFolder, folder_at, give_up_at, remote
from shardstore.files.connection import ATTEMPTS, connect
from tests import launch
from tests.remote.rows import COUNT, assert_epoch, data_requests, fill, open_at, rows
from tools import servers


@pytest.fixture(params=["s3", "web"])
def place(request):
    return request.getfixturevalue(request.param)


def first_tries(fault, methods=("GET",), tries=2):
    """Fail the first requests for each file."""
    seen = {}
    return lambda request: (
        fault if request.method in methods and next(seen.setdefault(request, count())) < tries else None
    )


def test_a_store_reads_the_same_at_a_url(place, format):
    fill(place, format=format)
    store = open_at(place)
    assert np.array_equal(store[4321]["x"], rows()["x"][4321])
    assert_epoch(pickle.loads(pickle.dumps(store)))
    store.verify()


def test_adjacent_chunks_are_read_together_and_other_reads_at_once(place):
    fill(place)
    assert_epoch(open_at(place))
    assert len(data_requests(place)) <= 30  # of over 400 chunks
    place.front.delay = 0.05
    assert_epoch(open_at(place), shuffle=True)
    assert place.front.most_at_once >= 4


@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "cut", "short", "stall"])
def test_passing_faults_are_retried(place, fault):
    fill(place, shard_size="10MB")
    impatient = {"config_kwargs": {"read_timeout": 1}} if place.options else {}
    impatient = impatient or {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=1)}}
    place.front.fault = first_tries(fault, tries=1 if fault == "stall" else 2)
    assert_epoch(open_at(place, storage_options=place.options | impatient))


def test_retries_are_bounded_and_an_outage_is_not_called_damage(place):
    fill(place)
    store = open_at(place)
    place.front.requests.clear()
    place.front.fault = lambda request: 503
    for action in (lambda: store[0], lambda: open_at(place), store.verify):
        with pytest.raises(shardstore.ShardstoreError, match=f"failed {ATTEMPTS} times.*503") as caught:
            action()
        assert not isinstance(caught.value, shardstore.CorruptStoreError | FileNotFoundError)
        assert place.url in str(caught.value)
    assert len(place.front.requests) == 3 * ATTEMPTS


@pytest.mark.parametrize(("status", "kind"), [(404, shardstore.CorruptStoreError), (403, PermissionError)])
def test_a_missing_object_or_refused_access_fails_at_once(place, status, kind):
    fill(place)
    store = open_at(place)
    place.front.fault = lambda request: status
    with pytest.raises(kind) as caught:
        store[0]
    assert isinstance(caught.value, shardstore.ShardstoreError)
    assert f"{place.url}/shards/" in str(caught.value)
    assert len(data_requests(place)) == 1 + (status == 403 and "s3:" in place.url)  # botocore is asked why


def test_no_store_at_a_url(place):
    with pytest.raises(FileNotFoundError, match="there is no store at"):
        open_at(place)


@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_short_object_is_damage(web, keep):
    fill(web)
    file = next(web.path.glob("shards/*/x/c*"))
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * keep)])
    with pytest.raises(shardstore.CorruptStoreError, match=r"x/c\.0\.0 is damaged"):
        assert_epoch(open_at(web))


def test_a_server_that_ignores_ranges_still_gives_small_files(place):
    fill(place)
    place.front.fault = lambda request: "whole"
    store = open_at(place)
    assert [int(store[i]["id"]) for i in (0, 1500, COUNT - 1)] == [0, 1500, COUNT - 1]
    assert_epoch(store)


def test_a_large_file_without_ranges_is_refused_at_once_and_never_held(web):
    (web.path.parent / "bucket").mkdir()
    with (web.path.parent / "bucket/large").open("wb") as file:
        file.write(b"start")
        file.truncate(30 << 20)
    web.front.fault = lambda request: "whole"
    for url, options in {"s3://bucket": servers.s3_options(web.front.url), f"{web.front.url}/bucket": {}}.items():
        folder = folder_at(Location(url, options))
        assert folder.read("large", 1, 4) == b"tart"
        web.front.requests.clear()
        tracemalloc.start()
        try:
            with pytest.raises(shardstore.ShardstoreError, match="large: the server ignores the Range header"):
                folder.read("large", 20 << 20, 100)
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()
        assert len(web.front.requests) == 1


def test_nothing_hangs_after_a_fork(place):
    fill(place)
    store = open_at(place)
    assert_epoch(store)
    child = multiprocessing.get_context("fork").Process(target=assert_epoch, args=(store,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_epoch(store)


@pytest.mark.parametrize("fault", [503, "reset", "lost"])
def test_writing_survives_faults(s3, fault):
    s3.front.fault = first_tries(fault, ("PUT", "DELETE", "GET", "HEAD"), tries=1)
    fill(s3)
    assert_epoch(open_at(s3))
    assert not s3.fs.exists(f"{s3.url}/unfinished")


def test_a_failed_commit_leaves_no_store(s3):
    s3.front.fault = lambda request: 500 if request.method == "PUT" and "manifest" in request.path else None
    with pytest.raises(shardstore.ShardstoreError, match=r"manifest\.json"):
        fill(s3)
    with pytest.raises(FileNotFoundError):
        open_at(s3)
    s3.front.fault = lambda request: None
    fill(s3)
    assert_epoch(open_at(s3))


@pytest.mark.parametrize("exists", [False, True])
def test_of_writers_at_once_each_lands_whole_or_fails_clearly(s3, exists):
    if exists:
        fill(s3)
    ready, landed, errors = threading.Barrier(3), [], []

    def append(first):
        try:
            with shardstore.Writer(s3.url, append=True, storage_options=s3.options) as writer:
                writer.add_rows(rows(first, 10))
                ready.wait(60)
            landed.append(first)
        except shardstore.ShardstoreError as error:
            errors.append(str(error))

    threads = [threading.Thread(target=append, args=(first,)) for first in (10_000, 20_000, 30_000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert len(landed) == 1
    assert ["another writer" in error for error in errors] == [True, True]
    store = open_at(s3)
    store.verify()
    assert [int(row["id"]) for row in store[COUNT * exists :]] == list(range(landed[0], landed[0] + 10))


def test_one_claim_wins_on_a_server_without_conditional_writes(s3, monkeypatch):
    folder, fs = folder_at(Location(s3.url, s3.options)), connect(Location(s3.url, s3.options))[0]
    put, ready, claimed = fs.pipe_file, threading.Barrier(3), []

    def pipe_file(path, data, **ignored):
        if path.endswith("claim"):
            claimed.append(data)
        put(path, data)

    def claim(data):
        ready.wait(60)
        with contextlib.suppress(FileExistsError):
            folder.publish("in/claim", data, exclusive=True)
            return data

    monkeypatch.setattr(fs, "pipe_file", pipe_file)
    s3.front.delay = 0.03  # so that all look before any writes
    with ThreadPoolExecutor(3) as threads:
        [winner] = filter(None, threads.map(claim, [b"a", b"b", b"c"]))
    with pytest.raises(FileExistsError):
        folder.publish("in/claim", b"late", exclusive=True)
    assert claimed == [winner] == [folder.read_latest("in/claim", 10)]
    assert folder.names("in") == ["claim"]


@pytest.mark.parametrize("digit", "0f")
def test_the_ticket_of_a_killed_writer_is_named(s3, monkeypatch, digit):
    fill(s3, shard_size="10MB")
    s3.fs.pipe_file(ticket := f"{s3.url}/unfinished/0002.commit.{digit * 32}.tmp", b"")
    monkeypatch.setattr(remote, "_LOOKS", 2)
    with pytest.raises(shardstore.ShardstoreError, match=f"delete {re.escape(ticket)}"):
        fill(s3, append=True)
    s3.fs.rm_file(ticket)
    fill(s3, append=True)
    assert len(open_at(s3)) == 2 * COUNT


def test_overwriting_touches_no_neighbour(s3):
    neighbour = s3.url.replace("[v1]", "v") + "/shards/0001-0000.index"  # what the brackets would match as a pattern
    s3.fs.pipe_file(neighbour, b"mine")
    fill(s3)
    s3.fs.pipe_file(f"{s3.url}/notes.txt", b"mine")
    before = s3.fs.find(f"{s3.url}/shards")
    fill(s3, first=7, overwrite=True)
    assert_epoch(open_at(s3), first=7)
    assert not set(before) & set(s3.fs.find(f"{s3.url}/shards"))
    assert s3.fs.cat_file(neighbour) == s3.fs.cat_file(f"{s3.url}/notes.txt") == b"mine"


def put_sources(s3):
    for number in range(6):
        s3.fs.pipe_file(f"{s3.url}/in/batch {number}.pkl", pickle.dumps(rows(number * 100, 100)))


@pytest.mark.parametrize("fault", [None, 503, "cut"])
def test_converting_from_and_to_s3(s3, fault):
    put_sources(s3)
    s3.front.fault = first_tries(fault, tries=1)
    options = {"split": "rows", "shard_size": "30kB", "storage_options": s3.options}
    store = shardstore.convert(f"{s3.url}/in", f"{s3.url}/out", workers=1 if fault else 2, **options)
    assert [int(row["id"]) for row in store] == list(range(600))
    s3.front.requests.clear()
    assert len(shardstore.convert(f"{s3.url}/in", f"{s3.url}/out", **options)) == 600
    assert all(request.method != "PUT" for request in s3.front.requests)


def test_a_source_on_a_web_server(web, tmp_path):
    (web.path.parent / "a b.pkl").write_bytes(pickle.dumps(rows(0, 50)))
    web.front.fault = first_tries(503, ("GET", "HEAD"), tries=1)
    assert len(shardstore.convert(f"{web.front.url}/a b.pkl", tmp_path / "out", split="rows")) == 50
    with pytest.raises(shardstore.ShardstoreError, match="read-only"):
        shardstore.convert(web.path.parent / "a b.pkl", web.url)


def test_credentials_reach_no_file_state_or_message(s3, web):
    put_sources(s3)
    store = shardstore.convert(f"{s3.url}/in", f"{s3.url}/out", storage_options=s3.options)
    texts = [s3.fs.cat_file(path).decode("latin-1") for path in s3.fs.find(f"{s3.url}/out")]
    fill(web)
    signed = web.url.replace("://", f"://me:{servers.SECRET}@") + f"?token={servers.SECRET}"
    for opened in (store, shardstore.open(signed)):
        texts += [repr(opened), json.dumps(shardstore.ShardDataset(opened).state_dict())]
        for status in (403, 404, 500):
            s3.front.fault = web.front.fault = lambda request, status=status: status
            with pytest.raises(shardstore.ShardstoreError) as caught:
                opened[0]
            texts += traceback.format_exception(caught.value)
    assert all(request.path.endswith(servers.SECRET) for request in web.front.requests)
    assert not [text for text in texts if servers.SECRET in text or servers.KEY in text]


def test_two_launchers_convert_to_s3_then_train_and_resume(endpoint):
    report = launch.python("-m", "tools.two_hosts", "--loopback", "--endpoint", endpoint, timeout=280).stdout
    assert "every sample exactly once" in report


def test_urls_that_differ_after_a_question_mark_are_different_sources(s3, web, tmp_path):
    (web.path.parent / "get").write_bytes(pickle.dumps(0))
    assert len(shardstore.convert([f"{web.front.url}/get?id={n}&token=a" for n in (1, 2)], tmp_path / "a")) == 2
    again = [f"{web.front.url}/get?id={n}&token=b" for n in (2, 3)]
    assert len(shardstore.convert(again, tmp_path / "a", append=True)) == 3
    for number in range(2):
        s3.fs.pipe_file(f"{s3.url}/what?{number}.pkl", pickle.dumps(number))
    assert list(shardstore.convert(s3.url, tmp_path / "b", storage_options=s3.options)) == [0, 1]


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_odd_names_in_s3_keys_stay_text(s3, chain):
    url, options = f"{chain}{s3.url}/a::b", {"s3": s3.options} if chain else s3.options
    for number, name in enumerate(["0::c", "1\td", "2\x1b\u202e", "3 #%41", "4@e:f", "5?token=1", "5?token=2"]):
        s3.fs.pipe_file(f"{s3.url}/a::b/in/{name}.pkl", pickle.dumps(number))
    store = shardstore.convert(f"{url}/in", f"{s3.url}/a::b/out", storage_options=options | s3.options)
    assert list(store) == list(range(7))
    assert s3.fs.exists(f"{s3.url}/a::b/out/manifest.json")


@pytest.mark.parametrize("name", ["a::b.pkl", "a\nb.pkl", "a@b.pkl"])
def test_odd_names_on_a_web_server_stay_text(web, name, tmp_path):
    (web.path.parent / name).write_bytes(pickle.dumps("this"))
    (web.path.parent / "ab.pkl").write_bytes(pickle.dumps("another"))
    assert list(shardstore.convert(f"{web.front.url}/{name}", tmp_path / "out")) == ["this"]


def test_ctrl_c_does_not_wait_for_a_server_that_stalls(web):
    fill(web, shard_size="10MB")
    data = shardstore.ShardDataset(open_at(web), batch_size=10)

    def stall_and_interrupt(request):
        web.front.fault = lambda request: "stall"
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "stall"

    web.front.fault = stall_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        next(iter(data))
    with web.front.lock:
        assert (web.front.waiting, len(data_requests(web))) == (1, 1)


def test_a_read_that_nobody_wants_any_more_is_not_retried(web):
    fill(web)
    store, unwanted = open_at(web), threading.Event()
    web.front.fault = lambda request: unwanted.set() or 503
    with ThreadPoolExecutor(1, initializer=give_up_at, initargs=(unwanted,)) as thread, pytest.raises(CancelledError):
        thread.submit(store.__getitem__, 0).result()
    assert len(data_requests(web)) == 1


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_the_timeouts_reach_the_end_of_a_chain_of_filesystems(s3, web, chain):
    def last_link(url, options):
        fs, _ = connect(Location(chain + url, {url.partition(":")[0]: options} if chain else options))
        return fs.fs if chain else fs

    http = last_link(web.url, {"client_kwargs": {"trust_env": False}})
    assert (http.client_kwargs["timeout"].sock_read, http.client_kwargs["trust_env"]) == (30, False)
    bucket = last_link(s3.url, s3.options)
    assert (bucket.config_kwargs["read_timeout"], bucket.retries, bucket.key) == (30, 1, servers.KEY)


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_missing_package_names_its_extra(web, monkeypatch, chain):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ImportError, match=r"shardstore\[http\]"):
        shardstore.open(chain + web.url)


def test_a_thread_that_outlives_the_main_one_reaches_a_server_by_name(s3):
    fill(s3)
    options = s3.options | {"endpoint_url": s3.front.url.replace("127.0.0.1", "localhost")}
    program = f"""
import threading, aiohttp, shardstore
aiohttp.connector._DNSCacheTable.expired = lambda *_: True
data = shardstore.ShardDataset(shardstore.open({s3.url!r}, storage_options={options!r}), batch_size=10)
def train():
    threading.main_thread().join()
    print(sum(len(batch["id"]) for batch in data) == data.num_samples)
threading.Thread(target=train).start()
"""
    resets = iter(["reset"] * 3)  # so that it connects anew
    s3.front.fault = lambda request: next(resets, None) if "/shards/" in request.path else None
    assert launch.python("-c", program, warm=launch.TORCH).stdout == "True\n"


def test_a_pass_over_s3_reads_many_ranges_on_one_thread_and_still_names_damage(s3, monkeypatch):
    fill(s3)
    alone, read_into = [], RemoteFolder.read_into
    monkeypatch.setattr(RemoteFolder, "read_into", lambda *given: alone.append(given[1]) or read_into(*given))
    assert_epoch(open_at(s3), shuffle=True)
    assert any(".zarr" in name for name in alone) != engines.native
    name = next(name for name in s3.fs.find(s3.url) if name.endswith("x/c.0.0"))
    s3.fs.pipe_file(name, s3.fs.cat_file(name)[::-1])
    with pytest.raises(shardstore.CorruptStoreError, match=r"x/c\.0\.0 is damaged"):
        assert_epoch(open_at(s3))


def test_minor_arrays_come_with_the_large_ones_from_s3(s3):
    images = np.random.default_rng(0).integers(0, 255, (12, 100_000), np.uint8)
    with shardstore.Writer(s3.url, storage_options=s3.options) as writer:
        writer.add_rows({"image": images, "label": np.arange(12)})
    for batch in shardstore.ShardDataset(open_at(s3), batch_size=5, shuffle=True):
        assert np.array_equal(batch["image"], images[batch["label"]])
