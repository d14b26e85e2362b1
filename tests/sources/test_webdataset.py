"""Which members of a tar make a sample, and what they are called."""

import io
import pickle

import numpy as np
import pytest
import webdataset
from webdataset.tariterators import group_by_keys, tar_file_expander

from shardstore.errors import SourceError

from .helpers import read, written
from .test_containers import tar_of


def content(name, number):
    """A member that holds its place in the tar, whatever its extension."""
    if name.lower().endswith(".npy"):
        np.save(file := io.BytesIO(), number)
        return file.getvalue()
    return pickle.dumps(number) if name.endswith(".pkl") else b"%d" % number


def packed(names, first=0):
    return tar_of([(name, content(name, number)) for number, name in enumerate(names.split(), first)])


def places(tmp_path, tar, **options):
    return [
        {name: value if name == "__key__" else int(value) for name, value in sample.items()}
        if isinstance(sample, dict)
        else int(sample)
        for sample in read(written(tmp_path, tar), **options)
    ]


@pytest.mark.parametrize(
    "names",
    [
        "0.JPEG 0.cls 1.jpeg 1.CLS",
        "__meta__/info.json 0.jpg 0.cls __meta__/more.pkl 1.jpg __x__ 1.cls",
        "./0.jpg ./0.cls ./1.jpg ./1.cls",
        "/data/A.jpg /data/A.cls /data/a.jpg /data/a.cls",
        "v1.0/0.jpg v1.0/0.cls v1.1/0.jpg v1.1/0.cls",
        "0.jpg 0.cls 1.jpg 1.cls 0.jpg 0.cls",
        "0.jpg 0.cls 1.jpg 1.cls 1.json 0.jpg 0.cls 0.json 1.jpg 1.cls",
        "a.jpg a.cls b.jpg b.cls a.json",
        "a.Left.png a.right.png b.left.png b.right.png",
        "a.input.npy a.output.npy",
        "a.t1.npy a.t2.npy a.seg.npy",
        "a.npy a.seg.npy b.npy b.seg.npy",
        "a.0.jpg a.1.jpg a.2.jpg a.json",
        "7.0.jpg 7.1.jpg 8.0.jpg 8.1.jpg 8.2.jpg",
        "000.0.npy 000.1.npy 001.0.npy 001.1.npy",
        "b.txt a.txt notes c.txt",
    ],
)
def test_samples_are_those_of_webdataset(tmp_path, names):
    theirs = list(group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(packed(names))}])))
    for sample in theirs:
        del sample["__url__"]
        for field in sample.keys() - {"__key__"}:
            sample[field] = int(np.load(io.BytesIO(sample[field])) if field.endswith("npy") else sample[field])
    assert places(tmp_path, packed(names)) == theirs


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("s_1.2.7.npy s_1.2.7.cls s_1.2.8.npy s_1.2.8.cls", {"s_1.2.7": "npy cls", "s_1.2.8": "npy cls"}),
        ("1.2.npy 1.2.seg.npy 1.3.npy 1.3.seg.npy", {"1.2": "npy seg.npy", "1.3": "npy seg.npy"}),
        ("T1.npy T1.cls T1.5.npy T1.5.cls", {"T1": "npy cls", "T1.5": "npy cls"}),
        ("a_0.1.jpg a_0.1.cls b_0.2.jpg b_0.2.cls", {"a_0.1": "jpg cls", "b_0.2": "jpg cls"}),
        ("cat.0.jpg cat.1.jpg cat.2.jpg", {"cat.0": "jpg", "cat.1": "jpg", "cat.2": "jpg"}),
        ("05.01.2024.txt 05.02.2024.txt", {"05.01.2024": "txt", "05.02.2024": "txt"}),
        ("0.jpg 1.jpg 1.cls 0.cls", {"0": "jpg cls", "1": "jpg cls"}),
    ],
)
def test_dots_in_keys_and_scattered_members_still_give_whole_samples(tmp_path, names, expected):
    place = names.split().index
    assert places(tmp_path, packed(names)) == [
        {"__key__": key, **{field: place(f"{key}.{field}") for field in fields.split()}}
        for key, fields in expected.items()
    ]


@pytest.mark.parametrize("names", ["T0.1_run.npy T0.2_run.npy T0.3_run.npy", "x.0.npy x.1.npy", "a.1.pkl a.2.pkl"])
def test_files_with_dots_are_a_sample_each(tmp_path, names):
    assert places(tmp_path, packed(names)) == list(range(len(names.split())))


@pytest.mark.parametrize(
    "names",
    [
        "T0.1.npy T0.2.npy T1.1.npy T1.2.npy",
        "cat.0.jpg cat.1.jpg cat.2.jpg dog.0.jpg dog.1.jpg dog.2.jpg",
        "sample.a3f.jpg sample.a3f.cls sample.b2e.jpg sample.b2e.cls",
        "www.a.txt www.b.txt www.c.txt www.d.txt www.e.txt",
        "x.part0.npy x.part1.npy x.part2.npy",
        "s.al.npy s.al.cls s.bo.npy s.bo.cls s.cy.npy s.cy.cls",
    ],
)
def test_dots_with_two_meanings_are_refused_unless_webdataset_wrote_them(tmp_path, names):
    with pytest.raises(SourceError, match=r"dots .* two meanings"):
        places(tmp_path, packed(names))
    samples = {}
    for name in names.split():
        key, _, field = name.partition(".")
        samples.setdefault(key, {"__key__": key})[field] = content(name, 0)
    with webdataset.TarWriter(file := io.BytesIO(), encoder=False) as writer:
        for sample in samples.values():
            writer.write(sample)
    assert [set(sample) for sample in places(tmp_path, file.getvalue())] == list(map(set, samples.values()))


def test_an_updated_member_replaces_the_old_one(tmp_path):
    skipped = []
    assert places(tmp_path, packed("a.pkl b.pkl ./a.pkl"), on_skip=skipped.append) == [2, 1]
    for names, last in (("0.jpg 0.cls 1.jpg 1.cls 0.cls", [4, 3]), ("0.jpg 0.cls 1.jpg 1.cls 1.cls", [1, 4])):
        assert [sample["cls"] for sample in places(tmp_path, packed(names), on_skip=skipped.append)] == last
    assert [one.source[-5:] for one in skipped if "replaced" in one.reason] == ["a.pkl", "0.cls", "1.cls"]


@pytest.mark.parametrize("names", ["a.pkl b.pkl", "a.jpg b.jpg", "a.jpg a.cls", "a.jpg b.jpg a.cls b.cls"])
def test_joined_tars_do_not_update_one_another(tmp_path, names):
    apart = places(tmp_path, packed(names)) + places(tmp_path, packed(names, 10))
    assert sorted(map(str, places(tmp_path, packed(names) + packed(names, 10)))) == sorted(map(str, apart))


@pytest.mark.parametrize(
    ("names", "message"),
    [("0.jpg 1.jpg 0.jpg", "0.jpg twice"), ("0.jpg 0.cls 0.jpg 0.cls", "0.jpg twice"), ("k.A.npy k.a.npy", "no case")],
)
def test_a_field_that_comes_twice_is_refused(tmp_path, names, message):
    with pytest.raises(SourceError, match=message):
        places(tmp_path, packed(names))
