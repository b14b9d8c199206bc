import tracemalloc

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rbc_nb.data.cells import Cells, read_class_folders
from rbc_nb.data.datasets import fetch
from rbc_nb.data.labels import chula_points, erythrocytes_idb
from rbc_nb.data.simulate import simulate_cells
from rbc_nb.data.splits import cross_validation, find_duplicates, holdout, keep_duplicates_together
from rbc_nb.errors import InputError

quick = settings(derandomize=True, deadline=None, max_examples=20)


def described(labels, groups, **columns):
    """Cells with a table and no pictures to speak of."""
    table = pd.DataFrame({"image": range(len(labels)), "label": list(labels), "group": list(groups), **columns})
    return Cells("test", np.zeros((len(table), 1, 1, 3), np.uint8), table)


def fields(seed):
    """Three unequal classes in 40 fields of unequal size."""
    rng = np.random.default_rng(seed)
    return described(rng.choice(list("abc"), 400, p=[0.6, 0.28, 0.12]), (40 * rng.random(400) ** 1.5).astype(int))


def assert_fair(cells, train, test):
    assert set(cells.table.group[train]).isdisjoint(cells.table.group[test])
    assert set(cells.labels[train]) == set(cells.labels[test]) == set(cells.labels)


def test_copies_are_found_among_cells_that_look_alike():
    cells, _ = simulate_cells(["normal"] * 150 + ["spherocyte"] * 50, seed=1)
    posed = [np.rot90(cell[::-1] if index >= 4 else cell, index) for index, cell in enumerate(cells[:8])]
    resaved = [cv2.imdecode(cv2.imencode(".jpg", cell, [cv2.IMWRITE_JPEG_QUALITY, 80])[1], 1) for cell in posed]
    assert find_duplicates(np.stack([*cells, *resaved, *posed])).tolist() == [*range(200), *range(8), *range(8)]


def test_a_second_photo_is_known_by_its_neighbours():
    def photo(neighbours, shift=0, light=200):
        image = np.full((80, 80, 3), light, np.uint8)
        for x, y in [(40, 40), *neighbours]:
            cv2.circle(image, (x + shift, y), 17, (light - 80,) * 3, -1)
        return cv2.GaussianBlur(image, (0, 0), 1.5)

    company = [(4, 6), (78, 60)]
    photos = [photo(company), photo([(4, 70), (60, 0)]), photo([]), photo(company, 2, 170), photo([], 2, 170)]
    assert find_duplicates(np.stack(photos)).tolist() == [0, 1, 2, 0, 4]


def test_blank_and_lone_pictures():
    blanks = np.stack([np.full((8, 8, 3), level, np.uint8) for level in (0, 255, 255, 0)])
    assert [find_duplicates(blanks[:count]).tolist() for count in (0, 1, 4)] == [[], [0], [0, 1, 1, 0]]


def test_the_search_holds_no_table_of_all_pairs():
    images = np.random.default_rng(0).integers(256, size=(1500, 10, 10, 3), dtype=np.uint8)
    tracemalloc.start()
    found = find_duplicates(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, np.arange(1500))
    assert peak < 25_000 * len(images)  # eight poses of all pairs would take 48,000 bytes a picture


def test_copies_tie_groups_together_in_chains():
    pictures = np.random.default_rng(0).integers(256, size=(3, 20, 20, 3), dtype=np.uint8)
    table = pd.DataFrame({"image": list("abcde"), "label": "x", "group": list("pqqrs")})
    merged = keep_duplicates_together(Cells("test", pictures[[0, 0, 1, 1, 2]], table)).table
    assert merged.group.factorize()[0].tolist() == [0, 0, 0, 0, 1]
    assert merged.duplicate_of.tolist() == ["", "a", "", "c", ""]


@quick
@given(seed=st.integers(0, 1000), folds=st.integers(2, 6))
def test_folds_are_fair_balanced_and_test_each_cell_once(seed, folds):
    cells = fields(seed)
    splits = cross_validation(cells, folds, seed)
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(len(cells)))
    for train, test in splits:
        assert_fair(cells, train, test)
        assert len(train) + len(test) == len(cells) and 0.7 < len(test) * folds / len(cells) < 1.3


def test_the_seed_decides_the_folds_and_classes_are_dealt_evenly():
    cells = described("a" * 23 + "b" * 5, range(28))
    first, again, other = ([test.tolist() for _, test in cross_validation(cells, 5, seed)] for seed in (0, 0, 1))
    assert first == again != other
    assert sorted("".join(cells.labels[test]) for test in first) == ["aaaaab"] * 3 + ["aaaab"] * 2


def test_published_folds_are_kept_but_do_not_leak():
    cells = described("abababab", [0, 1, 2, 3, 0, 5, 6, 7], fold=[2, 2, 2, 2, 1, 1, 1, 1])
    splits = [(train.tolist(), test.tolist()) for train, test in cross_validation(cells, 2, 0)]
    assert splits == [([1, 2, 3], [4, 5, 6, 7]), ([5, 6, 7], [0, 1, 2, 3])]
    assert len(cross_validation(cells, 3, 0)) == 3


@pytest.mark.parametrize(
    ("cells", "folds", "message"),
    [
        (described("aabb", range(4)), 1, "at least 2"),
        (described("aaabb", range(5)), 3, "'b' has 2 picture"),
        (described("aaabbb", [0, 1, 2, 3, 3, 3]), 2, "'b' has 3 picture.* in 1 independent group"),
        (described("abbcca", [0, 0, 1, 1, 2, 2]), 2, "cannot be on both sides"),
        (described("aabb", range(4), fold=[1, 1, 1, 2]), 2, "'a' cannot be on both sides"),
    ],
)
def test_impossible_folds_are_explained(cells, folds, message):
    with pytest.raises(InputError, match=message):
        cross_validation(cells, folds, 0)


@quick
@given(seed=st.integers(0, 1000), test_size=st.integers(1, 8))
def test_holdouts_are_exact_fair_and_nested(seed, test_size):
    cells = fields(seed)
    (few, test), (more, same), (most, still) = (
        holdout(cells, train_per_class=size, test_per_class=test_size, seed=seed) for size in (5, 20, 1000)
    )
    assert_fair(cells, most, test)
    assert test.tolist() == same.tolist() == still.tolist() and set(few) < set(more) < set(most)
    assert sorted(cells.labels[test]) == sorted("abc" * test_size) and sorted(cells.labels[more]) == sorted("abc" * 20)
    assert cells.table.iloc[few].groupby("label").group.nunique().tolist() == [5, 5, 5]
    assert len(most) == (~cells.table.group.isin(cells.table.group[test])).sum()


def test_a_holdout_of_lone_cells_wastes_none():
    cells = described("a" * 30 + "b" * 10, range(40))
    train, test = holdout(cells, train_per_class=1000, test_per_class=4, seed=0)
    assert (len(train), len(test)) == (32, 8)
    with pytest.raises(InputError, match="'b' has 10 cells.*leaves none"):
        holdout(cells, train_per_class=7, test_per_class=10, seed=0)


@pytest.mark.real
def test_the_known_duplicates_of_erythrocytes_idb_are_found():
    table = keep_duplicates_together(read_class_folders(fetch("erythrocytes-idb"))).table.set_index("image")
    assert set(table.index) == set(erythrocytes_idb().image)
    assert table.duplicate_of["elongated/e0031.jpg"] == "elongated/e0001.jpg"
    assert table.duplicate_of["elongated/e0214.jpg"] == "elongated/e0038.jpg"
    assert table.group.value_counts().max() == 2 and table.group.nunique() > 615


@pytest.mark.real
def test_chula_can_be_split_by_field():
    points = chula_points()
    cells = described(points.label, points.field)
    for train, test in [*cross_validation(cells, 5, 0), holdout(cells, train_per_class=100, test_per_class=20, seed=0)]:
        assert_fair(cells, train, test)
