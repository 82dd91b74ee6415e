PYTHON ?= python3
# What pip installs first, to choose a build: `make install TORCH="torch --index-url URL"`.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# One thread for each worker, so that they do not fight over the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: install quickstart test test-slow test-gpu lint benchmark benchmark-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install $(TORCH)
	$(BIN)/pip install -e ".[dev]"
	touch $@

quickstart: install
	$(BIN)/python -m trainer experiment=quickstart

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow

test-gpu: install
	$(BIN)/pytest -m gpu tests/gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python -m benchmarks.step

benchmark-gpu: install
	$(BIN)/python -m benchmarks.gpu
