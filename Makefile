PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
SCENE ?= data/scene
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet

.PHONY: demo test lint gpu pretrained

demo: .venv/installed
	$(BIN)/sarprep build --dataset demo
	$(BIN)/sartrain fit --cache cache/demo.zarr --weights none --minutes 2 --out runs/demo --overwrite
	$(BIN)/sartrain eval runs/demo

test: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Each line takes under ten minutes on an H100, and the most important come first. SAR_DATA names the dataset directory.
gpu: .venv/installed-test
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(BIN)/pytest -q tests/gpu
	$(BIN)/python benchmarks/train_gpu.py accuracy host_overhead --dataset hrsid --out runs/gpu-hrsid
	$(BIN)/python benchmarks/train_gpu.py accuracy --dataset ssdd --out runs/gpu-ssdd
	$(BIN)/python benchmarks/predict.py yolo_hrsid --device cuda --hrsid-run runs/gpu-hrsid
	$(BIN)/python benchmarks/train_gpu.py faster_rcnn wst features
	$(BIN)/python benchmarks/predict.py scene --device cuda --scene $(SCENE)
	$(BIN)/python benchmarks/train_gpu.py one_stage other_one_stage cascades
	$(BIN)/python benchmarks/train_gpu.py time_to_ap
	for seed in 0 1 2; do for attention in none bdam; do \
		$(BIN)/python benchmarks/train_gpu.py bdam_seed --attention $$attention --seed $$seed || exit; done; done
	$(BIN)/sartrain compare runs/bdam/none-* runs/bdam/bdam-*

pretrained: .venv/installed
	$(BIN)/sartrain run pipelines/ships.toml
	$(BIN)/python pipelines/package_ships.py runs/ships/ships-seed0

$(BIN)/pip:
	@$(PYTHON) --version || { echo "Python $(PYTHON_VERSION) is required. Install it with 'uv python install $(PYTHON_VERSION)', or pass PYTHON=PATH to make." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[test]'
	touch $@ .venv/installed
