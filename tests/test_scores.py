"""Properties of the intervals and tests, and the committed tables against the committed predictions."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from rbc_nb.data.datasets import PROJECT
from rbc_nb.study.report_files import read_predictions
from rbc_nb.study.scores import macro_f1, paired_leads, share, sign_flip_test

quick = settings(derandomize=True, deadline=None, max_examples=40)


@quick
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=40))
def test_an_interval_holds_its_estimate_and_grouping_never_narrows_it(rows):
    hits, groups = (pd.Series(column) for column in zip(*rows, strict=True))
    p, low, high = share(hits, groups, "p").values()
    _, alone_low, alone_high = share(hits, pd.Series(range(len(hits))), "p").values()
    assert -1e-9 <= low <= p + 1e-9 and p - 1e-9 <= high <= 100 + 1e-9
    assert high - low >= alone_high - alone_low - 1e-9 > 0


@quick
@given(st.lists(st.integers(-4, 4), max_size=8))
def test_the_sign_flip_test_matches_trying_every_sign(differences):
    totals = [np.dot(signs, differences) for signs in product([-1, 1], repeat=len(differences))]
    assert sign_flip_test(np.array(differences, int)) == pytest.approx(np.mean(np.abs(totals) >= abs(sum(differences))))


@quick
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd"), st.integers(0, 5)), min_size=1, max_size=40))
def test_macro_f1_is_scikit_learns_and_repeating_a_cell_does_not_narrow_its_interval(rows):
    table = pd.DataFrame(rows, columns=["label", "predicted", "group"])
    expected = f1_score(table.label, table.predicted, labels=table.label.unique(), average="macro")
    assert macro_f1(table)["f1"] == pytest.approx(100 * expected)
    assert macro_f1(pd.concat([table] * 3, ignore_index=True)) == pytest.approx(macro_f1(table))


def test_models_tested_on_different_cells_are_not_paired():
    predictions = pd.DataFrame({"model": ["a", "b"], "split": 1, "image": ["x", "y"], "label": 1, "predicted": 1})
    with pytest.raises(ValueError, match="same cells"):
        paired_leads(predictions, "model", [("a", "b")])


@pytest.mark.parametrize(
    ("predictions", "table", "by"),
    [
        ("three_shapes", "three_shapes_accuracy", ["classifier"]),
        ("ablations", "ablations_accuracy", ["classifier", "variant"]),
        ("learning_curves", "learning_curves", ["help", "classifier", "per_class"]),
        ("twelve_classes", "twelve_classes", ["protocol"]),
    ],
)
def test_the_committed_tables_follow_from_the_committed_predictions(predictions, table, by):
    rows = read_predictions(PROJECT / "reports", predictions)
    reported = pd.read_csv(PROJECT / f"reports/tables/{table}.csv").set_index(by).accuracy
    recomputed = rows.assign(right=100 * (rows.label == rows.predicted)).groupby(by).right.mean()
    assert recomputed[reported.index].tolist() == pytest.approx(reported.tolist(), abs=1e-3)
    assert not rows.data.str.contains("simulated").any()
