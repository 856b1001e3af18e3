"""The docs agree with the results file, and name only files and sections that exist."""

import re

import pytest

from benchmarks.chart import CHART, speedups
from benchmarks.results import PAGES, PLACE, ROOT, read_results, with_results

ALL_PAGES = [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_result_is_shown_once_and_as_it_is_in_the_results_file():
    pages = [page.read_text() for page in PAGES]
    assert [with_results(page) for page in pages] == pages, "run `python -m benchmarks.results`"
    shown = [name for page in pages for _, name, _ in PLACE.findall(page)]
    assert sorted(shown) == sorted(read_results())


def test_the_chart_shows_the_results():
    by_workload = zip(*speedups().values(), strict=True)
    wanted = [f"{ratio:.2f}" for ratios in by_workload for ratio in ratios]
    drawn = re.findall(r">(\d+\.\d\d)</text>", CHART.read_text())
    assert drawn == wanted, "run `python -m benchmarks.chart`"


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", prose(page)):
        if not any((base / path).exists() for base in (ROOT, ROOT / "bulkhead")):
            broken.append(path)
    assert broken == []


def test_the_walkthrough_names_only_classes_and_functions_that_exist():
    source = "".join(path.read_text() for path in ROOT.glob("bulkhead/**/*.py"))
    defined = set(re.findall(r"\b(?:class|def) (\w+)", source))
    named = re.findall(r"`(\w+(?:\.\w+)?)`", prose(ROOT / "docs" / "walkthrough.md"))
    assert named
    assert {part for name in named for part in name.split(".")} - defined == set()
