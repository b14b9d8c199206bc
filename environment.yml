# From the checkout's root: micromamba create -f environment.yml (or conda env create -f environment.yml)
name: rbc_nb
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[study,dev]
