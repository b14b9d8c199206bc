"""Which pictures are fit to count. Where it can, a test judges the drawn outlines, so that no network decides it."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from skimage import data

from rbc_nb.analysis.outline import outline
from rbc_nb.analysis.quality import judge, pass_rates
from rbc_nb.data.datasets import fetch
from rbc_nb.data.labels import uganda_photos
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_field
from rbc_nb.inference.tracing import Outlines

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


@pytest.mark.real
def test_phone_photos_pass():
    photos = [fetch("uganda-sickle") / name for name in uganda_photos().image[::15]]
    assert pass_rates({"uganda": photos}).ok[0] >= 90
