"""Legacy files as real libraries and users saved them, from the shared corpus beside the checkout."""

import json
import runpy
from pathlib import Path
from unittest import SkipTest

import pytest

import shardstore
from tests.cli.run import run

CHECKER = Path(__file__).parents[2] / "shared" / "corpus" / "check.py"
if not CHECKER.exists():
    pytest.skip("needs ../shared/corpus beside the checkout", allow_module_level=True)
corpus = runpy.run_path(str(CHECKER))
CASES = {path: json.loads((path / "expected.json").read_text(encoding="utf-8")) for path in corpus["cases"]()}


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)
def test_case(case, tmp_path):
    try:
        assert corpus["check_case"](case) == []
    except SkipTest as reason:
        pytest.fail(f"no case may be skipped, and this one {reason}")
    if CASES[case]["outcome"] == "convert":
        sources, tar, back = [case / name for name in CASES[case]["files"]], tmp_path / "tar", tmp_path / "back"
        shardstore.convert(sources, tar, format="webdataset")
        run("verify", tar, "--against", *sources)
        assert list(corpus["compare"](shardstore.convert(tar, back), CASES[case])) == []
