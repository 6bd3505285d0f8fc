"""The manual's code runs, and its lists are complete."""

import dataclasses
import json
import pathlib
import re

import pytest
from support import run_python

import keras_xla_guard
from keras_xla_guard._options import Options
from keras_xla_guard._report.catalogue import KINDS
from keras_xla_guard._report.functions import FunctionReport

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def run_in(folder, code):
    script = folder / "script.py"
    script.write_text(code)
    runner = (
        "import os, runpy, sys; os.chdir(sys.argv[1]); runpy.run_path('script.py', {}, '__main__')"
    )
    return run_python(runner, folder)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    assert "guard-fault" not in run_in(tmp_path, code_of(page))


def test_the_notebook_runs(tmp_path):
    cells = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert "Results match the plain graph" in run_in(tmp_path, code)


def test_each_finding_has_its_entry():
    entries = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs" / "findings.md").read_text(), re.M)
    assert sorted(entries) == sorted(KINDS)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", keras_xla_guard.__all__),
        ("api.md", [field.name for field in dataclasses.fields(Options)]),
        ("formats.md", list(FunctionReport("train").to_dict())),
    ],
    ids=["public names", "options", "report keys"],
)
def test_the_reference_is_complete(page, names):
    documented = re.findall(r"`(\w+)[`(=]", (ROOT / "docs" / page).read_text())
    assert set(names) - set(documented) == set()


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors_of(target), (page.name, path, anchor)
