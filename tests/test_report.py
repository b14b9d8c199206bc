"""The overview and the samples' pages in real browsers.

Run as a script, this draws the README's picture of the report: python tests/test_report.py docs/report.png
"""

import io
import json
import re
import shutil
import sys
import tempfile
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from browsers import CHROMIUM, FIREFOX, chromium, firefox, jupyterlab_page, soon
from hypothesis import given, settings
from hypothesis import strategies as st
from marionette_driver.keys import Keys
from PIL import Image
from playwright.sync_api import expect
from pypdf import PdfReader

from rbc_nb import InputError, analyze, open_analysis
from rbc_nb.data.files import SHIPPED
from rbc_nb.data.microscope import Look
from rbc_nb.data.patients import PATIENTS, PIXEL_SIZE, thin_film, write_patients
from rbc_nb.data.photo_changes import exposed
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.results import sample_page
from rbc_nb.results.grading import ICSH, Rules, read_thresholds
from rbc_nb.results.report import overview, sample_pages
from rbc_nb.results.review_session import ReviewSession
from rbc_nb.results.sample_page import PAGE_FOLDER, page_name
from rbc_nb.results.summary import rounded

ODD = "<img src=x onerror=alert(1)> \"'&%23#?<!--<script>"
ZOE, TWO, TEN = "Zoë Løvgren", "ward 2", "ward 10"
SAMPLES = [ODD, TWO, TEN, ZOE]  # in natural order
PAINTED = "tiles => tiles.filter(tile => tile.getContext('2d').getImageData(48, 48, 1, 1).data[3]).length"
LOADED = "pictures => pictures.filter(picture => picture.naturalWidth).length"
OFF_SCREEN = """[...document.querySelectorAll('main *:not(svg *, option)')]
    .filter(part => part.getBoundingClientRect().right > 390.5).map(part => part.outerHTML.slice(0, 60))"""
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


@contextmanager
def opened(browser, path, **options):
    """A page once it is drawn. It may raise no error or dialog, and ask for nothing but files."""
    faults = []
    with browser.new_page(**{"viewport": {"width": 1280, "height": 900}, "offline": True} | options) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        page.goto(path.as_uri())
        if options.get("java_script_enabled", True):
            expect(page.locator("body:not(.ready) .viewer")).to_have_count(0)
        yield page
    assert not faults


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Zoë is graded, and most of her pictures lie beside her page. The others have few cells, and a file is broken."""
    folder, rng = tmp_path_factory.mktemp("analyst"), np.random.default_rng(0)
    model = shutil.copytree(SHIPPED / "cellnet", folder / "lab-model")
    rates = {"false_calls": {"sickle": 0.2, "target": 40}, "misses": {"sickle": 12.5}}
    (model / "card.json").write_text(json.dumps(json.loads((model / "card.json").read_text()) | rates))
    (folder / "broken.png").write_text("no picture")
    fields = [thin_film(PATIENTS["simulated-sickle"], rng)[0] for _ in range(6)]
    healthy = thin_film(PATIENTS["simulated-healthy"], rng)[0]
    pictures = {f"{ZOE}/{number}": image for number, image in enumerate(fields)} | {
        f"{ZOE}/soft": cv2.GaussianBlur(fields[0][:300, :300], (0, 0), 4),
        f"{TEN}/a": fields[0][:300, :300],
        f"{TEN}/broken": folder / "broken.png",
        f"{TWO}/a": healthy[:300, :300],
        f"{ODD}/a": healthy[300:, 300:600],
    }
    (folder / "out").mkdir()
    (folder / "out/corrections.csv").write_text(f"image,x,y,morphology\n{TWO}/a,4321,5,sickle\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample_page, "_PAGE_BYTES", 350_000)
        return analyze(pictures, folder / "out", model=model, pixel_size=PIXEL_SIZE, jobs=1, quiet=True)


@pytest.fixture
def listing(browser, result):
    with opened(browser, result.folder / "report.html") as page:
        yield page


@pytest.fixture
def page(browser, result):
    with opened(browser, result.folder / page_name(ZOE)) as page:
        yield page


def row_of(result, sample):
    return result.samples.set_index("sample").loc[sample]


def listed(page):
    return page.locator("#samples tbody th").all_text_contents()


def text_of(pdf):
    return [" ".join(sheet.extract_text().split()) for sheet in PdfReader(io.BytesIO(pdf)).pages]


def words_in(html):
    """What a page says, without its tags, style and scripts."""
    return " ".join(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", html).split())


def pages_of(folder):
    return {path: path.stat().st_mtime_ns for path in (folder / PAGE_FOLDER).rglob("*.*")}


def test_a_page_holds_nothing_of_anyone_else(result):
    traces = {ZOE: ["Løvgren", r"L\u00f8vgren"], TWO: [TWO, "4321,"], TEN: [TEN, "broken"], ODD: ["onerror=alert"]}
    with result.stored() as stored:
        report = stored.report()
        sketches = {row["image"]: report.sketch(row["image"]).jpeg for row in report.viewable}
    for sample in SAMPLES:
        path = result.folder / page_name(sample)
        source = "".join(file.read_text("utf-8") for file in [path, *path.parent.glob(f"{path.stem}-files/*")])
        assert [name for name, texts in traces.items() if any(text in source for text in texts)] == [sample]
        assert "analyst" not in source and "4 samples" not in source and "lab-model" in source
        held = {b64decode(text) for text in re.findall(r'base64,([^"]+)', source)}
        assert [image.startswith(sample) for image in sketches] == [jpeg in held for jpeg in sketches.values()]
    assert "analyst" not in (result.folder / "report.html").read_text("utf-8")


def with_classes(folder, renamed):
    """The shipped model, with other names for some classes."""
    card = (SHIPPED / "cellnet/card.json").read_text()
    for old, new in renamed.items():
        card = card.replace(f'"{old}"', f'"{new}"')
    (shutil.copytree(SHIPPED / "cellnet", folder) / "card.json").write_text(card)
    return folder


def test_a_labs_own_class_names_are_shown_as_they_are_meant(browser, tmp_path):
    renamed = {"normal": "Normal", "sickle": "Sickle", "target": "shape_" + "x" * 90, "teardrop": "not_a_cell"}
    smear = thin_film(PATIENTS["simulated-sickle"], np.random.default_rng(0))[0]
    result = analyze({"p/a": smear}, model=with_classes(tmp_path / "model", renamed), quiet=True)
    for name in ("report.html", page_name("p")):
        with opened(browser, result.folder / name, **PHONE) as page:
            words = " ".join(page.inner_text("main").split())
            assert f"present {result.samples.count_Sickle[0]} cells" in words and page.evaluate(OFF_SCREEN) == []
            assert f"thresholds: {renamed['target']} " in words and "No Normal" not in words
    session = ReviewSession(result.folder, result.fingerprint)
    assert session.correct(0, 12)["given"] == 12 and 0 in session.gallery(12)
    session.updater.wait()


@pytest.mark.parametrize(("name", "advice"), [("sickle_low", "Rename the class sickle_low"), ("Sickle", "Merge them")])
def test_a_class_that_would_spoil_anothers_findings_is_refused(name, advice, tmp_path):
    with pytest.raises(InputError, match=advice):
        analyze(np.zeros((64, 64, 3), np.uint8), model=with_classes(tmp_path / "model", {"target": name}))


def test_a_correction_rewrites_only_its_own_page(result, tmp_path):
    folder = shutil.copytree(result.folder, tmp_path / "out")
    before, cell = pages_of(folder), result.cells.query("status == 'counted' and image == 'ward 10/a'").iloc[0]
    header, unused = (folder / "corrections.csv").read_text().splitlines()
    (folder / "corrections.csv").write_text(f"{header}\n{cell.image},{cell.x},{cell.y},teardrop\n{unused}\n")
    open_analysis(folder)
    assert [path for path, time in pages_of(folder).items() if time != before[path]] == [folder / page_name(TEN)]
    assert "1 counted cell named by a person" in (folder / page_name(TEN)).read_text("utf-8")


def test_lost_corrections_are_told_and_those_of_another_picture_stay_off_the_page(result, tmp_path):
    folder = shutil.copytree(result.folder, tmp_path / "out")
    cell = result.cells.query("status == 'counted' and image == 'ward 10/a'").iloc[0]
    for rows in (f"{cell.image},{cell.x},{cell.y},teardrop\n", ""):
        (folder / "corrections.csv").write_text(f"image,x,y,morphology\n{TWO}/a,4321,5,sickle\n{rows}")
        open_analysis(folder)
    for name, is_told in (("report.html", True), (page_name(TEN), True), (page_name(TWO), False)):
        words = words_in((folder / name).read_text("utf-8"))
        assert ("1 correction vanished" in words) == (f"{cell.x}, {cell.y} teardrop" in words) == is_told
    analyze({f"{TWO}/a": simulate_field(seed=1, shape=(128, 160), diameter=26, look=Look()).image}, folder, quiet=True)
    assert "4321, 5 sickle it was made on another picture" in words_in((folder / "report.html").read_text("utf-8"))
    assert "4321," not in words_in((folder / page_name(TWO)).read_text("utf-8"))


def test_pages_follow_the_samples_and_keep_their_addresses(tmp_path, monkeypatch):
    crops, _ = simulate_cells(["normal"] * 4, look=Look())
    pictures = dict(zip(["a/b/1", "a_b/1", "A_b/1", "NUL/1"], crops, strict=True))
    monkeypatch.setattr(sample_page, "_PAGE_BYTES", 0)
    analyze(pictures, tmp_path, crops=True, quiet=True)
    assert len({str(path).casefold() for path in pages_of(tmp_path)}) == 8
    monkeypatch.undo()
    (own := tmp_path / PAGE_FOLDER / "letter.html").write_text("mine")
    analyze({"a_b/1": crops[1], "a_b/2": crops[2]}, tmp_path, crops=True, quiet=True)
    assert set(own.parent.iterdir()) == {own, tmp_path / page_name("a_b")}


@settings(derandomize=True, max_examples=300)
@given(st.sampled_from([0, 1, 2, 5, 11, 20]), st.floats(-0.06, 0.06), st.sampled_from(list(read_thresholds(ICSH))))
def test_a_rounded_share_reaches_its_own_grade(threshold, offset, name):
    rules, percent = Rules(read_thresholds(ICSH), {}), abs(round(threshold + offset, 6))
    shown = float(rounded(percent, name, rules))
    assert rules.reached(name, shown) == rules.reached(name, percent) and abs(shown - percent) < 0.0501


def test_what_is_not_graded_never_reads_as_zero(result):
    cause, told = "teardrop, sickle: stretched", "sickle, teardrop (stretched)"
    rules = {name: limits for name, limits in read_thresholds(ICSH).items() if name != "target"}
    blank = dict.fromkeys(["grade_teardrop", "grade_sickle", "grade_target", "sickle_cells", "note"], "")
    with result.stored() as stored:
        report = stored.report()
        zoe = report.samples[report.samples["sample"] == ZOE].assign(**blank, not_assessed=cause)
        report = replace(report, samples=zoe, rules=replace(report.rules, thresholds=rules))
        [page] = sample_pages(report)
        own, listing = words_in(page.render(lambda *pack: None)), words_in(overview(report))
    zeros = (zoe.filter(like="grade_") == "0").sum(axis=1).item()
    assert re.search(rf"0 in {zeros} (other )?classes", listing) and f"Not assessed: {told} not assessed" in listing
    assert f"for lack of thresholds: target {zoe.pct_target.item():.1f}%" in listing
    assert "Sickle cells not assessed" in own and "sickle not assessed" in own and told in own
    assert not re.search(r"(None found|0 in \d+)[^.]{0,40}:[a-z, ]*(teardrop|sickle|target)", own)


def test_every_class_has_its_false_calls_and_misses(page):
    rows = [row.split("\t") for row in page.locator("#thresholds tbody tr").all_inner_texts()]
    rates = {name: (false_calls, misses) for name, *_, false_calls, misses in rows}
    assert rates["sickle"] == ("0.2%", "12.5%") and rates["target"] == ("40%", "not measured") and len(rates) == 14


def test_the_overview_gives_grades_and_links_each_name_to_its_page(listing, result):
    assert listing.inner_text("h1 + p").startswith("11 pictures in 4 samples") and listed(listing) == SAMPLES
    *_, small, graded = listing.locator("#samples tbody tr").all_inner_texts()
    row = row_of(result, ZOE)
    assert f"3+ sickle {row.pct_sickle:.1f}% ({row.pct_sickle_low:.1f}–{row.pct_sickle_high:.1f})" in graded
    assert "0* target" in graded and "2+ held back" in graded and "present" in graded and "µm" in graded
    assert f"needs {row_of(result, TEN).cells_needed} more cells" in small and "0 in" not in small
    assert listing.locator("img").evaluate_all(LOADED) == 10
    for sample in (ODD, ZOE):
        listing.get_by_role("link", name=sample).click()
        listing.reload()
        expect(listing.locator("h1")).to_have_text(sample)
        listing.go_back()


def test_the_overview_ranks_and_filters_by_any_class(listing, result):
    for label, column in (("normal", "pct_normal"), ("shape: elongated", "pct_shape_elongated")):
        listing.select_option("#class", label=label)
        shares = [row_of(result, sample)[column] for sample in listed(listing)]
        assert shares == sorted(result.samples[column], reverse=True)
        assert listing.locator("td.chosen-class").first.inner_text().startswith(f"{shares[0]:.1f}%")
    listing.select_option("#class", label="sickle")
    listing.fill("#least", "5")
    listing.click("[data-order=share] button")
    ranked = result.samples.query("pct_sickle >= 5").sort_values("pct_sickle")["sample"].tolist()
    assert listed(listing) == ranked and sorted(ranked) == [ZOE, TEN]
    listing.get_by_role("link", name=ZOE).click()
    listing.go_back()
    expect(listing.locator("#samples tbody th")).to_have_text(ranked)
    for grade, samples in (("3+", [ZOE]), ("not assessed", [TEN])):
        listing.select_option("#grade", grade)
        assert listed(listing) == samples
    listing.get_by_role("button", name="Show all").click()
    expect(listing.locator("#samples tbody th")).to_have_text(SAMPLES)


def test_a_search_forgives_and_leaves_no_other_sample_on_screen_or_paper(listing):
    for typed, sample in (("WARD10 ", TEN), ("ward_2", TWO), (" zoe  lovgren", ZOE)):
        listing.fill("#find", typed)
        assert [name for name in SAMPLES if name in listing.inner_text("main")] == [sample]
    assert "ward" not in " ".join(text_of(listing.pdf()))
    listing.fill("#find", "nobody")
    assert listing.inner_text("#shown") == "No sample matches." and not listing.locator("[data-sample]:visible").count()


def test_a_printed_sample_is_whole_and_names_no_other(page, result):
    pdf = page.pdf()
    sheets = text_of(pdf)
    text = " ".join(sheets)
    assert all(ZOE in sheet and "not diagnosis" in sheet for sheet in sheets) and len(sheets) <= 3
    assert "ward" not in text.split() and "onerror" not in text and "samples" not in text
    for told in (result.run["finished"][:10], "lab-model", f"{row_of(result, ZOE).pct_sickle:.1f}%", "Out of focus"):
        assert told in text
    assert sum(len(sheet.images) for sheet in PdfReader(io.BytesIO(pdf)).pages) > 20


def test_a_gallery_holds_every_cell_behind_its_percentage(page, result):
    page.click("[data-class=sickle] .link")
    while (more := page.locator(".all .link")).count():
        more.click()
    count = row_of(result, ZOE).count_sickle
    page.wait_for_function(f"({PAINTED})([...document.querySelectorAll('.all canvas')]) == {count}")
    titles = page.locator(".all .tile").evaluate_all("tiles => tiles.map(tile => tile.title.split(':')[0])")
    cells = result.cells.query("status == 'counted' and morphology == 'sickle' and image.str.match('Zo.*/[0-9]')")
    assert sorted(titles) == sorted(cells.image + "\nCell " + cells.cell.astype(str))

    for tile in (page.locator(".all .tile").last, page.locator("[data-class=sickle] .tile").last):
        tile.click()
        image, number = tile.get_attribute("title").split(":")[0].split("\nCell ")
        expect(page.locator(".caption")).to_contain_text(f"{image}. Cell {number}: sickle")
        cell, frame = cells[(cells.image == image) & (cells.cell == int(number))].iloc[0], page.locator(".chosen")
        x, y, side = (float(frame.get_attribute(name)) for name in ("x", "y", "width"))
        assert abs(x + side / 2 - (cell.x_min + cell.x_max) / 2) < 3
        assert abs(y + side / 2 - (cell.y_min + cell.y_max) / 2) < 3


def test_a_gallery_passes_over_the_pictures_that_its_count_does(browser, tmp_path):
    rng = np.random.default_rng(0)
    fields = [thin_film({"normal": 0.87, "sickle": 0.1, "target": 0.03}, rng)[0] for _ in range(6)]
    pictures = {f"p/{number}": field for number, field in enumerate(fields)} | {"p/bright": exposed(fields[0], 1)}
    row = analyze(pictures, tmp_path, jobs=1, quiet=True).samples.iloc[0]
    with opened(browser, tmp_path / page_name("p")) as page:
        assert "Overexposed: p/bright. Left out of the count of" in page.inner_text("#left-out")
        assert f"{row.pct_target:.1f}" in page.inner_text("[data-class=target]")
        page.click("[data-class=target] .link")
        assert page.locator(".all .tile").count() == row.count_target
        assert page.locator("[data-class=sickle] [title^='p/bright']").count()
        assert not page.locator("[data-class=target] [title^='p/bright'], .all [title^='p/bright']").count()


def test_a_field_can_be_filtered_zoomed_and_moved(page, result):
    viewer = page.locator(".viewer")
    svg = viewer.locator("svg")
    expect(svg.locator("polygon:not(.boxed)")).to_have_count((result.cells.image == f"{ZOE}/0").sum().item())
    viewer.get_by_role("button", name="Si sickle").click()
    viewer.get_by_label("Previous picture").click()
    viewer.locator("select").select_option(f"{ZOE}/5")
    expect(viewer.locator(".caption")).to_contain_text(f"{ZOE}/5")
    sickles = result.images.set_index("image").count_sickle[f"{ZOE}/5"]
    assert svg.locator("text").all_text_contents() == ["Si"] * int(sickles)
    viewer.get_by_label("Zoom in").click()
    expect(svg).to_have_attribute("viewBox", "150 112.5 500 375")
    svg.drag_to(svg, source_position={"x": 20, "y": 20}, target_position={"x": 400, "y": 300})
    expect(svg).to_have_attribute("viewBox", "0 0 500 375")
    viewer.get_by_role("button", name="Fit").click()
    expect(svg).to_have_attribute("viewBox", "0 0 800 600")

    expect(page.locator("#left-out")).to_contain_text("Out of focus")
    page.get_by_role("button", name="Show it").click()
    expect(viewer.locator(".caption")).to_contain_text("soft. Left out: out of focus")
    expect(svg).to_be_in_viewport()


def test_the_keyboard_leads_from_a_cell_to_its_picture_and_back(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    svg, tile = page.locator(".viewer svg"), page.locator(".all .tile").nth(1)
    press("Tab", "Tab", "End", "Enter", "Tab", "ArrowRight", "ArrowDown", "ArrowUp", "Enter")
    expect(svg).to_be_focused()
    frame, close_up = page.locator(".chosen").get_attribute("x"), svg.get_attribute("viewBox")
    press("+", "ArrowLeft", "PageDown")
    expect(page.locator(".chosen")).to_have_count(0)
    press("Tab", "Tab", "Enter")
    expect(svg).to_have_attribute("viewBox", close_up)
    expect(page.locator(".chosen")).to_have_attribute("x", frame)
    press("Escape")
    expect(tile).to_be_focused()
    expect(tile).to_have_attribute("aria-current", "true")
    assert page.locator(".tile[tabindex='0'], .gallery .link[tabindex='0']").count() == page.locator(".gallery").count()


def test_it_works_on_a_phone_by_touch(browser, result):
    with opened(browser, result.folder / "report.html", **PHONE) as page:
        page.select_option("#class", label="sickle")
        assert page.evaluate(OFF_SCREEN) == []
        page.get_by_role("link", name=ZOE).tap()
        page.locator("[data-class=sickle] .link").tap()
        assert page.evaluate(OFF_SCREEN) == []
        (tile := page.locator(".all .tile").nth(20)).tap()
        expect(svg := page.locator(".viewer svg")).to_be_in_viewport(ratio=1)
        screen, area = page.context.new_cdp_session(page), svg.bounding_box()

        def swipe(*fingers):
            """Move fingers between two heights in the picture, and return the top and the width of what it shows."""
            for step in range(6):
                points = [{"x": 190, "y": area["y"] + start + (end - start) * step / 5} for start, end in fingers]
                screen.send(
                    "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": points}
                )
            screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            return [float(value) for value in svg.get_attribute("viewBox").split()[1:3]]

        (top, width), (lower, _) = swipe((60, 220)), swipe((220, 60))
        assert lower > top + 50 and svg.bounding_box() == area
        assert swipe((110, 80), (170, 200))[1] == pytest.approx(width / 2, rel=0.1)
        page.get_by_role("button", name="Back to the gallery").tap()
        expect(tile).to_be_in_viewport()
    with opened(browser, result.folder / page_name(ODD), **PHONE) as page:
        assert page.evaluate(OFF_SCREEN) == []


def test_sent_alone_a_page_keeps_its_findings_and_examples(browser, result, tmp_path):
    large, small = (Path(shutil.copy(result.folder / page_name(sample), tmp_path)) for sample in (ZOE, TEN))
    with opened(browser, small) as page:
        expect(page.locator(".viewer svg image")).to_be_visible()
        assert page.locator("#missing").is_hidden() and f"{TEN}/broken" in page.inner_text("#left-out")
    with opened(browser, large) as page:
        expect(page.locator("#missing")).to_contain_text(f"{large.stem}-files, which has to lie beside")
        page.select_option("select", f"{ZOE}/5")
        expect(page.locator(".caption")).to_contain_text("cannot be shown")
    with opened(browser, large, java_script_enabled=False) as page:
        assert "3+ sickle" in page.inner_text("#findings") and "Scripts are off" in page.inner_text("main")
        assert page.locator(".tile img").evaluate_all(LOADED) == page.locator(".tile").count() > 20


def test_corrected_cells_are_marked(browser, result, tmp_path):
    folder = shutil.copytree(result.folder, tmp_path / "out")
    rows = result.cells[(result.cells.image == f"{ZOE}/0") & (result.cells.status == "counted")][:2]
    corrections = rows[["image", "x", "y"]].assign(morphology=["not_a_cell", "other"])
    pd.concat([pd.read_csv(folder / "corrections.csv"), corrections]).to_csv(folder / "corrections.csv", index=False)
    assert "1 cell named and 1 removed" in (open_analysis(folder).folder / "report.html").read_text("utf-8")
    with opened(browser, folder / page_name(ZOE)) as page:
        expect(page.locator("[data-class=other]")).to_contain_text("1 ✓")
        page.get_by_role("button", name="✓ corrected 2").click()
        removed, named = page.locator("polygon title").all_text_contents()
        assert removed == f"Cell {rows.cell.iloc[0]}: not counted, not a cell"
        assert named.startswith(f"Cell {rows.cell.iloc[1]}: other (corrected)")


def test_a_sickle_cell_that_is_named_but_not_counted_is_shown(browser, result, tmp_path):
    folder = shutil.copytree(result.folder, tmp_path / "out")
    cell = result.cells.query("status == 'border' and image == 'ward 2/a'").iloc[0]
    with (folder / "corrections.csv").open("a") as file:
        file.write(f"{cell.image},{cell.x},{cell.y},sickle\n")
    with opened(browser, open_analysis(folder).folder / page_name(TWO)) as page:
        assert "present 1 named by a person" in page.inner_text("#findings")
        assert "sickle" not in page.inner_text("#none-found")
        page.click("#named-uncounted .tile")
        expect(page.locator(".caption")).to_contain_text(
            f"Cell {cell.cell}: not counted, cut by the edge; named sickle"
        )


def test_in_jupyterlab_it_shows_its_pictures_or_says_why_not(browser, result, tmp_path):
    shutil.copytree(result.folder, tmp_path / "out")
    with jupyterlab_page(browser, tmp_path, "out/report.html") as lab:
        frame, trust = (
            lab.frame_locator(".jp-HTMLViewer iframe:visible"),
            lab.get_by_text("Trust HTML", exact=True).filter(visible=True),
        )
        expect(frame.locator("noscript p")).to_contain_text("its links do not open")
        expect(frame.locator("figure img").first).to_be_visible()
        trust.click()
        frame.locator("#find").fill("zoe")
        frame.get_by_role("link", name=ZOE).click()
        expect(frame.locator(".viewer svg image")).to_be_visible()
        expect(frame.locator("#missing")).to_contain_text("open this page from the file browser and click Trust HTML")

        lab.evaluate("path => jupyterapp.commands.execute('docmanager:open', {path})", f"out/{page_name(ZOE)}")
        expect(frame.locator("noscript p")).to_be_visible()
        trust.click()
        frame.locator("select").select_option(f"{ZOE}/5")
        expect(frame.locator(".caption")).to_have_text(re.compile(r"/5\. \d+ of \d+ cells counted\.$"))

        lab.evaluate("location.href = '/files/out/report.html'")
        expect(lab.locator("#sandboxed")).to_be_visible()


@pytest.mark.skipif(not FIREFOX, reason="needs firefox-esr on PATH")
def test_it_works_in_firefox(result, tmp_path):
    with firefox(tmp_path) as browser:

        def parts(selector):
            return browser.find_elements("css selector", selector)

        def run(expression):
            return browser.execute_script(f"return {expression}", sandbox=None)

        browser.navigate((result.folder / "report.html").as_uri())
        parts("#class")[0].send_keys("sickle")
        ranked = result.samples.sort_values("pct_sickle", ascending=False)["sample"].tolist()
        assert [link.text for link in parts("#samples a")][:2] == ranked[:2]
        parts("#find")[0].send_keys("zoe lov")
        assert "ward" not in parts("main")[0].text
        parts("#samples a")[0].click()
        soon(lambda: parts(".ready svg image"))
        assert run(f"({LOADED})([...document.images])") == len(parts(".tile")) > 20
        printed = " ".join(text_of(b64decode(browser._send_message("WebDriver:Print", {}, key="value"))))
        assert ZOE in printed and "Out of focus" in printed and "ward" not in printed.split()

        parts("[data-class=sickle] .link")[0].send_keys(Keys.ENTER)
        soon(lambda: run(f"({PAINTED})([...document.querySelectorAll('canvas')])") == 60)
        (tile := parts(".all .tile")[-1]).send_keys(Keys.ENTER)
        soon(lambda: run("document.activeElement.matches('svg:has(.chosen)')"))
        [svg], tops = parts(".viewer svg"), []
        for start, end in ((-60, 60), (60, -60)):
            mouse = browser.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
            mouse.pointer_move(0, start, origin=svg).pointer_down().pointer_move(
                0, end, origin=svg
            ).pointer_up().perform()
            tops.append(run("document.querySelector('.viewer svg').viewBox.baseVal.y"))
        assert tops[1] > tops[0] + 20
        browser.actions.sequence("key", "keys").send_keys(Keys.ESCAPE).perform()
        assert browser.get_active_element() == tile and tile.get_attribute("aria-current") == "true"

        for name in ("report.html", page_name(ZOE)):  # its window cannot be as narrow as a phone
            (tmp_path / "phone.html").write_text(f'<iframe width=390 src="{(result.folder / name).as_uri()}"></iframe>')
            browser.navigate((tmp_path / "phone.html").as_uri())
            browser.switch_to_frame(0)
            assert parts("h1") and run(OFF_SCREEN) == []


def draw_picture(path):
    """A picture of the overview of the simulated patients, above the sickle patient's page."""
    with tempfile.TemporaryDirectory() as smears, chromium() as browser:
        write_patients(smears)
        folder, shots = analyze(smears, pixel_size=PIXEL_SIZE, jobs=1, quiet=True).folder, []
        for name, last in (("report.html", "#samples"), (page_name("simulated-sickle"), ".others[data-film=platelet]")):
            with opened(browser, folder / name, viewport={"width": 1200, "height": 1800}) as page:
                area = page.locator(last).bounding_box()
                clip = {"x": 0, "y": 0, "width": 1200, "height": area["y"] + area["height"] + 8}
                shots.append(np.array(Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")))
    picture = Image.fromarray(np.vstack([shots[0], np.full((16, 1200, 3), 140, np.uint8), shots[1]]))
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(path, optimize=True)


if __name__ == "__main__":
    draw_picture(sys.argv[1])
