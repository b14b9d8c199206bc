PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
# Experiments for `make study` and `make reproduce`, as in ONLY="three_shapes ablations". Empty means all.
ONLY ?=
# For `make bench`: SIZE=quick tries it out, PEERS= leaves out StarDist and Cellpose, TIME="study reproduce" adds those,
# and YARDSTICK=script.py adds any script that takes `analyze FOLDER --out DIR`.
SIZE ?= full
PEERS ?= runs/peers
TIME ?=
YARDSTICK ?=

export PATH := $(BIN):$(PATH)

.PHONY: study reproduce models bench test lab install export

study: $(INSTALLED)
	"$(BIN)/rbc" study $(ONLY) --out runs/simulated

reproduce: $(INSTALLED)
	"$(BIN)/rbc" study $(ONLY) -p data open --out reports

models: $(INSTALLED)
	mkdir -p runs
	for name in unet cellnet filmnet; do \
		"$(BIN)/papermill" nbs/training/$$name.ipynb runs/$$name.ipynb -p full True -p out rbc_nb/shipped/$$name || exit; \
	done
	"$(BIN)/papermill" nbs/training/cards.ipynb runs/cards.ipynb -p full True -p out rbc_nb/shipped

bench: $(INSTALLED) $(PEERS:%=%/.installed)
	mkdir -p runs
	"$(BIN)/papermill" nbs/benchmark.ipynb runs/benchmark.ipynb --no-progress-bar --stdout-file - --log-level WARNING \
		-r size "$(SIZE)" -r peers "$(PEERS:%=%/bin/python)" -r studies "$(TIME)" -r yardstick "$(YARDSTICK)"

$(PEERS)/.installed:
	$(PYTHON) -m venv "$(PEERS)"
	"$(PEERS)/bin/python" -m pip install --quiet "stardist==0.9.*" tensorflow "cellpose==3.1.*"
	touch $@

test: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/pytest" -q tests/test_export.py
	OMP_NUM_THREADS=1 MPLBACKEND=agg "$(BIN)/nbdev_test" --n_workers 2
	"$(BIN)/pytest" -q -n 2 --dist loadfile --ignore tests/test_export.py

lab: $(INSTALLED)
	"$(BIN)/jupyter" lab --ServerApp.root_dir=. nbs/index.ipynb

install: $(INSTALLED)

export: $(INSTALLED)
	"$(BIN)/nbdev_clean"
	"$(BIN)/nbdev_export"

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing packages into .venv; this takes a few minutes the first time."
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable ".[study,dev]"
	touch $@
