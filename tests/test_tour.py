"""The tour, taken as it advises: with pictures of one's own."""

import re
from pathlib import Path

import nbformat
import pandas as pd
import papermill
from PIL import Image

from rbc_nb.data.microscope import Look
from rbc_nb.data.simulate import simulate_field

TOUR = Path(__file__).parents[1] / "nbs/index.ipynb"


def test_the_tour_runs_on_one_healthy_photo_and_makes_up_no_corrections_for_it(tmp_path):
    photo = tmp_path / "my smears" / "1.png"
    photo.parent.mkdir()
    Image.fromarray(simulate_field(seed=1, shape=(300, 500), diameter=30, mix={"normal": 1}, look=Look()).image).save(
        photo
    )
    own = {"photo": str(photo), "folder": str(photo.parent)}
    taken = papermill.execute_notebook(TOUR, None, own, cwd=tmp_path, progress_bar=False)
    results = tmp_path / "runs/tour/my smears"
    assert "(runs/tour/my%20smears/report.html)" in str([cell.get("outputs") for cell in taken.cells])
    assert pd.read_csv(results / "images.csv").image.tolist() == ["1.png"]
    assert not pd.read_csv(results / "cells.csv").corrected.any() and list(photo.parent.iterdir()) == [photo]


def test_the_tours_links_lead_to_files():
    prose = "\n".join(cell.source for cell in nbformat.read(TOUR, 4).cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", prose)
    assert links and [link for link in links if not (TOUR.parent / link).is_file()] == []
