from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rbc_nb import analyze, name_cells, name_crops
from rbc_nb.classes import MORPHOLOGIES
from rbc_nb.data.microscope import Look
from rbc_nb.data.patients import thin_film
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.errors import InputError
from rbc_nb.inference.crop_scale import crop_diameter
from rbc_nb.inference.decision import assign_classes, class_weights, name_together
from rbc_nb.inference.reading import Reading, crop_views, read_views
from rbc_nb.inference.tracing import Outlines
from rbc_nb.models.store import load_model

COLUMNS = ["shape", "morphology", "hypochromic", "shape_confidence", "morphology_confidence"]
SEED = 50_000  # far from the seeds of the training fields
quick = settings(derandomize=True, deadline=None, max_examples=25)


@pytest.fixture(scope="module")
def model():
    return load_model("cellnet")


@pytest.fixture(scope="module")
def field():
    return simulate_field(seed=SEED, shape=(480, 640), diameter=40, look=Look())


def true_outlines(field):
    return Outlines(field.mask, field.diameter, field.cells.query("status == 'counted'"))


def test_a_field_is_named_in_the_order_of_its_cells(model, field):
    cells = true_outlines(field).cells.sample(frac=1, random_state=0)
    names = name_cells(field.image, Outlines(field.mask, field.diameter, cells), model)
    assert list(names) == COLUMNS and names.index.equals(cells.index)
    assert (names.morphology == cells.morphology).mean() > 0.85
    assert (names.hypochromic == cells.hypochromic).mean() > 0.85


def test_a_grey_copy_gets_the_same_names(model, field):
    grey = cv2.cvtColor(cv2.cvtColor(field.image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    outlines = true_outlines(field)
    pd.testing.assert_frame_equal(name_cells(grey, outlines, model), name_cells(field.image, outlines, model))


def test_dim_light_changes_few_names(model, field):
    outlines = true_outlines(field)
    dim, bright = (name_cells(image, outlines, model) for image in (field.image // 2, field.image))
    assert (dim.morphology == bright.morphology).mean() > 0.95


def test_cells_on_the_edge_get_a_row(model, field):
    assert (field.cells.status == "border").any()
    names = name_cells(field.image, Outlines(field.mask, field.diameter, field.cells), model)
    assert len(names.dropna()) == len(field.cells)


def test_no_cells_give_an_empty_table(model, field):
    for names in (
        name_cells(field.image, Outlines(field.mask * 0, 0.0, field.cells[:0]), model),
        name_crops([], model),
    ):
        assert names.empty and list(names) == COLUMNS and names.hypochromic.dtype == bool


@pytest.mark.parametrize(("size", "diameter"), [(40, 20), (72, 48), (100, 40), (300, 150)])
def test_crops_are_named_at_any_scale(model, size, diameter):
    truth = list(MORPHOLOGIES) * 4
    crops, _ = simulate_cells(truth, seed=SEED, size=size, diameter=diameter, look=Look())
    assert crop_diameter(crops, model) == pytest.approx(diameter, rel=0.06)
    assert (name_crops(crops, model).morphology == truth).mean() > 0.8


@pytest.mark.parametrize("morphology", ["normal", "sickle", "acanthocyte", "target", "schistocyte"])
def test_crops_of_one_class_keep_their_scale_and_name(model, morphology):
    crops, _ = simulate_cells([morphology] * 30, seed=SEED, size=80, diameter=45, look=Look())
    assert crop_diameter(crops, model) == pytest.approx(45, rel=0.15)
    assert (name_crops(crops, model).morphology == morphology).mean() > 0.7


def test_the_scale_of_crops_holds_in_an_unfamiliar_camera(model):
    look = Look(contrast=1.4, mottle=0.16, grime=0.04, blur=0.055)
    crops, _ = simulate_cells(["normal", "echinocyte", "sickle"] * 20, seed=SEED, size=80, diameter=40, look=look)
    assert crop_diameter(crops, model) == pytest.approx(40, rel=0.04)
    crops, _ = simulate_cells(["spherocyte"] * 40, seed=3, size=80, diameter=40, look=look)
    assert (name_crops(crops, model).morphology == "spherocyte").mean() > 0.6


def test_specks_do_not_shrink_the_scale_to_nothing(model):
    assert crop_diameter([np.zeros((1, 1, 3), np.uint8)] * 3, model) > 2


def test_one_oblong_crop_is_enough(model):
    crops, _ = simulate_cells(["target"], seed=SEED, size=120, diameter=50, look=Look())
    assert name_crops([crops[0, 22:-22]], model).morphology.tolist() == ["target"]


def test_crops_can_be_named_in_parts(model):
    crops, _ = simulate_cells(MORPHOLOGIES * 6, seed=SEED)
    diameter = crop_diameter(crops, model)
    weights = class_weights(read_views(crop_views(crops, diameter), model).morphology, model.card)
    parts = [name_crops(part, model, diameter=diameter, weights=weights) for part in (crops[:5], crops[5:])]
    pd.testing.assert_frame_equal(pd.concat(parts, ignore_index=True), name_crops(crops, model), atol=1e-5)


@quick
@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 255))
def test_a_blank_crop_is_no_finding(model, height, width, level):
    names = name_crops([np.full((height, width, 3), level, np.uint8)], model)
    assert names.morphology.tolist() == ["other"] and names.morphology_confidence.between(0, 1).all()


def test_smears_without_them_get_hardly_any_sickle_cells_or_schistocytes(model):
    mix = {"normal": 6, "elliptocyte": 1, "ovalocyte": 1, "target": 1, "echinocyte": 1}
    fields = [simulate_field(seed=SEED + seed, shape=(400, 400), diameter=28, mix=mix) for seed in range(20)]
    names = pd.concat(name_cells(field.image, true_outlines(field), model) for field in fields)
    assert len(names) > 1000 and names.morphology.isin(["sickle", "schistocyte"]).mean() < 0.005


@quick
@given(st.integers(0, 2**32 - 1))
def test_names_agree_with_each_other_and_respect_the_limits(model, seed):
    rng = np.random.default_rng(seed)
    probabilities, shapes = rng.dirichlet([0.2] * len(MORPHOLOGIES), 50), rng.dirichlet([0.2] * 3, 50)
    names = name_together(reading := Reading(probabilities, shapes, *np.zeros((3, 50))), model.card)
    assert (names["shape"] == "elongated").equals(names.morphology.isin(["sickle", "elliptocyte"]))
    assert (names["shape"][names.morphology.isin(["teardrop", "schistocyte", "acanthocyte"])] == "other").all()
    assert names[["morphology_confidence", "shape_confidence"]].stack().between(0, 1).all()
    floors = {"sickle": 0.6, "schistocyte": 0.8}
    names = assign_classes(reading, model.card | {"decision": None, "least_confidence": floors})
    for name, least in floors.items():
        assert (names.morphology_confidence[names.morphology == name] >= least).all()


def test_a_segmenter_is_refused(model):
    with pytest.raises(InputError, match="cannot name cells"):
        name_crops([np.zeros((9, 9, 3), np.uint8)], replace(model, card={"kind": "segmenter"}))


def test_the_card_gives_an_interval_for_every_class(model):
    assert tuple(model.card["classes"]) == MORPHOLOGIES and model.card["where_it_fails"]
    assert set(model.card["false_calls"]) == {*MORPHOLOGIES, "hypochromic"} - {"normal"}
    simulated = {row["label"]: row for row in model.card["scores"]["classes"] if row["set"] == "simulated"}
    for name in MORPHOLOGIES:
        scores = simulated[name]
        assert scores["recall_low"] <= scores["recall"] <= scores["recall_high"]


def test_one_patient_s_crops_do_not_sway_another_s_names():
    own = simulate_cells(["normal", "elliptocyte", "sickle"] * 15, seed=SEED, look=Look(blur=0.05))[0]
    other = simulate_cells(["normal"] * 20 + ["sickle"] * 60, seed=SEED + 1, look=Look(blur=0.05))[0]
    crops = {f"{sample}/{at}": crop for sample, some in (("a", own), ("b", other)) for at, crop in enumerate(some)}
    result, model = analyze(crops, crops=True, quiet=True), load_model("cellnet")
    alone = name_crops(own, model, diameter=result.run["settings"]["crop_diameter"])
    assert (result.cells.status[:45] == "counted").all()
    assert result.cells.morphology_confidence[:45].to_numpy() == pytest.approx(alone.morphology_confidence, abs=1e-4)


def test_a_sample_s_fields_are_named_together_and_regrouping_renames_them(tmp_path):
    mixes = [{"normal": 1}, {"normal": 1, "spherocyte": 1}]
    fields = [simulate_field(seed=SEED, mix=mix, diameter=26, look=Look()).image for mix in mixes]
    apart, pooled = (analyze(fields, tmp_path, one_sample=one, quiet=True).cells for one in (False, True))
    healthy = (apart.image == "picture_1") & (apart.status == "counted")
    assert pooled.morphology_confidence[healthy].mean() < apart.morphology_confidence[healthy].mean()


def test_turned_crops_get_the_same_names(model):
    crops, _ = simulate_cells(MORPHOLOGIES * 12, seed=SEED, size=96, diameter=48)
    upright, turned = (name_crops(np.rot90(crops, turns, axes=(1, 2)), model, diameter=48) for turns in (0, 1))
    assert (upright.morphology != turned.morphology).mean() <= 0.02


@pytest.mark.parametrize(("morphology", "share", "grade"), [("schistocyte", 0.03, "3+"), ("spherocyte", 0.35, "3+")])
def test_a_simulated_patient_is_not_missed(morphology, share, grade):
    rng, mixes = np.random.default_rng(SEED), {"ill": {"normal": 1 - share, morphology: share}, "well": {"normal": 1}}
    pictures = {f"{name}/{at}": thin_film(mix, rng)[0] for name, mix in mixes.items() for at in range(6)}
    assert analyze(pictures, jobs=1, quiet=True).samples[f"grade_{morphology}"].tolist() == [grade, "0"]
