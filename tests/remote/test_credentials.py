"""Credentials go to workers and copies, and into no file or message."""

import copy
import io
import multiprocessing
import operator
import pickle
import traceback
from pathlib import Path

import aiohttp
import cloudpickle
import dill
import joblib
import pytest
import torch
import yaml

import shardstore
from shardstore.files import dumps_for_worker, location, shown
from tests.cli.run import run
from tests.remote.rows import assert_epoch, fill, open_at
from tools.servers import KEY, SECRET


def saved(save, value):
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


def elsewhere(data, monkeypatch):
    """Load a pickle as another process would."""
    monkeypatch.setattr(location, "_pickled", {})
    return pickle.loads(data)


def test_no_pickle_holds_credentials_and_copies_do(s3, web, tmp_path):
    fill(s3)
    fill(web)
    stores = [
        open_at(s3, cache_dir=tmp_path / "cache"),
        shardstore.open(f"simplecache::{s3.url}", storage_options={"s3": s3.options}),
        shardstore.open(web.url.replace("://", f"://{KEY}:{SECRET}@")),
        shardstore.open(f"{web.url}?any={SECRET}"),
        open_at(web, storage_options={"headers": {"X-Lab": SECRET}}),
        open_at(web, storage_options={"client_kwargs": {"cookies": [("session", SECRET)]}}),
    ]
    both = [*stores, *map(shardstore.ShardDataset, stores)]
    files = [saved(save, both) for save in (pickle.dump, torch.save, joblib.dump, dill.dump, cloudpickle.dump)]
    for data in (*files, yaml.dump(stores).encode()):
        assert KEY.encode() not in data
        assert SECRET.encode() not in data
        assert s3.front.url.encode() in data
    for store in stores:
        for twin in (copy.copy(store), copy.deepcopy(store), pickle.loads(pickle.dumps(store))):
            assert twin[7]["id"] == 7


def test_a_store_without_its_credentials_says_so_and_asks_no_server(s3, monkeypatch):
    fill(s3)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "user")
    store = open_at(s3)
    data, for_worker = pickle.dumps(store), dumps_for_worker(store)
    s3.front.requests.clear()
    lacking = elsewhere(data, monkeypatch)
    for each in (lacking, copy.deepcopy(lacking), pickle.loads(dumps_for_worker(lacking))):
        with pytest.raises(PermissionError, match=r"never holds credentials \(key, secret\). Open the store again"):
            each[0]
    assert not s3.front.requests
    assert elsewhere(for_worker, monkeypatch)[7]["id"] == 7


def test_a_store_that_was_given_no_credentials_loads_anywhere(s3, web, monkeypatch):
    fill(s3)
    fill(web)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    client = {"endpoint_url": s3.front.url, "region_name": "us-east-1"}
    options = {"anon": False, "client_kwargs": client, "config_kwargs": {"read_timeout": 9}}
    patient = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(9)}}
    for store in (open_at(s3, storage_options=options), open_at(web, storage_options=patient)):
        assert_epoch(elsewhere(pickle.dumps(store), monkeypatch))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_get_the_credentials(web, method):
    fill(web)
    with multiprocessing.get_context(method).Pool(1) as pool:
        store = shardstore.open(f"{web.url}?token={SECRET}")  # after the fork
        assert pool.apply_async(operator.getitem, (store, 7)).get(60)["id"] == 7
    assert all(request.path.endswith(SECRET) for request in web.front.requests)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:a@b@host/x?token=c@d", "https://host/x"),
        ("HTTPS://host?token=a@b", "HTTPS://host"),
        ("https://host/x#token=a", "https://host/x"),
        ("htps://host/x?token=a", "htps://host/x"),
        ("zip://a::https://me:a::b@host/x.zip?a", "zip://a::https://host/x.zip"),
        ("s3://key:a/b@bucket/x", "s3://***"),
        ("http://me:a?b@host/x", "http://***"),
        ("http://me:a@b/c@host.org/x", "http://***"),
        ("http://me:12/c@host:80/x", "http://***"),
        ("sftp://me:a@nas/image@2x.pkl", "sftp://nas/image@2x.pkl"),
        ("http://minio:9000/image@2x.pkl", "http://minio:9000/image@2x.pkl"),
        ("http://[::1]:80/a@b.c/d", "http://[::1]:80/a@b.c/d"),
        ("s3://bucket/what?::a@b", "s3://bucket/what?::a@b"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, expected):
    assert shown(url) == expected


@pytest.mark.parametrize("password", [f"PASS{mark}WORD" for mark in ("@", "/", "?", "#", "%2F", " ", "[")])
def test_no_part_of_a_password_is_in_a_traceback(web, password, tmp_path):
    web.front.fault = lambda request: 403
    url = web.url.replace("://", f"://me:{password}@")
    for given in (url, Path(url)):
        for call in (shardstore.open, lambda url: shardstore.convert(url, tmp_path / "new")):
            with pytest.raises((shardstore.ShardstoreError, ValueError)) as caught:
                call(given)
            text = "".join(traceback.format_exception(caught.value, limit=0))
            assert "PASS" not in text
            assert "WORD" not in text


def test_an_error_of_the_client_does_not_repeat_an_option(s3):
    s3.options["key"] = f"{KEY}\n"  # as read from a file: no header can hold it
    s3.options["token"] = f"{SECRET}\n"
    with pytest.raises(shardstore.ShardstoreError) as caught:
        open_at(s3)
    assert "dummy" not in "".join(traceback.format_exception(caught.value))


def test_no_command_prints_credentials(web, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(web)
    (web.path.parent / "a.pkl").write_bytes(pickle.dumps(1))
    server = web.front.url.replace("://", f"://me:{SECRET}@")
    store, source, absent = (f"{server}/{name}?token={SECRET}" for name in (web.path.name, "a.pkl", "absent"))
    options = f'{{"secret": "{SECRET}"}}'
    lines = {
        0: [
            *([command, store] for command in ("info", "verify", "bench")),
            ["info", store, "--json"],
            ["peek", source],
            ["convert", source, "new"],
            ["verify", "new", "--against", source],
        ],
        1: [
            *([command, absent] for command in ("info", "verify", "bench", "peek")),
            ["convert", source, store],
            ["verify", store, "--against", source],
            ["info", store.replace("http", "htp")],
        ],
        2: [
            [store],
            ["verify", "new", source],
            ["--storage-options", options, "info", "new"],
            ["--password", SECRET, "info", "new"],
            ["info", "new", "--password", f"-{SECRET}"],
            ["info", "new", options],
            ["info", "--storage-option", options, "new"],
            ["info", f"--storage-option={options}"],
            ["info", "new", f"--json={options}"],
            ["convert", source, options],
            *(["convert", "a", "b", flag, source] for flag in ("--workers", "--split", "--transform", "--shard-size")),
        ],
    }
    for status, commands in lines.items():
        for words in commands:
            assert SECRET not in run(*words, status=status)
