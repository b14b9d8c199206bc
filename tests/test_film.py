"""Parasites and the film's other cells, from what was read of a picture to the tables, pages and exports.

The simulator's truth stands in for the film's network, so that no test here depends on its weights.
"""

import json
import shutil
import zipfile
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from browsers import CHROMIUM, chromium
from playwright.sync_api import expect
from scipy import ndimage
from test_analyze import rbc
from test_scans import small_tiles  # noqa: F401

from rbc_nb import InputError, analyze, compare, export, open_analysis, validate
from rbc_nb.analysis.provenance import provenance
from rbc_nb.classes import INCLUSIONS, MORPHOLOGIES, OTHER_CELLS
from rbc_nb.data.files import SHIPPED
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import NUCLEATED_RED_CELL, PLATELET, WHITE_CELL, simulate_cells, simulate_field
from rbc_nb.data.tiles import BOX
from rbc_nb.finetune.labelled_points import read_labels
from rbc_nb.finetune.reviewed import reviewed_cells
from rbc_nb.inference.film import Film
from rbc_nb.results.grading import Rules
from rbc_nb.results.parasites import ParasiteRules
from rbc_nb.results.review_session import ReviewSession
from rbc_nb.results.sample_page import page_name
from rbc_nb.results.samples import sample_table
from rbc_nb.results.schema import MEASURED, OTHERS, RunSettings, join_columns, names_dtype, typed_table
from rbc_nb.results.summary import causes_in
from rbc_nb.results.tables import image_table

RULES = Rules({}, {}, parasites=ParasiteRules(false_calls=0.05, misses=25)._asdict())


def picture(cells, *calls, unassessed="", **facts):
    """So many cells, far apart. Each call is a parasite, with what sets it apart from a confident one."""
    plain = {"status": "counted", "morphology": "normal", "area": 700, "assessed": not unassessed}
    plain |= {"inclusion": "" if unassessed else "none", "inclusion_confidence": 0.99, "inclusion_corrected": False}
    own = [{"inclusion": "parasite"} | call for call in calls] + [{}] * (cells - len(calls))
    table = pd.DataFrame([plain | {"x": 100 * at, "y": 0} | row for at, row in enumerate(own)])
    facts = {"verdict": "ok", "diameter": 30, "dirt": 0, "unassessed": unassessed} | facts
    return join_columns(typed_table(table, MEASURED), typed_table(table, names_dtype(MORPHOLOGIES))), json.dumps(facts)


def sample(*pictures, rules=RULES):
    listed = pd.DataFrame({"image": range(len(pictures)), "sample": "p", "error": "", "pixel_size": None})
    images = image_table(
        listed.assign(checksum=listed.image), lambda at, part: pictures[at][part == "facts"], MORPHOLOGIES, rules
    )
    return sample_table(images, rules, RunSettings()).iloc[0]


UNSURE, CUT, NAMED = {"inclusion_confidence": 0.7}, {"status": "border"}, {"inclusion_corrected": True}


@pytest.mark.parametrize(
    ("found", "cells", "calls", "facts"),
    [
        ("present", 1000, [{}] * 8, {}),
        ("present", 1000, [{}] * 3 + [UNSURE] * 5, {}),
        ("present", 1000, [{"status": "overlap"}] * 8, {}),
        ("present", 1000, [{}] * 30, {"dirt": 10}),
        ("doubtful", 1000, [{}] * 7, {}),
        ("doubtful", 1000, [{}] * 2 + [UNSURE] * 60, {}),
        ("doubtful", 1000, [{}] * 15, {"dirt": 10}),
        ("doubtful", 1000, [{}] * 15, {"dirt": 5000}),
        ("doubtful", 1000, [{"x": 20 * at, "y": 500} for at in range(20)], {}),
        ("doubtful", 1000, [CUT] * 20, {}),
        ("doubtful", 2, [{}] * 2, {}),
        ("present", 1000, [NAMED], {"dirt": 50}),
        ("present", 1000, [NAMED | CUT], {}),
        ("present", 50, [NAMED], {"verdict": "too thick"}),
        ("present", 50, [NAMED], {"unassessed": "grey"}),
        ("none found", 100, [], {"dirt": 5}),
        ("none found", 1000, [{"status": "not_a_cell"} | NAMED], {}),
        ("", 99, [], {}),
        ("", 1000, [{}] * 50, {"verdict": "out of focus"}),
        ("", 1000, [], {"unassessed": "coarse"}),
    ],
)
def test_the_rules_of_evidence(found, cells, calls, facts):
    row = sample(picture(cells, *calls, **facts))
    assert row.parasites == found and ("does not rule out malaria" in row.note) == (found in ("doubtful", "none found"))


def test_the_parasitaemia_is_a_share_of_the_whole_cells_that_were_assessed():
    clean, grey = picture(190), picture(500, NAMED, unassessed="grey")
    row = sample(picture(212, *[{}] * 8, {"status": "overlap"}, NAMED, CUT, CUT), clean, grey)
    assert (row.parasitised, row.cells_assessed, row.pct_parasite, row.parasitised_uncounted) == (10, 400, 2.5, 1)
    assert row.pct_parasite_low < 2.5 < row.pct_parasite_high and "not assessed in 1 of 3 pictures: grey" in row.note
    assert sample(grey)[["pct_parasite", "white_cells", "platelets_per_1000", "detection_limit"]].isna().all()


def test_none_found_allows_for_the_models_misses():
    row = sample(picture(1000))
    assert row.detection_limit == pytest.approx(0.3 / 0.75, rel=0.01) and "0.4% could have been missed" in row.note
    row = sample(picture(1000), rules=Rules({}, {}, parasites={"misses": 85}))
    assert row.parasites == "" and "misses 85% of them" in row.note


def true_others(field):
    """A row for each patch of a simulated field's other cells."""
    rows = [
        ((box[1].start + box[1].stop) // 2, (box[0].start + box[0].stop) // 2, *(side.start for side in box[::-1]))
        + (*(side.stop for side in box[::-1]), kind, 0.9, False)
        for kind, code in zip(OTHER_CELLS, (WHITE_CELL, NUCLEATED_RED_CELL, PLATELET), strict=True)
        for box in ndimage.find_objects(ndimage.label(field.others == code)[0])
    ]
    return np.array(rows, OTHERS)


def true_film(field, outlines):
    """What a faultless network would read in a simulated field."""
    numbers = field.mask[outlines.cells.y, outlines.cells.x]
    inclusions = field.cells.set_index("cell").inclusion.reindex(numbers).fillna("none")
    sure = np.linspace(0.91, 0.99, len(numbers))[:, None]
    probabilities = np.where(inclusions.to_numpy(str)[:, None] == INCLUSIONS, sure, (1 - sure) / 2).astype(np.float32)
    return Film(probabilities, true_others(field), numbers == 0, 0.1, "")


def analyse_truly(fields, out, **options):
    """Analyse some named simulated fields, with `true_film` in place of the network."""
    provenance(RunSettings())  # takes the checksum of the code before it is patched
    by_pixels = {field.image.tobytes(): field for field in fields.values()}
    with patch("rbc_nb.analysis.pipeline.read_film", lambda image, cells: true_film(by_pixels[image.tobytes()], cells)):
        return analyze({name: field.image for name, field in fields.items()}, out, jobs=1, quiet=True, **options)


def smear(seed, parasites=0.2, shape=(420, 520), diameter=32):
    others = {"white_cells": 0.03, "nucleated_red_cells": 0.03, "platelets": 0.2, "inclusions": 0.05}
    return simulate_field(seed=seed, shape=shape, diameter=diameter, parasites=parasites, look=Look(), **others)


@pytest.fixture(scope="module")
def fields():
    return {"ill/a": smear(0), "ill/b": smear(1), "well/a": smear(2, 0), "well/b": smear(3, 0)}


@pytest.fixture(scope="module")
def analysed(fields, tmp_path_factory):
    sheet = pd.DataFrame({"image": [*fields], "sample": ["ill", "ill", "well", "well"], "group": list("aabb")})
    return analyse_truly(fields, tmp_path_factory.mktemp("film"), samples=sheet)


@pytest.fixture
def result(analysed, tmp_path):
    return open_analysis(shutil.copytree(analysed.folder, tmp_path / "out"))


def correct(result, *rows):
    lines = (f"{cell.image},{cell.x},{cell.y},{name}\n" for cell, name in rows)
    (result.folder / "corrections.csv").write_text("image,x,y,morphology\n" + "".join(lines))


def clean_cells(result, image="well/a"):
    return list(result.cells.query("image == @image and status == 'counted' and inclusion == 'none'").itertuples())


def bare_glass(result, image="well/a"):
    free = result.mask(image) == 0
    for left, top, right, bottom in result.others.query("image == @image")[BOX].to_numpy():
        free[top:bottom, left:right] = False
    y, x = map(int, np.unravel_index(ndimage.distance_transform_edt(np.pad(free, 1))[1:-1, 1:-1].argmax(), free.shape))
    return pd.Series({"image": image, "x": x, "y": y})


def test_the_tables_hold_what_was_read(analysed, fields):
    cells, others, samples = (pd.read_csv(analysed.folder / f"{name}.csv") for name in ("cells", "others", "samples"))
    assert samples.parasites.tolist() == ["present", "none found"] and "present in 1, none found in 1" in str(analysed)
    whole = cells[cells.image.str.startswith("ill") & (cells.status != "border")]
    assert samples.pct_parasite[0] == pytest.approx(100 * (whole.inclusion == "parasite").mean(), abs=1e-3)
    truth = pd.concat(pd.DataFrame(true_others(fields[name])) for name in ("ill/a", "ill/b")).kind.value_counts()
    assert samples.loc[0, ["white_cells", "nucleated_red_cells", "platelets_found"]].tolist() == [
        *truth[[*OTHER_CELLS]]
    ]
    in_view = len(whole) + samples.cells_border[0] / 2
    assert samples.platelets_per_1000[0] == pytest.approx(1000 * truth.platelet / in_view, abs=0.1)
    pd.testing.assert_frame_equal(others, analysed.others)
    assert list(others)[:9] == ["image", "x", "y", *BOX, "kind", "confidence"] and "film" in analysed.run["models"]


def test_an_outline_that_is_no_red_cell_leaves_the_table_and_the_mask(fields, analysed, tmp_path):
    field, before = fields["ill/a"], analysed.cells.query("image == 'ill/a'")
    gone = before.iloc[5]
    without = replace(field, mask=np.where(field.mask == field.mask[gone.y, gone.x], 0, field.mask))
    result = analyse_truly({"ill/a": without}, tmp_path)
    cells, mask = result.cells, result.mask()
    assert (
        not mask[gone.y, gone.x] and mask[cells.y, cells.x].tolist() == [*range(1, len(before))] == cells.cell.tolist()
    )
    same = ["x", "y", "area", "inclusion", "status"]
    assert cells[same].equals(before.drop(gone.name)[same].reset_index(drop=True))


def test_a_scan_lists_each_other_cell_once_and_keeps_each_inclusion_with_its_cell(small_tiles):  # noqa: F811
    image = simulate_field(seed=4, shape=(500, 620), diameter=26, look=Look()).image.copy()
    image[..., 2] = image[..., 2].clip(max=254)
    image[7::41, 5::43, 2] = 255

    def marked_film(pixels, outlines):
        """A platelet lies at each marked pixel, and a parasite in each cell that has one."""
        y, x = np.nonzero(pixels[..., 2] == 255)
        others = typed_table({"x": x, "y": y, "x_min": x, "y_min": y, "kind": "platelet"}, OTHERS)
        infected = np.isin(outlines.cells.cell, outlines.labels[y, x])
        return Film(np.eye(3, dtype=np.float32)[1 * infected], others, np.zeros(len(infected), bool), 0, "")

    provenance(RunSettings())
    with patch("rbc_nb.analysis.pipeline.read_film", marked_film):
        result = analyze(image, jobs=1, quiet=True)
    points = result.others[["y", "x", "y_min", "x_min"]].to_numpy().tolist()
    assert sorted(points) == np.tile(np.argwhere(image[..., 2] == 255), 2).tolist()
    assert set(result.cells.query("inclusion == 'parasite'").cell) == set(result.mask()[7::41, 5::43].flat) - {0}


def test_the_spread_of_areas_allows_for_zoom(analysed, fields):
    zoomed = fields["ill/b"].image.repeat(2, axis=0).repeat(2, axis=1)
    mixed = analyze({"a": fields["ill/a"].image, "b": zoomed}, one_sample=True, quiet=True)
    areas = analysed.cells.query("image.str.startswith('ill') and status == 'counted'").area
    assert analysed.samples.area_cv[0] == pytest.approx(100 * areas.std() / areas.mean(), abs=0.5)
    assert mixed.samples.area_cv[0] == pytest.approx(analysed.samples.area_cv[0], abs=2)


def test_a_grey_or_coarse_photo_keeps_its_shapes(fields):
    grey, coarse = fields["ill/a"].image[..., 1], smear(0, shape=(200, 260), diameter=16).image
    result = analyze({"grey": grey, "coarse": coarse}, quiet=True)
    rows = result.samples.set_index("sample")
    assert result.cells.inclusion.isna().all() and set(rows.parasites) == {""} and (rows.cells > 30).all()
    assert rows.white_cells.isna().to_dict() == {"grey": True, "coarse": False} and rows.platelets_found.isna().all()
    assert ": grey." in rows.note["grey"] and "too coarse" in rows.note["coarse"]


def test_cells_cut_out_on_black_are_counted_whole_and_get_no_shapes(tmp_path):
    field = smear(0, parasites=0.5, diameter=70)
    truth = field.cells.query("status == 'counted'")
    masks = [field.whole_mask(cell) for cell in truth.cell]
    crops = [(field.image * mask[..., None])[ndimage.find_objects(mask.view(np.uint8))[0]] for mask in masks]
    result = analyze({f"p/{place:02}": crop for place, crop in enumerate(crops)}, tmp_path, crops=True, quiet=True)
    [row] = result.samples.itertuples()
    assert np.allclose(result.cells.area, [mask.sum() for mask in masks], rtol=0.05)
    assert row.cells_assessed == len(crops) and row.parasitised == (result.cells.inclusion == "parasite").sum() > 0
    assert set(result.images.defects) == {"cut out on black"} and "sickle cells" not in row.note
    assert set(MORPHOLOGIES) <= set(causes_in(row.not_assessed))
    with patch("rbc_nb.results.grading.LEAST_CELLS", 5), patch("rbc_nb.analysis.result.LEAST_CELLS", 5):
        assert "Graded 0 of 1 sample." in str(analyze(crops, tmp_path / "enough", crops=True, quiet=True))


def test_a_turned_crop_with_black_corners_is_no_cut_out(tmp_path):
    crops, masks = simulate_cells(["normal"] * 4, size=96, look=Look())
    turned = [ndimage.rotate(crop, 45, reshape=False, order=1) for crop in crops]
    result = analyze(turned, tmp_path, crops=True, quiet=True)
    assert np.allclose(result.cells.area, [mask.sum() for mask in masks], rtol=0.2)
    assert "parasite" not in set(result.cells.inclusion) and result.images.cut_out.isna().all()


def test_each_crop_gets_an_inclusion_unless_it_is_grey(tmp_path):
    crops = list(simulate_cells(["normal"] * 4, size=96, look=Look())[0])
    result = analyze([*crops, crops[0][..., 1]], tmp_path, crops=True, quiet=True)
    assert result.cells.inclusion.isna().tolist() == [False] * 4 + [True] and result.others.empty
    assert "<small>needs 100 cells</small>" in (result.folder / "report.html").read_text(encoding="utf-8")
    assert result.samples.white_cells.isna().all() and result.samples.film_not_assessed[0] == "grey: 1 of 5 pictures"


def test_a_cell_holds_a_morphology_and_an_inclusion(result, fields):
    both, only, *_ = clean_cells(result)
    correct(result, (both, "Parasite"), (both, "target"), (only, "other inclusion"))
    rows = result.cells.loc[[both.Index, only.Index]]
    assert rows.morphology.tolist() == ["target", only.morphology] and rows.corrected.tolist() == [True, False]
    assert rows.inclusion.tolist() == ["parasite", "other"] and rows.inclusion_corrected.all()
    assert result.samples.parasites[1] == "present" and result.unused_corrections.empty
    [(_, _, learnt)] = reviewed_cells(result.folder, source={name: field.image for name, field in fields.items()})
    assert set(learnt.correction) == {"", "target"}
    assert read_labels(result.folder / "corrections.csv", dict.fromkeys(fields)).label.tolist() == ["target"]


def test_cells_change_their_kind_and_keep_it_through_a_rerun(result, analysed, fields):
    red, glass = clean_cells(result)[0], bare_glass(result)
    first, second, *_ = result.others.query("image == 'well/a' and kind == 'platelet'").itertuples()
    rows = [(red, "nucleated_red_cell"), (first, "white_cell"), (second, "not_a_cell"), (glass, "platelet")]
    correct(result, *rows)
    for now in (result, None):
        now = now or analyse_truly(fields, result.folder, segmenter="watershed")
        named = now.others.query("corrected")
        assert sorted(named.kind) == sorted(OTHER_CELLS) and len(now.others) == len(analysed.others) + 1
        counts = ["white_cells", "nucleated_red_cells", "platelets_found"]
        assert (now.samples[counts] - analysed.samples[counts]).iloc[1].tolist() == [1, 1, -1]
        assert not now.mask("well/a")[red.y, red.x] and now.unused_corrections.empty and not now.cells.corrected.any()
    [(_, _, learnt)] = reviewed_cells(result.folder, source={name: field.image for name, field in fields.items()})
    assert set(learnt.correction) == {"", "not_a_cell"}


def test_a_parasite_holds_on_a_nucleated_cell_but_not_on_glass(result, analysed):
    nucleated = next(result.others.query("image.str.startswith('well') and kind != 'platelet'").itertuples())
    correct(result, (bare_glass(result), "parasite"), (nucleated, "no_inclusion"))
    assert result.samples.parasites[1] == "none found" and len(result.unused_corrections) == 2
    correct(result, (nucleated, "parasite"))
    assert result.samples.loc[1, ["parasites", "pct_parasite"]].tolist() == ["present", 0]
    assert len(result.others) == len(analysed.others) - 1


def test_the_session_corrects_the_film_and_loses_nothing(result):
    session, path = ReviewSession(result.folder, result.fingerprint), result.folder / "corrections.csv"
    kind = session.galleries.kinds
    calls, platelet = session.gallery(kind["parasite"]), session.gallery(kind["platelet"])[0]
    assert session.galleries.cells.inclusion_confidence[calls].is_monotonic_decreasing
    assert session.correct(calls[0], kind["no_inclusion"], None, True)["inclusion"]["given"] == kind["no_inclusion"]
    assert session.correct(calls[0], kind["target"])["given"] == kind["target"]
    with pytest.raises(InputError, match="only a red cell"):
        session.correct(platelet, kind["sickle"])
    glass = bare_glass(result, "ill/a")
    spot = session.spot(0, glass.x, glass.y)["id"]
    assert session.correct(spot, kind["white_cell"])["given"] == kind["white_cell"]
    assert spot in session.gallery(kind["white_cell"]) and session.tiles([spot])[0]["url"]
    shown = session.refresh([], 0)["findings"]["film"]
    assert shown[1]["share"] == str(result.samples.white_cells[0]) and shown[0]["grade"] == "present"

    all_three = path.read_text()
    path.unlink()
    assert sorted(result.restore_corrections().morphology) == ["no_inclusion", "target", "white_cell"]
    assert session.correct(calls[0], None, kind["no_inclusion"], True)["given"] == kind["target"]
    session.updater.wait()
    path.write_text(all_three)  # an old copy brings back the inclusion that was taken back
    assert result.restore_corrections().morphology.tolist() == ["taken back"]
    assert sorted(pd.read_csv(path).morphology) == ["target", "white_cell"]


def test_a_models_own_class_keeps_its_name(fields, tmp_path):
    model = shutil.copytree(SHIPPED / "cellnet", tmp_path / "model")
    (model / "card.json").write_text((model / "card.json").read_text().replace('"teardrop"', '"parasite"'))
    result = analyse_truly({"ill/a": fields["ill/a"]}, tmp_path / "out", model=model)
    correct(result, (cell := clean_cells(result, "ill/a")[0], "parasite"))
    assert result.cells.loc[cell.Index, ["morphology", "inclusion"]].tolist() == ["parasite", "none"]
    row = result.samples.iloc[0]
    assert row.pct_parasite == pytest.approx(100 * row.count_parasite / row.cells, abs=1e-3)
    assert row.pct_film_parasite == pytest.approx(100 * row.parasitised / row.cells_assessed, abs=1e-3)


def test_the_exports_carry_the_film(analysed, fields, tmp_path):
    source, kinds = {name: field.image for name, field in fields.items()}, analysed.others.kind.value_counts().to_dict()
    kinds["parasite"] = (analysed.cells.inclusion == "parasite").sum()
    for format in ("qupath", "imagej", "coco", "crops", "overlays"):
        assert export(analysed, format, tmp_path / format, source=source, film=True).cells.sum() == sum(kinds.values())
    assert {path.name: len([*path.rglob("*.png")]) for path in tmp_path.glob("crops/[a-z]*")} == kinds
    assert rbc("export", analysed.folder, "coco", "--out", tmp_path / "coco").exit_code == 0
    red, film = (json.loads((tmp_path / f"coco/coco{end}.json").read_text()) for end in ("", ".film"))
    assert [cell["attributes"]["inclusion"] for cell in red["annotations"]] == analysed.cells.inclusion.tolist()
    names = pd.Series([film["categories"][cell["category_id"] - 1]["name"] for cell in film["annotations"]])
    assert names.value_counts().to_dict() == kinds
    first = analysed.others.iloc[0]
    box = json.loads((tmp_path / "qupath/ill/a.film.geojson").read_text())["features"][0]
    assert box["properties"]["classification"]["name"] == first.kind
    assert np.ravel(box["geometry"]["coordinates"][0][0:3:2]).tolist() == first[BOX].tolist()
    export(analysed, "imagej", tmp_path / "imagej")
    marked = [name for name in zipfile.ZipFile(tmp_path / "imagej/ill/a.zip").namelist() if "parasite" in name]
    assert len(marked) == len(analysed.cells.query("image == 'ill/a' and inclusion == 'parasite'"))


def test_the_parasitaemia_can_be_validated_and_compared(analysed, tmp_path):
    (tmp_path / "counts.csv").write_text("sample,pct_parasite\nill,20\nwell,0\n")
    [row] = validate(analysed, tmp_path / "validation", against=tmp_path / "counts.csv").table.to_dict("records")
    assert row["class"] == "parasite" and row["bias"] == pytest.approx(
        analysed.samples.pct_parasite.mean() - 10, abs=0.01
    )
    table = compare(analysed, tmp_path / "comparison", by="group", classes="parasite").table
    assert table.difference.tolist() == pytest.approx([analysed.samples.pct_parasite[0]], abs=0.01)


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_a_samples_page_shows_the_likeliest_parasites_first(analysed):
    calls = analysed.cells.query("inclusion == 'parasite'").sort_values("inclusion_confidence", ascending=False)
    with chromium() as browser:
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.goto((analysed.folder / page_name("ill")).as_uri())
        tiles = page.locator(".gallery.large .tile")
        assert tiles.all_inner_texts() == [f"{100 * sure:.0f}% sure" for sure in calls.inclusion_confidence[:24]]
        assert tiles.first.bounding_box()["width"] >= 150
        tiles.first.click()
        expect(page.locator(".caption")).to_contain_text(f"{calls.image.iloc[0]}. parasite")
        page.locator("[data-film=platelet]").get_by_role("button", name="all", exact=True).click()
        expect(page.locator(".gallery.all .tile")).to_have_count(min(60, int(analysed.samples.platelets_found[0])))
        assert page.locator("[data-film]").count() == 4 and page.locator(".histogram rect").count() > 4
        for name in (page_name("well"), "report.html"):
            page.goto((analysed.folder / name).as_uri())
            text = page.locator("main").inner_text()
            assert (
                text.count("polychromasia") == 1 and "could be missed" in text and "does not rule out malaria" in text
            )
        assert not faults
