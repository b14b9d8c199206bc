"""The review widget in a real JupyterLab, in a real browser.

Run as a script, this draws the manual's picture of it: python tests/test_review.py docs/review.png
"""

import os
import shutil
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from browsers import CHROMIUM, chromium, jupyterlab_page
from PIL import Image
from playwright.sync_api import expect
from test_film import analyse_truly, bare_glass, smear

from rbc_nb import analyze
from rbc_nb.data.microscope import Look
from rbc_nb.data.patients import PIXEL_SIZE, write_patients
from rbc_nb.data.simulate import simulate_field
from rbc_nb.evidence.blind_count import Answers

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
ODD = "<img src=x onerror=alert(1)>"
NOTEBOOK = "window.jupyterapp?.shell.currentWidget"


@contextmanager
def jupyterlab(folder, **viewport):
    """A page with an empty notebook in `folder`."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel), folder / "a.ipynb")
    with chromium() as browser, jupyterlab_page(browser, folder, "a.ipynb", **viewport) as page:
        yield page


class Widget:
    """One widget on the page, used as a person would."""

    def __init__(self, page, folder, place):
        self.page, self.path = page, folder / "corrections.csv"
        self.root = page.locator(".rbc-review").nth(place)
        self.part, self.refusal = self.root.locator, self.root.get_by_role("alert")
        self.part(".chosen, .drawn polygon").wait_for(state="attached")
        self.rest()

    def rest(self):
        expect(self.root).to_have_attribute("aria-busy", "false")

    def click(self, role, name, **options):
        self.root.get_by_role(role, name=name).click(**options)
        self.rest()

    def choose(self, place):
        self.part(".tile").nth(place).click()
        self.rest()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.rest()

    def saved(self):
        self.rest()
        return pd.read_csv(self.path).morphology.tolist() if self.path.exists() else []


def show_widgets(page, folder, count=1, blind=False):
    """Put some reviews of a results folder in the notebook's first cell, in place of what was there."""
    code = "import os\nfrom rbc_nb import review\nprint(os.getpid())"
    code += f"\ndisplay(review({str(folder)!r}, blind={blind}))" * count
    page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.session?.kernel?.connectionStatus == 'connected'")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    page.evaluate(f"code => {NOTEBOOK}.content.widgets[0].model.sharedModel.setSource(code)", code)
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    return [Widget(page, folder, place) for place in range(count)]


def kernel_id(page):
    return int(page.locator(".jp-OutputArea-output pre").first.inner_text())


@contextmanager
def slow_kernel(page):
    """The kernel answers nothing until the end."""
    os.kill(kernel := kernel_id(page), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(kernel, signal.SIGCONT)


def smears(count, shape, diameter):
    mix = {"normal": 5, "sickle": 3, "target": 1, "elliptocyte": 1}
    return [
        simulate_field(seed=seed, shape=shape, diameter=diameter, mix=mix, look=Look()).image for seed in range(count)
    ]


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    pictures = dict(zip(["peter 2/a", "peter 2/b", f"{ODD}/a"], smears(3, (260, 340), 26), strict=True))
    return analyze(pictures, tmp_path_factory.mktemp("results"), jobs=1, quiet=True)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as page:
        yield page


@pytest.fixture
def folder(analysed, tmp_path):
    return shutil.copytree(analysed.folder, tmp_path / "results")


@pytest.fixture
def widget(page, folder):
    """A review that has the keys, on the first cell of its first gallery, which is that of sickle cells."""
    [widget] = show_widgets(page, folder)
    widget.choose(0)
    return widget


def gallery(analysed, name):
    return analysed.cells.query("status == 'counted' and morphology == @name").sort_values(
        "morphology_confidence", kind="stable"
    )


def test_cells_are_corrected_by_click_and_key(analysed, folder, widget):
    order, point = gallery(analysed, "normal"), ["image", "x", "y"]
    widget.click("tab", f"normal {len(order)}")
    expect(widget.part(".range")).to_contain_text(f"1–32 of {len(order)}")
    expect(widget.part(".caption")).to_contain_text(f"{order.image.iloc[0]}. Cell {order.cell.iloc[0]}: normal")
    widget.press("4", "x", "Enter", "ArrowRight", "2")  # in the notebook they would cut and retype the cell
    assert widget.saved() == ["teardrop", "not_a_cell", "normal", "sickle"]
    assert pd.read_csv(widget.path)[point].equals(order[point].iloc[[0, 1, 2, 4]].reset_index(drop=True))
    widget.press("Control+z")
    assert widget.saved() == ["teardrop", "not_a_cell", "normal"]
    expect(widget.part(".tile.corrected")).to_have_count(3)
    expect(widget.part(".status")).to_contain_text("up to date")
    assert pd.read_csv(folder / "samples.csv").cells.sum() == analysed.samples.cells.sum() - 1

    widget.root.get_by_label("Sample", exact=True).select_option(label=ODD)
    expect(widget.part(".caption")).to_contain_text(ODD)
    widget.rest()
    widget.click("button", "Fit")
    cell = order[5:].query("image.str.startswith('<')").iloc[-1]
    widget.part("polygon").filter(has_text=f"Cell {cell.cell}:").click()
    widget.rest()
    widget.part(".labels").get_by_role("button", name="echinocyte").click()
    assert widget.saved()[3:] == ["echinocyte"] and pd.read_csv(widget.path)[point].iloc[-1].equals(cell[point])


def test_parasites_and_other_cells_are_corrected_by_key(page, tmp_path):
    result = analyse_truly({"a": smear(0)}, tmp_path / "results")
    [widget] = show_widgets(page, result.folder)
    widget.click("tab", "parasite")
    expect(widget.part(".range")).to_contain_text("the likeliest first")
    expect(widget.part(".close-up")).to_be_visible()
    widget.press("Enter", "z", "4", "ArrowLeft", "v", "ArrowLeft", "Backspace")
    assert widget.saved() == ["parasite", "no_inclusion", "teardrop"]
    widget.click("tab", "platelet")
    widget.press("2")
    expect(widget.refusal).to_contain_text("only a red cell")
    widget.press("b", "x")
    widget.click("button", "Fit")
    glass, frame = bare_glass(result, "a"), widget.part("svg image").bounding_box()
    zoom = frame["width"] / result.images.width[0]
    page.mouse.dblclick(frame["x"] + zoom * (glass.x + 0.5), frame["y"] + zoom * (glass.y + 0.5))
    expect(widget.part(".caption")).to_contain_text("Nothing was found here")
    widget.rest()
    widget.press("n")
    assert widget.saved()[3:] == ["white_cell", "not_a_cell", "nucleated_red_cell"]
    line = widget.part(".findings dl div").filter(has_text="nucleated red cells")
    expect(line).to_have_text(f"nucleated red cells{result.samples.nucleated_red_cells[0]}")
    assert result.others.query("corrected").kind.tolist() == ["white_cell", "nucleated_red_cell"]


def test_the_chosen_cells_sample_shows_its_figures_as_in_the_table(analysed, folder, widget):
    widget.press("4", "ArrowLeft")
    expect(widget.part(".status")).to_contain_text("up to date")
    name = gallery(analysed, "sickle").image.iloc[0].split("/")[0]
    sample = pd.read_csv(folder / "samples.csv").set_index("sample").loc[name]
    expect(widget.part(".findings p")).to_contain_text(f"{name}: {sample.cells} counted cells")
    for name in ("sickle", "teardrop"):
        line = widget.part(".findings dl div").filter(has_text=name)
        expect(line).to_have_text(f"{name}{sample[f'pct_{name}']:.1f}%not assessed")


def test_modified_keys_record_nothing_and_escape_gives_the_keys_back(page, widget):
    widget.press(
        "Alt+Enter",
        "Control+Shift+Enter",
        "Shift+Digit2",
        "Shift+X",
        "Control+x",
        "Shift+M",
        "Alt+2",
        "Shift+Backspace",
    )
    assert widget.saved() == []
    cells = page.locator(".jp-Cell")
    count = cells.count()
    widget.press("Escape", "b")  # the notebook's key for a new cell
    expect(cells).to_have_count(count + 1)
    widget.choose(0)
    before = widget.root.element_handle()
    page.keyboard.press("Shift+Enter")  # runs the notebook's cell, as it does everywhere else
    page.wait_for_function("widget => !widget.isConnected", arg=before)
    assert widget.saved() == []


def test_typing_in_a_list_records_nothing(page, widget):
    widget.root.get_by_label("Sample", exact=True).focus()
    widget.press(*"peter")
    expect(widget.part(".pictures option")).to_have_count(2)
    widget.root.get_by_label("Picture", exact=True).focus()
    widget.press("ArrowDown", "ArrowUp", *"peter")
    assert widget.saved() == []


def test_a_double_click_or_a_held_key_names_one_cell(page, widget):
    button = widget.part(".labels").get_by_role("button", name="teardrop")
    button.hover()
    for clicks in (1, 2):  # so slowly that the next cell is on screen for the second
        page.mouse.down(click_count=clicks)
        page.mouse.up(click_count=clicks)
        assert widget.saved() == ["teardrop"]
    for key, focused in (("3", widget.root), ("Enter", button)):
        focused.focus()
        for _ in range(3):
            page.keyboard.down(key)
            widget.rest()
        page.keyboard.up(key)
    assert widget.saved() == ["teardrop", "acanthocyte", "teardrop"]


def test_enter_on_a_button_that_goes_away_confirms_nothing(widget):
    widget.press("4")
    for role, name in (("button", "Undo"), ("tab", "normal")):
        widget.root.get_by_role(role, name=name).focus()
        widget.press("Enter", "Enter")
        assert widget.saved() == []


def test_a_key_before_the_next_cell_is_shown_is_refused_beside_the_cell(page, widget):
    with slow_kernel(page):
        page.keyboard.type("45")
        expect(widget.refusal).to_contain_text("Not recorded")
        refusal, tile = widget.refusal.bounding_box(), widget.part(".tile").first.bounding_box()
    assert 0 < refusal["y"] - tile["y"] - tile["height"] < 20 and abs(refusal["x"] - tile["x"]) < 20
    assert widget.saved() == ["teardrop"]


def test_a_key_records_nothing_past_the_end_or_out_of_sight(page, widget):
    widget.press("4")
    widget.click("tab", "corrected 1")
    widget.press("3", "5")
    expect(widget.refusal).to_contain_text("the gallery has ended")
    widget.press("ArrowLeft")
    widget.root.evaluate(
        "root => { root.style.marginBottom = '3000px'; root.closest('.jp-WindowedPanel-outer').scrollBy(0, 1500) }"
    )
    widget.press("5")
    expect(widget.refusal).to_contain_text("out of sight")
    expect(widget.refusal).to_be_in_viewport()
    assert widget.saved() == ["acanthocyte"]


def test_the_field_fills_the_width_and_hides_its_outlines(widget):
    widget.press("f", "h", "4")
    assert widget.part("svg").bounding_box()["width"] > 0.95 * widget.root.bounding_box()["width"]
    assert widget.part("polygon").evaluate_all("all => all.every(rim => getComputedStyle(rim).stroke == 'none')")
    assert widget.saved() == ["teardrop"]


def test_a_second_widget_shows_what_the_first_saved_and_overwrites_nothing(page, folder):
    first, second = show_widgets(page, folder, 2)
    first.choose(0)
    with slow_kernel(page):
        page.keyboard.press("4")
        second.part(".tile").first.click()
        page.evaluate("new Promise(requestAnimationFrame)")
        page.keyboard.press("Enter")
    expect(second.refusal).to_contain_text("marked “teardrop” elsewhere")
    assert second.saved() == ["teardrop"]
    second.press("3")
    assert second.saved() == ["acanthocyte"]
    expect(first.part(".tile").first).to_have_text("✓ acanthocyte")
    first.click("button", "Undo")
    expect(first.refusal).to_contain_text("Not undone")
    assert first.saved() == ["acanthocyte"]


def test_rows_that_a_stale_spreadsheet_drops_are_offered_back(widget):
    widget.press("4")
    in_spreadsheet = widget.path.read_bytes()
    widget.press("3", "x")
    for button, classes in (
        ("Put them back", ["teardrop", "acanthocyte", "not_a_cell"]),
        ("Let them go", ["teardrop"]),
    ):
        expect(widget.part(".status")).to_contain_text("All saved")
        widget.path.write_bytes(in_spreadsheet)
        expect(widget.part(".vanished summary")).to_contain_text(": 2")
        expect(widget.part(".status")).to_have_text("Some corrections have vanished.")
        widget.click("button", button)
        expect(widget.part(".vanished")).to_be_hidden()
        assert widget.saved() == classes
    expect(widget.part(".status")).to_contain_text("All saved")


def test_a_slip_in_the_file_is_shown_and_corrections_outlive_the_kernel(page, folder, widget):
    widget.press("4")
    widget.path.write_text(widget.path.read_text() + "peter 2/a,1,1,sickel\n")
    expect(widget.part(".problem")).to_contain_text("row 3: there is no class 'sickel'")
    expect(widget.part(".status")).not_to_contain_text("All saved")
    widget.press("ArrowRight", "3")
    expect(widget.refusal).to_contain_text("row 3: there is no class 'sickel'")
    widget.path.write_text(widget.path.read_text().replace("1,1,sickel", "9999,1,sickle"))
    expect(widget.part(".problem")).to_be_hidden()
    widget.press("ArrowRight", "3")
    assert widget.saved() == ["teardrop", "sickle", "acanthocyte"]

    os.kill(kernel_id(page), signal.SIGKILL)
    page.locator(".jp-Dialog button.jp-mod-accept").click()
    [widget] = show_widgets(page, folder)
    expect(widget.root.get_by_role("tab", name="corrected 2")).to_be_visible()
    expect(widget.part(".unused")).to_contain_text("Row 3, peter 2/a: the point lies outside")
    expect(widget.part(".status")).to_contain_text("up to date")
    assert pd.read_csv(folder / "cells.csv").corrected.sum() == 2


def test_a_blind_count_records_only_what_was_judged_and_corrects_nothing(analysed, page, folder):
    def answers():
        widget.rest()
        return list(Answers(folder, analysed.run["classes"]).own.values())

    widget, stale = show_widgets(page, folder, count=2, blind=True)
    widget.part("select").select_option(index=1)
    stale.part("select").select_option(index=1)
    widget.part("svg").click()
    widget.press("2", "x", "4", "u", "Enter")
    assert answers() == ["sickle", "not_a_cell"]
    expect(widget.part("option:checked")).to_have_text("peter 2 (2 judged)")
    assert "%" not in widget.root.inner_text()

    with slow_kernel(page):
        page.keyboard.type("13")
        expect(widget.refusal).to_contain_text("before this cell was shown")
    widget.rest()
    widget.click("button", "target", click_count=2)
    widget.part("svg").evaluate("svg => svg.style.translate = '0 -2000px'")
    widget.press("5")
    expect(widget.refusal).to_contain_text("out of sight")

    stale.part("svg").click()
    stale.press("3")
    expect(stale.refusal).to_contain_text("judged elsewhere")
    expect(stale.part(".caption")).to_contain_text("4 of")
    assert answers() == ["sickle", "not_a_cell", "normal", "target"] and not widget.path.exists()


def draw_picture(path):
    """A picture of the widget on a simulated patient, after a few corrections."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "results")
        write_patients(Path(scratch, "smears"))
        analyze(Path(scratch, "smears"), folder, pixel_size=PIXEL_SIZE, jobs=1, quiet=True)
        with jupyterlab(Path(scratch), width=1500, height=1100) as page:
            [widget] = show_widgets(page, folder)
            widget.choose(0)
            widget.press("Enter", "Enter", "Enter", "Enter")
            expect(widget.part(".status")).to_contain_text("up to date")
            widget.root.screenshot(path=path)
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(path, optimize=True)


if __name__ == "__main__":
    draw_picture(sys.argv[1])
