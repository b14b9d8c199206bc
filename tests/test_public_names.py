"""Programs that follow the manual keep working, and the manual's links lead somewhere."""

import json
import re
import subprocess
import sys
from importlib import import_module
from urllib.parse import unquote

import pytest

import rbc_nb
from rbc_nb.data.datasets import PROJECT

AT_THE_TOP = {
    "analysis.batch": ["analyze"],
    "analysis.compare": ["compare"],
    "analysis.export": ["export"],
    "analysis.naming": ["name_cells", "name_crops"],
    "analysis.outline": ["outline"],
    "analysis.result": ["open_analysis"],
    "analysis.review": ["review"],
    "analysis.train": ["train"],
    "analysis.validate": ["validate"],
    "data.images": ["read_image"],
    "errors": ["InputError"],
    "models.store": ["load_model"],
}
# What else a released manual or tour imports, or tells users to call. Add to it; never take away.
IN_A_MODULE = {
    "analysis.quality": ["pass_rates"],
    "data.datasets": ["DATASETS", "fetch"],
    "data.images": ["find_pictures"],
    "data.microscope": ["Look"],
    "data.patients": ["PIXEL_SIZE", "write_patients"],
    "data.show": ["show"],
    "data.simulate": ["simulate_cells", "simulate_field"],
    "models.resnet": ["ResNetClassifier"],
    "study.runner": ["run_study"],
}


def pairs(*tables):
    return [(f"rbc_nb.{module}", name) for table in tables for module, names in table.items() for name in names]


@pytest.mark.parametrize(("module", "name"), pairs(AT_THE_TOP, IN_A_MODULE))
def test_a_released_import_is_still_defined_where_it_was(module, name):
    home = import_module(module)
    assert name in home.__all__  # nbdev lists what a module defines, and not what it imports
    assert getattr(getattr(home, name), "__module__", module) == module


@pytest.mark.parametrize(("module", "name"), pairs(AT_THE_TOP))
def test_what_users_call_is_offered_by_the_package(module, name):
    assert getattr(rbc_nb, name) is getattr(import_module(module), name) and name in rbc_nb.__all__


def test_the_command_line_starts_without_numpy():
    subprocess.run([sys.executable, "-c", "import sys, rbc_nb.cli; assert 'numpy' not in sys.modules"], check=True)


def prose_of(page):
    """A page's Markdown, or that of a notebook's cells."""
    text = page.read_text("utf-8")
    if page.suffix == ".md":
        return text
    return "\n\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def anchors_of(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_and_notebooks_lead_somewhere():
    patterns = ["*.md", "data/*.md", "docs/**/*.md", "reports/*.md", "nbs/*.ipynb", "nbs/[!.]*/*.ipynb"]
    pages = [page for pattern in patterns for page in PROJECT.glob(pattern)]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page))]
    broken = []
    for page, link in links:
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.relative_to(PROJECT)}: {link}")
    assert len(links) > 50 and not broken
