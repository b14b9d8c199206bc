"""From counts to grades, and a lab's own thresholds."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from rbc_nb.classes import MORPHOLOGIES, TRAITS
from rbc_nb.errors import InputError
from rbc_nb.results.grading import ICSH, Rules, load_rules, read_thresholds
from rbc_nb.results.samples import sample_table
from rbc_nb.results.schema import MEASURED, RunSettings, join_columns, names_dtype, typed_table
from rbc_nb.results.tables import image_table

KNOWN = [*MORPHOLOGIES, *TRAITS]
FALSE_CALLS = {"sickle": 0.2, "schistocyte": 0.3, "spherocyte": 5}


def line(morphology, diameter=7.5, status="counted", corrected=False):
    size = "microcyte" if diameter < 6.5 else "normal"
    row = {"status": status, "shape": "other", "morphology": morphology, "size": size, "diameter_um": diameter}
    return [row | {"corrected": corrected}]


def field(cells, **counts):
    return [
        row for name, count in {**counts, "normal": cells - sum(counts.values())}.items() for row in line(name) * count
    ]


def table(rows):
    """A cell without a place of its own lies far from all others."""
    cells = pd.DataFrame([{"x": 100 * index, "y": 0} | row for index, row in enumerate(rows)])
    return join_columns(*(typed_table(cells, half) for half in (MEASURED, names_dtype(MORPHOLOGIES))))


def sample(*fields, verdicts=(), measures=(), false_calls=FALSE_CALLS, thresholds=None, pixel_size=None, rules=None):
    """The row of samples.csv for some pictures' stored cells."""

    def recall(image, part):
        facts = {"verdict": dict(enumerate(verdicts)).get(image, "ok"), "diameter": 30}
        return table(fields[image]) if part == "cells" else json.dumps(facts | dict(enumerate(measures)).get(image, {}))

    pictures = pd.DataFrame({"image": range(len(fields)), "checksum": range(len(fields)), "sample": "p", "error": ""})
    settings = RunSettings(pixel_size=pixel_size)
    rules = rules or load_rules({"false_calls": false_calls}, KNOWN, thresholds)
    return sample_table(
        image_table(pictures.assign(pixel_size=pixel_size), recall, MORPHOLOGIES, rules), rules, settings
    ).iloc[0]


@pytest.mark.parametrize(
    ("name", "grades"),
    [
        ("sickle", {9: "0", 10: "2+", 20: "2+", 21: "3+"}),
        ("schistocyte", {0: "0", 1: "1+", 9: "1+", 10: "2+", 20: "2+", 21: "3+"}),
        ("target", {49: "0", 50: "2+", 200: "2+", 201: "3+"}),
        ("hypochromic", {109: "0", 110: "2+", 200: "2+", 201: "3+"}),
    ],
)
def test_grades_change_at_the_thresholds(name, grades):
    rules = load_rules({}, KNOWN)
    assert {hits: rules.grade(name, hits, 1000).given for hits in grades} == grades


def test_a_grade_needs_a_thousand_counted_cells():
    small = sample(field(999, sickle=300) + line("sickle", status="border"), field(500), verdicts=["ok", "too thick"])
    assert set(small.filter(like="grade_")) == {""} and small.cells_needed == 1 and "so 1 more" in small.note
    assert small.sickle_cells == "present" and small.images_left_out == small.cells_border == 1
    assert sample(field(999, sickle=300), field(1)).grade_sickle == "3+"
    nothing = sample(field(2000), verdicts=["out of focus"])
    assert nothing.cells == 0 and nothing.sickle_cells == "" and np.isnan(nothing.pct_sickle)


def test_false_calls_raise_no_grade_and_the_note_says_so():
    row = sample(field(1000, schistocyte=4, spherocyte=55, sickle=3))
    assert row.grade_schistocyte == row.grade_spherocyte == "0" and row.held_back == "schistocyte, spherocyte"
    assert "schistocyte 1+, spherocyte 2+" in row.note and row.sickle_cells == "doubtful" and "present" not in row.note
    assert sample(field(1000, spherocyte=80)).grade_spherocyte == "2+"


def test_a_model_without_rates_is_graded_with_a_warning():
    row = sample(field(1000, schistocyte=1), false_calls={})
    assert row.grade_schistocyte == "1+" and "no rate of false calls for schistocyte" in row.note
    with pytest.raises(InputError, match="false_calls"):
        load_rules({"false_calls": {"sickle": "low"}}, KNOWN)


def test_healthy_smears_are_seldom_graded_at_the_stated_rate():
    rules, calls = load_rules({"false_calls": FALSE_CALLS}, KNOWN), np.random.default_rng(0).binomial(1500, 0.003, 4000)
    assert 0 < np.mean([rules.grade("schistocyte", hits, 1500).given != "0" for hits in calls]) < 0.03


def test_sickle_cells_below_every_grade_are_present():
    row = sample(field(2000, sickle=14))
    assert row.grade_sickle == "0" and row.sickle_cells == "present" and "Sickle cells present" in row.note
    assert "neither the trait nor the disease" in sample(field(2000)).note


def test_sizes_need_a_plausible_pixel_size_and_come_with_their_spread():
    diameters = [[5.5] * 300 + [8.0] * 300, [7.0] * 500]
    fields = [[line("normal", diameter)[0] for diameter in part] for part in diameters]
    row, unsized = sample(*fields, pixel_size=0.1), sample(*fields)
    assert row.grade_microcyte == "3+" and row.diameter_um_sd == round(np.concatenate(diameters).std(), 2)
    assert unsized.grade_microcyte == "" and np.isnan(unsized.diameter_um) and "not assessed" in unsized.note
    absurd = sample(line("normal", 0.75) * 1000, pixel_size=0.01)
    assert absurd.grade_microcyte == "" and absurd.grade_sickle == "0" and "Check --pixel-size" in absurd.note


def test_a_lab_replaces_the_thresholds(tmp_path):
    (tmp_path / "lab.csv").write_text("class,1+,2+,3+\ntarget,1,3,8\nother,2,,\n")
    row = sample(field(1000, target=20, sickle=100, other=30), thresholds=tmp_path / "lab.csv")
    assert (row.grade_target, row.grade_other, row.grade_sickle) == ("1+", "1+", "")
    assert "lack of thresholds: sickle" in row.note


def test_thresholds_read_the_same_as_spreadsheets_save_them(tmp_path):
    expected = {"sickle": {"1+": (0.5, False), "3+": (2, True)}}
    (tmp_path / "a.csv").write_text(
        "Lab 3;;\n\nClass;Note;1+;2+;3+\r\nSICKLE;x;≥ 0,5 %;N/A;> 2\n", encoding="utf-8-sig"
    )
    book = openpyxl.Workbook()
    for row in (["class", "1+", "2+", "3+"], ["sickle", 0.005, None, ">2"]):
        book.active.append(row)
    book.active["B2"].number_format = "0.0%"
    book.save(tmp_path / "a.xlsx")
    assert read_thresholds(tmp_path / "a.csv", KNOWN) == read_thresholds(tmp_path / "a.xlsx", KNOWN) == expected
    assert len(read_thresholds(ICSH, KNOWN)) == 13


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("sickel,,1,2", "row 2: there is no class 'sickel'"),
        (",,1,2", "row 2: there is no class ''"),
        ("sickle,,1-2,>2", r"row 2: 2\+ of sickle is '1-2'"),
        ("sickle,<1,1,2", "is '<1'"),
        ("sickle,,1,200", "is '200'"),
        ("sickle,,3,2", "must begin above"),
        ("sickle,0,5,1,2", "more values than the header"),
        ("sickle,,1,2\nSickle,,1,3", "row 3: sickle is listed twice"),
        ("sickle,,,", "holds no thresholds"),
    ],
)
def test_a_wrong_sheet_of_thresholds_is_an_error_with_its_row(rows, message, tmp_path):
    (tmp_path / "lab.csv").write_text(f"class,1+,2+,3+\n{rows}\n")
    with pytest.raises(InputError, match=message):
        read_thresholds(tmp_path / "lab.csv", KNOWN)


@pytest.mark.parametrize(
    ("called", "corrected", "grade", "held_back"),
    [(12, 0, "0", "schistocyte"), (11, 1, "1+", "schistocyte"), (2, 10, "2+", ""), (0, 1, "1+", ""), (29, 1, "3+", "")],
)
def test_cells_that_a_person_named_are_no_false_calls(called, corrected, grade, held_back):
    lines = field(1000 - corrected, schistocyte=called) + line("schistocyte", corrected=True) * corrected
    row = sample(lines, false_calls={"schistocyte": 1})
    assert (row.grade_schistocyte, row.held_back, row.corrected_schistocyte) == (grade, held_back, corrected)


@pytest.mark.parametrize("status", ["border", "overlap"])
def test_a_sickle_cell_that_a_person_named_is_present_though_it_is_not_counted(status):
    healthy, named = field(1000), line("sickle", corrected=True)
    for row in (
        sample(healthy + line("sickle", status=status, corrected=True)),
        sample(healthy, field(9) + named, verdicts=["ok", "too thick"]),
    ):
        assert (row.sickle_cells, row.sickle_uncounted, row.pct_sickle, row.grade_sickle) == ("present", 1, 0, "0")
        assert "a person named 1 among the cells that are not counted" in row.note and "No sickle" not in row.note
    left_out = sample(named, verdicts=["out of focus"])
    assert left_out.sickle_cells == "present" and "Sickle cells present" in left_out.note
    assert sample(healthy + line("sickle", status=status)).sickle_cells == "none found"
    assert sample(healthy + line("sickle", status="not_a_cell", corrected=True)).sickle_cells == "none found"


def test_a_lab_sheet_grades_a_class_as_the_model_spells_it(tmp_path):
    (tmp_path / "lab.csv").write_text("class,1+,2+,3+\nsickle,1,3,8\n")
    assert list(load_rules({"classes": ["Sickle"]}, ["Sickle", *KNOWN], tmp_path / "lab.csv").thresholds) == ["Sickle"]


def test_a_class_is_graded_on_the_pictures_that_do_not_spoil_it():
    good, bright = field(600, target=6, sickle=12), field(600, target=300, sickle=12)
    row = sample(bright, good, good, measures=[{"clipped": 1}])
    assert (row.grade_target, row.pct_target, row.count_target, row.not_assessed) == ("0", 1, 12, "")
    assert row.cells == 1800 and row.count_sickle == 36 and "overexposed" in row.from_fewer_pictures in row.note


def test_without_enough_such_pictures_it_is_not_assessed():
    row = sample(field(600, target=300, sickle=12), field(600, sickle=12), measures=[{"clipped": 1, "halo": 0.5}])
    assert (row.grade_target, row.grade_hypochromic, row.grade_sickle, row.grade_teardrop) == ("", "", "2+", "0")
    assert row.not_assessed == "target, hypochromic: overexposed and sharpened; stomatocyte: overexposed"
    assert f"Not assessed: {row.not_assessed}." in row.note


def test_crops_are_judged_together_so_that_none_is_set_aside_for_its_class():
    crops = [line("spherocyte")] * 5 + [line("normal")] * 5
    assert sample(*crops, measures=[{"pallor": 0}] * 5 + [{"pallor": 1}] * 5).not_assessed == ""
    assert sample(*crops, measures=[{"pallor": 0}] * 10).not_assessed == "spherocyte: thin end or spherocytosis"


@pytest.mark.parametrize(("zoomed", "grade"), [(0, "0"), (1, "0"), (2, ""), (3, ""), (4, "")])
@pytest.mark.parametrize("zoom", [0.8, 1.2])
def test_fields_at_another_zoom_give_no_grade_of_size(zoomed, grade, zoom):
    fields = [line("normal", 7.5 * zoom) * 210] * zoomed + [line("normal") * 210] * (6 - zoomed)
    row = sample(*fields, pixel_size=0.25)
    assert (row.grade_microcyte, row.grade_macrocyte, row.grade_target) == (grade, grade, "0")
    assert ("mixed magnifications" in row.note) == bool(zoomed)


def at(places, morphology="sickle", **options):
    return [line(morphology, **options)[0] | {"x": x, "y": y} for x, y in places]


@pytest.mark.parametrize("false_calls", [FALSE_CALLS, {}])
@pytest.mark.parametrize("step", [(40, 0), (0, 40), (30, -30)])
def test_one_fibre_is_no_evidence(step, false_calls):
    fibre = at((500 + n * step[0] + n % 2, 900 + n * step[1] + n % 3) for n in range(7))
    row = sample(field(60) + fibre, false_calls=false_calls)
    assert row.sickle_cells == "doubtful" and "at 1 independent place" in row.note
    assert sample(field(67, sickle=7), false_calls=false_calls).sickle_cells == "present"


def test_slivers_around_a_clump_are_no_evidence():
    clump = at(((30 * n, 500) for n in range(60)), "normal", status="overlap")
    slivers = at(((100 * n, 520) for n in range(15)), "schistocyte")
    row = sample(field(1000) + clump + slivers)
    assert (row.grade_schistocyte, row.held_back, row.places_schistocyte) == ("0", "schistocyte", 1)
    assert sample(field(1000) + slivers).grade_schistocyte == "2+"


def test_stored_rules_decide_which_defects_and_places_count():
    now = load_rules({"false_calls": FALSE_CALLS}, KNOWN)
    stored = json.loads(json.dumps(now.describe()))
    earlier = {key: stored[key] for key in ("source", "thresholds", "false_calls")}
    cells = field(1000, echinocyte=300) + at((40 * n, 900) for n in range(9))
    rows = [sample(cells, measures=[{"resolution": 21}], rules=Rules.described(data)) for data in (stored, earlier)]
    assert [(row.grade_echinocyte, row.sickle_cells) for row in rows] == [("", "doubtful"), ("3+", "present")]


def test_no_zero_is_given_where_the_model_s_misses_could_hide_a_grade():
    rules = load_rules({"false_calls": FALSE_CALLS, "misses": {"sickle": 70, "target": 40, "teardrop": 40}}, KNOWN)
    row = sample(field(1000, target=40, teardrop=20), rules=rules)
    assert (row.grade_target, row.grade_teardrop, row.grade_sickle, row.sickle_cells) == ("", "0", "", "")
    assert "target: the model misses 40% of them" in row.not_assessed
    found = sample(field(1000, sickle=30), rules=rules)
    assert (found.grade_sickle, found.sickle_cells) == ("3+", "present")
    assert sample(field(1000, sickle=8), rules=rules).sickle_cells == "present"
