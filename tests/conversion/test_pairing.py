"""Files that go side by side are paired by name, or refused."""

import pytest

from shardstore import SourceError, convert

from .legacy import dump


def paired(folder, xs, ys, listed=False, split=None):
    files = {
        key: [dump(folder / key / (name if "." in name else f"{name}.pkl"), [name]) for name in names.split()]
        for key, names in (("x", xs), ("y", ys))
    }
    store = convert(files if listed else {key: folder / key for key in files}, folder / "s", split=split)
    return {(sample["x"][0], sample["y"][0]) for sample in store}


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("xs", "ys"),
    [
        ("img_7 img_10", "mask_007 mask_010"),
        ("scan scan_b scan_z", "scan_mask scan_b_mask scan_z_mask"),
        ("case_1_0000 case_2_0000", "case_1 case_2"),
        ("t1_7 t1_8", "t2_7 t2_8"),
        ("sub-01_T1w sub-02_T1w", "sub-01_T2w sub-02_T2w"),
        ("im7_256 im8_256", "mask_7 mask_8"),
        ("a_img_1 b_img_1 b_img_2", "a_1 b_1 b_2"),
        ("x_1_2 x_2_1", "y_1_2 y_2_1"),
        ("x_a_b x_b_a", "y_a_b y_b_a"),
        ("annImage bobImage", "Ann_label Bob_label"),
        ("p/1/img q/1/img", "p/1/mask q/1/mask"),
        ("1.pkl 2.pickle", "1.dat 2.pkl"),
        ("x0.5.pkl x0.05.pkl", "y0.5.pkl y0.05.pkl"),
        ("features", "labels"),
        ("img_7", "mask_07"),
    ],
)
def test_partners_are_found_in_any_order(tmp_path, xs, ys, listed):
    backwards = " ".join(ys.split()[::-1])
    assert paired(tmp_path, xs, backwards, listed) == set(zip(xs.split(), ys.split()))


@pytest.mark.parametrize("split", [None, "rows"])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("xs", "ys", "lone"),
    [
        ("case_1 case_2 case_4", "case_1 case_3 case_4", "x/case_2"),
        ("case_11 case_12", "case_21 case_22", "x/case_11"),
        ("11 12", "21 22", "x/11"),
        ("ann bob", "ann_mask cy_mask", "x/bob"),
        ("i_1 i_01 i_2", "m_1 m_2 m_3", "x/i_0?1"),
        ("x0.5.pkl x0.7.pkl", "y0.05.pkl y0.7.pkl", "x/x0.5"),
    ],
)
def test_a_file_without_a_partner_is_named(tmp_path, xs, ys, lone, listed, split):
    with pytest.raises(SourceError, match=rf"{lone}\.pkl: it has no partner"):
        paired(tmp_path, xs, ys, listed, split)


@pytest.mark.parametrize(
    ("xs", "ys"),
    [
        ("zebra ant", "one two"),
        ("img_12", "mask_22"),
        ("case_12_a case_12_b", "case_22_a case_22_b"),
        ("img_12_0 img_12_1", "mask_22_0 mask_22_1"),
        ("2024-01-05_x 2024-01-06_x", "2024-02-05_y 2024-02-06_y"),
        ("case_1_slice_2", "case_2_slice_1"),
        ("case_2_slice_2", "case_2_slice_3"),
        ("p1", "p2"),
    ],
)
def test_only_files_that_are_listed_are_paired_by_hand(tmp_path, xs, ys):
    with pytest.raises(SourceError, match="no partner"):
        paired(tmp_path, xs, ys)
    assert paired(tmp_path, xs, ys, listed=True) == set(zip(xs.split(), ys.split()))


def test_listed_folders_go_together_in_order_and_their_files_by_name(tmp_path):
    for folder, names in {"a": "12", "b": "12", "p": "12", "q": "12", "r": "13"}.items():
        for name in names:
            dump(tmp_path / folder / f"{name}.pkl", folder + name)
    sides = {"x": [tmp_path / "a", tmp_path / "b"], "y": [tmp_path / "q", tmp_path / "p"]}
    assert [one["x"] + one["y"] for one in convert(sides, tmp_path / "s")] == ["a1q1", "a2q2", "b1p1", "b2p2"]
    with pytest.raises(SourceError, match=r"b/2\.pkl: it has no partner"):
        convert(sides | {"y": [tmp_path / "q", tmp_path / "r"]}, tmp_path / "t")
