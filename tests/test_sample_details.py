"""The sample sheet's other columns, and each picture's own pixel size."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from test_analyze import contents, read, save

from rbc_nb import InputError, analyze, compare, export, open_analysis, read_image
from rbc_nb.analysis.export import FORMATS

SHEET = """image;sample;Name;ward;Hb;Note;field;Pixel size
a.png;p1;Zebedee;007;9.50;=1+1;1;0,25
b.png;p1;zebedee ;007;;;2;0,3
c.png;p2;Quillon;12;-1;;1;
"""


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("lab") / "in", {"a.png": 0, "b.png": 1, "c.png": 2, "unlisted.png": 3}).parent
    (folder / "sheet.csv").write_text(SHEET)
    analyze(folder / "in", folder / "out", samples=folder / "sheet.csv", jobs=1, quiet=True)
    return folder


@pytest.fixture
def lab(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "lab")


def rerun(lab, sheet, **options):
    (lab / "sheet.csv").write_text(sheet)
    return analyze(lab / "in", lab / "out", samples=lab / "sheet.csv", jobs=1, quiet=True, **options)


def holding(folder, text):
    return {name for name, content in contents(folder).items() if text.encode() in content}


def test_details_reach_samples_csv_and_outlast_corrections(lab, caplog):
    cell = rerun(lab, SHEET).cells.query("status == 'counted'").iloc[0]
    assert "field differs within a sample (rows 2 and 3)" in caplog.text
    assert "sheet_Note" in caplog.text and "Zebedee" not in caplog.text
    (lab / "out/corrections.csv").write_text(f"image,x,y,morphology\n{cell.image},{cell.x},{cell.y},teardrop\n")
    (lab / "sheet.csv").unlink()
    samples, written = open_analysis(lab / "out").samples, read(lab / "out/samples.csv")
    assert written.cells_corrected[0] == "1" and written.iloc[:, -4:].to_dict("list") == {
        "Name": ["Zebedee", "Quillon", ""],
        "ward": ["007", "12", ""],
        "Hb": ["9.50", "-1", ""],
        "sheet_Note": ["'=1+1", "", ""],
    }
    assert samples.ward[0] == "007" and samples.Hb.sum() == 8.5 and samples.sheet_Note[0] == "=1+1"


def test_a_table_reads_as_its_file_does(lab):
    expected, table = read(lab / "out/samples.csv"), pd.read_csv(io.StringIO(SHEET), sep=";", dtype=str)
    analyze(lab / "in", lab / "out", samples=table.assign(field=[1, 2, None]), jobs=1, quiet=True)
    pd.testing.assert_frame_equal(read(lab / "out/samples.csv"), expected)


def test_details_reach_nothing_else_and_leave_with_their_patient(lab):
    result = open_analysis(lab / "out")
    for format in FORMATS:
        export(result, format, lab / "exports", source=lab / "in")
    assert holding(lab / "out", "Quillon") == {"samples.csv", f".rbc/{result.run['listing']}"}
    assert not holding(lab / "exports", "Quillon") and "Quillon" not in result._repr_html_() + repr(result)
    (lab / "in/c.png").unlink()
    rerun(lab, SHEET[: SHEET.index("c.png")])
    assert not holding(lab / "out", "Quillon")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("unlisted.png;p3;;;;;;Xanthe", "row 5: Pixel size is a pixel's width"),
        ("unlisted.png;p3;;;;;;0", "row 5: Pixel size is a pixel's width"),
        ("a.png;p1;;;;;;0.5", "row 5: an earlier row"),
    ],
)
def test_a_slip_is_refused_by_its_row_and_nothing_is_lost(lab, row, message):
    before = contents(lab / "out")
    with pytest.raises(InputError, match=message) as error:
        rerun(lab, SHEET + row)
    assert "Xanthe" not in str(error.value) and contents(lab / "out") == before


def test_rows_that_disagree_refuse_no_sheet_and_mislead_no_comparison(lab, caplog):
    sheet = "image,sample,Patient,group,arm,pixel_size\na,p1,Xanthe,x,1,0.25\nb,p1,Zebedee,y,1,\n"
    samples = rerun(lab, sheet + "c,p2,Quillon,x,1,\nunlisted,p3,Ursa,y,0,\n").samples
    assert samples.Patient.tolist() == ["", "Quillon", "Ursa"] and "group" not in samples
    assert "group differs within a sample (rows 2 and 3)" in caplog.text and "Xanthe" not in caplog.text
    assert "Sizes are not assessed" in samples.note[0]
    with pytest.raises(InputError, match="no column 'group'.*rows agree"):
        compare(lab / "out", lab / "groups", by="group")
    left_out = compare(lab / "out", lab / "arms", by="arm", classes="normal").tables["left_out"]
    assert left_out.to_numpy().tolist() == [["p1", "", "it has no patient"]]


@pytest.mark.parametrize("otherwise", [None, 0.28])
def test_each_picture_is_measured_at_its_own_scale(lab, otherwise):
    result = rerun(lab, SHEET, pixel_size=otherwise)
    scales = {"a.png": 0.25, "b.png": 0.3, "c.png": otherwise or np.nan, "unlisted.png": otherwise or np.nan}
    cells, samples = result.cells, result.samples
    np.testing.assert_allclose(cells.diameter_um, 2 * (cells.area / np.pi) ** 0.5 * cells.image.map(scales), atol=1e-4)
    np.testing.assert_array_equal(result.images.pixel_size, list(scales.values()))
    assert samples.pct_microcyte.notna().tolist() == [True, bool(otherwise), bool(otherwise)]
    assert samples.note.str.contains("Sizes are not assessed").tolist() == [False, not otherwise, not otherwise]


def test_a_sample_with_an_unlisted_picture_of_unknown_scale_has_no_sizes(lab):
    [row] = rerun(lab, "image,sample,pixel_size\na.png,b.png,0.3\n").samples.query("images == 2").itertuples()
    assert np.isnan([row.pct_microcyte, row.diameter_um]).all() and "Sizes are not assessed" in row.note


def test_crops_of_two_scales_are_refused(lab):
    with pytest.raises(InputError, match="share a scale"):
        rerun(lab, SHEET, crops=True)


def test_an_overlay_has_a_bar_of_its_own_scale(lab):
    export(lab / "out", "overlays", lab / "overlays", source=lab / "in")
    rows = {name: read_image(lab / f"overlays/{name}.png.jpg")[140, 6:].max(axis=1) < 60 for name in "abc"}
    assert {name: dark.argmin() for name, dark in rows.items()} == {"a": 40, "b": round(10 / 0.3), "c": 0}
