PYTHON ?= python3
# The build of torch suits the machine's GPU and driver, unless it is given: `make install TORCH="torch --index-url URL"`.
TORCH ?=
VENV ?= .venv
BIN := $(VENV)/bin
# One thread for each worker, so that they do not fight over the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile
# The GPU's targets take an interpreter that has these already, and so need no network: the venv's, unless PYTHON is given.
READY := -c "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ('torch', 'transformers', 'accelerate', 'pydantic'))))"
CANDIDATES := $(if $(filter file,$(origin PYTHON)),$(BIN)/python) $(PYTHON)
FOUND = $(shell for python in $(CANDIDATES); do $$python $(READY) 2>/dev/null && echo $$python && break; done)
# Without one, install. FlashAttention is optional, so a failure to fetch it stops nothing.
GPU_PYTHON = $(or $(FOUND),$(MAKE) install && { $(BIN)/python -m trainer.system.hub_kernels || true; } && $(BIN)/python)

.PHONY: install quickstart test test-slow test-gpu lint docs benchmark benchmark-gpu gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(if $(TORCH),$(BIN)/pip install $(TORCH),$(BIN)/python -m trainer.system.gpus)
	$(BIN)/pip install -e ".[dev]"
	touch $@

# Kept out of `make install`, since one of reasoning-gym's dependencies needs a C compiler.
$(VENV)/.for-tests: $(VENV)/.installed
	$(BIN)/pip install -e ".[dev,reasoning-gym]"
	touch $@

quickstart: install
	$(BIN)/python -m trainer experiment=quickstart

test: $(VENV)/.for-tests
	$(PYTEST)

test-slow: $(VENV)/.for-tests
	$(PYTEST) -m slow

test-gpu: install
	$(BIN)/pytest -m gpu tests/gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m docs.keys

benchmark: install
	$(BIN)/python -m benchmarks.step

benchmark-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

gpu-check:
	$(GPU_PYTHON) -m benchmarks.check $(ARGS)
