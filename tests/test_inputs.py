"""What a run makes of copies, of files that it cannot read, and of fields that are given as crops."""

import html
import zipfile

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from test_analyze import field, rbc, save

from rbc_nb.analysis import copies
from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.export import export
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells
from rbc_nb.results.galleries import reviewable_pictures

PHOTO = field(0, (200, 240)).image


def originals(result):
    return result.images.query("quality == 'duplicate'").set_index("image").duplicate_of.to_dict()


def test_a_photo_counts_once_however_it_was_saved(tmp_path):
    alone = analyze(save(tmp_path / "alone", {"p/z.tif": PHOTO, "p/other.png": 1}), quiet=True)
    names = ["a.jpg", "same bytes.jpg", "b.heic", "c.webp"]
    folder = save(tmp_path / "in", {f"p/{name}": PHOTO for name in [*names, "z.tif"]} | {"p/other.png": 1})
    save(folder, {"q/a.jpg": PHOTO, "p/small.png": cv2.resize(PHOTO, (180, 150), interpolation=cv2.INTER_AREA)})
    tifffile.imwrite(folder / "p/zz.tif", PHOTO.astype(np.uint16) * 16)
    result = analyze(folder, jobs=1, quiet=True)
    assert originals(result) == {f"p/{name}": "p/z.tif" for name in [*names, "small.png", "zz.tif"]}
    columns = alone.samples.columns.drop(["images_left_out", "note"])
    assert result.samples[columns][:1].equals(alone.samples[columns]) and result.samples.images.tolist() == [2, 1]
    with result.stored() as stored:
        assert reviewable_pictures(stored).index.tolist() == ["p/other.png", "p/z.tif", "q/a.jpg"]

    (folder / "p/z.tif").unlink()
    assert set(originals(analyze(folder, result.folder, quiet=True)).values()) == {"p/zz.tif"}


@pytest.mark.parametrize("converted", [PHOTO, np.rot90(PHOTO, -1)], ids=["without its EXIF", "turned upright"])
def test_a_phones_photo_counts_once_with_its_conversion(converted, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PHOTO).save(save(tmp_path, {"p/a.tif": converted}) / "p/a.jpg", exif=exif, quality=90)
    assert originals(analyze(tmp_path, quiet=True)) == {"p/a.jpg": "p/a.tif"}


def test_different_fields_are_never_merged(tmp_path):
    """They have one name, or differ by one cell, or show little but the same eyepiece."""
    mask = field(0, (200, 240)).mask
    cell = cv2.dilate(np.uint8(mask == mask.max() // 2), np.ones((5, 5))) > 0
    pictures = {"a.png": PHOTO, "a.jpg": field(1, (200, 240)).image, "b.png": PHOTO.copy()}
    pictures["b.png"][cell] = np.median(PHOTO[mask == 0], axis=0)
    for seed in (2, 3):
        view = cv2.circle(np.zeros((300, 300, 1), np.uint8), (150, 150), 98, 1, cv2.FILLED)
        pale = np.uint8(230 - (230.0 - field(seed, (200, 200)).image) / 2)
        pictures[f"eyepiece {seed}.png"] = view * np.pad(pale, ((50, 50), (50, 50), (0, 0)))
    result = analyze(save(tmp_path, pictures), one_sample=True, jobs=1, quiet=True)
    assert result.images.quality.tolist() == ["ok"] * 5


def test_crops_of_like_cells_stay_apart_and_are_not_all_compared(tmp_path, monkeypatch):
    crops, _ = simulate_cells(["normal"] * 150, look=Look())
    save(tmp_path, {f"{at}.png": crop for at, crop in enumerate(crops)} | {"3.jpg": crops[3], "x.bmp": crops[7]})
    compared, compare = [], copies._is_same_photo
    monkeypatch.setattr(copies, "_is_same_photo", lambda *pair: compared.append(1) or compare(*pair))
    assert originals(analyze(tmp_path, crops=True, jobs=1, quiet=True)) == {"3.jpg": "3.png", "x.bmp": "7.png"}
    assert len(compared) < 20


def test_nothing_is_passed_over_in_silence(tmp_path):
    save(tmp_path, {"p1/a.png": 0})
    for name in ["p1/notes.txt", "p1/.DS_Store", "<b>Ann/slide/1.czi", "<b>Ann/slide/2.CZI", "p1/README", "p3.zip"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "p4").mkdir()
    (out := tmp_path / "work/results").mkdir(parents=True)
    (tmp_path / "sheet.csv").write_text("image,sample\np1/a.png,Bea\n")
    files = (
        "Skipped 5 files that rbc does not read: 2 .czi, 1 .txt, 1 .zip, 1 other. "
        "Unpack p3.zip to have any pictures inside analysed."
    )
    for _ in ("first", "with results and an export in the input"):
        done = rbc("analyze", tmp_path, "--out", out, "--samples", tmp_path / "sheet.csv")
        said = [files, "Nothing readable in the folder <b>Ann/slide.", "Nothing readable in the folder p4."]
        assert done.exit_code == 0 and done.stdout.splitlines()[1:4] == said and done.stdout.count("Nothing") == 2
        report = (out / "report.html").read_text()
        assert files in report and html.escape("<b>Ann/slide, p4.") in report
        [page] = out.glob("sample-reports/*.html")
        assert "Ann/slide" not in page.read_text() and "p3.zip" not in page.read_text()
        export(out, "imagej", tmp_path / "rois")


@pytest.mark.parametrize("given", ["in", "in/photos.zip"])
def test_a_zip_is_to_be_unpacked(given, tmp_path):
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in/photos.zip", "w") as archive:
        archive.write(save(tmp_path, {"a.png": 0}) / "a.png")
    done = rbc("analyze", tmp_path / given, "--out", tmp_path / "out")
    assert done.exit_code == 2 and "Unpack" in done.output and "photos.zip" in done.output


@pytest.mark.parametrize("count", [1, 6])
def test_whole_fields_are_refused_as_crops(count, tmp_path):
    folder = save(tmp_path / "in", {f"p/{seed}.png": seed for seed in range(count)})
    done = rbc("analyze", folder, "--crops", "--out", tmp_path / "out")
    assert done.exit_code == 2 and "without --crops" in done.output and not (tmp_path / "out").exists()


def test_a_few_fields_among_crops_are_not_assessed():
    cells, _ = simulate_cells(["normal"] * 30, look=Look())
    crops = {f"crops/{at}": crop for at, crop in enumerate(cells)}
    result = analyze(crops | {"fields/a": PHOTO, "fields/b": field(1, (160, 160)).image}, crops=True, quiet=True)
    assert result.images.quality.tolist() == ["ok"] * 30 + ["whole field"] * 2
    assert result.samples.cells.tolist() == [30, 0] and result.samples.sickle_cells.fillna("")[1] == ""
    assert result.cells.status.tolist()[30:] == ["overlap"] * 2
    assert result.cells.morphology[:30].equals(analyze(crops, crops=True, quiet=True).cells.morphology)
