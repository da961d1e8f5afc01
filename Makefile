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

OLDEST := build/oldest

.PHONY: demo test test-oldest bench lint gpu-check

demo: $(VENV)/.demo
	$(BIN)/gpukde demo

# The tests' workers fill the cores already, and OpenBLAS's threads would spin on them.
test test-oldest: export OPENBLAS_NUM_THREADS = 1

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup

# A quick part of the tests, in an environment of its own that holds each package at its lower bound in pyproject.toml.
# Those versions need Python 3.11 or 3.12.
test-oldest: $(OLDEST)/.installed
	GPUKDE_TEST_BACKENDS=cpu NUMBA_CACHE_DIR=$(abspath $(OLDEST))/kernels \
		$(OLDEST)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup @.ci/quick-tests.txt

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

$(OLDEST)/.installed: pyproject.toml .ci/oldest.py
	$(PYTHON) -m venv --clear $(OLDEST)
	$(PYTHON) .ci/oldest.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt setuptools
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt --no-compile --no-build-isolation \
		--editable ".[cli,dask,plot,sklearn$(COMPILERS)]" pytest pytest-xdist
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(addprefix $(VENV)/.,demo test bench lint): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
