PYTHON ?= python3.15
BIN := .venv/bin
CHECKING ?= $(if $(wildcard .venv/installed),$(BIN)/python,python3)

.PHONY: install quickstart test lint peers gpu-wheels gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/rlhf run quickstart

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The last TRL that has PPO, for the benchmark. The current one is a dependency.
peers: install
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/trl-ppo trl==1.12.0

# What a GPU image with torch, transformers, peft and pytest tends to lack, for Python 3.12 on Linux. Needs a network.
gpu-wheels:
	rm -rf wheels
	$(CHECKING) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --dest wheels \
	  --platform manylinux_2_24_x86_64 dill==0.4.1 multiprocess==0.70.19 \
	  $$(grep -E '^(bitsandbytes|datasets|docstring_parser|jsonargparse|threadpoolctl|trl)==' constraints.txt)
	$(CHECKING) -m pip download --quiet --only-binary :all: --python-version 3.12 --dest wheels \
	  --platform manylinux2014_x86_64 $$(grep -E '^pydantic==' constraints.txt)
	$(CHECKING) -m pip download --quiet --no-deps --dest wheels trl==1.12.0

# Needs no network, and installs nothing into the environment. STEPS may name some steps; see tests/cuda/check.py.
gpu-check:
	$(CHECKING) -m tests.cuda.check $(STEPS)
