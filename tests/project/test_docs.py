"""What the manual links to and names exists."""

import re
from pathlib import Path

import pytest

from gpuvalidate import Settings, __version__
from gpuvalidate.fleet.codes import CODES
from gpuvalidate.run.engine.catalog import BUILT_IN, Catalog

TOP = Path(__file__).parents[2]
PAGES = [TOP / "README.md", TOP / "CHANGELOG.md", TOP / "benchmarks/README.md", *sorted(TOP.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def known_names():
    catalog = Catalog(Settings())
    return {*catalog.codes, *(check.id for check in catalog.checks), *(code.name for code in CODES)}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_checks_and_codes_exist(page, known_names):
    named = re.findall(rf"`((?:{'|'.join(BUILT_IN)}|cluster)\.(?!json`)[a-z0-9-]+)`", prose(page))
    assert set(named) <= known_names


@each_page
def test_images_and_bundles_are_of_this_version(page):
    assert set(re.findall(r"(?:gpuvalidate[:-]|validator\.version=)(\d[\d.]+)", page.read_text())) <= {__version__}


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"(?m)^## (.*)", (TOP / "CHANGELOG.md").read_text())[0] == __version__
