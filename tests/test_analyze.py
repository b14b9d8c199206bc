"""`rbc analyze` end to end, on simulated smears."""

import io
import json
import re
import shutil
import subprocess
import sys
import time
import tracemalloc
from functools import cache

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from typer.testing import CliRunner

from rbc_nb.analysis import pipeline, provenance, workers
from rbc_nb.analysis.batch import analyze
from rbc_nb.classes import MORPHOLOGIES
from rbc_nb.cli import app
from rbc_nb.data.files import SHIPPED
from rbc_nb.data.inputs import gather
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.errors import InputError
from rbc_nb.imaging.features import FEATURES
from rbc_nb.results import results_store, sample_page
from rbc_nb.results.masks import encode_mask
from rbc_nb.results.shares import interval

TABLES = ("cells.csv", "images.csv", "samples.csv")
RBC = [sys.executable, "-c", "from rbc_nb.cli import app; app()"]


@cache
def field(seed=0, shape=(128, 160)):
    return simulate_field(seed=seed, shape=shape, diameter=26, mix={"normal": 4, "sickle": 1}, look=Look(), overlaps=0)


def save(folder, pictures):
    """Write pictures by name. A number stands for the simulated field with that seed."""
    for name, picture in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(field(picture).image if isinstance(picture, int) else picture).save(folder / name)
    return folder


def rbc(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def results(folder):
    return {name: content for name, content in contents(folder).items() if name in TABLES or name.startswith("masks/")}


@pytest.fixture
def smears(tmp_path):
    return save(tmp_path / "in", {"p1/slideA/a.png": 0, "p1/slideA/b.png": 1, "p2/a.png": 2, "loose.png": 3})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def examined(monkeypatch):
    """The names of the files that are worked on."""
    names = []

    def spy(pictures, settings):
        names.extend(picture.name for picture in pictures)
        return pipeline.examine(pictures, settings)

    monkeypatch.setattr(workers, "examine", spy)
    return names


@pytest.mark.parametrize("segmenter", ["unet", "watershed"])
def test_the_files_agree_with_each_other(segmenter, smears, out):
    before = contents(smears)
    run = rbc("analyze", smears, "--out", out, "--segmenter", segmenter)
    assert run.exit_code == 0 and run.output.startswith("4 pictures in 3 samples") and contents(smears) == before
    cells, images, samples = (pd.read_csv(out / name) for name in TABLES)
    assert images["sample"].tolist() == ["loose.png", "p1/slideA", "p1/slideA", "p2"]
    assert set(cells.status) <= {"counted", "border", "overlap"} and set(cells.morphology) <= set(MORPHOLOGIES)
    assert cells[FEATURES].notna().all(axis=None) and cells["size"].isna().all() and cells.hypochromic.dtype == bool
    assert cells.shape_confidence.between(0, 1).all() and cells.morphology_confidence.between(0, 1).all()
    for name, rows in cells.groupby("image"):
        mask = tifffile.imread(out / f"masks/{name}.tif")
        assert mask.shape == (128, 160) and np.array_equal(mask[rows.y, rows.x], rows.cell)
        assert np.bincount(mask.ravel())[1:].tolist() == rows.area.tolist()
    counted = cells[cells.status == "counted"].merge(images[["image", "sample"]])
    for table, key in ((images, "image"), (samples, "sample")):
        assert table.cells.tolist() == counted.groupby(key).size().tolist()
        assert np.allclose(table.pct_sickle, 100 * (counted.morphology == "sickle").groupby(counted[key]).mean())
        assert np.allclose(table[[f"pct_{name}" for name in MORPHOLOGIES]].sum(axis=1), 100)
        assert np.allclose(table[[f"pct_shape_{name}" for name in ("circular", "elongated", "other")]].sum(axis=1), 100)
        assert table.pct_microcyte.isna().all()
    assert samples.pct_sickle.between(samples.pct_sickle_low, samples.pct_sickle_high).all()
    assert samples.grade_sickle.isna().all() and (samples.cells + samples.cells_needed == 1000).all()
    record = json.loads((out / "run.json").read_text())
    assert record["settings"]["segmenter"] == segmenter and len(record["models"]["classifier"]["checksum"]) == 64


def test_a_large_field_is_counted_right_and_its_mask_passes_255():
    big = field(0, (640, 800))
    result = analyze(big.image, quiet=True)
    truth = big.cells[big.cells.status == "counted"]
    assert result.mask().max() == len(result.cells) > 255
    assert result.samples.cells[0] == pytest.approx(len(truth), rel=0.05)
    assert result.samples.pct_shape_elongated[0] == pytest.approx(100 * (truth["shape"] == "elongated").mean(), abs=4)
    assert "data:image/jpeg;base64," in result._repr_html_()


@pytest.mark.parametrize("most", [255, 256, 65_535, 65_536])
def test_a_mask_keeps_every_number(most):
    labels = np.arange(most + 1).reshape(1, -1)
    assert np.array_equal(tifffile.imread(io.BytesIO(encode_mask(labels))), labels)


def test_a_large_mask_is_not_taken_for_a_picture(smears):
    (smears / "moved.tif").write_bytes(encode_mask(np.zeros((4000, 6000), np.uint16)))
    assert len(gather(smears)) == 4


def test_pictures_as_people_save_them_give_the_same_cells(tmp_path):
    image = field(5, (280, 340)).image
    picture, folder = Image.fromarray(image), tmp_path / "мазки 血"
    folder.mkdir()
    for name in ("a.png", "b.BMP", "c.Jpg", "d.heic", "e.webp"):
        picture.save(folder / name, quality=92)
    for mode, suffix in (("L", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("CMYK", "tif")):
        picture.convert(mode).save(folder / f"{mode}.{suffix}", quality=92)
    picture.quantize().save(folder / "palette.png")
    picture.save(folder / "really a png.jpg", "PNG", compress_level=1)
    picture.save(folder / "lzw.tif", compression="tiff_lzw")
    tifffile.imwrite(folder / "planar.tif", image.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    tifffile.imwrite(folder / "tiled.tiff", image, tile=(64, 64))
    for bits in (12, 16):
        tifffile.imwrite(folder / f"{bits} bits.tif", np.rint(image / 255 * (2**bits - 1)).astype(np.uint16))
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(folder / "turned.jpg", exif=exif, quality=92)
    picture.resize((4 * 340, 4 * 280), Image.Resampling.BICUBIC).save(folder / "fourfold.jpg", quality=92)

    result = analyze(folder, jobs=1, quiet=True)
    assert len(result.images) == 18 and result.failed.empty
    counted = result.cells[result.cells.status == "counted"]
    reference, mask = counted[counted.image == "a.png"], result.mask("a.png")
    for name in result.images.image:
        rows, zoom = counted[counted.image == name], 4 if name == "fourfold.jpg" else 1
        same = set(mask[rows.y // zoom, rows.x // zoom]) & set(reference.cell)
        assert len(same) >= 0.97 * max(len(rows), len(reference)) > 50, name


def test_bad_files_cost_the_others_nothing(smears, out, tmp_path):
    clean = analyze(smears, quiet=True)
    whole = (smears / "loose.png").read_bytes()
    for name, content in {"cut.png": whole[:5000], "empty.jpg": b"", "Thumbs.db": b"x", "._a.png": b"x"}.items():
        (smears / "p2" / name).write_bytes(content)
    (smears / "p2/gone.jpg").symlink_to(tmp_path / "nowhere.jpg")
    (smears / f"p2/{'x' * 250}.png").write_bytes(whole)
    tifffile.imwrite(smears / "p2/pages.tif", np.zeros((2, 9, 9), np.uint8), photometric="minisblack")
    save(smears, {"p2/blank.png": np.full((90, 90, 3), 230, np.uint8), "p2/dot.png": np.zeros((1, 1, 3), np.uint8)})

    run = rbc("analyze", smears, "--out", out, "--jobs", 1)
    assert run.exit_code == 1 and "p2/empty.jpg: The file is empty" in run.output
    images = read(out / "images.csv").set_index("image")
    assert (images.error != "").sum() == 5 and "2 pages" in images.error["p2/pages.tif"]
    for name in ("p2/blank.png", "p2/dot.png"):
        assert images.loc[name, ["error", "quality", "cells", "pct_sickle"]].tolist() == ["", "no cells", "0", ""]
    assert (out / "cells.csv").read_bytes() == (clean.folder / "cells.csv").read_bytes()
    samples = read(out / "samples.csv")
    assert samples.pop("images_left_out").tolist() == ["0", "0", "7"]
    assert samples.equals(read(clean.folder / "samples.csv").drop(columns="images_left_out"))


def test_a_blurred_picture_is_counted_but_left_out_of_its_sample():
    sharp = field(5, (280, 340)).image
    result = analyze({"p/sharp": sharp, "p/soft": cv2.GaussianBlur(sharp, (0, 0), 2.4)}, quiet=True)
    assert result.images.quality.tolist() == ["ok", "out of focus"] and result.images.cells.min() > 0
    assert result.samples.cells.tolist() == [result.images.cells[0]] and "1 out of focus" in str(result)


def test_an_unforeseen_error_fails_only_its_picture(monkeypatch):
    real = pipeline.measure
    monkeypatch.setattr(pipeline, "measure", lambda image, labels: real(image, labels) if len(image) > 99 else 1 / 0)
    result = analyze([field().image[:99], field().image], quiet=True)
    assert result.failed.image.tolist() == ["picture_1"] and set(result.cells.image) == {"picture_2"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--pixel-size", "0"], "--pixel-size"),
        (["--pixel-size", "nan"], "--pixel-size"),
        (["--jobs", "0"], "--jobs"),
        (["--segmenter", "magic"], "no segmenter"),
        (["--model", "nowhere"], "not a model"),
        (["--model", "unet"], "does not name cells"),
        (["--samples", "nowhere.csv"], "nowhere.csv"),
        (["--thresholds", "nowhere.csv"], "nowhere.csv"),
        (["--samples", "a.csv", "--one-sample"], "not both"),
    ],
)
def test_a_wrong_call_writes_nothing(words, message, smears, out):
    run = rbc("analyze", smears, "--out", out, *words)
    assert run.exit_code == 2 and message in run.output and not out.exists()


@pytest.mark.parametrize("name", ["", "notes.txt", "missing"])
def test_no_pictures_is_a_wrong_call(name, tmp_path, out):
    (tmp_path / "notes.txt").write_text("no picture")
    assert rbc("analyze", tmp_path / name, "--out", out).exit_code == 2 and not out.exists()


def test_identical_files_count_once_in_a_sample(tmp_path, examined):
    folder = save(tmp_path, {"p1/a.png": 0, "p1/copy.png": 0, "p2/a.png": 0})
    result = analyze(folder, quiet=True)
    cells = result.images.cells[0]
    assert examined == ["a.png"] and result.images.duplicate_of.tolist() == ["", "p1/a.png", ""]
    assert result.samples[["images", "cells"]].to_numpy().tolist() == [[1, cells], [1, cells]]
    assert analyze(folder, one_sample=True, quiet=True).samples.cells.tolist() == [cells]


def test_sizes_follow_the_pixel_size():
    true, small, absurd = (analyze(field().image, pixel_size=7.5 / 26 * scale, quiet=True) for scale in (1, 0.75, 10))
    assert true.cells.query("status == 'counted'")["size"].mode().tolist() == ["normal"]
    counted = small.cells.query("status == 'counted'")
    assert ((counted["size"] == "microcyte") == (counted.compactness > 0.8)).all()
    assert small.samples.pct_microcyte[0] >= 80
    assert "Check --pixel-size" in absurd.samples.note[0] and "pixel-size" not in true.samples.note[0]


def test_each_crop_gets_exactly_one_row(tmp_path, out, examined):
    crops, masks = simulate_cells(["normal"] * 6 + ["sickle"] * 6, look=Look())
    pictures = {f"{number:02}.png": crop for number, crop in enumerate(crops)}
    folder = save(
        tmp_path / "in", pictures | {"blank.png": np.full((70, 90, 3), 220, np.uint8), "p/copy.png": crops[0]}
    )
    (folder / "05 empty.png").touch()
    result = analyze(folder, out, crops=True, quiet=True)
    assert result.cells.image.tolist() == [*pictures, "blank.png", "p/copy.png"] and len(result.failed) == 1
    assert masks[range(12), result.cells.y[:12], result.cells.x[:12]].all()
    assert result.cells["shape"][:12].tolist() == ["circular"] * 6 + ["elongated"] * 6
    assert result.samples[["sample", "cells"]].to_numpy().tolist() == [["loose crops", 12], ["p", 1]]
    assert not (out / "masks").exists()
    examined.clear()
    analyze(folder, out, crops=True, quiet=True)
    assert examined == ["05 empty.png"]


def test_arrays_and_paths_give_the_same_cells(smears):
    image = field(3).image
    expected = analyze(smears / "loose.png", quiet=True).cells
    assert set(expected.image) == {"loose.png"}
    for source in (image / 255, [image], image[None], {"a/b": cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)}):
        assert analyze(source, quiet=True).cells.drop(columns="image").equals(expected.drop(columns="image"))
    for source in ([], np.zeros(5), np.zeros((3, 40, 40)), {"../up": image}):
        with pytest.raises(InputError):
            analyze(source)


def test_names_stay_text(tmp_path, out):
    names = ["007/a.png", "<img src=x onerror=alert(1)>.png", "=1+1.png", 'NA/a,"b".png']
    result = analyze(save(tmp_path / "in", dict.fromkeys(names, 0)), out, quiet=True)
    assert result.cells.image.unique().tolist() == result.images.image.tolist() == names
    assert read(out / "cells.csv").image.unique().tolist() == [name.replace("=1", "'=1") for name in names]
    assert read(out / "samples.csv")["sample"].tolist() == ["007", names[1], "'=1+1.png", "NA"]
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "&lt;img src=x" in page and "For research, not diagnosis" in page
    assert set(re.findall(r'(?:src|href)="([^:/]*)', page)) == {"data", sample_page.PAGE_FOLDER}


def test_a_model_folder_brings_its_own_classes(tmp_path, out, examined):
    picture = save(tmp_path, {"a.png": 0}) / "a.png"
    model = shutil.copytree(SHIPPED / "cellnet", tmp_path / "model")
    before = analyze(picture, out, model=model, quiet=True)
    (model / "card.json").write_text((model / "card.json").read_text().replace('"normal"', '"discocyte"'))
    after = analyze(picture, out, model=model, quiet=True)
    assert len(examined) == 2 and "pct_normal" not in after.samples and after.samples.pct_discocyte[0] > 0
    with pytest.raises(InputError, match="no longer holds"):
        before.mask()


def test_a_rerun_does_only_what_changed(smears, out, examined, monkeypatch):
    def rerun(**options):
        examined.clear()
        analyze(smears, out, quiet=True, **options)
        return list(examined)

    assert len(rerun()) == 4
    first = results(out)
    (out / "masks/loose.png.tif").unlink()
    assert rerun() == rerun(one_sample=True) == rerun() == [] and results(out) == first
    save(smears, {"p1/slideA/b.png": 4})
    shutil.rmtree(smears / "p2")
    (smears / "loose.png").write_bytes(b"")
    assert rerun() == ["loose.png", "b.png"]
    assert results(out) == results(analyze(smears, quiet=True).folder) and not (out / "masks/p2").exists()
    assert rerun(pixel_size=0.3) == ["loose.png"]  # which failed before
    assert results(out) == results(analyze(smears, pixel_size=0.3, quiet=True).folder)
    monkeypatch.setattr(provenance, "__version__", "99")
    assert rerun(pixel_size=0.3, model=shutil.copytree(SHIPPED / "cellnet", out.with_name("moved"))) == ["loose.png"]
    monkeypatch.setattr(provenance, "version", lambda package: "99")
    assert len(rerun(pixel_size=0.3)) == 3


def test_new_thresholds_leave_the_cells_alone_but_a_new_order_does_not(out, tmp_path, monkeypatch):
    pictures = {f"p/{seed}": field(seed).image for seed in (0, 1)}
    analyze(pictures, out, quiet=True)
    (sheet := tmp_path / "thresholds.csv").write_text("class,1+,2+,3+\nschistocyte,1,2,5\n")
    with monkeypatch.context() as patch:
        patch.setattr(results_store, "_cell_frame", None)  # which writing cells.csv would call
        analyze(pictures, out, thresholds=sheet, quiet=True)
    assert results(out) == results(analyze(pictures, thresholds=sheet, quiet=True).folder)
    analyze(dict(reversed(pictures.items())), out, quiet=True)
    assert read(out / "cells.csv").image.unique().tolist() == read(out / "images.csv").image.tolist() == ["p/1", "p/0"]


@pytest.mark.parametrize("inside", ["results", "p2", "."])
def test_results_inside_the_input_are_passed_over(inside, smears, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_page, "_PAGE_BYTES", 0)
    names = analyze(smears, smears / inside, quiet=True).images.image.tolist()
    for out in (smears / inside, tmp_path / "elsewhere"):
        assert analyze(smears, out, quiet=True).images.image.tolist() == names and len(names) == 4


@pytest.mark.parametrize(
    "name", ["samples.csv", "report.html", "masks/loose.png.tif", sample_page.page_name("loose.png")]
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_file_of_the_user_is_never_overwritten(name, has_run, smears, out):
    if has_run:
        analyze(smears / "loose.png", out, quiet=True)
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("mine")
    before = contents(out)
    run = rbc("analyze", smears / "loose.png", "--out", out)
    assert run.exit_code == 2 and "in the way" in run.output and contents(out) == before


def test_a_file_of_the_user_is_never_deleted(smears, out):
    analyze(smears / "p1", out, quiet=True)
    theirs = [out / name for name in ("corrections.csv", "masks/own.tif", "masks/slideA/a.png.tif")]
    for path in theirs:
        path.write_text("image,x,y,morphology,mine")
    analyze(smears / "loose.png", out, quiet=True)
    assert all(path.read_text().endswith("mine") for path in theirs) and not (out / "masks/slideA/b.png.tif").exists()


def test_a_killed_run_goes_on_where_it_stopped(tmp_path, out, examined):
    folder = save(tmp_path / "in", {f"{shift}.png": np.roll(field().image, shift, axis=0) for shift in range(40)})
    process = subprocess.Popen([*RBC, "analyze", folder, "--out", out, "--jobs", "2"], stderr=subprocess.PIPE)
    while len(list(out.glob("masks/*"))) < 5 and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    process.communicate(timeout=60)  # returns only once the workers, which share the pipe, have gone too
    left = results(out)
    assert 5 <= len(left) < 40 and not (out / "run.json").exists()

    analyze(folder, out, jobs=1, quiet=True)
    assert 0 < len(examined) <= 40 - len(left)
    assert left.items() <= results(out).items()
    assert results(out) == results(analyze(folder, jobs=1, quiet=True).folder)


def test_memory_does_not_grow_with_the_cells(tmp_path):
    image, peaks = field(0, (640, 800)).image[:400, :400], []
    for copies in (1, 20, 220):
        tracemalloc.start()
        result = analyze({f"p/{number}": image for number in range(copies)}, tmp_path, quiet=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (result.folder / "cells.csv").stat().st_size / 4


def test_the_command_imports_nothing_heavy(smears, out):
    command = [sys.executable, "-X", "importtime", *RBC[1:], "analyze", smears / "loose.png", "--out", out]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +(\w+)", log))
    assert " scipy.stats" not in log
    assert "onnxruntime" in imported and not imported & {"tensorflow", "keras", "sklearn", "matplotlib", "joblib"}


@pytest.mark.parametrize("fields", [2, 5, 30])
@pytest.mark.parametrize("evenness", [20, 10_000])
def test_intervals_cover_the_truth(fields, evenness):
    rng = np.random.default_rng(0)
    cells = rng.integers(80, 220, fields)
    hits = rng.binomial(cells[:, None], rng.beta(0.1 * evenness, 0.9 * evenness, (fields, 2000)))
    _, low, high = interval(hits, cells)
    assert np.mean((low <= 10) & (high >= 10)) > 0.92


def test_simulated_patients_get_their_grades(tmp_path, out, examined):
    smears, model = tmp_path / "in", shutil.copytree(SHIPPED / "cellnet", tmp_path / "model")
    card = json.loads((model / "card.json").read_text())
    (model / "card.json").write_text(json.dumps(card | {"false_calls": {"sickle": 0.2, "schistocyte": 0.3}}))
    assert rbc("data", "simulate", smears).exit_code == 0 and rbc("data", "simulate", smears).exit_code == 2

    def samples(*words):
        run = rbc("analyze", smears, "--out", out, "--pixel-size", 0.25, "--model", model, "--jobs", 1, *words)
        assert run.exit_code == 0 and "Graded 4 of 4 samples." in run.output
        return (row for _, row in read(out / "samples.csv").iterrows())

    elliptocytosis, healthy, malaria, sickle = samples()
    assert malaria.parasites == "present" and 2 < float(malaria.pct_parasite) < 4
    assert [row.parasites for row in (elliptocytosis, healthy, sickle)] == ["none found"] * 3
    assert json.loads((out / "run.json").read_text())["grading"]["false_calls"] == {"sickle": 0.2, "schistocyte": 0.3}
    assert healthy.filter(like="grade_").tolist() == ["0"] * 13 and healthy.sickle_cells != "present"
    assert (sickle.grade_sickle, sickle.sickle_cells) == ("3+", "present")
    assert (elliptocytosis.grade_elliptocyte, elliptocytosis.grade_sickle) == ("3+", "0")

    (tmp_path / "lab.csv").write_text("class;1+;2+;3+\nsickle;2,5;50;75\n")
    assert [row.grade_sickle for row in samples("--thresholds", tmp_path / "lab.csv")] == ["0", "0", "0", "1+"]
    assert len(examined) == 24 and json.loads((out / "run.json").read_text())["grading"]["source"] == "lab.csv"


def test_opening_results_loads_neither_a_network_nor_the_simulator(out):
    analyze(field().image, out, quiet=True)
    (out / "corrections.csv").write_text("image,x,y,morphology\npicture_1,9,9,sickle\n")
    script = "import sys, rbc_nb; rbc_nb.open_analysis(sys.argv[1]).cells; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, out], capture_output=True, text=True, check=True).stdout
    assert "rbc_nb.results.report" in modules.split()
    assert not {"onnxruntime", "rbc_nb.models", "rbc_nb.inference", "rbc_nb.data.simulate"} & set(modules.split())
