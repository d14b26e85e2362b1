import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import zipfile

import numpy as np
import pytest
import torch

import shardstore
from tests.conversion.legacy import batches, dump
from tests.launch import ENVIRONMENT, python

from .run import run


@pytest.fixture(autouse=True)
def _folder_with_batches_and_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shardstore.convert(batches(tmp_path / "batches", range(3)), "made.store", split="rows")


@pytest.mark.parametrize("command", ["", "convert", "info", "peek", "verify", "bench"])
def test_every_command_has_help(command):
    assert run(*command.split(), "--help").startswith(f"usage: shardstore {command}")


@pytest.mark.parametrize(
    ("line", "status", "advice"),
    [
        ("", 2, "Start with"),
        ("covert batches new", 2, "choose from"),
        ("convert batches", 2, "DEST"),
        ("convert --fields x batches new", 2, "Put the paths first"),
        ("convert batches new --split row", 2, "rows"),
        ("convert batches new --codec gzip", 2, "zstd"),
        ("convert batches new --shard-size big", 2, "512MB"),
        ("convert batches new --transform clean", 2, "my_module:function"),
        ("convert batches new --transform absent:clean", 2, "cannot be loaded"),
        ("convert batches new --transform json:", 2, "my_module:function"),
        ("convert batches new --transform json:clean", 2, "json defines no 'clean'"),
        ("convert batches --split rows batches new", 2, "paths together"),
        ("--json info made.store", 2, "See `shardstore info --help`"),
        ("convert batches new --storage-options secret", 2, "JSON object"),
        ("convert batches new --append --overwrite", 2, "not allowed"),
        ("convert batches batches", 2, "Choose another folder"),
        ("convert batchez new", 1, "Check the path"),
        ("convert new batches", 1, "destination last"),
        ("convert made.store batches --overwrite", 1, "destination last"),
        ("convert batches/batch_0.pkl batches/batch_1.pkl", 1, "destination last"),
        ("convert batches made.store", 1, "--overwrite"),
        ("convert batches new --fields z", 1, "id, x"),
        ("info batches", 1, "Convert it first"),
        ("info batches/batch_0.pkl", 1, "Convert it first"),
        ("info new", 1, "Check the path"),
        ("info batches/batch_0.pkl/new", 1, "Check the path"),
        ("info batches/*.pkl", 1, "convert them first: shardstore convert 'batches/*.pkl' DEST"),
        ("info made.store/shards", 1, "Give the whole one: made.store\n"),
        ("info made.store/shards/0001-00000-0000.zarr/x/", 1, "Give the whole one: made.store\n"),
        ("verify made.store/manifest.json", 1, "Give the whole one: made.store\n"),
        ("info .", 1, "but ./made.store is"),
        ("info foo://x", 1, "foo://x: fsspec knows no protocol 'foo'. Check its spelling"),
        ("peek foo://x", 1, "foo://x: fsspec knows no protocol 'foo'. Check its spelling"),
        ("convert batches foo::memory://x", 1, "knows no protocol 'foo'"),
        ("convert batches batches/batch_0.pkl/a/b", 1, "made: batches/batch_0.pkl is not a folder"),
        ("convert absent batches/batch_0.pkl/a", 1, "made: batches/batch_0.pkl is not a folder"),
        ("convert batches new --workers -1", 2, "--workers: it must be at least 0"),
        ("bench made.store --seconds -1", 2, "above 0"),
        ("bench made.store --seconds nan", 2, "above 0"),
        ("bench made.store --batch-size 0", 2, "--batch-size: it must be at least 1"),
        ("peek batches/batch_0.pkl batches/batch_1.pkl", 2, "a glob in quotes"),
        ("verify made.store --against batches --transform clean", 2, "my_module:function"),
        ("verify made.store batches", 2, "--against"),
        ("verify batches --against made.store", 1, "The store comes first"),
        ("bench made.store --memory 1kB", 2, "The flags for that are --memory"),
        ("bench made.store --memory lots", 2, "--memory: it must be"),
        ("--storage-options {} info made.store", 2, "Put the command first"),
        ("convert batches {key:1}", 2, "JSON goes after --storage-options"),
        ("convert batches s3:/bucket/new", 2, "one slash"),
    ],
)
def test_a_mistake_is_answered_with_the_way_out(line, status, advice):
    assert advice in run(*line.split(), status=status)
    assert sorted(os.listdir()) == ["batches", "made.store"]
    assert len(os.listdir("batches")) == 3


def test_advice_names_flags_and_no_name_is_respelled_as_one(tmp_path):
    name = "run workers=4 trust=True .pkl"
    uneven = dump(tmp_path / name, {"x": np.zeros(2), "a split= b": np.zeros(3)}).relative_to(tmp_path)
    message = run("convert", uneven, "new", "--split", "rows", status=1)
    assert all(part in message for part in (name, "a split= b", "(--fields)"))
    uneven.write_bytes(uneven.read_bytes()[:100])
    assert "Copy or make it again." in run("peek", uneven, status=1)


@pytest.mark.parametrize("words", [["--storage-option", '{"key": "hidden"}'], ['--storage-option={"key": "hidden"}']])
def test_the_value_of_a_misspelt_flag_is_not_repeated(words):
    message = run("info", "made.store", *words, status=2)
    assert "--storage-option." in message
    assert "hidden" not in message


@pytest.mark.parametrize(
    ("code", "advice"),
    [("def tidy(b): ...", "defines no 'clean'"), ("import absent", "'absent'"), ("raise SystemExit(0)", "be imported")],
)
def test_a_transform_that_cannot_be_loaded_is_bad_usage(code, advice, tmp_path):
    (tmp_path / "script.py").write_text(code)
    assert advice in run("convert", "batches", "new", "--transform", "script.py:clean", status=2)


def test_convert_passes_its_flags_on_and_sums_up(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "beside_the_transform.py").write_text("OFFSET = 5")
    (tmp_path / "tools" / "clean.py").write_text(
        "from beside_the_transform import OFFSET\ndef shift(b): return b | {'y': b['id'] + OFFSET}"
    )
    (tmp_path / "batches" / "batch_3.pkl").write_bytes(b"\x80\x04")
    flags = "--split rows --fields id,y --format webdataset --codec gzip:6 --on-error skip"
    summary = run("convert", "batches", "new", *flags.split(), "--transform", "tools/clean.py:shift")
    assert all(part in summary for part in ("Converted 3 sources", "samples  150", "kB ->", "batch_3.pkl"))
    assert shardstore.open("new")[149] == {"id": 149, "y": 154}


def test_a_skipped_source_is_not_advised_to_be_skipped(tmp_path):
    (tmp_path / "batches" / "batch_3.pkl").write_bytes(b"\x80\x04")
    with zipfile.ZipFile("batches/batch_4.zip", "w") as archive:
        archive.writestr("notes.md", "nothing")
    texts = [
        run("convert", "batches", "new", "--on-error", "skip"),
        run("convert", "batches/batch_3.pkl", "none", "--on-error", "skip", status=1),
        run("verify", "new", "--against", "batches", status=1),
        str(shardstore.open("new").skipped),
    ]
    assert all("Copy or make it again." in text and not re.search("on.error", text) for text in texts)


def test_an_unfinished_store_is_called_so(tmp_path):
    (tmp_path / "batches" / "batch_3.pkl").write_bytes(b"\x80\x04")
    run("convert", "batches", "new", "--shard-size", 3000, status=1)
    assert "stopped at a bad source. Wait for it, or run that conversion again" in run("info", "new", status=1)
    assert "new: it is an unfinished store" in run("convert", "new", "copy", status=1)


@pytest.mark.parametrize("pattern", ["manifest.json", "shards/*/*/c.*"])
def test_verify_does_not_advise_itself(pattern, tmp_path):
    files = list(tmp_path.glob(f"made.store/{pattern}"))
    for file in files:
        file.write_bytes(file.read_bytes()[:-1])
    message = run("verify", "made.store", status=1)
    assert (message.count("is damaged"), message.count("Restore"), message.count("verify")) == (len(files), 1, 1)


@pytest.mark.parametrize("flags", [[], ["--batch-size", 999]])
def test_bench_reports_no_batch_larger_than_the_store(flags):
    assert "batch size 150," in run("bench", "made.store", *flags)


def test_info_shows_the_schema():
    assert ["x", "numpy", "float64", "[4]", "150", "4.8", "kB"] in map(str.split, run("info", "made.store").split("\n"))
    facts = json.loads(run("info", "made.store", "--json"))
    assert (facts["samples"], facts["format"], facts["schema"]["x"]["shape"]) == (150, "zarr", [4])


def test_convert_info_peek_and_verify_load_no_torch(tmp_path):
    torch.save({"x": torch.ones(3)}, "a.pt")
    script = (
        "import sys; from shardstore.cli import main\n"
        "for line in ('convert a.pt new', 'info new', 'peek a.pt', 'verify new --against a.pt'):\n"
        "    assert main(line.split()) == 0 and 'torch' not in sys.modules, line"
    )
    python("-c", script, cwd=tmp_path)


def test_no_text_of_a_file_reaches_the_terminal_as_a_control_code(tmp_path):
    evil = "\x1b[2J\x07\x9b\r\u202e\u2028\nFORGED"
    folder = dump(tmp_path / evil / f"{evil}.pkl", {evil: np.zeros(2), "text": evil}).parent
    (folder / f"{evil}.md").write_text("notes")
    (folder / f"z{evil}.pkl").write_bytes(b"\x80\x02c" + f"os{evil}\nsystem\n".encode()[:-3])
    texts = [
        run("convert", folder, "new", status=1),
        run("convert", folder, "new", "--fields", "z", status=1),
        run("convert", folder, f"new{evil}", "--on-error", "skip", "--progress").split("\r")[-1],
        run("info", f"new{evil}"),
        run("info", f"new{evil}", "--json"),
        run("peek", folder),
        run("verify", f"new{evil}", "--against", folder, status=1),
        run("info", "new", evil, status=2),
        run("info", evil, status=1),
        run("verify", f"new{evil}"),
        run("convert", folder, folder, status=2),
        run("bench", f"new{evil}", "--memory", 1, status=2),
    ]
    name = f"C{evil}".encode()
    with open("class.pkl", "wb") as file:
        file.write(b"\x80\x04\x8c\x01m\x8c" + bytes([len(name)]) + name + b"\x93)\x81}\x8c\x01aK\x01sb.")
    store = shardstore.convert("class.pkl", f"class{evil}")
    texts += [run("peek", "class.pkl"), run("info", f"class{evil}"), repr(store), repr(store[0])]
    for mistake in (lambda: store[0].absent, store[0], lambda: shardstore.open(f"class{evil}", fields=["z"])):
        with pytest.raises((AttributeError, TypeError, ValueError)) as caught:
            mistake()
        texts.append(str(caught.value))
    assert not [text for text in texts if "\nFORGED" in text]
    assert all(text.replace("\n", "").isprintable() for text in texts)


def test_a_terminal_that_has_only_ascii_still_gets_the_table(tmp_path):
    shardstore.convert(dump(tmp_path / "a.pkl", {"größe": 1}), "new")
    assert "gr\\xf6" in python("-m", "shardstore", "info", tmp_path / "new", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_the_bar_shows_on_a_terminal_only(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = ["-m", "shardstore", "convert", "batches", "new", "--overwrite"]
    subprocess.run([sys.executable, *command], stderr=theirs, env=os.environ | ENVIRONMENT, timeout=60, check=True)
    os.write(theirs, b"end")
    assert b"converting" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert python(*command, cwd=tmp_path).stderr == ""
