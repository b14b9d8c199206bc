"""Whole slides, all of them simulated."""

import json
import re
import shutil
from base64 import b64decode

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import pytest
import roifile
import shapely
import tifffile
from browsers import CHROMIUM, chromium
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect
from slide_formats import FORMATS, LABEL, SECRET, TILE, UNSCANNED, dicom, ome, plain_pyramid, svs
from typer.testing import CliRunner

from rbc_nb import InputError, analyze, export, open_analysis, read_image, train, validate
from rbc_nb.analysis import export as exporting
from rbc_nb.analysis.monolayer import spread_order
from rbc_nb.cli import app
from rbc_nb.data import images, slide_files, tiles
from rbc_nb.data.patients import PATIENTS, thin_film
from rbc_nb.data.simulated_slide import save_slide, simulate_slide
from rbc_nb.data.slides import is_slide, open_slide
from rbc_nb.data.thin_end import feathered_end
from rbc_nb.evidence.blind_session import BlindSession
from rbc_nb.results.review_session import ReviewSession
from rbc_nb.results.sample_page import page_name
from rbc_nb.results.shares import interval

NAME, CELLS = "ward/film.svs", 1500


def film_of(shape, cells, seed=0):
    return thin_film(PATIENTS["simulated-sickle"], np.random.default_rng(seed), cells=cells, shape=shape)[0]


@pytest.fixture(scope="module")
def smear():
    return film_of((512, 768), 200)


@pytest.fixture(scope="module")
def as_photo(smear):
    return analyze(smear, quiet=True).cells


@pytest.fixture(scope="module")
def film():
    return simulate_slide(170)


@pytest.fixture(scope="module")
def counted(film, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slide")
    save_slide(film, folder / "in" / NAME)
    return analyze(folder / "in", folder / "out", max_cells=CELLS, jobs=1, quiet=True)


@pytest.fixture
def result(counted, tmp_path):
    return open_analysis(shutil.copytree(counted.folder, tmp_path / "results"))


@pytest.fixture(scope="module")
def slide(counted):
    return open_slide(counted.folder.parent / "in" / NAME)


def matched(cells, others, reach=4):
    """The share of some cells that have one of the others within reach."""
    gaps = np.abs((cells.x + 1j * cells.y).to_numpy()[:, None] - (others.x + 1j * others.y).to_numpy())
    return np.mean(gaps.min(axis=1) <= reach)


def pictures_in(text):
    return [imagecodecs.jpeg8_decode(b64decode(own)) for own in re.findall(r"image/jpeg;base64,([\w+/=]+)", text)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_photos_cells_and_nothing_of_its_label(name, smear, as_photo, tmp_path):
    (folder := tmp_path / "in" / "ward").mkdir(parents=True)
    FORMATS[name](smear, folder / name)
    Image.fromarray(LABEL).save(folder / f"{name}_label.jpg")
    result = analyze(tmp_path / "in", tmp_path / "out", quiet=True)
    columns = ["image", "sample", "quality", "fields", "pixel_size"]
    assert result.images[columns].to_numpy().tolist() == [[f"ward/{name}", f"ward/{name}", "ok", 1, 0.25]]
    assert result.run["passed_over"] == {"files": "", "folders": []} and not (result.folder / "masks").exists()
    shift = TILE * UNSCANNED * name.endswith("mrxs")
    cells = result.cells.assign(x=result.cells.x - shift, y=result.cells.y - shift)
    assert min(matched(cells, as_photo), matched(as_photo, cells)) > 0.97
    for page in result.folder.rglob("*.html"):
        assert all(
            np.abs(own - LABEL[0, 0].astype(int)).sum(axis=2).min() > 60 for own in pictures_in(page.read_text("utf-8"))
        )
    assert not any(SECRET.encode() in file.read_bytes() for file in result.folder.rglob("*") if file.is_file())
    export(result, "qupath", tmp_path / "qupath")  # QuPath leaves out what was not scanned
    first = json.loads((tmp_path / "qupath" / "ward" / f"{name}.geojson").read_bytes())["features"][0]
    assert shapely.geometry.shape(first["geometry"]).contains(shapely.Point(cells.x[0] + 0.5, cells.y[0] + 0.5))


def test_slides_in_one_folder_are_samples_of_their_own(smear, tmp_path):
    (tmp_path / "other").mkdir()
    dicom(smear[:256, :256], tmp_path / "other" / "a.dcm")
    for file in list((tmp_path / "other").iterdir()):
        file.rename(tmp_path / f"b{file.name}")
    dicom(smear[256:, :256], tmp_path / "a.dcm")
    result = analyze(tmp_path, pixel_size=0.2, quiet=True)
    assert (
        result.samples["sample"].tolist() == ["a.dcm", "ba.dcm"] and "each slide is a sample" in result.run["grouping"]
    )
    assert result.images.pixel_size.tolist() == [0.2, 0.2]


@pytest.mark.parametrize("previews", [[], [4], [8], [4, 16]])
def test_a_picture_with_previews_is_no_slide(previews, smear, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "photo.tif") as tiff:
        tiff.write(smear, tile=(128, 128), subifds=len(previews))
        for step in previews:
            tiff.write(smear[::step, ::step], subfiletype=1)
    assert not is_slide(path)


@pytest.mark.parametrize("steps", [[2], [8, 32]])
@pytest.mark.parametrize("below", [False, True])
def test_a_pyramid_is_a_slide_however_its_levels_are_listed(steps, below, smear, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "slide.tif") as tiff:
        for step in (1, *steps):
            tiff.write(smear[::step, ::step], tile=(128, 128), subifds=len(steps) if below and step == 1 else None)
    assert is_slide(path) and [level.shape[1] for level in open_slide(path).levels[1:]] == [
        768 // step for step in steps
    ]


def test_parasites_and_other_cells_are_found_where_a_photo_has_them(tmp_path):
    mix = {"normal": 0.94, "falciparum ring": 0.06}
    image = thin_film(mix, np.random.default_rng(0), cells=300, shape=(400, 1700))[0]
    plain_pyramid(image, path := tmp_path / "a.tif")
    result, photo = analyze(path, tmp_path / "out", quiet=True), analyze(image, quiet=True)
    called, in_photo = (own.cells.query("inclusion == 'parasite'") for own in (result, photo))
    assert result.images.fields[0] > 1 and result.samples.parasites[0] == photo.samples.parasites[0]
    for found, expected in ((called, in_photo), (result.others, photo.others)):
        assert len(expected) > 5 and min(matched(found, expected), matched(expected, found)) > 0.7
    assert result.samples.white_cells[0] == result.images.white_cells[0] == (result.others.kind == "white_cell").sum()
    [tile] = ReviewSession(result.folder, result.fingerprint).tiles([int(called.index[-1])])
    assert tile["closeUp"] and tile["closeUp"] in (result.folder / page_name("a.tif")).read_text("utf-8")


def test_a_slide_that_cannot_be_read_fails_alone(smear, tmp_path):
    svs(smear, tmp_path / "cut.svs")
    (tmp_path / "cut.svs").write_bytes((tmp_path / "cut.svs").read_bytes()[:9000])
    for top, name in enumerate(["alone.mrxs", "ct.dcm", "photo.jpg"]):
        Image.fromarray(smear[top:200, :200]).save(tmp_path / name, "JPEG")
    ome(smear, tmp_path / "stack.ome.tif", lambda level: np.stack([level] * 2), "ZYXS")
    errors = analyze(tmp_path, jobs=1, quiet=True).images.set_index("image").error
    assert "files of it are missing" in errors["alone.mrxs"] and "no whole slide" in errors["ct.dcm"]
    assert "damaged" in errors["cut.svs"] and "2 planes" in errors["stack.ome.tif"] and not errors["photo.jpg"]


def test_a_flat_file_gives_its_calibration_but_not_its_dots_per_inch(smear, tmp_path):
    part = smear[:200, :200]
    tifffile.imwrite(tmp_path / "a.tif", part, imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    tifffile.imwrite(tmp_path / "b.ome.tif", part[1:], metadata={"PhysicalSizeX": 0.24, "PhysicalSizeY": 0.24})
    tifffile.imwrite(tmp_path / "c.tif", part[2:], resolution=(100_000, 100_000), resolutionunit="inch")
    result = analyze(tmp_path, quiet=True)
    assert result.images.pixel_size.fillna(0).tolist() == [0.25, 0.24, 0]
    assert (result.samples.diameter_um > 6).tolist() == [True, True, False] and result.mask("a.tif").any()


def test_the_monolayer_is_counted_and_its_shares_are_true(counted, film):
    cells, [sample] = counted.cells, counted.samples.to_dict("records")
    assert sample["cells"] == (cells.status == "counted").sum() == CELLS and sample["images"] == 1
    assert set(film.zone_at(cells.x, cells.y)) == {"monolayer"} and "border" not in set(cells.status)
    assert set(np.digitize(cells.y / counted.images.height[0], [0.35, 0.65])) == {0, 1, 2}
    assert cells.cell.tolist() == [*range(1, len(cells) + 1)]
    for name, percent in film.truth().percent.items():
        assert sample[f"pct_{name}"] == pytest.approx(percent, abs=4)
    assert sample["grade_sickle"] == "3+" and sample["diameter_um"] == pytest.approx(7.3, abs=0.4)


def test_intervals_are_those_of_its_fields(counted):
    with counted.stored() as stored:
        fields = stored.report().by_field.table
    [sample], ends = (
        counted.samples.to_dict("records"),
        interval(fields[["count_sickle"]].to_numpy(), fields.cells.to_numpy()),
    )
    assert len(fields) == counted.images.fields[0] > 3 and "one picture" not in sample["note"]
    assert [sample[f"pct_sickle{end}"] for end in ("", "_low", "_high")] == pytest.approx(ends.ravel(), abs=1e-3)
    assert sample["places_sickle"] == fields.places_sickle.sum()


def test_more_cores_count_the_same_fields(counted, tmp_path):
    again = analyze(counted.folder.parent / "in", tmp_path, max_cells=CELLS, jobs=2, quiet=True)
    assert (again.folder / "cells.csv").read_bytes() == (counted.folder / "cells.csv").read_bytes()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1))
def test_every_field_gets_one_turn(rows, columns, share):
    chosen = np.random.default_rng(0).random((rows, columns)) < share
    assert sorted(spread_order(chosen)) == np.flatnonzero(chosen).tolist()


def test_a_slide_that_is_counted_whole_loses_and_doubles_no_cell(tmp_path):
    plain_pyramid(image := film_of((400, 1700), 330), path := tmp_path / "a.tif")
    cells, photo = analyze(path, max_cells=0, quiet=True).cells, analyze(image, quiet=True).cells
    assert abs(len(cells) - len(photo)) <= 3 and matched(photo, cells) > 0.97


def test_flat_cells_count_only_if_the_slide_has_no_others(smear, tmp_path):
    flat = feathered_end(shape=(512, 768), spacing=1.6)
    plain_pyramid(np.hstack([smear, smear[::-1], flat]), tmp_path / "mixed.tif")
    plain_pyramid(flat, tmp_path / "round.tif")
    cells = analyze(tmp_path, jobs=1, quiet=True).cells.groupby("image").x
    assert cells.max()["mixed.tif"] < 1750 and cells.size()["round.tif"] > 100


@pytest.mark.parametrize("quality", ["no cells", "out of focus"])
def test_a_slide_without_a_good_field_is_left_out(quality, smear, tmp_path):
    image = cv2.GaussianBlur(smear, (0, 0), 3) if quality == "out of focus" else np.full_like(smear, 235)
    plain_pyramid(image, tmp_path / "a.tif")
    result = analyze(tmp_path / "a.tif", quiet=True)
    assert result.images.quality.tolist() == [quality] and result.samples.images_left_out.tolist() == [1]
    assert len(export(result, "overlays", tmp_path / "overlays")) == 2


def test_a_flat_picture_is_counted_whole_unless_it_has_too_many_cells(smear, as_photo, tmp_path):
    assert analyze(smear, tmp_path, max_cells=1000, quiet=True).mask().max() == len(as_photo)
    assert analyze(smear, tmp_path, max_cells=50, quiet=True).images.cells[0] == 50
    assert not list(tmp_path.glob("masks/*"))
    with pytest.raises(InputError, match="--max-cells"):
        analyze(smear, max_cells=-1)


def test_a_large_slide_is_known_by_pieces_of_it(tmp_path, monkeypatch):
    for name, value in {"_READ_WHOLE": 100, "_PIECES": 4, "_PIECE": 10}.items():
        monkeypatch.setattr(slide_files, name, value)
    known = set()
    for content in (bytes(1000), bytes(1001), b"x" + bytes(999), bytes(999) + b"x"):
        (tmp_path / "a.svs").write_bytes(content)
        known.add(slide_files.slide_checksum(tmp_path / "a.svs"))
    assert len(known) == 4


def is_view_of(url, slide, row):
    """Whether a small picture shows the cell of a row, at the slide's full resolution."""
    [tile] = pictures_in(url)
    around = slide[row.y - 50 : row.y + 50, row.x - 50 : row.x + 50]
    return len(tile) > 50 and cv2.matchTemplate(around, tile[4:50, 4:50], cv2.TM_CCOEFF_NORMED).max() > 0.97


def test_the_review_corrects_in_the_slides_coordinates(result, slide):
    session, last = ReviewSession(result.folder, result.fingerprint), len(result.cells) - 1
    pictures, row = session.setup()["pictures"], result.cells.iloc[last]
    [tile] = session.tiles([last])
    assert pictures[tile["picture"]] == (f"{NAME}, field {len(pictures)}", NAME, "ok") and is_view_of(
        tile["url"], slide, row
    )
    field = session.field(tile["picture"])
    assert last in [cell["id"] for cell in field["cells"]] and np.concatenate(field["outlines"]).max() < 1000
    session.correct(last, session.galleries.kinds["teardrop"])
    session.correct(last, session.galleries.kinds["parasite"], of_inclusion=True)
    bare = np.argwhere(cv2.erode(pictures_in(field["url"])[0][..., 1], np.ones((15, 15)))[60:90, 60:-60] > 215)[0] + 60
    spot = session.spot(tile["picture"], *bare[::-1].tolist())
    session.correct(spot["id"], session.galleries.kinds["white_cell"])
    assert f"{CELLS:,} counted" in session.refresh([last], tile["picture"])["findings"]["headline"]
    assert result.cells.iloc[last][["morphology", "inclusion"]].tolist() == ["teardrop", "parasite"]
    [added] = result.others.query("corrected").itertuples()
    assert abs(added.x - row.x) < 900 and slide[added.y : added.y + 1, added.x : added.x + 1].min() > 205
    assert len(export(result, "crops", result.folder.parent / "film", film=True)) >= 2


def test_corrections_find_their_cells_or_say_why_not(result):
    cells = result.cells.iloc[::40]
    rows = [*cells[["image", "x", "y"]].to_numpy().tolist(), [NAME, 5, 5]]
    pd.DataFrame(rows, columns=["image", "x", "y"]).assign(morphology="teardrop").to_csv(
        result.folder / "corrections.csv"
    )
    assert result.cells.query("corrected").cell.tolist() == cells.cell.tolist()
    assert result.unused_corrections.reason.tolist() == ["the point lies outside the fields that were counted"]


def test_outlines_are_exported_in_the_slides_coordinates(counted, tmp_path):
    for kind in ("qupath", "imagej", "coco"):
        export(counted, kind, tmp_path)
    features = json.loads((tmp_path / f"{NAME}.geojson").read_bytes())["features"]
    coco = json.loads((tmp_path / "coco.json").read_bytes())["annotations"]
    for polygons in (
        [shapely.geometry.shape(feature["geometry"]) for feature in features],
        [shapely.Polygon(roi.coordinates()) for roi in roifile.roiread(tmp_path / f"{NAME}.zip")],
        [shapely.Polygon(np.reshape(cell["segmentation"], (-1, 2))) for cell in coco],
    ):
        assert shapely.contains_xy(polygons, counted.cells.x + 0.5, counted.cells.y + 0.5).all()
        assert np.median(np.abs(shapely.area(polygons) - counted.cells.area)) == 0


def test_pictures_are_exported_at_full_size(counted, slide, tmp_path):
    crops, row = export(counted, "crops", tmp_path / "crops"), counted.cells.query("status == 'counted'").iloc[-1]
    crop = read_image(tmp_path / "crops" / crops.file.iloc[-1])
    around = slide[row.y - 60 : row.y + 60, row.x - 60 : row.x + 60]
    assert len(crops) == CELLS and cv2.matchTemplate(around, crop, cv2.TM_CCOEFF_NORMED).max() > 0.999
    overlays = export(counted, "overlays", tmp_path / "overlays")
    assert len(overlays) == 1 + counted.images.fields[0] and overlays.cells.sum() == len(counted.cells)
    x, y = map(int, re.search(r"x(\d+)-y(\d+)", name := overlays.file.iloc[-1]).groups())
    drawn = read_image(tmp_path / "overlays" / name)[:700, :700].astype(int)
    assert np.median(np.abs(drawn - slide[y : y + 700, x : x + 700])) < 4


def test_a_scan_too_large_to_decode_is_exported_and_trained_on(smear, tmp_path, monkeypatch):
    for module, name in ((tiles, "PHOTO_PIXELS"), (images, "MAX_PIXELS"), (exporting, "MAX_PIXELS")):
        monkeypatch.setattr(module, name, 100_000)
    monkeypatch.setattr(exporting, "_OVERLAY_TILE", 400)
    tifffile.imwrite(path := tmp_path / "scan.tif", smear, tile=(128, 128))
    result = analyze(path, tmp_path / "out", quiet=True)
    assert len(export(result, "crops", tmp_path / "crops")) == result.images.cells[0]
    overlays = export(result, "overlays", tmp_path / "overlays")
    assert overlays.file[3] == "scan.tif/x384-y256.jpg" and overlays.cells.sum() == len(result.cells)
    result.cells.query("status == 'counted'")[["image", "x", "y", "morphology"]][::4].to_csv(
        result.folder / "corrections.csv"
    )
    train(result.folder, tmp_path / "model")
    assert (tmp_path / "model" / "card.json").exists()


@pytest.mark.parametrize("labels", ["corrections", "points"])
def test_a_model_is_trained_on_a_slide(labels, result, counted, tmp_path):
    cells = result.cells.query("status == 'counted' and morphology in ('normal', 'sickle')")[:600:10]
    sheet = result.folder / "corrections.csv" if labels == "corrections" else tmp_path / "points.csv"
    cells[["image", "x", "y", "morphology"]].to_csv(sheet, index=False)
    trained = train(
        result.folder if labels == "corrections" else sheet, tmp_path / "model", source=counted.folder.parent / "in"
    )
    held_out = pd.read_csv(next((tmp_path / "model").glob("*held*.csv"))).query("given")
    middles = pd.DataFrame(tiles.box_centres(cells), columns=["x", "y"])
    assert len(held_out) > 40 and matched(held_out, middles) > 0.95 and "field" in str(trained)


def test_a_slide_is_validated(result, slide, tmp_path):
    points = result.cells.query("status == 'counted'")[["image", "x", "y", "morphology"]][::20]
    pd.concat([points, points[:9].assign(x=range(9))]).to_csv(tmp_path / "points.csv", index=False)
    evidence = validate(result, tmp_path / "points", against=tmp_path / "points.csv")
    assert f"{len(points)} labelled points" in str(evidence) and not evidence.table.bias.any()
    session = BlindSession(result.folder, result.fingerprint)
    for _ in range(3):
        shown = session.next(NAME)
        x, y = map(int, shown["spot"].split()[1:])
        [view] = pictures_in(shown["url"])
        assert (
            cv2.matchTemplate(slide[y - 90 : y + 90, x - 90 : x + 90], view[30:90, 30:90], cv2.TM_CCOEFF_NORMED).max()
            > 0.97
        )
        session.judge(NAME, shown["spot"], 0)
    assert "blind count of 3 cells" in str(validate(result, tmp_path / "blind"))


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_page_shows_a_map_and_sharp_cells(counted, slide):
    with chromium() as browser, browser.new_page(offline=True) as page:
        page.goto((counted.folder / page_name(NAME)).as_uri())
        expect(page.locator("#maps figcaption")).to_contain_text(f"{counted.images.fields[0]} fields counted")
        (tile := page.locator("[data-class=sickle] .tile").last).click()
        expect(page.locator(".caption")).to_contain_text(re.compile(r"film.svs, field \d+\. Cell \d+: sickle"))
        row = counted.cells.set_index("cell").loc[int(re.search(r"Cell (\d+)", tile.get_attribute("title"))[1])]
        assert row.morphology == "sickle" and is_view_of(tile.locator("img").get_attribute("src"), slide, row)


def test_the_commands_simulate_and_count_a_slide(tmp_path):
    def rbc(*words):
        return CliRunner().invoke(app, list(map(str, words)))

    assert rbc("data", "simulate", tmp_path / "in", "--slide", 30).exit_code == 0
    assert (
        "Counted 100 red cells" in rbc("analyze", tmp_path / "in", "--out", tmp_path / "out", "--max-cells", 100).output
    )
