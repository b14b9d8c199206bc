"""`rbc compare`: who is compared with whom, the statistics, and what is written."""

from itertools import combinations, permutations
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import papermill
import pytest
from scipy import stats
from test_analyze import contents, field, rbc, read, save

from rbc_nb import InputError, analyze, compare, validate
from rbc_nb.data.patients import thin_film
from rbc_nb.data.photo_changes import exposed
from rbc_nb.evidence.cautions import conditions, confounders
from rbc_nb.evidence.contrasts import assessed_shares, effects, unmatched_samples
from rbc_nb.evidence.design import read_design
from rbc_nb.evidence.rank_tests import between_groups, correlation
from rbc_nb.results.defects import DEFECTS

HOSTILE = "=<script>$対照$"


def table_of(shares, by="arm", **columns):
    design = read_design(pd.DataFrame(columns, dtype=str), by)
    return effects(pd.DataFrame(shares, dtype=float), design), design


@pytest.mark.parametrize("seed", range(3))
def test_each_pair_of_groups_agrees_with_scipy(seed):
    rng = np.random.default_rng(seed)
    arms = rng.permutation(list("a" * 5 + "b" * 12 + "c" * 30))
    shares = pd.DataFrame(rng.gamma(2, 2, (47, 2))).mask(rng.random((47, 2)) < 0.1)
    table, _ = table_of(shares, arm=arms)
    assert len(table) == 6 and table.p.min() == pytest.approx(min(1, 6 * table.p_uncorrected.min()))
    for row in table.to_dict("records"):
        first, second = (shares[row["class"]][arms == row[side]].dropna() for side in ("first", "second"))
        welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
        expected = [first.mean() - second.mean(), *welch, stats.mannwhitneyu(first, second).pvalue]
        names = ("difference", "difference_low", "difference_high", "p_uncorrected")
        assert [row[name] for name in names] == pytest.approx(expected)


@pytest.mark.parametrize("values", [[0, 0, 0, 1, 1, 1], [3, 2, 0, *[0] * 12], [5, 5, 1, 0, 0, 1, 0, 0, 2, 0]])
def test_ties_get_the_p_of_trying_every_split(values):
    ranks = stats.rankdata(values) - (len(values) + 1) / 2
    exact = np.mean([abs(sum(split)) >= abs(ranks[:3].sum()) for split in combinations(ranks, 3)])
    assert between_groups(*np.split(np.array(values, float), [3])).p == pytest.approx(exact, rel=0.15)


def test_a_strong_correlation_of_few_patients_gets_the_p_of_trying_every_order():
    x, y = np.arange(9) - 4, np.array([1, 0, 2, 5, 3, 4, 8, 6, 7])
    exact = np.mean(abs(np.array(list(permutations(range(9)))) @ x) >= y @ x)
    assert stats.spearmanr(x, y).pvalue < 0.6 * exact and correlation(x, y).p == pytest.approx(exact, rel=0.25)


def test_cohorts_without_an_effect_seldom_have_a_finding():
    rng, arms = np.random.default_rng(0), list("a" * 6 + "b" * 40)
    cohorts = (rng.poisson(rng.gamma(1, [0.03, 0.05, 0.1, 0.3, 5], (46, 5))) for _ in range(150))
    assert np.mean([table_of(shares, arm=arms)[0].p.min() < 0.05 for shares in cohorts]) <= 0.07


@pytest.mark.parametrize("by", ["arm", "hb"])
def test_more_slides_of_one_patient_add_no_evidence(by):
    rng = np.random.default_rng(0)
    once = pd.DataFrame({"patient": list("abcdefgh"), "arm": list("xy" * 4), "hb": range(8), "share": rng.random(8)})
    often = once.loc[[*range(8), 0, 0, 0, 3]].reset_index(drop=True)
    often.loc[8, "patient"] = "A"
    tables = [table_of(rows[["share"]], by, **rows.drop(columns="share"))[0] for rows in (once, often)]
    pd.testing.assert_frame_equal(*tables)


def test_visits_are_paired_by_patient_in_any_order():
    rng = np.random.default_rng(0)
    usual, fall = rng.uniform(5, 60, 8), rng.uniform(0.5, 1.5, 8)
    rows = pd.DataFrame({"patient": [*"abcdefgh"] * 3 + ["i"], "visit": [*np.repeat([1, 2, 10], 8), 1]})
    rows = rows.assign(share=[*usual, *(usual - fall), *usual, 90]).sample(frac=1, random_state=0)
    table, design = table_of(rows[["share"]], "visit", **rows.drop(columns="share"))
    assert design.groups == ["1", "2", "10"] and table.paired.all() and set(table.n_first) == {8}
    expected = [fall.mean(), *stats.ttest_1samp(fall, 0).confidence_interval(), 3 * 2 / 2**8]
    assert table.loc[0, ["difference", "difference_low", "difference_high", "p"]].tolist() == pytest.approx(expected)
    assert {sample for sample, *_ in unmatched_samples(design)} == {24}


def test_the_odd_patient_in_both_groups_counts_in_neither():
    table, design = table_of({"share": range(8)}, patient=list("abcddefg"), arm=list("xxxxyyyy"))
    assert table.loc[0, ["paired", "n_first", "difference"]].tolist() == [False, 3, -5]
    assert [sample for sample, *_ in unmatched_samples(design)] == [3, 4]


@pytest.mark.parametrize(
    ("values", "chosen", "groups", "count"),
    [
        (["Drug A", "drug  a", "Drug A", "NA", "NA", ""], [], ["Drug A", "NA"], 5),
        (["0", "1", "1.0", "0", "NA", "n/a"], [], ["0", "1"], 4),
        (["1", "2", "3", "1", "2", "3"], [], [], 6),
        (["1", "2", "3", "1", "2", "3"], ["3", "1"], ["3", "1"], 4),
        (["9,5", "10.25", "−1", "1e1", "unknown", "-"], [], [], 4),
    ],
)
def test_a_column_is_read_as_people_mean_it(values, chosen, groups, count):
    design = read_design(pd.DataFrame({"arm": values}), "arm", groups=chosen)
    assert (design.groups, len(design.values), len(design.left_out)) == (groups, count, 6 - count)


def test_what_was_not_assessed_is_missing_and_a_zero_is_not():
    samples = pd.DataFrame({"sample": list("abc"), "images": 1, "diameter_um": [7.5, 75, np.nan], "pct_target": 0.0})
    samples = samples.assign(pct_microcyte=[0, 0, np.nan], not_assessed=["", "", "sickle, target: overexposed"])
    shares, gaps = assessed_shares(samples, ["target", "microcyte"], DEFECTS)
    assert shares.notna().to_numpy().tolist() == [[True, True], [True, False], [False, False]] and len(gaps) == 3


def test_the_models_misses_leave_a_share_valid_and_a_photos_defects_do_not(tmp_path):
    healthy = [thin_film({"normal": 1}, np.random.default_rng(seed), cells=60)[0] for seed in range(4)]
    pictures = dict(zip("abcd", [*healthy[:3], exposed(healthy[3], 1)], strict=True))
    (tmp_path / "rates.csv").write_text("class,false_calls,misses\nsickle,,90\n")
    sheet = pd.DataFrame({"image": list("abcd"), "sample": list("abcd"), "arm": list("xyxy")})
    result = analyze(pictures, samples=sheet, rates=tmp_path / "rates.csv", jobs=1, quiet=True)
    assert result.samples.not_assessed.str.contains("sickle: the model misses").all()
    table = compare(result, tmp_path / "compared", by="arm", classes=["sickle", "target"]).table
    assert (table.n_first + table.n_second).tolist() == [4, 3]
    sheet.assign(pct_sickle=0, pct_target=0).to_csv(tmp_path / "counts.csv", index=False)
    assert validate(result, tmp_path / "validated", against=tmp_path / "counts.csv").table.n.tolist() == [4, 3]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Eight patients, of whom every other was photographed less sharply, and one whose photo is blank."""
    pictures = {f"s{n}.png": cv2.GaussianBlur(field(n).image, (0, 0), 0.1 + 1.1 * (n % 2)) for n in range(8)}
    folder = save(tmp_path_factory.mktemp("lab") / "in", pictures | {"s8.png": field().image * 0 + 230}).parent
    sheet = pd.DataFrame({"image": [f"s{n}" for n in range(9)], "Who": [f"Quillon {n}" for n in range(9)]})
    sheet = sheet.assign(sample=sheet.image, note=(["sharp", HOSTILE] * 5)[:9], hb=np.arange(9) + 0.5)
    sheet.assign(coin=list("hhtthhtth"), one="x").to_csv(folder / "sheet.csv", index=False)
    analyze(folder / "in", folder / "out", samples=folder / "sheet.csv", jobs=1, quiet=True)
    return folder


def test_the_command_writes_the_page_its_tables_and_its_figures(lab, tmp_path):
    run = rbc("compare", lab / "out", "--by", "Note", "--patient", "who", "--out", tmp_path)
    assert run.exit_code == 0 and "also differ in photo quality: the blur" in run.output and "too few" in run.output
    assert "8 patients with 8 samples" in run.output
    lost = set(read(tmp_path / "left_out.csv").query("cause != 'no pixel size'")["sample"])
    assert f"comparisons: {len(lost)} samples. Assessed in no sample: microcyte and macrocyte." in run.output
    table, samples = pd.read_csv(tmp_path / "comparison.csv", index_col=0), pd.read_csv(lab / "out/samples.csv")
    soft, sharp = samples.pct_sickle[1:8:2], samples.pct_sickle[:8:2]
    assert table.loc["sickle", ["first", "second", "n_second"]].tolist() == [f"'{HOSTILE}", "sharp", 4]
    assert table.difference["sickle"] == pytest.approx(soft.mean() - sharp.mean())
    assert table.loc["microcyte", ["difference", "p"]].isna().all()
    assert ["s8", "", "every picture was left out"] in read(tmp_path / "left_out.csv").to_numpy().tolist()
    files = contents(tmp_path)
    page = files["report.html"].decode()
    assert "<script" not in page and "Group 1 is =&lt;script&gt;$対照$" in page and "<td>s8</td>" in page
    assert f"{samples.cells.sum()} red cells were counted" in page and page.count("data:image/png") == 2
    assert files["patients.pdf"].startswith(b"%PDF") and not any(b"uillon" in content for content in files.values())


def test_groups_that_were_photographed_alike_get_no_warning(lab):
    images, samples = (pd.read_csv(lab / f"out/{name}.csv", dtype={"defects": str}) for name in ("images", "samples"))
    design = read_design(samples.set_index("sample")[["coin"]], "coin")
    assert not list(confounders(conditions(images.fillna({"defects": ""}), samples), design))


def test_a_number_gives_a_correlation(lab, tmp_path):
    [row] = compare(lab / "out", tmp_path, by="hb", classes="Sickle").table.itertuples()
    ranks = stats.rankdata(pd.read_csv(lab / "out/samples.csv").pct_sickle[:8])
    expected = stats.pearsonr(range(8), ranks, method=stats.PermutationMethod(n_resamples=np.inf))
    assert (row.correlation, row.p, row.n) == pytest.approx((*expected, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "sex"}, "no column 'sex'"),
        ({"by": "who"}, "too many for groups"),
        ({"by": "one"}, "needs two groups"),
        ({"by": "coin", "patient": "nobody"}, "no column 'nobody'"),
        ({"by": "coin", "groups": ["h", "edge"]}, "No sample has 'edge'"),
        ({"by": "coin", "classes": ["sickel"]}, "no class 'sickel'"),
        ({"by": "coin", "classes": ["microcyte"]}, "No sample was assessed"),
        ({"by": "coin", "out": "out"}, "holds results"),
        ({"by": "coin", "out": "in/figures"}, "lies in the input"),
    ],
)
def test_a_wrong_call_writes_nothing(lab, options, message):
    before = contents(lab)
    with pytest.raises(InputError, match=message) as error:
        compare(lab / "out", **options | {"out": lab / options.get("out", "comparison")})
    assert "Quillon" not in str(error.value) and contents(lab) == before


def test_the_cohort_notebook_runs_on_ones_own_folder_and_sheet(lab, tmp_path):
    own, before = {"folder": str(lab / "in"), "sheet": str(lab / "sheet.csv"), "by": "coin"}, contents(lab)
    notebook = Path(__file__).parents[1] / "nbs/cohort.ipynb"
    taken = papermill.execute_notebook(notebook, None, own, cwd=tmp_path, progress_bar=False)
    assert set(read(tmp_path / "runs/cohort/in/comparison/comparison.csv")["first"]) == {"h"}
    assert "not validated" in str([cell.get("outputs") for cell in taken.cells]) and contents(lab) == before
