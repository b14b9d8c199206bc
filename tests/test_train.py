import json
import shutil
import sys

import cv2
import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import distance_transform_edt
from typer.testing import CliRunner

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.export import export
from rbc_nb.analysis.naming import name_crops
from rbc_nb.analysis.outline import outline
from rbc_nb.analysis.train import train
from rbc_nb.classes import MORPHOLOGIES
from rbc_nb.cli import app
from rbc_nb.data.microscope import Look
from rbc_nb.data.patients import thin_film
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.data.splits import find_duplicates
from rbc_nb.data.tiles import box_centres
from rbc_nb.errors import InputError
from rbc_nb.finetune.adapt import simulate_labelled
from rbc_nb.finetune.corrected_head import WATCHED, fit_corrections, rehearsal
from rbc_nb.finetune.labelled_points import locate_points, point_pictures
from rbc_nb.finetune.reviewed import corrected_pictures
from rbc_nb.inference.decision import name_together
from rbc_nb.inference.paper_models import colour_squares
from rbc_nb.inference.reading import Reading, apply_head, read_field
from rbc_nb.inference.tracing import Outlines
from rbc_nb.models import store
from rbc_nb.models.store import load_model

NAMES = {"007": "normal", "=tear drop": "teardrop", "stekelcél": "echinocyte", "NA": "elliptocyte"}
ODD_LAB = Look(stain=(1, 0.6, 0.2), contrast=0.3, rim=1.2, blur=0.04, halo=1.2, noise=0.012, jpeg=60)
STAINED_PLASMA = Look(contrast=1.4, mottle=0.16, plasma=0.4, grime=0.04, blur=0.055)


def rbc(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def write_crops(folder, names, count, seed=0, **options):
    for label, morphology in names.items():
        (folder / label).mkdir(parents=True)
        for number, crop in enumerate(simulate_cells([morphology] * count, seed=seed, size=56, **options)[0]):
            iio.imwrite(folder / label / f"{number}.png", crop)
    return folder


def write_fields(folder, seeds, mix):
    """Save fields, and return their whole cells."""
    tables = []
    for name, seed in seeds.items():
        field = simulate_field(seed=seed, diameter=24, mix=mix, crowding=0.3, look=Look())
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        iio.imwrite(folder / name, field.image)
        tables.append(field.cells.query("status == 'counted'").assign(image=name))
    return pd.concat(tables, ignore_index=True)


def deal_to_three_patients(crops, out):
    for path in crops.glob("*/*.png"):
        (folder := out / path.parent.name / f"p{int(path.stem) % 3}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)


def names_at(result, cells):
    """What an analysis calls the cells under some points."""
    named = result.cells.set_index(["image", "cell"]).morphology
    masks = {image: result.mask(image) for image in set(cells.image)}
    return pd.Series([named.get((at.image, masks[at.image][at.y, at.x])) for at in cells.itertuples()], cells.index)


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    return write_crops(tmp_path_factory.mktemp("crops"), NAMES, 12, look=Look())


@pytest.fixture(scope="module")
def trained(crops, tmp_path_factory):
    return train(crops, tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "model")


@pytest.mark.parametrize("look", [ODD_LAB, STAINED_PLASMA])
def test_twenty_cells_a_class_from_a_new_lab(tmp_path, look):
    nine = [name for name in MORPHOLOGIES if name not in ("ovalocyte", "stomatocyte", "other")]
    training = train(write_crops(tmp_path / "crops", {x: x for x in nine}, 20, look=look), tmp_path / "model")
    unseen = simulate_cells(nine * 25, seed=1, size=56, look=look)[0]
    assert (analyze(unseen, crops=True, model=training.folder, quiet=True).cells.morphology == nine * 25).mean() >= 0.93
    assert look is not STAINED_PLASMA or training.card["colour_mix"]
    total = training.scores.iloc[0]
    assert total.n > 170 and total.trained_low < total.trained < total.trained_high and total.shipped > 50


def test_class_folders_give_exactly_their_classes_in_fields_and_crops_of_any_scale(trained, tmp_path):
    assert set(trained.card["classes"]) == set(trained.card["prevalence"]) == set(NAMES)
    assert set(trained.card["false_calls"]) == {*NAMES, "hypochromic"} - {"007"} and trained.scores.shipped.isna().all()
    assert set(trained.card["misses"]) == set(NAMES) and trained.card["prevalence"]["007"] > 0.5
    assert trained.card["decision"] == "sample" and not trained.card["context"]
    cells = write_fields(tmp_path / "in", {"a.png": 1}, dict.fromkeys(NAMES.values(), 1))
    result = analyze(tmp_path / "in", model=trained.folder, quiet=True)
    assert (names_at(result, cells).map(NAMES) == cells.morphology).mean() > 0.85
    assert "pct_=tear drop" in result.samples and "pct_normal" not in result.samples
    large = simulate_cells(list(NAMES.values()) * 5, seed=1, size=130, diameter=75, look=Look())[0]
    result = analyze(large, crops=True, model=trained.folder, quiet=True)
    assert (result.cells.morphology == list(NAMES) * 5).mean() >= 0.9


def test_patients_stay_on_one_side_and_duplicates_are_reported(crops, tmp_path):
    deal_to_three_patients(crops, tmp_path / "crops")
    iio.imwrite(tmp_path / "crops/NA/p1/turned.png", np.rot90(iio.imread(crops / "007/0.png")))
    training = train(tmp_path / "crops", tmp_path / "model")
    assert training.card["training_data"]["split_by"] == "sample"
    assert "007/p0/0.png (007) and NA/p1/turned.png (NA)" in str(training)
    assert "NA/p1/turned.png" not in set(training.held_out.image)


def test_a_turned_copy_is_found_at_any_scale():
    crop = simulate_cells(["teardrop"], size=57, diameter=28, look=Look())[0][0, 3:]
    copies = [crop, np.rot90(crop).copy(), crop[::-1].copy()]
    for diameter in np.linspace(24, 32, 17):
        squares = [colour_squares(copy, np.array([copy.shape[1::-1]]) / 2, diameter) for copy in copies]
        assert find_duplicates(np.concatenate(squares)).tolist() == [0, 0, 0]


def test_a_class_of_one_patient_is_learnt_but_not_scored(crops, tmp_path):
    deal_to_three_patients(crops, tmp_path / "crops")
    write_crops(tmp_path / "crops", {"sickle/p0": "sickle"}, 4, look=Look())
    training = train(tmp_path / "crops", tmp_path / "model")
    assert "sickle" in training.card["classes"] and set(training.held_out.label) == set(NAMES)
    assert "sickle" in training.card["false_calls"] and "sickle" not in training.card["misses"]
    assert "not scored, since too few samples have them: sickle." in str(training)


@pytest.mark.parametrize("sheet", [None, ["test", "Images", "Images", "images"]])
def test_exported_crops_keep_their_samples(tmp_path, sheet):
    seeds = {"p1/slideA/1.png": 1, "p1/slideB/1.png": 2, "p1/slideB/2.png": 3, "p1_slideA/1.png": 4}
    write_fields(tmp_path / "in", seeds, {"normal": 1, "teardrop": 1})
    samples = sheet and pd.DataFrame({"image": list(seeds), "sample": sheet})
    result = analyze(tmp_path / "in", samples=samples, quiet=True)
    files = export(result, "crops", tmp_path / "crops").set_index("file")
    training = train(tmp_path / "crops", tmp_path / "model")
    analysed = training.held_out.image.map(files.image).map(result.images.set_index("image")["sample"])
    pairs = set(zip(analysed, training.held_out["sample"], strict=True))
    assert training.card["training_data"]["split_by"] == "sample"
    assert len(pairs) == analysed.nunique() == training.held_out["sample"].nunique() == 3


def test_a_field_among_the_crops_is_refused(crops, tmp_path):
    write_fields(shutil.copytree(crops, tmp_path / "crops"), {"NA/field.png": 1}, None)
    with pytest.raises(InputError, match=r"field.png shows a field of \d+ cells.*sheet of points"):
        train(tmp_path / "crops", tmp_path / "model")


@pytest.mark.parametrize(("pattern", "zoom"), [("NA/*", 2.5), ("007/*", 0.6), ("*/[0-3].png", 2)])
def test_mixed_magnifications_are_refused(crops, tmp_path, pattern, zoom):
    folder = shutil.copytree(crops, tmp_path / "crops")
    for path in folder.glob(pattern):
        iio.imwrite(path, cv2.resize(iio.imread(path), None, fx=zoom, fy=zoom))
    with pytest.raises(InputError, match="differ in magnification") as error:
        train(folder, tmp_path / "model")
    assert any(f"in {path.relative_to(folder).as_posix()}. Resize" in str(error.value) for path in folder.glob(pattern))


def test_classes_of_size_are_not_taken_for_magnifications(tmp_path):
    for label, diameter in {"Microcytes": 19, "normal": 28, "macrocyte": 36}.items():
        write_crops(tmp_path / "crops", {label: "normal"}, 12, diameter=diameter, look=Look())
    training = train(tmp_path / "crops", tmp_path / "model")
    assert training.card["classes"] == ["Microcytes", "macrocyte", "normal"] and "--pixel-size" in str(training)


def test_crops_analysed_as_fields_get_a_hint(crops, tmp_path):
    assert "add --crops" in rbc("analyze", crops, "--out", tmp_path / "fields").output
    assert "add --crops" not in rbc("analyze", crops, "--crops", "--out", tmp_path / "crops").output


def test_tight_crops_of_many_sizes_share_a_scale(tmp_path):
    names = ["normal", "sickle", "schistocyte", "spherocyte"] * 15
    for number, (crop, mask) in enumerate(zip(*simulate_cells(names, size=90, diameter=40, look=Look()), strict=True)):
        left, top, width, height = cv2.boundingRect(cv2.dilate(mask.view(np.uint8), np.ones((7, 7))))
        (folder := tmp_path / "crops" / names[number]).mkdir(parents=True, exist_ok=True)
        iio.imwrite(folder / f"{number}.png", crop[top : top + height, left : left + width])
    assert train(tmp_path / "crops", tmp_path / "model").scores.trained[0] > 90


def test_labels_without_meaning_score_near_chance(tmp_path):
    write_crops(tmp_path / "crops", {"a": "normal"}, 20)
    write_crops(tmp_path / "crops", {"b": "normal"}, 20, seed=1)
    training = train(tmp_path / "crops", tmp_path / "model")
    assert training.scores.trained_low[0] < 55
    unseen = simulate_cells(["normal"] * 20, seed=2, size=56)[0]
    assert name_crops(unseen, load_model(training.folder)).morphology_confidence.mean() < 0.8


def test_points_from_a_sheet_as_excel_saves_it(tmp_path):
    cells = write_fields(tmp_path / "in", {"a.png": 1, "b.png": 2}, {"normal": 1, "echinocyte": 1})
    labels = cells.morphology.map({"normal": "Normal", "echinocyte": "burr"}).mask(cells.index == 0, "Not a cell")
    rows = [f"{at.image[0].upper()};{at.x},5;{at.y};{labels[at.Index]}" for at in cells.itertuples()]
    (tmp_path / "in/points.csv").write_text("\n".join(["My cells", "Image;X;Y;Class", *rows]), encoding="utf-8-sig")
    result = rbc("train", tmp_path / "in", "--out", tmp_path / "model")
    assert result.exit_code == 0 and "split by field" in result.output and "classes that both know" in result.output
    card = load_model(tmp_path / "model").card
    assert card["classes"] == ["Normal", "burr"] and card["scores"][0]["trained"] > 90
    assert card["decision"] == "sample" and card["context"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c.png,5,5,a", "row 3: 'c.png' matches no picture"),
        ("a.png,256,5,a", "row 3: x and y must be pixels within a.png"),
        ("a.png,left,5,a", "row 3: x is 'left'"),
        ('a.png,"1,509",5,a', "row 3: x is '1,509', which could be 1 or 1509"),
        ("a.png,5,5,", "row 3 has no class"),
        ("a.png,{x},{y},B", "only the class 'b'"),
    ],
)
def test_a_wrong_sheet_says_where(tmp_path, row, message):
    cell = write_fields(tmp_path, {"a.png": 1}, None).iloc[0]
    text = f"image,x,y,label\na.png,{{x}},{{y}},b\n{row}\n".format(x=cell.x, y=cell.y)
    (tmp_path / "points.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        train(tmp_path / "points.csv", tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A folder of four fields, each 256 pixels square, and a point on each of their whole cells."""
    folder = tmp_path_factory.mktemp("marked")
    cells = write_fields(folder, {f"{seed}.png": seed for seed in range(4)}, {"normal": 1, "sickle": 1})
    return folder, cells[["image", "x", "y", "morphology"]]


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda x, y, first: (y, x), "lie on no red cell.*x and y seem to be swapped"),
        (lambda x, y, first: (x / 256, y / 256), "lie on no red cell.*seem to be fractions"),
        (lambda x, y, first: (x / 2.56, y / 2.56), r"seem to be (percentages|from a copy 0\.39)"),
        (lambda x, y, first: (x, 255 - y), "counted from the bottom"),
        (lambda x, y, first: (x * 0.75, y * 0.75), r"from a copy 0\.75 times the size"),
        (lambda x, y, first: (x * 3, y * 3), r"must be pixels within.*from a copy 3 times"),
        (lambda x, y, first: (x.mask(first, y), y.mask(first, x)), "points in 0.png lie on no red cell.*swapped"),
    ],
)
def test_points_that_miss_their_cells_are_refused_with_the_cause(marked, slip, message, tmp_path):
    folder, points = marked
    x, y = slip(points.x, points.y, points.image == "0.png")
    points.assign(x=x, y=y).round(2).to_csv(tmp_path / "points.csv", index=False)
    with pytest.raises(InputError, match=message):
        train(tmp_path / "points.csv", tmp_path / "model", source=folder)
    assert not (tmp_path / "model").exists()


def test_a_stray_point_is_left_out_with_a_note(marked, tmp_path):
    folder, _ = marked
    found = outline(iio.imread(folder / "0.png"))
    y, x = np.unravel_index(distance_transform_edt(found.labels == 0).argmax(), found.labels.shape)
    rows = [
        f"0.png,{x},{y},stray",
        *(f"0.png,{at.x},{at.y},{'ab'[at.Index % 2]}" for at in found.cells[:20].itertuples()),
    ]
    (tmp_path / "points.csv").write_text("\n".join(["image,x,y,class", *rows]), encoding="utf-8")
    training = train(tmp_path / "points.csv", tmp_path / "model", source=folder)
    assert training.card["training_data"]["cells"] == {"a": 10, "b": 10}
    assert "Left out 1 point on no red cell. In points.csv, see row 2." in str(training)


def test_a_model_from_a_few_crops_finds_the_patient_and_spares_the_healthy(tmp_path):
    names = {name: name for name in ("normal", "sickle", "schistocyte")}
    card = train(write_crops(tmp_path / "crops", names, 20, look=Look()), tmp_path / "model").card
    assert set(card["misses"]) == set(names) and max(card["misses"].values()) <= 20
    assert all(0.9 < card["false_calls"][name] < 15 for name in ("sickle", "schistocyte"))
    rng, mix = np.random.default_rng(0), {"normal": 0.97, "elliptocyte": 0.01, "teardrop": 0.01, "echinocyte": 0.01}
    pictures = {f"healthy/{number}": thin_film(mix, rng)[0] for number in range(5)}
    pictures["ill/0"] = thin_film({"normal": 0.8, "sickle": 0.2}, rng)[0]
    healthy, ill = analyze(pictures, model=tmp_path / "model", jobs=1, quiet=True).samples.itertuples()
    assert healthy.cells >= 1000 and healthy.sickle_cells != "present" and ill.sickle_cells == "present"
    assert "+" not in f"{healthy.grade_sickle}{healthy.grade_schistocyte}"


def test_corrections_are_learnt_from_a_results_folder(tmp_path):
    seeds = {"p1/a.png": 1, "p2/a.png": 2, "p3/a.png": 3}
    cells = write_fields(tmp_path / "in", seeds, {"normal": 2, "target": 2, "teardrop": 1})
    analyze(tmp_path / "in", tmp_path / "results", quiet=True)
    with pytest.raises(InputError, match="nothing to learn"):
        train(tmp_path / "results", tmp_path / "model")
    fixes = cells.query("morphology == 'target' and image != 'p3/a.png'").assign(morphology="other")
    fixes[["image", "x", "y", "morphology"]].to_csv(tmp_path / "results/corrections.csv", index=False)
    with pytest.raises(InputError, match="Only the default model"):
        train(tmp_path / "results", tmp_path / "model", model="svm")
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    training, shipped = train(tmp_path / "results", tmp_path / "model", source=moved), load_model("cellnet").card
    assert all(
        training.card[field] == shipped[field] for field in ("classes", "fits", "decision", "context", "second_look")
    )
    assert all(training.card["false_calls"][name] >= rate for name, rate in shipped["false_calls"].items())
    scores = training.scores.set_index("cells")
    assert scores.trained["corrected"] > 60 > scores.shipped["corrected"]
    others = training.held_out.query("not given and shipped != 'target'")  # p3's target cells should change
    assert len(others) > 50 and (others.trained == others.shipped).mean() > 0.9
    third = cells.query("image == 'p3/a.png'")
    names = names_at(analyze(moved, model=training.folder, quiet=True), third)
    assert (names == third.morphology.replace("target", "other")).mean() > 0.85


@pytest.fixture(scope="module")
def simulated():
    network = load_model("cellnet")
    return rehearsal(network), simulate_labelled(MORPHOLOGIES * 20, network, seed=7)


@pytest.mark.parametrize(
    ("shown", "said"),
    [("sickle", "elliptocyte"), ("elliptocyte", "pencil"), ("elliptocyte", "sickle"), ("teardrop", "schistocyte")],
)
def test_even_bad_corrections_neither_erase_other_classes_nor_invent_dangerous_ones(simulated, shown, said):
    network, (rehearsed, unseen) = load_model("cellnet"), simulated
    corrected = simulate_labelled([shown] * 8, network, seed=8)
    corrected.table["label"] = said
    head, card = fit_corrections(corrected, rehearsed, network.card)
    assert card["classes"][:12] == list(MORPHOLOGIES) and said in card["classes"]
    before = name_together(unseen.upright, network.card).morphology
    after = name_together(apply_head(head, unseen.upright), card).morphology
    for name in set(MORPHOLOGIES) - {shown}:
        assert (after == name)[unseen.labels == name].sum() >= (before == name)[unseen.labels == name].sum() - 3
    for name in WATCHED:
        false_before, false_after = ((names == name)[unseen.labels != name].sum() for names in (before, after))
        assert false_after <= false_before + (name == said)


def test_training_says_when_corrections_have_vanished(crops, tmp_path, caplog):
    result = analyze(crops, tmp_path / "results", crops=True, quiet=True)
    (sheet := result.folder / "corrections.csv").write_text("image,x,y,morphology\n007/0.png,28,28,target\n")
    assert result.cells.corrected.sum() == 1
    sheet.write_text("image,x,y,morphology\n")
    with pytest.raises(InputError, match="nothing to learn"):
        train(result.folder, tmp_path / "model")
    assert "Missing from corrections.csv: 1 correction " in caplog.text


@pytest.mark.parametrize(
    ("names", "reason"), [(["sickle", "sickle_low"], "end of an interval"), (["sickle", " Sickle"], "are one class")]
)
def test_class_folders_that_the_analyser_would_refuse_are_not_trained_on(tmp_path, names, reason):
    write_crops(tmp_path / "crops", dict.fromkeys(names, "sickle"), 2)
    with pytest.raises(InputError, match=reason):
        train(tmp_path / "crops", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_such_classes_in_a_sheet_are_refused_before_a_picture_is_read(tmp_path):
    (tmp_path / "a.png").write_bytes(b"not a picture")
    (tmp_path / "points.csv").write_text("image,x,y,morphology\na.png,1,1,normal\na.png,9,9,microcyte_high\n")
    with pytest.raises(InputError, match="Rename the class microcyte_high"):
        train(tmp_path / "points.csv", tmp_path / "model")


def test_corrections_of_crops_leave_the_other_crops_alone(crops, tmp_path):
    before = analyze(crops, tmp_path / "results", crops=True, quiet=True).cells
    rows = [f"stekelcél/{number}.png,28,28,acanthocyte" for number in range(6)]
    (tmp_path / "results/corrections.csv").write_text("\n".join(["image,x,y,morphology", *rows]), encoding="utf-8")
    train(tmp_path / "results/corrections.csv", tmp_path / "model")
    after = analyze(crops, crops=True, model=tmp_path / "model", quiet=True).cells
    spiky = after.image.str.startswith("stekelcél")
    assert (after.morphology[spiky] == "acanthocyte").mean() > 0.7
    assert (after.morphology == before.morphology)[~spiky].mean() > 0.94


def test_a_few_labelled_cells_come_with_all_their_neighbours(tmp_path):
    write_fields(tmp_path / "in", {"a.png": 1}, {"normal": 3, "spherocyte": 1})
    counted = analyze(tmp_path / "in", tmp_path / "results", quiet=True).cells.query("status == 'counted'")
    points = counted[["image", "x", "y"]][:3].assign(morphology="target")
    points.to_csv(sheet := tmp_path / "results/corrections.csv", index=False)
    pictures = {"a.png": tmp_path / "in/a.png"}
    [from_points] = point_pictures(locate_points(sheet, pictures)[0], pictures)
    [from_corrections] = corrected_pictures(tmp_path / "results")
    assert from_points.counted.tolist() == from_corrections.counted.tolist() == box_centres(counted).tolist()


def test_corrections_of_crops_leave_the_cells_of_fields_alone(simulated):
    network = load_model("cellnet")
    corrected = simulate_labelled(["echinocyte"] * 10, network, seed=8)
    corrected.table["label"] = "acanthocyte"
    head, card = fit_corrections(corrected, simulated[0], network.card)
    mix = {"normal": 8, "spherocyte": 2, "target": 1, "sickle": 1, "schistocyte": 1}
    fields = [simulate_field(seed=seed, diameter=24, mix=mix) for seed in range(6)]
    readings = [
        read_field(x.image, Outlines(x.mask, 24, x.cells.query("status == 'counted'")), network) for x in fields
    ]
    reading = Reading(*map(np.concatenate, zip(*readings, strict=True)))
    before, after = name_together(reading, network.card), name_together(apply_head(head, reading), card)
    assert len(before) > 200 and (after.morphology == before.morphology).mean() > 0.96


def test_only_its_own_folders_are_overwritten(crops, model, tmp_path):
    (model / "notes.txt").write_text("mine", encoding="utf-8")
    before = load_model(model).checksum
    assert train(crops, model).card["head_checksum"] == before and (model / "notes.txt").exists()
    shipped = shutil.copytree(store.SHIPPED / "cellnet", tmp_path / "shipped")
    for taken in (shipped, model / "notes.txt", tmp_path):
        with pytest.raises(InputError, match="is in use"):
            train(crops, taken)
    with pytest.raises(InputError, match="taken for a class"):
        train(crops, crops / "model")


def test_a_model_outlives_the_shipped_weights(model, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "nothing")
    assert name_crops(simulate_cells(["teardrop"], look=Look())[0], load_model(model)).morphology[0] == "=tear drop"


def test_a_model_is_loaded_once_until_it_changes(model):
    first = load_model(model)
    assert load_model(model).session is first.session and load_model(model).head is first.head
    (model / "head.npz").write_bytes(b"cut short")
    with pytest.raises(InputError, match="head.npz differs from its checksum"):
        load_model(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": store.MODEL_FORMAT + 1}, "Upgrade"),
        ({"format": "1"}, "damaged"),
        ({"kind": None}, "does not name cells"),
        ({"head_checksum": None}, "lacks 'head_checksum'"),
        ({"classes": None}, '"classes" must be a list'),
        ({"classes": ["a", "b", "c", "d"]}, '"classes" must be'),
        ({"prevalence": {"NA": 1}}, "every class"),
        ({"fits": {"NA": "round"}}, '"fits"'),
        ({"least_confidence": {"sickle": 0.5}}, '"least_confidence"'),
        ({"false_calls": [1]}, '"false_calls"'),
        ({"colour_mix": [1, "green"]}, '"colour_mix"'),
    ],
)
def test_a_wrong_card_gets_a_plain_error(crops, model, tmp_path, change, message):
    card = {name: value for name, value in (load_model(model).card | change).items() if value is not None}
    (model / "card.json").write_text(json.dumps(card), encoding="utf-8")
    result = rbc("analyze", crops, "--crops", "--out", tmp_path / "out", "--model", model)
    assert result.exit_code == 2 and message in result.output


def test_a_pickle_is_never_loaded(model):
    np.savez(model / "head.npz", method=np.array({"a": 1}, object))
    card = json.loads((model / "card.json").read_bytes())
    card["head_checksum"] = store.hashlib.sha256((model / "head.npz").read_bytes()).hexdigest()
    (model / "card.json").write_text(json.dumps(card), encoding="utf-8")
    with pytest.raises(InputError, match="allow_pickle=False"):
        load_model(model)


@pytest.mark.parametrize(
    ("available", "chosen"), [(["Azure", "CPU"], ["CPU"]), (["Tensorrt", "CPU", "CUDA", "Azure"], ["CUDA", "CPU"])]
)
def test_a_graphics_card_is_preferred_and_a_remote_provider_never_used(monkeypatch, available, chosen):
    monkeypatch.setattr(
        store.onnxruntime, "get_available_providers", lambda: [f"{x}ExecutionProvider" for x in available]
    )
    monkeypatch.setattr(store.onnxruntime, "InferenceSession", lambda *_, providers: providers)
    assert store.open_session(b"") == [f"{name}ExecutionProvider" for name in chosen]


def test_a_paper_s_model_names_the_extra(crops, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rbc_nb.finetune.network_training", None)
    result = rbc("train", crops, "--out", tmp_path / "model", "--model", "cnn_lstm")
    assert result.exit_code == 2 and "--model cnn_lstm needs the study extra" in result.output


def test_export_is_a_command(crops, tmp_path):
    analyze(crops / "NA", tmp_path / "results", crops=True, quiet=True)
    assert "Wrote 1 file" in rbc("export", tmp_path / "results", "coco", "--out", tmp_path / "coco").output
    assert rbc("export", tmp_path / "results", "pdf", "--out", tmp_path / "pdf").exit_code == 2


def test_a_lab_s_own_classes_are_graded_in_any_case_and_never_lost(tmp_path):
    names = {"Normal": "normal", "Sickle": "sickle", "burr": "echinocyte"}
    train(write_crops(tmp_path / "crops", names, 10, look=Look()), tmp_path / "model")
    write_fields(tmp_path / "smears", {"p/1.png": 1}, {"normal": 3, "sickle": 1})
    [sample] = analyze(tmp_path / "smears", tmp_path / "out", model=tmp_path / "model").samples.to_dict("records")
    assert sample["sickle_cells"] == "present" and "grade_Sickle" in sample
    assert "may be false calls" not in sample["note"] and "for lack of thresholds: burr." in sample["note"]
    with pytest.raises(InputError, match="classes of its own"):
        train(tmp_path / "out", tmp_path / "model")
