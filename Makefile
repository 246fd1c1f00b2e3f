# Each target sets up what it needs in .venv.
PYTHON ?= python3
# Further requirements for `make test` and `make lint`, such as a pinned cuDNN.
PINS ?=
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet

# NVIDIA's libraries are over a gigabyte, so the demo installs them only beside a GPU.
DRIVER = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
CUDA_EXTRA = $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cu13 || echo ,cu12))

.PHONY: demo test lint benchmark dev

demo: $(BIN)/python
	$(INSTALL) --editable '.[image$(CUDA_EXTRA)]'
	$(BIN)/python examples/laplacian.py

test: dev
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: dev
	$(BIN)/python -m benchmarks

dev: $(BIN)/python
	$(INSTALL) --editable '.[dev]' $(PINS)

$(BIN)/python:
	$(PYTHON) -m venv .venv
