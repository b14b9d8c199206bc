"""report.html in a real browser, opened from disk.

Run as a script, this draws the README's picture of the report: python tests/test_report.py docs/report.png
"""

import json
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.result import open_analysis
from rbc_nb.data.files import SHIPPED
from rbc_nb.data.microscope import Look
from rbc_nb.data.patients import PATIENTS, PIXEL_SIZE, thin_film, write_patients
from rbc_nb.data.simulate import simulate_cells
from rbc_nb.results import report

CHROMIUM = shutil.which("chromium")
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ODD = "<img src=x onerror=alert(1)> \"'&</script><!--"
PAINTED = "tiles => tiles.filter(tile => tile.getContext('2d').getImageData(48, 48, 1, 1).data[3]).length"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE) as browser:
        yield browser


@contextmanager
def opened(browser, path, **options):
    """The page once its open samples are drawn. It may raise no error or dialog, and ask for nothing but files."""
    faults = []
    with browser.new_page(**{"viewport": {"width": 1280, "height": 900}, "offline": True} | options) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        page.goto(path.as_uri())
        if options.get("java_script_enabled", True):
            expect(page.locator(".sample[open]:not(.ready)")).to_have_count(0, timeout=30_000)
        yield page
    assert not faults


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A sample that is graded, with a blurred picture, and a small one with an odd name. Most pictures lie beside."""
    folder, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    model = shutil.copytree(SHIPPED / "cellnet", folder / "model")
    card = json.loads((model / "card.json").read_text()) | {"false_calls": {"sickle": 0.2, "target": 40}}
    (model / "card.json").write_text(json.dumps(card))
    fields = [thin_film(PATIENTS["simulated-sickle"], rng)[0] for _ in range(6)]
    pictures = {f"p1/{number}": image for number, image in enumerate(fields)}
    pictures |= {"p1/soft": cv2.GaussianBlur(fields[0][:300, :300], (0, 0), 4), f"{ODD}/a": fields[0][:200, :200]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_PAGE_BYTES", 350_000)
        return analyze(pictures, folder / "out", model=model, pixel_size=PIXEL_SIZE, jobs=1, quiet=True)


@pytest.fixture
def page(browser, result):
    with opened(browser, result.folder / "report.html") as page:
        yield page


def test_grades_come_first_and_names_stay_text(page, result):
    graded, small = page.locator("#samples tbody tr").all_inner_texts()
    row = result.samples.iloc[0]
    assert f"3+ sickle {row.pct_sickle:.1f}% ({row.pct_sickle_low:.1f}–{row.pct_sickle_high:.1f})" in graded
    assert "0* target" in graded and "2+ held back" in graded and "present" in graded and "µm" in graded
    assert ODD in small and f"needs {result.samples.cells_needed[1]} more cells" in small
    assert page.locator("#sample-2 option").all_inner_texts() == [f"{ODD}/a"] and not page.locator("img").count()
    expect(page.locator("#missing")).to_be_hidden()


def test_a_gallery_holds_every_cell_behind_its_percentage(page, result):
    page.click("#sample-1 [data-class=sickle] .link")
    while (more := page.locator(".all .link")).count():
        more.click()
    page.wait_for_function(
        f"({PAINTED})([...document.querySelectorAll('.all canvas')]) == {result.samples.count_sickle[0]}"
    )
    titles = page.locator(".all .tile").evaluate_all("tiles => tiles.map(tile => tile.title.split(':')[0])")
    cells = result.cells.query("status == 'counted' and morphology == 'sickle' and image.str.match('p1/[0-9]')")
    assert sorted(titles) == sorted(cells.image + "\nCell " + cells.cell.astype(str))

    page.locator(".all .tile").last.click()
    image, number = titles[-1].split("\nCell ")
    expect(page.locator("#sample-1 .caption")).to_contain_text(f"{image}. Cell {number}: sickle")
    cell, frame = cells[(cells.image == image) & (cells.cell == int(number))].iloc[0], page.locator(".chosen")
    x, y, side = (float(frame.get_attribute(name)) for name in ("x", "y", "width"))
    assert (
        abs(x + side / 2 - (cell.x_min + cell.x_max) / 2) < 3 and abs(y + side / 2 - (cell.y_min + cell.y_max) / 2) < 3
    )


def test_a_field_can_be_filtered_zoomed_and_moved(page, result):
    viewer = page.locator("#sample-1 .viewer")
    svg = viewer.locator("svg")
    expect(svg.locator("polygon")).to_have_count(len(result.cells.query("image == 'p1/0'")))
    viewer.get_by_role("button", name="Si sickle").click()
    viewer.get_by_label("Previous picture").click()
    viewer.locator("select").select_option("p1/5")
    expect(viewer.locator(".caption")).to_contain_text("p1/5")
    assert svg.locator("text").all_text_contents() == ["Si"] * int(result.images.count_sickle[5])
    viewer.get_by_label("Zoom in").click()
    expect(svg).to_have_attribute("viewBox", "150 112.5 500 375")
    svg.drag_to(svg, source_position={"x": 20, "y": 20}, target_position={"x": 400, "y": 300})
    expect(svg).to_have_attribute("viewBox", "0 0 500 375")
    viewer.get_by_role("button", name="Fit").click()
    expect(svg).to_have_attribute("viewBox", "0 0 800 600")


def test_what_was_left_out_can_be_looked_at(page):
    expect(page.locator("#left-out")).to_contain_text("Out of focus")
    page.click("#left-out a")
    expect(page.locator("#sample-1 .caption")).to_contain_text("p1/soft. Left out: out of focus")
    expect(page.locator("#sample-1 svg image")).to_be_in_viewport()


def test_it_fits_paper_and_a_phone(page):
    for media, width in (("screen", 390), ("print", 690)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") == width
    expect(page.locator("#sample-1 nav")).to_be_hidden()
    assert page.locator("canvas").evaluate_all(PAINTED) == page.locator("canvas").count() > 20


def test_sent_alone_it_keeps_its_grades_and_says_what_is_missing(browser, result, tmp_path):
    alone = Path(shutil.copy(result.folder / "report.html", tmp_path))
    with opened(browser, alone) as page:
        expect(page.locator("#missing")).to_be_visible()
        page.locator("#sample-1 select").select_option("p1/5")
        expect(page.locator("#sample-1 .caption")).to_contain_text("picture is missing")
    with opened(browser, alone, java_script_enabled=False) as page:
        assert "3+ sickle" in page.inner_text("#samples") and "3+" in page.inner_text("#sample-1 [data-class=sickle]")


def test_many_samples_of_crops_open_one_at_a_time(browser):
    crops, _ = simulate_cells(["normal", "sickle"] * 8, look=Look())
    result = analyze({f"p{number // 2}/{number}": crop for number, crop in enumerate(crops)}, crops=True, quiet=True)
    with opened(browser, result.folder / "report.html") as page:
        expect(page.locator(".viewer")).to_have_count(1)
        page.fill("#find", "P7")
        expect(page.locator("#samples tbody tr:visible")).to_have_count(1)
        page.click("#samples a:visible")
        tiles = page.locator("#sample-8.ready canvas")
        expect(tiles.first).to_be_visible()
        assert tiles.evaluate_all(PAINTED) == tiles.count() >= 4


def test_corrected_cells_are_marked(browser, result, tmp_path):
    folder = shutil.copytree(result.folder, tmp_path / "out")
    rows = result.cells.query("status == 'counted' and image == 'p1/0'")[:2].assign(morphology=["not_a_cell", "other"])
    rows[["image", "x", "y", "morphology"]].to_csv(folder / "corrections.csv", index=False)
    with opened(browser, open_analysis(folder).folder / "report.html") as page:
        expect(page.locator("#corrected")).to_contain_text("1 cell named and 1 removed")
        expect(page.locator("#sample-1 [data-class=other]")).to_contain_text("1 ✓")
        page.locator("#sample-1").get_by_role("button", name="✓ corrected 2").click()
        removed, named = page.locator("#sample-1 polygon title").all_text_contents()
        assert removed == f"Cell {rows.cell.iloc[0]}: not counted, not a cell"
        assert named.startswith(f"Cell {rows.cell.iloc[1]}: other (corrected)")


def draw_picture(path):
    """A picture of the report on the simulated patients, with the sickle patient open."""
    with tempfile.TemporaryDirectory() as smears, chromium() as browser:
        write_patients(smears)
        result = analyze(smears, pixel_size=PIXEL_SIZE, jobs=1, quiet=True)
        with opened(browser, result.folder / "report.html", viewport={"width": 1200, "height": 1130}) as page:
            page.evaluate("document.querySelector('h1').append(' on simulated smears')")
            for summary in page.locator("summary").all()[:-1]:
                summary.click()
            page.screenshot(path=path)
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(path, optimize=True)


if __name__ == "__main__":
    draw_picture(sys.argv[1])
