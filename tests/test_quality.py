"""Which pictures are fit to count. Where it can, a test judges the drawn outlines, so that no network decides it."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from skimage import data

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.outline import outline
from rbc_nb.analysis.quality import judge, pass_rates
from rbc_nb.data.datasets import fetch
from rbc_nb.data.labels import uganda_photos
from rbc_nb.data.microscope import Look
from rbc_nb.data.photo_changes import CHANGES, compressed, exposed, framed, resized
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.data.thin_end import feathered_end
from rbc_nb.inference.frames import photo_window
from rbc_nb.inference.tracing import Outlines
from rbc_nb.study.changed_photos import change_summary, changed, simulated_patient, try_changes
from rbc_nb.study.ordinary_photos import crowded_shares

NOTHING = outline(np.zeros((8, 8, 3), np.uint8))


def field(seed=0, diameter=30, **options):
    drawn = simulate_field(seed=seed, shape=(8 * diameter, 9 * diameter), diameter=diameter, **options)
    return drawn.image, Outlines(drawn.mask, diameter, drawn.cells)


def typed():
    page = np.full((300, 500, 3), 250, np.uint8)
    for y in range(30, 300, 30):
        cv2.putText(page, "Blood count 0098, ward 6, good", (10, y), cv2.FONT_HERSHEY_SIMPLEX, 0.9, (20, 20, 20), 2)
    return page


@pytest.mark.parametrize("seed", range(12))
def test_any_lab_passes_until_it_is_blurred(seed):
    diameter = (14, 24, 40, 70)[seed % 4]
    image, drawn = field(seed, diameter, crowding=(0.1, 0.35, 0.6)[seed % 3])
    assert judge(image, drawn).verdict == "ok"
    assert judge(cv2.GaussianBlur(image, (0, 0), 0.13 * diameter), drawn).verdict == "out of focus"


def test_the_edge_width_depends_on_neither_scale_nor_contrast():
    looks = [replace(Look(), blur=0.05, contrast=contrast) for contrast in (0.2, 0.9)]
    widths = [judge(*field(diameter=diameter, look=look)).edge_width for diameter in (20, 80) for look in looks]
    assert np.ptp(widths) < 0.025


@pytest.mark.parametrize("seed", range(3))
def test_cells_that_touch_pass_and_cells_in_heaps_do_not(seed):
    assert judge(*field(seed, crowding=0.7, look=Look())).verdict == "ok"
    assert judge(*field(seed, crowding=1.4, overlaps=0.8, look=Look())).verdict == "too thick"


@pytest.mark.parametrize(
    ("verdict", "options"),
    [
        ("out of focus", {"look": replace(Look(), blur=0.3)}),
        ("too thick", {"look": Look(), "crowding": 2, "overlaps": 1.5}),
        ("no cells", {"look": Look(), "crowding": 0, "white_cells": 0}),
    ],
)
def test_a_smear_in_which_nothing_is_found_gets_its_reason(verdict, options):
    assert judge(field(**options)[0], NOTHING).verdict == verdict


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "coins", "page", "brick", "typed", "noise"])
def test_other_pictures_are_not_smears(name):
    made = {"typed": typed, "noise": lambda: np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)}
    image = (made.get(name) or getattr(data, name))()
    image = image if image.ndim == 3 else np.dstack([image] * 3)
    assert judge(image, outline(image)).verdict == "not a smear"


@pytest.mark.parametrize("shape", [(1, 1), (3, 2000), (40, 40), (300, 300)])
@pytest.mark.parametrize("level", [0, 255])
def test_a_blank_picture_has_no_cells(shape, level):
    assert judge(np.full((*shape, 3), level, np.uint8), NOTHING).verdict == "no cells"


@pytest.mark.parametrize("zoom", [5, 8])
def test_very_wide_cells_are_the_same_cells(zoom):
    image = simulate_field(seed=1, shape=(240, 320), diameter=80, look=Look()).image
    large = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    found, plain = outline(large), outline(image)
    assert judge(large, found).verdict == "ok" and found.diameter == pytest.approx(80 * zoom, rel=0.1)
    assert found.cells.status.value_counts().equals(plain.cells.status.value_counts())


def test_one_huge_blot_is_not_a_smear():
    page = cv2.circle(np.full((900, 1200, 3), 235, np.uint8), (600, 450), 300, (200, 120, 130), cv2.FILLED)
    assert judge(page, outline(page)).verdict == "not a smear"


def test_ink_dots_are_not_a_smear():
    page = np.full((300, 400, 3), 250, np.uint8)
    for x, y in np.ndindex(8, 6):
        cv2.circle(page, (25 + 50 * x, 25 + 50 * y), 15, (30, 30, 60), cv2.FILLED, cv2.LINE_AA)
    assert judge(page, outline(page)).verdict == "not a smear"


@pytest.mark.parametrize("name", ["astronaut", "coffee"])
def test_a_frame_makes_no_smear_of_another_picture(name):
    image = framed(getattr(data, name)(), 255, "Figure 1")
    assert judge(image, outline(image)).verdict == "not a smear"


@pytest.mark.parametrize(
    "change", ["deep magenta", "auto-contrast", "white frame, caption", "black frame", "screenshot"]
)
@pytest.mark.parametrize("quality", [100, 80])
def test_a_dressed_up_photo_has_the_cells_of_the_plain_one(change, quality):
    image = compressed(CHANGES[change](photo := field(1, look=Look())[0], 30), quality)
    found, plain = outline(image), outline(photo)
    assert judge(image, found).verdict == "ok"
    assert (found.cells.status.value_counts() - plain.cells.status.value_counts()).abs().max() <= 2


def test_a_screenshot_as_white_as_the_glass_is_a_smear():
    image = CHANGES["screenshot"](exposed(field(1, look=Look())[0], 0.5), 30)
    assert judge(image, outline(image)).verdict == "ok"


@pytest.mark.parametrize("seed", range(8))
def test_glass_is_no_frame(seed):
    photo = field(seed, crowding=(0.05, 0.4)[seed % 2])[0]
    for image in (photo, exposed(photo, 1.5), compressed(photo, 15)):
        assert image[photo_window(image)].shape == image.shape


TINY = (
    "acanthocyte, echinocyte: cells too small; "
    "teardrop, ovalocyte, schistocyte, spherocyte, stomatocyte: cells far too small"
)


@pytest.fixture(scope="module")
def healthy():
    return simulated_patient("simulated-healthy", fields=5)


@pytest.mark.parametrize(
    ("change", "unassessed"),
    [
        ("20 px cells, JPEG 50", "acanthocyte, echinocyte: cells too small"),
        ("every third pixel", TINY),
        ("coarse pixels", TINY),
        ("4:3 to a square", "microcyte, macrocyte: stretched"),
        ("a stop over", "target, stomatocyte, hypochromic: overexposed"),
        ("sharpened", "target, hypochromic: sharpened"),
        ("auto-contrast", "spherocyte, hypochromic: cells too dark"),
        ("deep magenta", "spherocyte, hypochromic: cells too dark"),
        ("a third zoomed in", "microcyte, macrocyte: mixed magnifications"),
        ("a third zoomed out", "microcyte, macrocyte: mixed magnifications"),
    ],
)
def test_no_change_to_a_photo_gives_a_healthy_patient_a_grade(healthy, change, unassessed):
    sample = changed(healthy, change).analysed().samples.iloc[0]
    grades = sample.filter(like="grade_")
    assert sample.not_assessed == unassessed and unassessed in sample.note and sample.sickle_cells != "present"
    assert grades.tolist() == ["" if name.removeprefix("grade_") in unassessed else "0" for name in grades.index]


def test_a_stretched_patient_keeps_the_cells_that_are_long():
    patient = simulated_patient("simulated-sickle", fields=1)
    tried = try_changes(patient, ["4:3 to a square"])
    assert change_summary(tried)["renamed_%"][0] < 5 and set(tried.sickle_cells) == {"present"}


@pytest.mark.parametrize("name", ["simulated-sickle", "simulated-elliptocytosis"])
def test_thin_cells_are_no_microcytes_and_no_defect(name):
    patient = simulated_patient(name, fields=1)
    true, small = (patient._replace(pixel_size=size).analysed().samples.iloc[0] for size in (0.25, 0.2))
    assert true.pct_microcyte < 3 and small.pct_microcyte > 40 and true.not_assessed == ""


def test_the_feathered_end_is_left_out_and_flat_cells_are_not_called_free_of_spherocytes(healthy):
    pictures = {f"{at}": image for at, image in enumerate([healthy.fields[0], feathered_end(spacing=1.1)])}
    assert analyze(pictures, quiet=True).images.quality.tolist() == ["ok", "feathered end"]
    sample = analyze(feathered_end(shape=(1200, 1500), diameter=24, spacing=1.6), quiet=True).samples.iloc[0]
    assert (sample.grade_spherocyte, sample.grade_teardrop) == ("", "0") and "thin end or spherocytosis" in sample.note


def test_spherocytes_beside_normal_cells_are_assessed():
    image = field(1, mix={"normal": 2, "spherocyte": 3}, look=Look())[0]
    assert analyze(image, quiet=True).images.defects[0] == ""


def test_crops_have_defects_too():
    crops = simulate_cells(["normal"] * 12, look=Look())[0]
    versions = {"": crops, "overexposed": exposed(crops, 1), "drawn out": [resized(crop, 4 / 3, 1) for crop in crops]}
    for cause, pictures in versions.items():
        said = analyze(list(pictures), crops=True, quiet=True).samples.not_assessed[0]
        assert cause in said and bool(said) == bool(cause)


def test_sickle_cells_are_dropped_as_overlaps_no_oftener_than_others():
    shares = crowded_shares(4).query("label == 'sickle'")
    assert shares["overlap_%"].max() > 25 and (shares.outlined > 0.9 * shares.truth).all()


@pytest.mark.real
def test_a_clumped_field_has_no_sickle_cells_present():
    assert analyze(fetch("uganda-sickle") / "Negative/Clear/82.jpg", quiet=True).samples.sickle_cells[0] != "present"


@pytest.mark.real
def test_phone_photos_pass():
    photos = [fetch("uganda-sickle") / name for name in uganda_photos().image[::15]]
    assert pass_rates({"uganda": photos}).ok[0] >= 90
