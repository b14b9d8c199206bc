import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rbc_nb.data.augment import augment, transform, with_copies
from rbc_nb.data.cells import read_class_folders
from rbc_nb.errors import InputError


def write(folder, names):
    """Pictures of different sizes; a name that ends in a slash is an empty folder."""
    for number, name in enumerate(names.split()):
        (folder / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            Image.new("RGB", (20 + number, 30), (number,) * 3).save(folder / name, "PNG")
    return folder


def test_class_names_stay_text_and_pictures_keep_their_rows(tmp_path):
    cells = read_class_folders(write(tmp_path, "007/a.png NA/a.png NA/b.JPG NA/._b.JPG .git/ __MACOSX/"), size=16)
    assert cells.labels.tolist() == ["007", "NA", "NA"]
    assert cells.table.image.tolist() == ["007/a.png", "NA/a.png", "NA/b.JPG"]
    assert cells.images.shape == (3, 16, 16, 3)
    some = cells.take([2, 0])
    assert some.images[:, 0, 0, 0].tolist() == [2, 0] and some.table.image[0] == "NA/b.JPG"
    assert len(cells.take([])) == 0 and len(cells.take(cells.labels == "NA")) == 2


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        ("a/1.png a/2.png b/1.png", [0, 1, 2]),
        ("a/p/1.png a/q/1.png b/p/deep/1.png b/z.png", [0, 1, 0, 2]),
        ("a/p/1.png a/p/2.png b/q/1.png", [0, 0, 1]),
        ("a/Images/1.png a/Images/2.png b/1.png", [0, 1, 2]),
        ("a/a/1.png a/a/2.png b/b/1.png", [0, 1, 2]),
        ("a/100x/1.png a/100x/2.png b/100x/1.png", [0, 1, 2]),
        ("a/100x/p/1.png a/100x/q/1.png b/100x/p/1.png", [0, 1, 0]),
        ("1/1/a.png 1/2/a.png 2/1/a.png 2/2/a.png", [0, 1, 0, 1]),
    ],
)
def test_subfolders_are_patients_unless_they_only_wrap(tmp_path, names, groups):
    assert read_class_folders(write(tmp_path, names)).table.group.factorize()[0].tolist() == groups


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("", "Cannot open the folder"),
        (".hidden/", "no class folders"),
        ("sickle/1.png", "only one class, 'sickle'"),
        ("a/1.png b/1.png target/", r"No pictures.* target"),
        ("a/1.png b/1.png stray.png", "outside any class folder: stray.png"),
        ("train/a/1.png train/b/1.png test/a/1.png", "already split"),
        ("a/Train/1.png a/val/1.png b/Train/1.png", "already split"),
        ("a/images/1.png a/masks/1.png b/images/1.png", "a/masks"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read_class_folders(write(tmp_path / "cells", names))


def test_every_unreadable_file_is_named(tmp_path):
    write(tmp_path, "a/1.png b/1.png")
    (tmp_path / "a/empty.png").touch()
    (tmp_path / "b/text.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"(?s)empty\.png.*text\.jpg"):
        read_class_folders(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(size=st.integers(2, 40), turns=st.integers(-4, 7), flip=st.booleans())
def test_turns_and_flips_are_exact(size, turns, flip):
    image = np.random.default_rng(size).integers(256, size=(size, size, 3), dtype=np.uint8)
    assert np.array_equal(transform(image, turns, flip), np.rot90(np.fliplr(image) if flip else image, turns))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_augment_scales_within_bounds_and_adds_no_border(dtype, channels):
    images = np.full((60, 40, 40, *channels), 200, dtype)
    images[:, 10:30, 10:30] = 100
    augmented = augment(images, np.random.default_rng(0))
    assert (augmented.shape, augmented.dtype) == (images.shape, dtype)
    assert np.allclose(augmented[:, [0, -1]], 200) and np.allclose(augmented[:, :, [0, -1]], 200)
    scales = np.sqrt((200.0 - augmented).reshape(60, -1).mean(axis=1) / 25)
    assert 0.78 < scales.min() < 0.85 and 1.15 < scales.max() < 1.22


def test_augment_reaches_all_eight_poses():
    images = np.zeros((100, 40, 40), np.uint8)
    images[:, 6:9, 13:16] = 255
    spots = np.array([np.argwhere(image).mean(axis=0) - 19.5 for image in augment(images, np.random.default_rng(0))])
    assert len({(y > 0, x > 0, abs(y) > abs(x)) for y, x in spots}) == 8


@pytest.mark.parametrize("copies", [0, 2])
def test_copies_know_their_originals(copies):
    images = np.arange(3, dtype=np.uint8).repeat(64).reshape(3, 8, 8)
    stack, origin = with_copies(images, copies, np.random.default_rng(0))
    assert len(stack) == 3 * (copies + 1) and np.array_equal(stack, images[origin])
