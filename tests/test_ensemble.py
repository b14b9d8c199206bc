"""The project's own model, and the measures under it."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from rbc_nb.data.simulate import simulate_cells
from rbc_nb.errors import InputError
from rbc_nb.imaging.radial_features import descriptors, unroll
from rbc_nb.models.ensemble import EnsembleClassifier

CHEAP = ("kernel", "outline_kernel", "outline_forest")


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from([16, 48, 80]), st.sampled_from([1, 30, 256]))
def test_a_picture_of_noise_has_finite_descriptors(seed, side, levels):
    noise = np.random.default_rng(seed).integers(levels, size=(side, side, 3), dtype=np.uint8)
    assert np.isfinite(descriptors(unroll(noise)[None])).all()


def test_one_cell_a_class_is_enough_and_a_blank_crop_gets_an_answer():
    names = ["normal", "sickle"]
    crops, _ = simulate_cells(names * 2, neighbours=0)
    model = pickle.loads(pickle.dumps(clone(EnsembleClassifier(members=CHEAP)).fit(crops[:2], names)))
    assert model.predict(crops[2:]).tolist() == names
    assert model.predict_proba(np.full_like(crops[:1], 230)).sum() == pytest.approx(1)


def test_size_alone_tells_classes_apart():
    crops = np.concatenate([simulate_cells(["normal"] * 12, seed=width, diameter=width)[0] for width in (28, 46)])
    labels = np.repeat(["small", "large"], 12)
    assert EnsembleClassifier(members=CHEAP).fit(crops[::2], labels[::2]).score(crops[1::2], labels[1::2]) > 0.8


def test_an_unknown_member_is_named():
    with pytest.raises(InputError, match="no member 'svm'"):
        EnsembleClassifier(members=("svm",)).fit(simulate_cells(["normal"] * 2)[0], ["a", "b"])
