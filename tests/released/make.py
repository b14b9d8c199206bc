"""Write what users of this release store, from simulated pictures: `python tests/released/make.py FOLDER`.

Run it once for each new format, and commit the folder. Never run it again on a folder that is committed.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import imageio.v3 as iio
import pandas as pd

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.naming import name_crops
from rbc_nb.analysis.result import open_analysis
from rbc_nb.analysis.train import train
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.models.cnn_lstm import CNNLSTMClassifier
from rbc_nb.models.paper_networks import NETWORKS
from rbc_nb.models.store import load_model

CLASSES = ["normal", "sickle", "teardrop"]
LOOK = Look(noise=0)


def write_pictures(pictures, folder):
    for name, picture in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        iio.imwrite(folder / name, picture)


def write_results(pictures, folder, **options):
    """Analyse, then rename two cells, remove one, confirm one, and add a row that lies outside its picture."""
    cells = analyze(pictures, folder, quiet=True, **options).cells.query("status == 'counted'")
    rows = cells.iloc[[0, 1, 2, -1]][["image", "x", "y"]]
    rows["morphology"] = ["target", "teardrop", "not_a_cell", cells.morphology.iloc[-1]]
    rows.loc[len(cells) + 1000] = [rows.image.iloc[0], 5000, 5000, "sickle"]
    rows.assign(note="simulated").to_csv(folder / "corrections.csv", index=False)
    open_analysis(folder)


def write_models(fields, results, scratch, folder):
    labels = CLASSES * 8
    crops = simulate_cells(labels, look=LOOK)[0]
    write_pictures({f"{label}/{at}.png": crops[at] for at, label in enumerate(labels)}, scratch / "classes")
    points = pd.concat(field.cells.query("status == 'counted'").assign(image=name) for name, field in fields.items())
    points[["image", "x", "y", "morphology"]].to_csv(scratch / "points.csv", index=False)
    pictures = {name: field.image for name, field in fields.items()}

    train(scratch / "classes", folder / "class-folders")
    train(scratch / "points.csv", folder / "points", source=pictures)
    train(results, folder / "corrections", source=pictures)
    for method in ("elm", "svm"):
        train(scratch / "classes", folder / method, model=method)
    with patch.dict(NETWORKS, cnn_lstm=lambda: CNNLSTMClassifier(size=8, epochs=12)):
        train(scratch / "classes", folder / "cnn_lstm", model="cnn_lstm")


def main(folder, scratch):
    mix = {"normal": 5, "sickle": 2, "teardrop": 2}
    fields = {
        name: simulate_field(seed=seed, shape=(192, 224), diameter=24, mix=mix, crowding=0.3, look=LOOK)
        for seed, name in enumerate(["simulated-1/a.png", "simulated-1/b.png", "=simulated 2/a.png"])
    }
    pictures = {name: field.image for name, field in fields.items()}
    crops = simulate_cells(CLASSES * 4, seed=1, size=56, look=LOOK)[0]
    crops = {f"simulated-{1 + at // 6}/{at:02}.png": crop for at, crop in enumerate(crops)}
    write_pictures(pictures, folder / "pictures" / "fields")
    write_pictures(crops, folder / "pictures" / "crops")

    write_results(pictures, folder / "results" / "fields", pixel_size=0.3)
    write_results(crops, folder / "results" / "crops", crops=True)
    shutil.copytree(folder / "results" / "fields", scratch / "results")
    write_models(fields, scratch / "results", scratch, folder / "models")
    names = (
        name_crops(list(crops.values()), load_model(model)).assign(model=model.name, image=list(crops))
        for model in sorted((folder / "models").iterdir())
    )
    pd.concat(names).round(4).to_csv(folder / "names.csv", index=False)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
