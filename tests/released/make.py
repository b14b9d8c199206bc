"""Write what users of this release store, from simulated pictures: `python tests/released/make.py FOLDER`.

Run it once for each new format, and commit the folder. Never run it again on a folder that is committed.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import imageio.v3 as iio
import numpy as np
import pandas as pd
from scipy.ndimage import distance_transform_edt

from rbc_nb.analysis.batch import analyze
from rbc_nb.analysis.naming import name_crops
from rbc_nb.analysis.result import open_analysis
from rbc_nb.analysis.train import train
from rbc_nb.classes import OTHER_CELLS
from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_cells, simulate_field
from rbc_nb.data.tiles import BOX
from rbc_nb.models.cnn_lstm import CNNLSTMClassifier
from rbc_nb.models.paper_networks import NETWORKS
from rbc_nb.models.store import load_model

CLASSES = ["normal", "sickle", "teardrop"]
LOOK = Look(noise=0)
POINT = ["image", "x", "y"]
FILM = {"parasites": 0.15, "inclusions": 0.05, "white_cells": 0.04, "nucleated_red_cells": 0.04, "platelets": 0.2}


def write_pictures(pictures, folder):
    for name, picture in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        iio.imwrite(folder / name, picture)


def film_rows(result, cells):
    """Rows that give two of some red `cells` an inclusion, rename and remove an other cell, and add one on glass."""
    rows = [(*cells.iloc[at][POINT], name) for at, name in [(0, "parasite"), (3, "other_inclusion")]]
    if not result.run["settings"]["crops"]:
        others = result.others
        assert set(others.kind) == set(OTHER_CELLS) and (cells.inclusion == "parasite").any(), "choose other seeds"
        first, second = (others[others.kind == kind].iloc[0][POINT] for kind in ("white_cell", "platelet"))
        bare = result.mask(first.image) == 0
        for left, top, right, bottom in others[others.image == first.image][BOX].to_numpy():
            bare[top:bottom, left:right] = False
        y, x = np.unravel_index(distance_transform_edt(np.pad(bare, 1))[1:-1, 1:-1].argmax(), bare.shape)
        rows += [(*first, "nucleated_red_cell"), (*second, "not_a_cell"), (first.image, x, y, "platelet")]
    return pd.DataFrame(rows, columns=[*POINT, "morphology"])


def write_results(pictures, folder, **options):
    """Analyse, then rename two cells, remove one, confirm one, correct the film, and add a row outside its picture."""
    cells = (result := analyze(pictures, folder, quiet=True, **options)).cells.query("status == 'counted'")
    rows = cells.iloc[[0, 1, 2, -1]][POINT]
    rows["morphology"] = ["target", "teardrop", "not_a_cell", cells.morphology.iloc[-1]]
    rows.loc[len(cells) + 1000] = [rows.image.iloc[0], 5000, 5000, "sickle"]
    pd.concat([rows, film_rows(result, cells)]).assign(note="simulated").to_csv(folder / "corrections.csv", index=False)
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
        name: simulate_field(seed=seed, shape=(256, 288), diameter=32, mix=mix, crowding=0.3, look=LOOK, **FILM)
        for seed, name in enumerate(["simulated-1/a.png", "simulated-1/b.png", "=simulated 2/a.png"])
    }
    pictures = {name: field.image for name, field in fields.items()}
    crops = simulate_cells(CLASSES * 4, seed=1, size=80, look=LOOK)[0]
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
