PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
comma := ,

# The major CUDA version that suits the NVIDIA driver and the GPUs, if there are any.
CUDA := $(shell $(PYTHON) -I gpukde/backend/driver.py)
MAJOR := $(or $(CUDA),13)
GPU := $(if $(CUDA),$(comma)cupy-cuda$(MAJOR))
# The CUDA compilers need no GPU, but exist only for Linux.
COMPILERS := $(if $(filter Linux,$(shell uname -s)),$(comma)numba-cuda$(MAJOR)$(comma)test-cuda)

EXTRAS_demo := plot$(GPU)
EXTRAS_test := test$(COMPILERS)$(GPU)
EXTRAS_bench := bench$(GPU)
EXTRAS_lint := lint

.PHONY: demo test bench lint gpu-check

demo: $(VENV)/.demo
	$(BIN)/gpukde demo

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup

bench: $(VENV)/.bench
	mkdir -p build
	$(BIN)/python -m pytest -q benchmarks --benchmark-quiet --benchmark-json=build/benchmarks.json
	$(BIN)/python -m benchmarks.report build/benchmarks.json

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing, so it works offline.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(addprefix $(VENV)/.,demo test bench lint): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
