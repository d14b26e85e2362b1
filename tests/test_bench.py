"""The benchmark runs, and would notice a contender that delivers other data. No timing is asserted."""

import json
import pickle
import sys
import threading
from xml.etree import ElementTree

import numpy as np
import pytest
from torch_geometric.data import Batch

import shardstore
from shardstore.base import engines
from tools import workloads
from tools.bench import new_fields, targets
from tools.bench.__main__ import main
from tools.bench.calls import calls_per_batch
from tools.bench.collate import collate
from tools.bench.content import digest
from tools.bench.report import report
from tools.bench.roster import ANNBATCH, LITDATA, OURS, OURS_WHOLE, PICKLE, ZARRS
from tools.bench.run import Contest, Run
from tools.bench.samples import flatten, unpickle
from tools.bench.sections import fields
from tools.bench.sections.epochs import check_content
from tools.bench.sections.unshared import KERNELS, timing_kernels

TINY = ["--scale", "0.01", "--rounds", "1", "--no-peers"]


def test_runs_merge_into_one_report_and_chart(tmp_path, capsys):
    arguments = [*TINY, "--data", str(tmp_path / "data"), "--out", str(tmp_path), "--only", "fingerprints"]
    main([*arguments, "epochs"])
    main([*arguments, "convert"])

    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    ours = sections["epochs"]["fingerprints"]["shardstore"]
    assert ours["content"] == "same"
    assert all(ours[figure][0] > 0 for figure in ("first", "later", "cold", "peak", "speed"))
    assert ours["disk"] == pytest.approx(sections["convert"]["fingerprints"]["shardstore"]["disk"], rel=0.01)
    text = (tmp_path / "report.md").read_text()
    assert text in capsys.readouterr().out
    assert "speed against pickle.load" in text
    assert "failed" not in text
    assert "shardstore" in "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert not list((tmp_path / "data").rglob("manifest.json")), "a store must not outlive its run"
    with pytest.raises(SystemExit):
        main([*arguments, "--scale", "0.02"])


def test_the_section_of_cut_samples_has_a_row_for_each_target(tmp_path):
    main([*TINY, "--data", str(tmp_path / "data"), "--out", str(tmp_path), "--only", "episodes", "documents"])
    rows = list(targets.rows(json.loads((tmp_path / "results.json").read_text())["sections"]))
    assert [row[0] for row in rows] == ["episodes", "episodes", "documents", "documents"]
    assert "**failed**" not in [row[-1] for row in rows]


def test_the_hosts_share_of_feeding_a_gpu_is_measured(tmp_path):
    main([*TINY, "--data", str(tmp_path / "data"), "--out", str(tmp_path), "--only", "feeding", "fingerprints"])
    ours = json.loads((tmp_path / "results.json").read_text())["sections"]["feeding"]["fingerprints"]["shardstore"]
    assert ours["transfers"][0] == 1
    assert 11 <= ours["operations"][0] <= 13  # a copy for each tensor, and the window
    assert 0 < ours["unshared"][0] <= ours["cpu"][0]


def test_the_ways_to_add_a_field_agree(tmp_path):
    for name in fields.WORKLOADS:
        with shardstore.Writer(tmp_path / name) as writer:
            writer.add_rows(next(getattr(workloads, name)(0.001)))
    table = {
        fields.MAP: new_fields.Mapping(tmp_path / "table", tmp_path),
        fields.BY_HAND: new_fields.Writing(tmp_path / "table", tmp_path),
        fields.FIRST: new_fields.Indices(tmp_path / "rows", 5000, 0),
        fields.LATE: new_fields.Indices(tmp_path / "rows", 5000, 0.9),
    }
    images = {
        name: new_fields.Epochs(tmp_path / "images", tmp_path / name, name == fields.JOINED)
        for name in (fields.JOINED, fields.ONE_STORE)
    }
    results = {
        workload: {name: {figure: [value] for figure, value in one.turn().items()} for name, one in own.items()}
        for workload, own in (("table", table), ("images", images))
    }
    assert results["table"][fields.MAP]["check"] == results["table"][fields.BY_HAND]["check"]
    assert results["images"][fields.JOINED]["check"] == pytest.approx(results["images"][fields.ONE_STORE]["check"])
    assert len(list(targets.rows({"fields": results}))) == 4
    assert "failed" not in report({"scale": 0.001, "setup": {}, "sections": {"fields": results}})


def test_wrong_content_and_a_crash_are_reported_as_failures(tmp_path):
    run = Run(0.01, 1, None, tmp_path, tmp_path, tmp_path)
    (path,) = run.legacy("fingerprints").iterdir()
    run.folder(OURS, "fingerprints")
    changed = unpickle(path)
    changed.forces[5, 1] += 1e-9
    path.write_bytes(pickle.dumps(changed))

    with Contest(1) as contest:
        for entry in (PICKLE, PICKLE._replace(name="broken", target="absent:Peer"), OURS):
            contest.enter(entry.name, run.reader(entry, "fingerprints"))
        contest.take_turns(lambda _, process: process.call("turn", False))
        check_content(contest, reference=PICKLE.name)

    assert contest.results[OURS.name]["content"] == "differs"
    sections = {"epochs": {"fingerprints": contest.results}}
    assert {row[-1] for row in targets.rows(sections)} == {"**failed**"}
    text = report({"scale": 0.01, "setup": {}, "sections": sections})
    assert "broken failed on `fingerprints`: ModuleNotFoundError" in text


def test_table_digest_ignores_order_but_not_which_values_share_a_row():
    (table,) = workloads.table(1e-5)
    order = np.random.default_rng(0).permutation(len(table["x"]))
    batches = [{name: column[rows] for name, column in table.items()} for rows in np.array_split(order, 3)]
    expected = digest("table", [table])
    assert digest("table", batches) == expected
    assert digest("table", batches[:2]) != expected
    assert digest("table", [table | {"y": table["y"][order]}]) != expected


def test_graph_digest_ignores_batching_but_not_an_edge():
    (graphs,) = workloads.graphs(2e-4)
    expected = digest("graphs", [Batch.from_data_list(graphs)])
    batches = [collate("graphs", list(map(flatten, part))) for part in (graphs[1::2], graphs[::2])]
    assert digest("graphs", batches) == expected
    batches[0].edge_index[1, 0] += 1
    assert digest("graphs", batches) != expected


@pytest.mark.parametrize(("workload", "field"), [("tokens", "input_ids"), ("images", "label")])
def test_row_digests_ignore_order_but_not_a_value(workload, field):
    (rows,) = workloads.WORKLOADS[workload](1e-3)
    batches = [{name: column[first::2].copy() for name, column in rows.items()} for first in (1, 0)]
    expected = digest(workload, [rows])
    assert digest(workload, batches) == expected
    assert expected[1] == sum(column.nbytes for column in rows.values())
    batches[0][field].flat[-1] += 1
    assert digest(workload, batches) != expected


def test_molecule_digest_ignores_batching_but_not_whose_atom_it_is():
    (molecules,) = workloads.molecules(1e-4)
    expected = digest("molecules", [Batch.from_data_list(molecules)])
    batches = [Batch.from_data_list(part) for part in (molecules[1::2], molecules[::2])]
    assert digest("molecules", batches) == expected
    batches[0].ptr[1] += 1
    assert digest("molecules", batches) != expected


def test_calls_are_counted_for_each_batch_and_on_all_threads():
    def work(times):
        for _ in range(times):
            (lambda: abs(0))()

    def batches(here, there):
        thread = threading.Thread(target=work, args=(1000 * there,))
        thread.start()
        thread.join()
        for _ in range(1000):
            yield work(here)

    assert calls_per_batch(batches(0, 0)) == pytest.approx(2, abs=0.2)  # the generator and `work`
    assert calls_per_batch(batches(3, 5)) == pytest.approx(2 + 2 * (3 + 5), abs=0.2)
    assert sys.getprofile() is threading.getprofile() is None


@pytest.mark.skipif(not engines.native, reason="the plain engine has no kernels")
def test_the_unshared_part_knows_every_kernel_and_leaves_the_batches_alone(tmp_path):
    assert {*KERNELS, "plan_rows"} == {name for name in vars(engines.kernels) if not name.startswith("_")}
    (table,) = workloads.table(0.005)
    with shardstore.Writer(tmp_path / "store") as writer:
        writer.add_rows(table)
    with timing_kernels() as calls:
        found = digest("table", shardstore.ShardDataset(tmp_path / "store", batch_size=10_000, shuffle=True))
    assert found == digest("table", [table])
    assert all(calls.values())


def test_a_peer_is_compared_with_the_one_of_ours_that_does_like_work():
    times = {OURS: 2, OURS_WHOLE: 1, ZARRS: 3, ANNBATCH: 3}
    rows = targets.rows({"epochs": {"table": {entry.name: {"later": [time]} for entry, time in times.items()}}})
    assert [row[3:] for row in rows] == [["1.5x", "**missed**"], ["3x", "met"]]


def test_a_ratio_compares_turns_of_the_same_round():
    results = {OURS.name: {"seconds": [1, 2, 4]}, LITDATA.name: {"seconds": [2, 9, 8]}}
    assert [row[3] for row in targets.rows({"convert": {"graphs": results}})] == ["2x"]


def test_a_target_is_met_or_missed_by_the_median():
    results = {OURS.name: {"batch": [0.1, 0.2, 9.0], "info": [0.1, 0.6, 0.7]}}
    assert [row[-1] for row in targets.rows({"startup": {"table": results}})] == ["met", "**missed**"]
