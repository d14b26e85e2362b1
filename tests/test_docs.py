"""The Python blocks of each page run in order, in an empty folder, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest

from tests import launch

PAGES = [launch.ROOT / "README.md", *sorted((launch.ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: \S.* -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)


def code_of(page):
    return "\n".join(code for reason, code in BLOCK.findall(page.read_text()) if not reason)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    launch.python("page.py", cwd=tmp_path)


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
    quoted = re.findall(r"^\| `([^`]*)` \|", (launch.ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 20
    assert [message for message in quoted if message not in texts] == []
