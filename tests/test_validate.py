"""rbc validate, as a lab uses it: against percentages, points and a blind count. All smears are simulated."""

import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from rbc_nb import InputError, analyze, validate
from rbc_nb.cli import app
from rbc_nb.data.patients import thin_film
from rbc_nb.evidence.agreement import passing_bablok
from rbc_nb.evidence.blind_session import BlindSession
from rbc_nb.evidence.blind_tables import pooled
from rbc_nb.evidence.stratified import draw_order, sensitivity_and_precision, stratify, tally, true_shares

MIXES = {"healthy": {"normal": 1}, "Jane Roe": {"normal": 0.75, "sickle": 0.25}, "+p3": {"normal": 0.8, "target": 0.2}}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The pictures, the truth about their cells, and their results. Only the healthy sample is enough for a grade."""
    rng, names = np.random.default_rng(0), [*(f"healthy/{number}" for number in range(5)), "Jane Roe/a", "+p3/a"]
    films = {name: thin_film(MIXES[name.split("/")[0]], rng, cells=270) for name in names}
    pictures = {name: picture for name, (picture, _) in films.items()} | {"blank/a": np.full((64, 64, 3), 230, "u1")}
    truth = pd.concat([cells.assign(image=name) for name, (_, cells) in films.items()], ignore_index=True)
    return pictures, truth, analyze(pictures, tmp_path_factory.mktemp("results"), jobs=1, quiet=True)


@pytest.fixture
def result(cohort, tmp_path):
    shutil.copytree(cohort[2].folder, tmp_path / "results")
    return type(cohort[2])(tmp_path / "results")


@pytest.fixture
def check(result, tmp_path):
    """Validates against some text, or the blind count."""

    def run(text=None):
        sheet = text and tmp_path / "sheet.csv"
        if sheet:
            sheet.write_text(text, encoding="utf-8")
        return validate(result.folder, tmp_path / "out", against=sheet)

    return run


def count_blind(result, sample, cells, name_of):
    """Judge some more cells, as the widget would. `name_of` gives the class for a checksum, x and y."""
    session = BlindSession(result.folder, result.fingerprint)
    shown = session.next(sample)
    for _ in range(cells):
        checksum, x, y = shown["spot"].split()
        shown = session.judge(sample, shown["spot"], session.classes.index(name_of(checksum, int(x), int(y))))
    return shown


def oracle(truth, result):
    """A person who is always right."""
    cells = dict(list(truth.groupby(truth.image.map(result.images.set_index("image").checksum))))
    return lambda checksum, x, y: cells[checksum].morphology[
        np.hypot(cells[checksum].x - x, cells[checksum].y - y).idxmin()
    ]


def test_the_command_writes_the_agreement_with_a_persons_percentages(result, tmp_path):
    ours = result.samples.set_index("sample").pct_normal[list(MIXES)]
    sheet, out = tmp_path / "counts.xlsx", tmp_path / "out"
    (ours - [1, 2, 6]).to_frame().to_excel(sheet, startrow=2)
    done = CliRunner().invoke(app, ["validate", str(result.folder), "--against", str(sheet), "--out", str(out)])
    assert done.exit_code == 0 and "normal: Too few samples to tell" in done.output
    [row] = pd.read_csv(out / "agreement.csv")[["class", "n", "bias", "limit_low", "limit_high"]].values.tolist()
    assert row == ["normal", 3, *(pytest.approx(3 + z * 7**0.5, abs=1e-3) for z in (0, -1.96, 1.96))]
    assert (out / "bland-altman.pdf").read_bytes().startswith(b"%PDF") and (out / "passing-bablok.png").exists()
    assert "'+p3" in (out / "pairs.csv").read_text()


def test_a_sheet_as_people_save_it_reads_as_a_clean_one(check):
    clean = check("sample,pct_sickle,pct_target\nhealthy,0,0.5\nJane Roe,22.5,\n+p3,,19\n").table
    saved = "\ufeffMarch;;;\r\n\r\nSample;By;Sickle (%);PCT_Target\r\n"
    saved += "HEALTHY;A;0%;0,5 %\r\n;;;\r\nJane Roe ;B;22,5;-\r\n'+p3;A;n/a;19"
    pd.testing.assert_frame_equal(check(saved).table, clean)
    assert clean.n.tolist() == [2, 2]


@pytest.mark.parametrize("rows", ["Jane Roe,0.25%", "healthy,0.3\n+p3,0.1", "Jane Roe,0"])
def test_small_percentages_are_not_taken_for_fractions(check, rows):
    assert check(f"sample,pct_sickle\n{rows}").tables["pairs"].pct_person.max() < 1


def test_what_the_analyser_did_not_assess_is_never_taken_for_zero(check):
    checked = check("sample,pct_sickle,pct_microcyte\nhealthy,0,3\nblank,5,3\nJane Roe,25,3\n")
    assert checked.table[["n", "n_graded"]].values.tolist() == [[2, 1], [0, 0]]
    assert "Left out: 4 percentages" in checked.summary and "Not in the sheet: 1 sample" in checked.summary


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample,pct_sickle\nhealthy,1\np9,2", "row 3: 'p9' matches no sample"),
        ("Title\nsample,pct_sikle\nhealthy,1", "row 2: there is no class 'sikle'"),
        ("sample,pct_sickle\nhealthy,120", "row 2: sickle is '120'"),
        ("sample,pct_sickle\nhealthy,1\nHealthy,2", "row 3: healthy is listed twice"),
        ("sample,pct_sickle\nhealthy,0\nJane Roe,0.25", "seems to hold fractions"),
        ("sample,pct_sickle\nhealthy,", "holds no percentages"),
        ("patient,pct_sickle\nhealthy,1", "no header row"),
        ("image,x,y,morphology\nhealthy/0,5,5,sikle", "row 2: there is no class 'sikle'"),
        ("image,x,y,morphology\np9/a,5,5,sickle", "row 2: 'p9/a' matches no picture"),
        ("image,x,y,morphology\nhealthy/0,5000,5,sickle", "row 2: the point lies outside"),
        ("image,x,y,morphology\n", "labels no cell"),
        (None, "has no blind count"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(check, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        check(text)
    assert not (tmp_path / "out").exists()


def test_nothing_is_replaced_that_validate_did_not_write(result, check, tmp_path):
    with pytest.raises(InputError, match="holds results"):
        validate(result, result.folder)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/agreement.csv").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        check("sample,pct_sickle\nhealthy,1")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_points_are_set_against_the_models_own_names(cohort, result, check, tmp_path):
    cells = result.cells.query("image == 'Jane Roe/a' and status == 'counted' and morphology == 'normal'")[:40]
    sheet = cells[["image", "x", "y"]].assign(morphology=["sickle"] * 10 + ["normal"] * 30).to_csv(index=False)
    (result.folder / "corrections.csv").write_text(sheet)
    checked = check(sheet)
    accuracy = checked.tables["accuracy"].set_index("class")
    assert (accuracy.sensitivity.sickle, accuracy.sensitivity.normal, accuracy.precision.normal) == (0, 100, 75)
    assert checked.table.set_index("class").bias.sickle == -25
    with pytest.raises(InputError, match="cannot validate the model"):
        validate(result, tmp_path / "other", against=result.folder / "corrections.csv")
    with pytest.raises(InputError, match="has no blind count"):
        check()
    with pytest.raises(InputError, match="lie on no red cell"):
        check(cohort[1].query("image == '+p3/a' and x < 600").rename(columns={"x": "y", "y": "x"}).to_csv())


def test_a_blind_count_puts_shares_right_and_gives_the_labs_rates(cohort, result, check):
    pictures, truth, _ = cohort
    before, right = (result.folder / "samples.csv").read_bytes(), oracle(truth, result)
    count_blind(result, "Jane Roe", 60, lambda *spot: {"sickle": "teardrop"}.get(right(*spot), right(*spot)))
    count_blind(result, "healthy", 50, right)
    count_blind(result, "+p3", 3, right)
    checked = check()
    teardrops = checked.tables["shares"].set_index(["sample", "class"]).loc["Jane Roe", "teardrop"]
    assert teardrops.pct_model < 5 < teardrops.pct_low < 25 < teardrops.pct_high
    assert checked.table.n.max() == 2 and "Only begun, with under 50 cells judged: 1 sample" in checked.summary
    assert (result.folder / "samples.csv").read_bytes() == before and not (result.folder / "corrections.csv").exists()

    rates = checked.tables["rates"].set_index("class")
    assert "this lab" not in (result.folder / "report.html").read_text("utf-8").casefold()
    rerun = analyze(pictures, result.folder, rates=checked.folder / "rates.csv", jobs=1, quiet=True)
    assert rerun.run["grading"]["false_calls"]["echinocyte"] == rates.false_calls.echinocyte
    assert "% (this lab)" in (result.folder / "report.html").read_text("utf-8")
    pd.testing.assert_frame_equal(check().tables["shares"], checked.tables["shares"])


def test_a_blind_count_follows_its_pictures_and_keeps_no_name(cohort, result, check):
    pictures, truth, _ = cohort
    right = oracle(truth, result)
    count_blind(result, "Jane Roe", 20, right)
    shares = check().tables["shares"]

    kept = {"p1/a": pictures["Jane Roe/a"], "p2/a": pictures["+p3/a"]}
    analyze(kept, result.folder, jobs=1, quiet=True)
    pd.testing.assert_frame_equal(check().tables["shares"], shares.assign(sample="p1"))
    assert not any(b"Jane" in path.read_bytes() for path in (result.folder / ".rbc").iterdir() if path.is_file())

    merged = analyze(kept, result.folder, one_sample=True, jobs=1, quiet=True)
    assert "a rerun has changed the draw" in BlindSession(merged.folder, merged.fingerprint).setup()["notes"][0]
    assert count_blind(merged, merged.samples["sample"][0], 20, right)["judged"] > 25

    analyze({"p1/a": pictures["healthy/0"]}, result.folder, jobs=1, quiet=True)
    with pytest.raises(InputError, match="Not used: 40 blind answers, since their pictures have changed"):
        check()


def simulated_tally(rng, truth, calls, labels):
    strata = stratify(calls, rng.random(len(calls)))
    drawn = draw_order(strata, rng.random((2, len(calls))))[:labels]
    return tally(strata, drawn, truth[drawn], 2)


def test_intervals_hold_for_pooled_samples_and_with_outlines_that_are_no_cells():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        truth = rng.choice(3, (6, 1000), p=[0.81, 0.09, 0.1])  # the last is "not a cell"
        calls = (rng.random(truth.shape) < np.array([0.03, 0.6, 0.5])[truth]).astype(int)
        counts = [simulated_tally(rng, *own, labels=100) for own in zip(truth, calls, strict=True)]
        found = (true_shares(counts[0], 900), *sensitivity_and_precision(pooled(counts)))
        real = 10, 100 * calls[truth == 1].mean(), 100 * (truth[calls == 1] == 1).mean()
        covered.append([rows[1, 1] <= value <= rows[2, 1] for rows, value in zip(found, real, strict=True)])
    assert np.mean(covered, axis=0).min() >= 0.93


def test_the_line_of_many_samples_is_found_from_some_of_them():
    x = np.random.default_rng(0).uniform(0, 50, 100_000)
    slope, intercept = passing_bablok(x, 2 + 0.8 * x)
    assert (slope.value, intercept.value) == pytest.approx((0.8, 2))
