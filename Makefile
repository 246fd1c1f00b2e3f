# Each target sets up what it needs in VENV.
PYTHON ?= python3
VENV ?= .venv
# What `make test` and `make lint` install; and further requirements, such as a pinned cuDNN.
EXTRAS ?= dev
PINS ?=
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

# NVIDIA's libraries are over a gigabyte, so the demo installs them only beside a GPU.
DRIVER = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
CUDA_EXTRA = $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cu13 || echo ,cu12))

.PHONY: demo test matrix installs lint docs benchmark dev

demo: $(BIN)/python
	$(INSTALL) --editable '.[image$(CUDA_EXTRA)]'
	$(BIN)/python examples/laplacian.py

test: dev
	$(BIN)/pytest -q -n auto --maxprocesses 8

# A CUDA build of PyTorch pins cuDNN, so the first two need pip to find a CPU build.
matrix:
	$(MAKE) test VENV=.venv-newest EXTRAS=test,cu13
	$(MAKE) test VENV=.venv-cu12 EXTRAS=test,cu12
	$(MAKE) test VENV=.venv-3.12 EXTRAS=test,cu13 PYTHON=python3.12
	$(MAKE) test VENV=.venv-3.13 EXTRAS=test,cu13 PYTHON=python3.13

installs: dev
	$(BIN)/python tools/check_install.py

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails it, such as a broken link or anchor, or a page that the README does not list.
docs: $(BIN)/python
	$(INSTALL) --editable '.[docs]'
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

benchmark: dev
	$(BIN)/python -m benchmarks

dev: $(BIN)/python
	$(INSTALL) --editable '.[$(EXTRAS)]' $(PINS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
