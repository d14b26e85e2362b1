"""Each page's code runs in order, in an empty folder; its links lead somewhere; and what it quotes exists."""

import ast
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import shardstore
from tests import launch
from tests.cli.run import run
from tests.conversion.legacy import batches
from tests.test_api import FLAGS
from tools.read_with_zarr import read_store

PAGES = [launch.ROOT / "README.md", launch.ROOT / "CHANGELOG.md", *sorted((launch.ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: \S.* -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)


def code_of(page):
    blocks = [code for reason, code in BLOCK.findall(page.read_text()) if not reason]
    if page.name in ("README.md", "recipes.md"):  # each must be whole, so it gets no name from another
        blocks = [f"exec({code!r}, dict(__name__='__main__'))" for code in blocks]
    return "\n".join(blocks)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    launch.python("page.py", cwd=tmp_path, warm=launch.FRAMEWORKS)


def commands_of(page):
    shell = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    return [shlex.split(line, comments=True) for line in re.findall(r"^shardstore (.*)", shell, re.MULTILINE)]


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches(tmp_path / "batches", range(3))
    for arguments in commands_of(page):
        run(*arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = Path(page.parent, name) if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_messages_under_troubleshooting_exist():
    trees = [ast.parse(path.read_text()) for path in (launch.ROOT / "shardstore").rglob("*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    table = (launch.ROOT / "docs/troubleshooting.md").read_text().split("## By symptom")[0]
    quoted = re.findall(r"`([^`]*)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert len(quoted) > 20
    assert [message for message in quoted if message not in texts] == []


@pytest.mark.parametrize("command", FLAGS)
def test_the_reference_lists_every_flag(command):
    [row] = re.findall(rf"^\| `{command} .*", (launch.ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    listed = {*re.findall(r"--[a-z-]+", row.replace("[no-]", "")), "--storage-options"}
    assert listed == {flag for flag in FLAGS[command].split() if re.match("--(?!no-)", flag)}


def test_the_format_can_be_read_with_zarr_alone(tmp_path):
    samples = [
        {"graph": {"x": np.arange(3.0 * n).reshape(n, 3), "pair": (n, f"no. {n}")}, "ids": [n] * n} for n in range(300)
    ]
    samples[7]["rare"] = [np.ones((2, 2), np.int16), None]
    samples[8]["ids"] = [1, 0.5, None]
    with shardstore.Writer(tmp_path, shard_size="500kB") as writer:
        for sample in samples:
            writer.add(sample)

    np.testing.assert_equal(list(read_store(tmp_path)), samples)
