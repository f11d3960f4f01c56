"""The code samples of the README and the docs run, and the package explains itself."""

import inspect
import re
from pathlib import Path

import torch
from support import each, mlp

import stagegrad
import stagegrad.pipelining

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@each("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    """A page's samples share their variables, and hold their own assertions."""
    monkeypatch.chdir(tmp_path)
    torch._dynamo.reset()
    variables = {"__name__": "sample"}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), variables)
    assert "torch" in variables


@each("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [(path.name, anchor) for path, anchor in targets if anchor not in anchors(path)] == []


def test_public_names_have_docstrings_and_an_entry_in_the_api_page():
    modules = (stagegrad, stagegrad.pipelining)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    api = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in public if name not in api] == []

    loss, (x, *_) = mlp()
    rest = stagegrad.split_backward(loss, x)[1]
    classes = [*filter(inspect.isclass, public.values()), type(rest), type(rest.plan)]
    rest.close()
    for owner in classes:
        members = {name: getattr(owner, name) for name in vars(owner) if name[0] != "_"}
        public |= {f"{owner.__name__}.{name}": member for name, member in members.items()}
    assert [name for name, value in public.items() if not inspect.getdoc(value)] == []
