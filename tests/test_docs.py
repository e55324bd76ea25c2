import re
import shutil
import textwrap
from pathlib import Path

import pytest

from docs import write_api
from mstrain.ops import OPS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return [
        textwrap.dedent(block)
        for block in re.findall(r"^ *```python\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    ]


@pytest.fixture
def own_ops():
    known = dict(OPS)
    yield
    for name in [name for name, op in OPS.items() if name not in known and op.function.__module__ == "__docs__"]:
        del OPS[name]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, own_ops):
    if any("import torch" in block for block in blocks(page)):
        pytest.importorskip("torch")
    if any("hf://" in block for block in blocks(page)):
        pytest.importorskip("transformers", reason="only the extended suites download")
    shutil.copy(ROOT / "examples" / "digits.ms", tmp_path)
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples" / "digits.ms", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__docs__"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)


def test_links_lead_somewhere():
    prose = {page: re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL) for page in PAGES}
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose[page])]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_is_current():
    assert write_api.PAGE.read_text() == write_api.page(), "Run python -m docs.write_api"
